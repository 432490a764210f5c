//! The layers that cut a lane's bytes into frames: TCP's prefixes, and the records of shared memory.

use std::sync::LazyLock;
use std::time::Instant;

use weftline::{Address, Error, ErrorKind};
use weftline_core::memory::Region;
use weftline_core::settings::Settings;
use weftline_core::transport::stream::StreamSink;
use weftline_core::transport::{
    Accessed, Domain, LaneId, LaneInfo, MAX_FRAME, Outcome, Sink, Slot, Transport, Urgency, WHOLE_FRAME,
};
use weftline_core::{Secret, WorkerId};

use super::Input;

/// Keeps the frames of one lane.
#[derive(Default)]
struct Collector {
    lane: Option<(Slot, LaneInfo)>,
    frames: Vec<Vec<u8>>,
    /// What the last frame still lacks.
    left: usize,
    landing: Vec<u8>,
    lost: Option<Error>,
}

impl Sink for Collector {
    fn opened(&mut self, slot: Slot, info: LaneInfo) -> LaneId {
        self.lane = Some((slot, info));
        LaneId(0)
    }
    fn unreachable(&mut self, _: WorkerId) {
        panic!("the two ports cannot connect");
    }
    fn frame(&mut self, _: LaneId, bytes: &[u8], rest: usize) -> bool {
        self.frames.push(bytes.into());
        self.left = rest;
        true
    }
    fn more(&mut self, _: LaneId, bytes: &[u8]) -> bool {
        self.left = self.left.saturating_sub(bytes.len());
        self.frames.last_mut().into_iter().for_each(|frame| frame.extend_from_slice(bytes));
        true
    }
    fn flushed(&mut self, _: LaneId, _: u64) {}
    unsafe fn accessed(&mut self, _: u64, _: Accessed) {}
    fn lost(&mut self, _: LaneId, cause: Error) {
        self.lost = Some(cause);
    }

    fn as_stream(&mut self) -> &mut dyn StreamSink {
        self
    }
}

impl StreamSink for Collector {
    fn landing(&mut self, _: LaneId) -> Option<Region> {
        self.landing.resize(self.left.min(10_000), 0);
        (!self.left.is_multiple_of(3)).then(|| Region::host(self.landing.as_mut_ptr(), self.landing.len()))
    }

    unsafe fn landed(&mut self, lane: LaneId, len: usize) -> bool {
        let landing = std::mem::take(&mut self.landing);
        self.more(lane, &landing[..len])
    }

    fn stalled(&mut self, _: LaneId, _: Option<String>) {}
}

static FILLER: LazyLock<Vec<u8>> = LazyLock::new(|| crate::bytes(1, 1 << 17));

/// The bits of a prefix's last byte that count padding.
const PADDING: u8 = 0x7F;

/// However a stream is cut into reads, it gives the frames that a plain reading of the whole of it gives.
pub fn prefixes(bytes: &[u8]) -> bool {
    let (mut input, mut stream) = (Input::new(bytes), Vec::new());
    let mut cuts = input.any::<[u16; 4]>().into_iter().cycle().enumerate().map(|(at, cut)| at + usize::from(cut));
    while input.is_left() && stream.len() < 100_000 {
        let (len, padding): (u16, u8) = (input.any::<u16>() >> input.below(16), input.any());
        if input.below(8) == 7 {
            stream.extend(input.bytes(10));
        } else {
            stream.extend((u32::from(len) | u32::from(padding) << 24).to_le_bytes());
            stream.extend(&FILLER[stream.len() % 1000..][..usize::from(len) + usize::from(padding & PADDING)]);
        }
    }
    let (mut rest, mut sink) = (&stream[..], Collector::default());
    let writes = std::iter::from_fn(|| rest.split_off(..(1 + cuts.next()?).min(rest.len().max(1))));
    let ending = weftline_transport_tcp::fuzzing::read(writes, &mut sink);
    let (mut rest, mut expected, mut kind) = (&stream[..], Vec::new(), ErrorKind::PeerFailed);
    while let Some((&[low, middle, high, padding], tail)) = rest.split_first_chunk() {
        let len = u32::from_le_bytes([low, middle, high, 0]) as usize;
        kind = if len > MAX_FRAME { ErrorKind::Protocol } else { kind };
        match tail.get((padding & PADDING).into()..) {
            Some(tail) if len <= MAX_FRAME && tail.len() >= len.min(WHOLE_FRAME) => rest = tail,
            _ => break,
        }
        expected.extend(rest.split_off(..len.min(rest.len())));
    }
    assert!(ending.kind() == kind && sink.frames == expected, "{ending}");
    !expected.is_empty()
}

