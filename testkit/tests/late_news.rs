//! A port's news has the same effect in whichever order it comes: news of an earlier call never ends a later one, and
//! the loss of a lane never fails a send that has arrived.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use weftline::{Address, Error, ErrorKind, PeerEvent, PeerId, Result, Tag, Worker};
use weftline_core::memory::Region;
use weftline_core::settings::Settings;
use weftline_core::transport::{Domain, Endpoint, LaneId, LaneInfo, Outcome, Port, Sink, Slot, Transport, Urgency};
use weftline_core::{Hint, Secret, WorkerId};

const WIRE_ID: u8 = 125;
/// A message of this length is too long for the room of the lane, and is lent.
const LENT: usize = 4000;

// Kinds and flags of frames, from docs/formats.md.
const EAGER: u64 = 1;
const GOODBYE: u64 = 10;
const ACK: u64 = 12;
const REFUSED: u64 = 20;
const AWAITED: u64 = (1 | 32) << 8;

#[derive(Clone, Copy)]
enum News {
    Opened,
    Refused,
    /// The peer has received the first frame.
    Acknowledged,
    /// The peer's first message, whose lent send waits for our acknowledgement.
    Awaited,
    /// The peer's second frame.
    Goodbye,
    Lost,
    /// The lane is lost because the peer's process has ended.
    Died,
    Unreachable,
}

#[derive(Default)]
struct Record {
    /// What the next poll reports.
    news: Vec<News>,
    calls: usize,
    /// The one lane, until it is closed.
    lane: Option<LaneId>,
    /// Whether the next frame finds no room.
    is_full_once: bool,
    /// Whether copied frames are never reported as flushed, as on a datagram lane whose acknowledgements are lost.
    stages: bool,
    /// The kind of each frame that was copied into the lane.
    sent: Vec<u64>,
}

/// A transport to one peer, which reports what the test tells it to.
#[derive(Clone)]
struct Puppet {
    record: Arc<Mutex<Record>>,
    peer: Address,
    room: Vec<u8>,
}

impl Transport for Puppet {
    fn name(&self) -> &'static str {
        "puppet"
    }
    fn wire_id(&self) -> u8 {
        WIRE_ID
    }
    fn open(&self, _: &Settings) -> Result<Box<dyn Domain>> {
        Ok(Box::new(self.clone()))
    }
}

impl Domain for Puppet {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }
    fn port(&self, _: WorkerId) -> Result<Box<dyn Port>> {
        Ok(Box::new(self.clone()))
    }
}

impl Endpoint for Puppet {
    fn reserve(&mut self, _: Slot, len: usize) -> Option<&mut [u8]> {
        let is_full = std::mem::take(&mut self.record.lock().is_full_once);
        (!is_full).then(|| &mut self.room[..len])
    }

    fn commit(&mut self, _: Slot, _: usize, _: Urgency) -> Outcome {
        let mut record = self.record.lock();
        record.sent.push(self.room[0].into());
        if record.stages { Outcome::Staged(1) } else { Outcome::Sent }
    }

    /// The body is never reported as flushed, as when the device's completion comes late.
    unsafe fn lend(&mut self, _: Slot, _: &[u8], _: Region) -> Outcome {
        Outcome::Staged(1)
    }

    fn is_settled(&mut self, _: Slot) -> bool {
        true
    }

    fn close(&mut self, _: Slot) {
        self.record.lock().lane = None;
    }
}

impl Port for Puppet {
    fn hints(&self) -> Vec<Vec<u8>> {
        vec![Vec::new()]
    }
    fn start(&mut self, _: &Address) {}
    fn connect(&mut self, _: &Address, _: Instant) {
        self.record.lock().calls += 1;
    }
    fn stop_connecting(&mut self, _: WorkerId) {}
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut record = self.record.lock();
        let moved = !record.news.is_empty();
        for news in std::mem::take(&mut record.news) {
            match news {
                News::Opened => {
                    let mut info = LaneInfo::new(self.peer.clone(), 1, "string".into(), self.room.len());
                    info.has_siblings = true;
                    (info.lend_from, info.eager_limit) = (self.room.len(), LENT);
                    record.lane = Some(sink.opened(Slot(0), info));
                }
                News::Refused => {
                    _ = sink.frame(record.lane.unwrap(), &[REFUSED, 0, 1].map(u64::to_le_bytes).concat(), 0)
                }
                News::Acknowledged => {
                    sink.frame(record.lane.unwrap(), &[ACK | 1 << 32, 0].map(u64::to_le_bytes).concat(), 0);
                }
                News::Awaited => {
                    sink.frame(record.lane.unwrap(), &[EAGER | AWAITED, 0].map(u64::to_le_bytes).concat(), 0);
                }
                News::Goodbye => _ = sink.frame(record.lane.unwrap(), &(GOODBYE | 1 << 32).to_le_bytes(), 0),
                News::Died => sink.lost(record.lane.unwrap(), Error::new(ErrorKind::PeerFailed, "it exited")),
                News::Lost => sink.lost(record.lane.unwrap(), Error::new(ErrorKind::Unreachable, "it snapped")),
                News::Unreachable => sink.unreachable(self.peer.id()),
            }
        }
        moved
    }
    fn maintain(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
        false
    }
}

