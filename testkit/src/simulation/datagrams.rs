//! A lane whose wire loses, duplicates and reorders what it carries, under the `Sequencer` that verbs uses.

use weftline_core::datagram::Sequencer;

use super::network::World;

/// Most frames take several datagrams of this length.
const MTU: usize = 512;

/// Adds a frame, and returns its mark.
pub fn push(sequencer: &mut Sequencer, frame: &[u8]) -> u64 {
    sequencer.push(0, frame, MTU)
}

/// Puts what the sequencer has to send on its way to the `far` end of a wire. Returns whether there was anything.
pub fn transmit(sequencer: &mut Sequencer, world: &mut World, wire: usize, far: usize) -> bool {
    let now = world.instant();
    if sequencer.timeout().is_some_and(|timeout| timeout <= now) {
        sequencer.repeat();
    }
    let has_output = sequencer.has_output();
    while sequencer.has_output() {
        let mut datagram = vec![0; MTU];
        let len = sequencer.write_next(&mut datagram, now);
        datagram.truncate(len);
        let [is_lost, is_doubled, overtakes] = [(); 3].map(|()| world.random.u8(..100) < world.mishap_percent);
        world.tally.lost_datagrams += u64::from(is_lost);
        let due = world.now + world.wires[wire].latency;
        let flying = &mut world.wires[wire].ends[far].flying;
        for _ in 0..usize::from(!is_lost) + usize::from(is_doubled) {
            let place = if overtakes { world.random.usize(..=flying.len()) } else { flying.len() };
            world.tally.overtaking_datagrams += u64::from(place < flying.len());
            flying.insert(place, (flying.get(place).map_or(due, |(due, _)| *due), datagram.clone()));
        }
    }
    has_output
}

/// Takes the datagrams that have arrived at one `side` of a wire until they make up a frame.
pub fn next_frame(sequencer: &mut Sequencer, world: &mut World, wire: usize, side: usize) -> Option<Vec<u8>> {
    loop {
        if let Some(record) = sequencer.next_record() {
            return Some(record.bytes);
        }
        let datagram = world.wires[wire].ends[side].arrived.pop_front()?;
        sequencer.receive(&datagram, world.instant()).expect("both ends are ours");
    }
}
