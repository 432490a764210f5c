//! Workloads that the benchmarks share.

mod turns;

pub use turns::{median, pin};
use weftline_protocol::matching::{Filter, Key, PostedQueue, UnexpectedQueue};

/// Entry `number` has a communicator of its own in the tag's upper half, so that just one entry fits each match.
fn key(number: u32) -> Key {
    Key { tag: u64::from(number) << 32 | u64::from(number % 1000), origin: number % 64 }
}

/// MPI's four masks in turn: exact, any source, any tag, and both wildcards.
fn filter(number: u32) -> Filter {
    let tag = if number & 2 == 0 { u64::MAX } else { u64::MAX << 32 };
    Filter::new(key(number), Key { tag, origin: if number & 1 == 0 { u32::MAX } else { 0 } })
}

/// Each call matches a random one of `depth` posted receives, and posts it again.
pub fn posted_matches(depth: u32) -> impl FnMut() {
    let (mut queue, mut random) = (PostedQueue::default(), fastrand::Rng::with_seed(1));
    (0..depth).for_each(|number| queue.post(number, filter(number)));
    move || {
        let number = random.u32(..depth);
        assert_eq!(queue.take(key(number)), Some(number));
        queue.post(number, filter(number));
    }
}

/// Each call matches a random one of `depth` unexpected messages, which then arrives again.
/// A message's record is as large as the engine's.
pub fn unexpected_matches(depth: u32) -> impl FnMut() {
    let (mut queue, mut random) = (UnexpectedQueue::default(), fastrand::Rng::with_seed(1));
    (0..depth).for_each(|number| _ = queue.push(key(number), [number; 16]));
    move || {
        let number = random.u32(..depth);
        let (key, message) = queue.take(&filter(number)).expect("it is there");
        assert_eq!(message[0], number);
        queue.push(key, message);
    }
}

/// A transport's name, with the devices that it uses.
pub fn label(transport: &weftline::TransportInfo) -> String {
    let used = transport.devices.iter().filter(|device| device.unusable.is_none());
    let names = used.map(|device| device.name.as_str()).collect::<Vec<_>>().join(" and ");
    if names.is_empty() { transport.name.into() } else { format!("{} on {names}", transport.name) }
}