struct Scene {
    worker: Worker,
    peer: PeerId,
    record: Arc<Mutex<Record>>,
    /// The clock stands still, so that no lost rail is called back.
    now: Instant,
}

impl Scene {
    fn connected() -> Self {
        let address = Address::new(Secret::generate().unwrap(), &[Hint { transport: WIRE_ID, bytes: Vec::new() }]);
        let record = Arc::<Mutex<Record>>::default();
        let puppet = Puppet { record: record.clone(), peer: address.clone(), room: vec![0; 3000] };
        let context = weftline::Builder::empty().transport(puppet).set("WEFTLINE_LINGER", "0").build().unwrap();
        let mut worker = context.worker().unwrap();
        let mut scene = Self { peer: worker.add_peer(&address), worker, record, now: Instant::now() };
        assert_eq!(scene.hear(&[News::Opened]), (0, None));
        scene
    }

    /// The second connection's lane has opened, and waits for a hello.
    fn calling_again() -> Self {
        let mut scene = Self::connected();
        scene.worker.endpoint(scene.peer).unwrap().abort();
        scene.worker.endpoint(scene.peer).unwrap().start_connect();
        assert_eq!(scene.hear(&[]), (1, None));
        assert_eq!(scene.hear(&[News::Opened]), (0, None));
        scene
    }

    /// Reports all this in one poll. Returns the calls since the last one, and how the peer failed if it did.
    fn hear(&mut self, news: &[News]) -> (usize, Option<ErrorKind>) {
        self.record.lock().news = news.into();
        weftline_protocol::simulation::progress_at(&mut self.worker, self.now);
        let failure = std::iter::from_fn(|| self.worker.next_event()).find_map(|event| match event {
            PeerEvent::Failed(_, error) => Some(error.kind()),
            _ => None,
        });
        (std::mem::take(&mut self.record.lock().calls), failure)
    }
}

const BOTH_ORDERS: [[News; 2]; 2] = [[News::Lost, News::Unreachable], [News::Unreachable, News::Lost]];

#[test]
fn a_call_that_replaces_a_lost_one_waits_for_its_own_answer() {
    for news in BOTH_ORDERS {
        let mut scene = Scene::calling_again();
        assert_eq!(scene.hear(&news), (1, None));
        assert_eq!(scene.hear(&[News::Unreachable]), (0, Some(ErrorKind::Unreachable)));
    }
}

#[test]
fn a_search_waits_for_the_answer_to_its_own_call() {
    for news in BOTH_ORDERS {
        let mut scene = Scene::connected();
        assert_eq!(scene.hear(&news), (1, None));
        assert_eq!(scene.hear(&[News::Unreachable]), (0, Some(ErrorKind::PeerFailed)));
    }
}

#[test]
fn a_caller_closes_a_refused_lane_so_that_its_next_call_cannot_take_it_for_a_way_in() {
    let mut scene = Scene::calling_again();
    assert_eq!(scene.hear(&[News::Refused]), (0, Some(ErrorKind::Refused)));
    assert!(scene.record.lock().lane.is_none());
}

#[test]
fn an_unflushed_send_fails_with_its_peer_only_if_the_peer_has_not_acknowledged_it() {
    for len in [LENT, 8] {
        let mut scene = Scene::connected();
        scene.record.lock().stages = true;
        for _ in 0..2 {
            scene.worker.send_owned(scene.peer, Tag(1), vec![7u8; len], 0);
        }
        assert_eq!(scene.hear(&[News::Acknowledged]), (0, None));
        assert!(scene.worker.next_completion().is_none(), "the lane still has both frames");
        assert_eq!(scene.hear(&[News::Died]), (0, Some(ErrorKind::PeerFailed)));
        let completions = std::iter::from_fn(|| scene.worker.next_completion());
        let failures: Vec<_> = completions.map(|sent| sent.result().err().map(|error| error.kind())).collect();
        assert_eq!(failures, [None, Some(ErrorKind::PeerFailed)], "with {len} bytes");
    }
}

#[test]
fn a_goodbye_does_not_overtake_an_acknowledgement_that_has_found_no_room() {
    let mut scene = Scene::connected();
    scene.record.lock().sent.clear();
    scene.record.lock().is_full_once = true;
    assert_eq!(scene.hear(&[News::Awaited, News::Goodbye]), (0, None));
    scene.hear(&[]);
    assert_eq!(scene.record.lock().sent, [ACK, GOODBYE, GOODBYE]);
}
