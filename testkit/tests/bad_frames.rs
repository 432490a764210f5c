//! A peer that knows the address and then breaks the protocol fails alone, with the cause named.

use std::time::Instant;

use proptest::prelude::*;
use weftline::{Address, Error, ErrorKind, Pattern, PeerEvent, PeerId, Tag, Worker};
use weftline_core::memory::Region;
use weftline_core::transport::stream::StreamSink;
use weftline_core::transport::{Domain, LaneId, LaneInfo, Port, Sink, Slot, Urgency};
use weftline_core::{Hint, Secret, WorkerId};
use weftline_testkit::sim::Network;

/// Ignores all that the victim says.
struct Deaf;

impl Sink for Deaf {
    fn opened(&mut self, _: Slot, _: LaneInfo) -> LaneId {
        LaneId(0)
    }
    fn unreachable(&mut self, _: WorkerId) {}
    fn frame(&mut self, _: LaneId, _: &[u8], _: usize) -> bool {
        true
    }
    fn more(&mut self, _: LaneId, _: &[u8]) -> bool {
        true
    }
    fn flushed(&mut self, _: LaneId, _: u64) {}
    unsafe fn accessed(&mut self, _: u64, _: weftline_core::transport::Accessed) {}
    fn lost(&mut self, _: LaneId, _: Error) {}

    fn as_stream(&mut self) -> &mut dyn StreamSink {
        self
    }
}

impl StreamSink for Deaf {
    fn landing(&mut self, _: LaneId) -> Option<Region> {
        None
    }

    unsafe fn landed(&mut self, _: LaneId, _: usize) -> bool {
        true
    }

    fn stalled(&mut self, _: LaneId, _: Option<String>) {}
}

struct Scene {
    victim: Worker,
    honest: Worker,
    rogue: Box<dyn Port>,
    rogue_id: PeerId,
}

impl Scene {
    fn new() -> Self {
        let network = Network::new(1, 7);
        let [mut victim, honest] =
            [(); 2].map(|()| network.host().builder().set("WEFTLINE_LINGER", "0").build().unwrap().worker().unwrap());
        let address = Address::new(Secret::generate().unwrap(), &[Hint { transport: 127, bytes: Vec::new() }]);
        let mut rogue = network.host().port(address.id()).unwrap();
        rogue.start(&address);
        rogue.connect(victim.address(), Instant::now());
        victim.progress();
        rogue.poll(&mut Deaf);
        Self { rogue_id: victim.add_peer(&address), victim, honest, rogue }
    }

    /// Sends the frames, and returns what the victim made of them.
    fn send(&mut self, frames: &[Vec<u8>]) -> Option<Error> {
        for frame in frames {
            if let Some(room) = (0..50)
                .any(|_| self.rogue.reserve(Slot(0), frame.len()).map(|room| room.copy_from_slice(frame)).is_some())
                .then_some(frame.len())
            {
                self.rogue.commit(Slot(0), room, Urgency::Now);
            }
            self.rogue.poll(&mut Deaf);
            while self.victim.progress() {}
        }
        std::iter::from_fn(|| self.victim.next_event()).find_map(|event| match event {
            PeerEvent::Failed(peer, error) if peer == self.rogue_id => Some(error),
            _ => None,
        })
    }

    fn check_that_others_are_untouched(&mut self) {
        let (to_victim, to_honest) =
            (self.honest.add_peer(self.victim.address()), self.victim.add_peer(self.honest.address()));
        self.honest.send_owned(to_victim, Tag(77), vec![5; 50_000], 0);
        let request = self.victim.recv_owned(Pattern::tagged(Tag(77)).source(to_honest), vec![0; 50_000], 0);
        let mut poll = || (self.honest.progress(), self.victim.wait_timeout(request, Default::default()).unwrap()).1;
        assert_eq!(std::iter::repeat_with(&mut poll).flatten().next().unwrap().into_vec(), Some(vec![5; 50_000]));
    }
}

fn frame(kind: u64, flags: u64, sequence: u64, words: &[u64], payload: usize) -> Vec<u8> {
    let words = [kind | flags << 8 | sequence << 32].into_iter().chain(words.iter().copied());
    words.flat_map(u64::to_le_bytes).chain(vec![0; payload]).collect()
}

