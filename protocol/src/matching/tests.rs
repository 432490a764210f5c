//! Both queues against a model that walks plain vectors.

use proptest::prelude::*;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Receive(Key, Key),
    Arrive(Key),
    Probe(Key, Key),
    Cancel(usize),
    /// Puts back one of the messages that were taken.
    PutBack(usize),
    Naming(u32),
    /// Removes one of the waiting messages, wherever it is.
    Retract(usize),
}

fn key() -> impl Strategy<Value = Key> {
    (0..64u64, 0..4u32)
        .prop_map(|(tag, origin)| Key { tag: tag | (tag & 32) << 58, origin: (origin / 2) | (origin % 2 * PLAIN) })
}

/// More masks than there are tables, and mostly exact ones, so that queues grow deep.
fn mask() -> impl Strategy<Value = Key> {
    let tag = prop_oneof![12 => Just(u64::MAX), 1 => Just(0), 4 => prop::sample::select(vec![7, 0x38, 0x15, 1 << 63 | 3]), 2 => 0..64u64];
    (tag, prop::sample::select(vec![u32::MAX, u32::MAX, PLAIN, 0])).prop_map(|(tag, origin)| Key { tag, origin })
}

/// A burst that leans to one side, so that each queue fills, gets tables and empties again.
fn burst() -> impl Strategy<Value = Vec<Step>> {
    (1..20u32).prop_flat_map(|lean| {
        let step = prop_oneof![
            lean => (key(), mask()).prop_map(|(key, mask)| Step::Receive(key, mask)),
            20 - lean => key().prop_map(Step::Arrive),
            2 => (key(), mask()).prop_map(|(key, mask)| Step::Probe(key, mask)),
            2 => any::<usize>().prop_map(Step::Cancel),
            2 => any::<usize>().prop_map(Step::PutBack),
            2 => any::<usize>().prop_map(Step::Retract),
            1 => (0..3u32).prop_map(Step::Naming),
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
        let (mut taken, mut returned) = (Vec::new(), std::collections::HashSet::new());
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
                    taken.extend(expected);
                    if expected.is_none() {
                        let name = (0..).find(|name| receives.iter().all(|r| r.0 != *name)).unwrap();
                        posted.post(name, Filter::new(key, mask));
                        receives.push((name, key, mask));
                    }
                }
                Step::Arrive(key) => {
                    let expected = receives.iter().position(|r| takes(r.1, r.2, key)).map(|at| receives.remove(at).0);
                    let first = posted.take_if(key, |receive| (number % 2 == 0).then_some(receive));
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
                Step::PutBack(which) if !taken.is_empty() => {
                    let (key, place) = taken.swap_remove(which % taken.len());
                    unexpected.put_back(key, place, place as u64);
                    let at = messages.iter().take_while(|m| returned.contains(&m.1) && m.1 < place).count();
                    messages.insert(at, (key, place));
                    returned.insert(place);
                }
                Step::Naming(peer) => {
                    let named = receives.iter().filter(|r| r.2.origin == u32::MAX && r.1.origin & !PLAIN == peer);
                    prop_assert_eq!(posted.naming(peer), named.map(|r| r.0).collect::<Vec<_>>());
                }
                Step::Retract(which) if !messages.is_empty() => {
                    let (key, wanted) = messages.remove(which % messages.len());
                    let filter = Filter::new(key, Key { tag: u64::MAX, origin: u32::MAX });
                    prop_assert_eq!(unexpected.take_where(&filter, |&number| number == wanted), Some(wanted));
                    prop_assert_eq!(unexpected.take_where(&filter, |&number| number == wanted), None);
                }
                Step::Cancel(_) | Step::PutBack(_) | Step::Retract(_) => {}
            }
            prop_assert_eq!((posted.is_empty(), unexpected.is_empty()), (receives.is_empty(), messages.is_empty()));
        }
    }
}

/// The queues of the test above are too short for extra tables to be built, merged, replaced and dropped.
#[test]
fn a_deep_unexpected_queue_matches_as_the_model_does_under_changing_masks() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut queue = UnexpectedQueue::default();
    // Each message is its own place: negative once it has been put back.
    let mut model = std::collections::BTreeMap::<i64, Key>::new();
    let mut arrivals = 0;
    let mut most_tables = 0;
    for (depth, masks) in [(1500, 8), (1500, 200), (300, 30), (1500, 3), (0, 9), (700, 20)] {
        let masks: Vec<Key> = (0..masks)
            .map(|_| Key { tag: random.u64(..) | random.u64(..), origin: if random.bool() { u32::MAX } else { PLAIN } })
            .collect();
        for _ in 0..8000 {
            let key = Key { tag: random.u64(..1 << 14), origin: random.u32(..3) };
            if model.len() < depth {
                arrivals += 1;
                queue.push(key, arrivals);
                model.insert(arrivals, key);
                continue;
            }
            let wanted = model.range(random.i64(0..=arrivals)..).next().map_or(key, |(_, key)| *key);
            let (wanted, mask) = (if random.bool() { wanted } else { key }, masks[random.usize(..masks.len())]);
            let expected = model.iter().find(|(_, key)| takes(wanted, mask, **key)).map(|(order, key)| (*key, *order));
            assert_eq!(queue.take(&Filter::new(wanted, mask)), expected);
            most_tables = most_tables.max(queue.table_count());
            let Some((key, order)) = expected else { continue };
            model.remove(&order);
            if random.u8(..4) == 0 {
                let place = order & i64::MAX;
                queue.put_back(key, i64::MIN + place, place as u64);
                model.insert(i64::MIN + place, key);
            }
        }
    }
    assert!(most_tables > 7, "{most_tables} tables");
}