/// The start and the length of each segment and bell that this process has mapped.
fn shared_memory() -> Vec<(usize, usize)> {
    let range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|text| usize::from_str_radix(text, 16).unwrap());
        Some((start, end - start))
    };
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.ends_with("/memfd:weftline (deleted)")).filter_map(range).collect()
}

/// Two ports trade frames while their memory is scribbled on. Without scribbles, every frame must arrive as it was
/// sent.
pub fn records(bytes: &[u8]) -> bool {
    static DOMAIN: LazyLock<Box<dyn Domain>> =
        LazyLock::new(|| weftline_transport_shm::Shm.open(&Settings::default()).unwrap());
    let (addresses, now) = ([(); 2].map(|()| Address::new(Secret::generate().unwrap(), &[])), Instant::now());
    let mut ends = addresses.each_ref().map(|address| (DOMAIN.port(address.id()).unwrap(), Collector::default()));
    ends.iter_mut().zip(&addresses).for_each(|((port, _), address)| port.start(address));
    ends[0].0.connect(&addresses[1], now);
    while ends.iter().any(|(_, sink)| sink.lane.is_none()) {
        ends.iter_mut().for_each(|(port, sink)| _ = port.maintain(now, sink));
    }
    let (mut input, memory, mut sent, mut scribbled) = (Input::new(bytes), shared_memory(), [vec![], vec![]], false);
    for step in 0..200 {
        let (side, len) = (input.below(2), usize::from(input.any::<u16>()) >> input.below(16));
        let (port, sink) = &mut ends[side];
        let Some((slot, info)) = sink.lane.clone().filter(|_| sink.lost.is_none() && input.is_left()) else { break };
        let frame = &FILLER[step..][..len];
        match input.below(8) {
            0..3 if len >= info.lend_from => {
                let body = Region::host(frame[8..].as_ptr().cast_mut(), len - 8);
                // SAFETY: the filler lives for ever and never changes.
                sent[1 - side]
                    .extend((unsafe { port.lend(slot, &frame[..8], body) } != Outcome::Full).then_some(frame));
            }
            0..3 => {
                if port.reserve(slot, len).map(|room| room.copy_from_slice(frame)).is_some() {
                    port.commit(slot, len, Urgency::Now);
                    sent[1 - side].push(frame);
                }
            }
            3 => _ = port.poll(sink),
            4 => {
                if let Some(ring) = port.as_ring()
                    && let Some(frame) = ring.peek(slot, input.any()).map(<[u8]>::to_vec)
                {
                    ring.skip(slot, frame.len());
                    sink.frames.push(frame);
                }
            }
            5 => _ = (port.arm(now), port.maintain(now + std::time::Duration::from_secs(step as u64), sink)),
            _ => {
                // Heads and headers start lines, and each ring's first records lie near a multiple of 64 KiB.
                let ((start, size), flips) = (input.one_of(&memory), input.any::<u64>() >> input.below(64));
                let word = (start + (len * 64 + (input.below(2) << 16)) % size) as *mut u64;
                // SAFETY: it is aligned, lies in a mapping of the two ports, and nothing borrows it between calls.
                unsafe { word.write_volatile(word.read_volatile() ^ flips) };
                scribbled = true;
            }
        }
    }
    for _ in 0..100 {
        ends.iter_mut().filter(|(_, sink)| sink.lost.is_none()).for_each(|(port, sink)| _ = port.poll(sink));
    }
    for ((_, sink), sent) in ends.iter().zip(&sent) {
        assert!(sink.lost.as_ref().is_none_or(|error| scribbled && error.kind() == ErrorKind::Protocol));
        assert!(scribbled || sink.frames == *sent);
    }
    scribbled && ends.iter().any(|(_, sink)| !sink.frames.is_empty())
}
