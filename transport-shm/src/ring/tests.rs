//! The ring against a `VecDeque`, and under every interleaving and weak-memory outcome that loom explores.

use std::cell::Cell;
use std::collections::VecDeque;

use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use proptest::prelude::*;

use super::*;

impl Memory for Vec<Cell<u64>> {
    fn load(&self, offset: usize, _: Ordering) -> u64 {
        self[offset / 8].get()
    }

    fn store(&self, offset: usize, value: u64, _: Ordering) {
        self[offset / 8].set(value);
    }
}

impl Memory for Vec<AtomicU64> {
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self[offset / 8].load(order)
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self[offset / 8].store(value, order);
    }
}

fn shape(lines: usize) -> Shape {
    Shape { start: 0, size: lines * LINE, head: lines * LINE + 8 }
}

/// The worst payload: a word that will look like the header of its line on the next lap.
fn forged(shape: Shape, position: u64, number: u64) -> u64 {
    header(position / 64 * 64 + shape.size as u64, Kind::Whole, number as usize * 8)
}

/// Sends a record of `words` words, of which every `step`th is written, and returns their values.
fn send(producer: &mut Producer, memory: &impl Memory, words: usize, step: usize, number: u64) -> Option<Vec<u64>> {
    let at = producer.reserve(memory, words * 8)?;
    let write = |word: usize| {
        let value = forged(producer.shape, producer.tail + (HEADER + word * 8) as u64, number);
        memory.store(at + word * 8, value, Ordering::Relaxed);
        value
    };
    let values = (0..words).step_by(step).map(write).collect();
    producer.publish(memory, Kind::Whole, words * 8);
    Some(values)
}

fn receive(consumer: &mut Consumer, memory: &impl Memory, step: usize) -> Option<Vec<u64>> {
    let record = consumer.peek_whole(memory).map(Ok).or_else(|| consumer.peek(memory))?.unwrap();
    let values = (0..record.len / 8).step_by(step).map(|word| memory.load(record.offset + word * 8, Ordering::Relaxed));
    let values = values.collect();
    if consumer.consume(&record) {
        consumer.publish(memory);
    }
    if record.kind == Kind::Pad { receive(consumer, memory, step) } else { Some(values) }
}

proptest! {
    #[test]
    fn the_ring_is_a_queue_whatever_the_payload_and_the_span(
        steps in prop::collection::vec(prop::option::of(0..100usize), 0..400),
        first_span in 18..=32usize,
    ) {
        let memory = vec![Cell::new(0); 32 * 8 + 2];
        let (mut producer, mut consumer) = (Producer::new(shape(32), first_span * LINE), Consumer::new(shape(32)));
        let mut model = VecDeque::new();
        for (number, step) in steps.into_iter().enumerate() {
            if number % 50 == 49 {
                producer.set_span((producer.span() + 2 * LINE).min(32 * LINE));
            }
            let Some(words) = step else {
                prop_assert_eq!(receive(&mut consumer, &memory, 1), model.pop_front());
                continue;
            };
            // A full ring must clear within two rounds of draining: one may only get a pad written.
            let sent = (0..3).find_map(|_| {
                send(&mut producer, &memory, words, 1, number as u64).or_else(|| {
                    while let Some(values) = receive(&mut consumer, &memory, 1) {
                        assert_eq!(Some(values), model.pop_front());
                    }
                    None
                })
            });
            model.push_back(sent.unwrap());
            prop_assert!(producer.has_free(&memory, LINE));
            prop_assert!(memory[..32 * 8].iter().skip(producer.span() / 8 + 1).all(|word| word.get() == 0));
        }
    }

    #[test]
    fn no_header_leads_outside_the_ring(low in 0..1u64 << STAMP_SHIFT, line in 0..16u64) {
        let memory = vec![Cell::new(0); 16 * 8 + 2];
        let consumer = Consumer { head: line * 64, ..Consumer::new(shape(16)) };
        memory.store(line as usize * 64, header(line * 64, Kind::Whole, 0) | low, Ordering::Relaxed);
        let record = consumer.peek(&memory).unwrap().ok();
        prop_assert_eq!(consumer.peek_whole(&memory), record.filter(|record| record.kind == Kind::Whole));
        if let Some(record) = record {
            prop_assert!(record.offset + record.len <= 16 * LINE);
        }
    }
}

/// Runs records of these sizes through a ring of four lines, with one word of payload on each of their lines.
fn explore(sizes: &'static [usize]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let memory = Arc::new((0..4 * 8 + 2).map(|_| AtomicU64::new(0)).collect::<Vec<_>>());
        let shared = memory.clone();
        let sender = loom::thread::spawn(move || {
            let mut producer = Producer::new(shape(4), 4 * LINE);
            let send = |(number, &words)| until(|| send(&mut producer, &*shared, words, 7, number as u64 + 1));
            sizes.iter().enumerate().map(send).collect::<Vec<_>>()
        });
        let mut consumer = Consumer::new(shape(4));
        let received: Vec<_> = sizes.iter().map(|_| until(|| receive(&mut consumer, &*memory, 7))).collect();
        assert_eq!(receive(&mut consumer, &*memory, 7), None);
        assert_eq!(received, sender.join().unwrap());
    });
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => loom::thread::yield_now(),
        }
    }
}

#[test]
fn old_payload_is_never_read_as_a_header_after_a_wrap() {
    explore(&[8, 8, 1]);
}

#[test]
fn a_padded_wrap_overwrites_nothing_unread() {
    explore(&[1, 8, 8]);
}