#[test]
fn each_kind_of_malformed_frame_is_named() {
    let overdraft = (0..100).map(|sequence| frame(1, 0, sequence, &[1], 2000)).collect();
    let in_pieces = || frame(2, 64, 0, &[1, 1 << 30, 1], 0);
    let too_many_keys =
        [in_pieces()].into_iter().chain((1..20).map(|sequence| frame(27, 0, sequence, &[1, 9], 9))).collect();
    for (frames, cause) in [
        (vec![vec![1, 0, 0]], "shorter than its head"),
        (vec![frame(2, 0, 0, &[1], 0)], "shorter than its head"),
        (vec![frame(99, 0, 0, &[], 0)], "unknown kind 99"),
        (vec![frame(1, 0x100, 0, &[1], 0)], "unknown flags"),
        (vec![frame(1, 0, 5, &[1], 0)], "frame 5 where 0 was due"),
        (vec![frame(10, 0, 0, &[], 3)], "stray bytes"),
        (vec![frame(2, 8, 0, &[1, 9, 1], 4)], "wrong length"),
        (vec![frame(2, 0, 0, &[1, u64::MAX, 1], 0)], "more bytes than memory"),
        (vec![frame(3, 0, 0, &[1, 2, 3], 0)], "answers no RTS"),
        (vec![frame(11, 0, 0, &[1, u64::MAX], 8)], "chunk outside"),
        (vec![frame(12, 0, 3, &[1], 0)], "more than was sent"),
        (vec![frame(23, 0, 0, &[1 << 20], 0)], "more credit than it had"),
        (vec![frame(1, 16, 0, &[9 << 32], 8)], "shorter than its header"),
        (vec![in_pieces(), frame(27, 0, 1, &[1, 0], 9)], "a key for no bytes"),
        (vec![in_pieces(), frame(27, 0, 1, &[1, 9], 300)], "a key of more than"),
        (too_many_keys, "keys for one message"),
        (overdraft, "beyond its credit"),
    ] {
        let mut scene = Scene::new();
        let waiting = scene.victim.recv_owned(Pattern::tagged(Tag(9)).source(scene.rogue_id), vec![0], 0);
        let error = scene.send(&frames).unwrap();
        assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(cause), "{error}");
        assert_eq!(scene.victim.wait(waiting).unwrap().result().unwrap_err().kind(), ErrorKind::Protocol);
        scene.check_that_others_are_untouched();
    }
}

proptest! {
    /// The frames are in sequence, and their words can name the victim's real operations.
    #[test]
    fn no_run_of_frames_harms_the_victim(
        frames in prop::collection::vec((1..28u64, 0..128u64, [0..8usize, 0..8, 0..8, 0..8, 0..8], 0..7usize, 0..3usize), 1..8),
    ) {
        let mut scene = Scene::new();
        let generation = scene.victim.address().id().bits() as u64 & 0xFFFF_FFFF;
        let values = [0, 1, 64, 100_000, u64::MAX, generation << 32, generation << 32 | 1, generation << 32 | 2];
        scene.victim.send_owned(scene.rogue_id, Tag(1), vec![1; 100_000], 0);
        scene.victim.recv_owned(Pattern::any_tag().source(scene.rogue_id), vec![0; 64], 0);
        let offer = frame(2, 0, 0, &[1, 100_000, 1], 0);
        let random = frames.iter().zip(1..).map(|(&(kind, flags, words, count, payload), sequence)| {
            frame(kind, flags, sequence, &words.map(|word| values[word])[..count.min(5)], [0, 64, 1500][payload])
        });
        let error = scene.send(&[offer].into_iter().chain(random).collect::<Vec<_>>());
        // A hello or a refusal may rightly end the connection.
        let greets = frames.iter().any(|frame| matches!(frame.0, 19 | 20));
        prop_assert!(greets || error.is_none_or(|error| error.kind() == ErrorKind::Protocol));
        scene.check_that_others_are_untouched();
    }
}
