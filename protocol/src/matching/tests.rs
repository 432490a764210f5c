//! Both queues against a model that walks plain vectors.

use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Receive(Key, Key),
    Arrive(Key),
    Probe(Key, Key),
    Cancel(usize),
}

fn key() -> impl Strategy<Value = Key> {
    (0..64u64, 0..4u32).prop_map(|(tag, origin)| Key { tag: tag | (tag & 32) << 58, origin })
}

/// More masks than there are tables, and mostly exact ones, so that queues grow deep.
fn mask() -> impl Strategy<Value = Key> {
    let tag =
        prop_oneof![12 => Just(u64::MAX), 1 => Just(0), 4 => prop::sample::select(vec![7, 0x38, 0x15, 1 << 63 | 3])];
    (tag, prop::sample::select(vec![u32::MAX, u32::MAX, 0])).prop_map(|(tag, origin)| Key { tag, origin })
}

/// A burst that leans to one side, so that each queue fills, gets tables and empties again.
fn burst() -> impl Strategy<Value = Vec<Step>> {
    (1..20u32).prop_flat_map(|lean| {
        let step = prop_oneof![
            lean => (key(), mask()).prop_map(|(key, mask)| Step::Receive(key, mask)),
            20 - lean => key().prop_map(Step::Arrive),
            2 => (key(), mask()).prop_map(|(key, mask)| Step::Probe(key, mask)),
            2 => any::<usize>().prop_map(Step::Cancel),
        ];
        prop::collection::vec(step, 0..200)
    })
}

fn takes(wanted: Key, mask: Key, key: Key) -> bool {
    (wanted.tag ^ key.tag) & mask.tag == 0 && (wanted.origin ^ key.origin) & mask.origin == 0
}

proptest! {
    #[test]
    fn the_queues_match_as_a_linear_model_does(bursts in prop::collection::vec((burst(), any::<bool>()), 1..6)) {
        let (mut posted, mut unexpected) = (PostedQueue::default(), UnexpectedQueue::default());
        let (mut receives, mut messages) = (Vec::<(u32, Key, Key)>::new(), Vec::<(Key, usize)>::new());
        let mut steps = Vec::new();
        for (burst, then_empty) in bursts {
            steps.extend(burst);
            let emptying = [Step::Receive(Key::default(), Key::default()), Step::Cancel(0), Step::Cancel(0)];
            steps.extend(emptying.into_iter().cycle().take(if then_empty { 600 } else { 0 }));
        }
        for (number, step) in steps.into_iter().enumerate() {
            match step {
                Step::Receive(key, mask) => {
                    let expected = messages.iter().position(|m| takes(key, mask, m.0)).map(|at| messages.remove(at));
                    prop_assert_eq!(unexpected.take(&Filter::new(key, mask)), expected);
                    if expected.is_none() {
                        let name = (0..).find(|name| receives.iter().all(|r| r.0 != *name)).unwrap();
                        posted.post(name, Filter::new(key, mask));
                        receives.push((name, key, mask));
                    }
                }
                Step::Arrive(key) => {
                    let expected = receives.iter().position(|r| takes(r.1, r.2, key)).map(|at| receives.remove(at).0);
                    let first = posted.first_if_it_takes(key).filter(|_| number % 2 == 0).inspect(|_| posted.drop_first());
                    prop_assert_eq!(first.or_else(|| posted.take(key)), expected);
                    if expected.is_none() {
                        unexpected.push(key, number);
                        messages.push((key, number));
                    }
                }
                Step::Probe(key, mask) => {
                    let found = unexpected.peek(&Filter::new(key, mask)).map(|(key, number)| (key, *number));
                    prop_assert_eq!(found, messages.iter().find(|m| takes(key, mask, m.0)).copied());
                }
                Step::Cancel(which) if !receives.is_empty() => posted.remove(receives.remove(which % receives.len()).0),
                Step::Cancel(_) => {}
            }
            prop_assert_eq!((posted.is_empty(), unexpected.is_empty()), (receives.is_empty(), messages.is_empty()));
        }
    }
}
