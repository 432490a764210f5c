//! What the queues cost, in visits to entries and tables, and in room.

use std::cell::Cell;

use super::*;

thread_local! {
    pub static STEPS: Cell<usize> = const { Cell::new(0) };
}

const ALL_BITS: Key = Key { tag: u64::MAX, origin: u32::MAX };

fn steps(body: impl FnOnce()) -> usize {
    let before = STEPS.get();
    body();
    STEPS.get() - before
}

fn tagged(tag: u64) -> Key {
    Key { tag, origin: 0 }
}

fn shuffled(count: u32) -> Vec<u32> {
    let mut numbers: Vec<u32> = (0..count).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut numbers);
    numbers
}

/// Asserts that ten times the size takes little more than ten times the steps.
fn assert_linear(run: impl Fn(u32)) {
    let (small, large) = (steps(|| run(2000)), steps(|| run(20_000)));
    assert!(large < 15 * small, "{small} steps became {large}");
}

/// Receives the newest of `tags` with each of `masks` in turn, and lets it arrive again. Gives the steps and the
/// tables.
fn receive_in_turn(tags: &[u64], masks: &[u64], receives: usize) -> (usize, usize) {
    let mut queue = UnexpectedQueue::default();
    tags.iter().for_each(|&tag| _ = queue.push(tagged(tag), ()));
    let steps = steps(|| {
        for (&tag, &mask) in tags.iter().rev().cycle().zip(masks.iter().cycle()).take(receives) {
            let (key, ()) = queue.take(&Filter::new(tagged(tag), tagged(mask))).unwrap();
            queue.push(key, ());
        }
    });
    (steps, queue.table_count())
}

#[test]
fn tens_of_masks_with_bits_in_common_cost_about_what_five_do() {
    let counting: Vec<u64> = (0..4000).collect();
    let scattered: Vec<u64> = counting.iter().map(|tag| tag.wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect();
    let nested: Vec<u64> = (0..40).map(|shift| u64::MAX >> shift).collect();
    let one_bit_out: Vec<u64> = (24..64).map(|bit| !(1 << bit)).collect();
    for (tags, receives) in [(&counting, 1000), (&scattered, 50_000)] {
        for masks in [&nested, &one_bit_out] {
            let (five, _) = receive_in_turn(tags, &masks[..5], receives);
            let (forty, _) = receive_in_turn(tags, masks, receives);
            assert!(forty < 4 * five, "{five} steps became {forty}");
        }
    }
}

#[test]
fn tens_of_unrelated_masks_cost_the_same_at_any_depth() {
    let mut random = fastrand::Rng::with_seed(1);
    let masks: Vec<u64> = (0..30).map(|_| random.u64(..) & random.u64(..) | 1 << random.u32(..64)).collect();
    let tags: Vec<u64> = (0..16_000).map(|_| random.u64(..)).collect();
    let each = |depth: usize| receive_in_turn(&tags[..depth], &masks, depth).0 / depth;
    let (shallow, deep) = (each(4000), each(16_000));
    assert!(deep < 2 * shallow, "{shallow} steps a receive became {deep}");
}

#[test]
fn any_number_of_masks_costs_about_a_scan_and_few_tables() {
    let mut random = fastrand::Rng::with_seed(1);
    let masks: Vec<u64> = (0..2000).map(|_| random.u64(..)).collect();
    for depth in [200, 10_000] {
        let tags: Vec<u64> = (0..depth).map(|_| random.u64(..)).collect();
        let (steps, tables) = receive_in_turn(&tags, &masks, masks.len());
        // A scan counts two steps a message: one to reach it and one to test it. Tables built in vain add a little.
        let scans = 2 * depth * masks.len();
        assert!(steps < scans + scans / 10 && tables <= 5 + 64, "{steps} steps, {tables} tables");
    }
}

#[test]
fn extra_tables_go_once_their_masks_are_out_of_use() {
    let mut queue = UnexpectedQueue::default();
    (0..1000).for_each(|tag| _ = queue.push(tagged(tag), ()));
    (0..20).for_each(|shift| assert!(queue.peek(&Filter::new(tagged(999), tagged(u64::MAX >> shift))).is_some()));
    assert!(queue.table_count() > 5);
    for _ in 0..5000 {
        let (key, ()) = queue.take(&Filter::new(tagged(0), tagged(u64::MAX))).unwrap();
        queue.push(key, ());
    }
    assert_eq!(queue.table_count(), 5);
}

#[test]
fn putting_messages_back_in_any_order_is_linear() {
    for masks in [0, 1, 8] {
        assert_linear(|count| {
            let mut queue = UnexpectedQueue::default();
            (0..count).for_each(|number| _ = queue.push(tagged(1), count + number));
            for place in shuffled(count) {
                queue.put_back(tagged(1), place, place.into());
                for shift in 0..masks {
                    assert!(queue.peek(&Filter::new(tagged(2), tagged(u64::MAX >> shift))).is_none());
                }
            }
            for number in 0..2 * count {
                assert_eq!(queue.take(&Filter::new(tagged(1), tagged(u64::MAX))), Some((tagged(1), number)));
            }
        });
    }
}

#[test]
fn closing_each_peer_of_a_deep_posted_queue_is_linear() {
    assert_linear(|peers| {
        let mut queue = PostedQueue::default();
        for peer in 0..peers {
            queue.post(peer, Filter::new(Key { tag: 7, origin: peer | (peer % 2 * PLAIN) }, ALL_BITS));
            queue.post(peers + peer, Filter::new(tagged(7), Key { tag: u64::MAX, origin: PLAIN }));
        }
        for peer in shuffled(peers) {
            assert_eq!(queue.naming(peer), [peer]);
            queue.remove(peer);
            assert!(queue.naming(peer).is_empty());
        }
    });
}

#[test]
fn posted_receives_with_a_mask_each_are_cancelled_and_matched_in_linear_time() {
    assert_linear(|count| {
        let mut queue = PostedQueue::default();
        for receive in 0..2 * count {
            let mask = u64::from(receive) << 32 | u64::from(u32::MAX);
            queue.post(receive, Filter::new(tagged(receive.into()), tagged(mask)));
        }
        shuffled(count).into_iter().for_each(|half| queue.remove(2 * half + 1));
        (0..count).for_each(|half| assert_eq!(queue.take(tagged(2 * u64::from(half))), Some(2 * half)));
        assert!(queue.is_empty());
    });
}

#[test]
fn trimming_frees_the_room_of_a_burst_and_keeps_what_is_left() {
    const BURST: u32 = 4 * KEPT_ROOM as u32;
    let (mut posted, mut unexpected) = (PostedQueue::default(), UnexpectedQueue::default());
    let exact = |number: u32| Filter::new(tagged(number.into()), ALL_BITS);
    for number in 0..BURST {
        posted.post(number, exact(number));
        unexpected.push(tagged(number.into()), number);
    }
    for number in (2..BURST).rev() {
        assert_eq!(posted.take(tagged(number.into())), Some(number));
        assert!(unexpected.take(&exact(number)).is_some());
    }
    posted.remove(0);
    posted.remove(1);
    posted.post(0, exact(0));
    unexpected.put_back(tagged(9), 9, 9);
    posted.trim();
    unexpected.trim();
    assert!(posted.room() < 100 && unexpected.room() < 100);

    assert_eq!(posted.take(tagged(0)), Some(0));
    unexpected.put_back(tagged(10), 10, 10);
    let left = std::iter::from_fn(|| unexpected.take(&Filter::default()));
    assert_eq!(left.map(|(_, number)| number).collect::<Vec<_>>(), [9, 10, 0, 1]);
}
