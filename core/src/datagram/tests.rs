use super::*;

/// Segments of 10 bytes.
const LONGEST: usize = HEAD + 10;

fn output(end: &mut Sequencer, now: Instant) -> Vec<Vec<u8>> {
    let mut datagrams = Vec::new();
    while end.has_output() {
        let mut datagram = [0; LONGEST];
        let len = end.write_next(&mut datagram, now);
        datagrams.push(datagram[..len].to_vec());
    }
    datagrams
}

fn input(end: &mut Sequencer, datagrams: &[Vec<u8>], now: Instant) -> Vec<Record> {
    datagrams.iter().for_each(|datagram| end.receive(datagram, now).unwrap());
    std::iter::from_fn(|| end.next_record()).collect()
}

/// Two ends, the first of which has been given `count` records that fill a segment each.
fn ends(count: u8) -> (Sequencer, Sequencer, Instant) {
    let mut sender = Sequencer::default();
    for number in 0..count {
        sender.push(0, &[number; 7], LONGEST);
    }
    (sender, Sequencer::default(), Instant::now())
}

#[test]
fn a_record_is_cut_into_segments_and_arrives_once_across_the_end_of_the_numbers() {
    let (mut sender, mut receiver, now) = ends(0);
    (sender.acknowledged, receiver.expected) = (u64::from(u32::MAX) - 1, u32::MAX - 1);
    let bytes: Vec<u8> = (0..35).collect();
    let mark = sender.push(7, &bytes, LONGEST);
    let datagrams = output(&mut sender, now);
    assert_eq!(datagrams.len(), 4);
    assert_eq!(input(&mut receiver, &[&datagrams[..], &datagrams].concat(), now), [Record { kind: 7, bytes }]);
    assert!(sender.acknowledged() < mark);
    input(&mut sender, &output(&mut receiver, now), now);
    assert_eq!((sender.acknowledged(), sender.timeout(), sender.queue.capacity()), (mark, None, 0));
    assert_eq!(receiver.arrived.capacity(), 0);
}

#[test]
fn records_share_a_datagram_until_it_has_been_sent() {
    let (mut sender, mut receiver, now) = ends(0);
    assert_eq!([1, 2].map(|kind| sender.push(kind, &[], LONGEST)), [1, 1]);
    let first = output(&mut sender, now);
    assert_eq!(sender.push(3, &[], LONGEST), 2);
    let records = input(&mut receiver, &[first, output(&mut sender, now)].concat(), now);
    assert!(records.iter().map(|record| record.kind).eq(1..=3));
}

#[test]
fn one_loss_halves_the_window_once_and_is_mended_without_a_timeout() {
    let (mut sender, mut receiver, now) = ends(40);
    let mut first_pass = output(&mut sender, now);
    assert_eq!(first_pass.len(), 16);
    first_pass.remove(3);
    let mut records = Vec::new();
    for datagram in first_pass.chunks(1) {
        records.extend(input(&mut receiver, datagram, now));
        input(&mut sender, &output(&mut receiver, now), now);
    }
    let mut datagrams = output(&mut sender, now);
    assert_eq!(datagrams.len(), 8);
    while !datagrams.is_empty() {
        records.extend(input(&mut receiver, &datagrams, now));
        input(&mut sender, &output(&mut receiver, now), now);
        datagrams = output(&mut sender, now);
    }
    assert!(records.iter().map(|record| record.bytes[0]).eq(0..40));
}

#[test]
fn a_peer_that_computes_gets_one_datagram_for_each_timeout_and_costs_no_window() {
    let (mut sender, mut receiver, mut now) = ends(10);
    let datagrams = output(&mut sender, now);
    let mut pauses = Vec::new();
    while !sender.is_unanswered() {
        let timeout = sender.timeout().unwrap();
        pauses.push((timeout - std::mem::replace(&mut now, timeout)).as_millis());
        sender.repeat();
        assert_eq!(output(&mut sender, now), datagrams[9..]);
    }
    assert_eq!(pauses, [4, 8, 16, 32, 64]);
    input(&mut receiver, &datagrams, now);
    input(&mut sender, &output(&mut receiver, now), now);
    assert!(sender.is_idle() && !sender.is_unanswered() && sender.window >= FIRST_WINDOW);
}

#[test]
fn a_peer_that_breaks_the_rules_gets_an_error() {
    let (mut end, _, now) = ends(1);
    let mut said = |datagram: &[u8]| end.receive(datagram, now).unwrap_err().to_string();
    assert!(said(&[0; HEAD - 1]).contains("cut short"));
    assert!(said(&[0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0]).contains("more datagrams than were sent"));
}
