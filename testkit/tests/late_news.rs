//! A port's news of an earlier call never ends a later one, in whichever order one poll brings it.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use weftline::{Address, Error, ErrorKind, PeerEvent, PeerId, Result, Worker};
use weftline_core::settings::Settings;
use weftline_core::transport::{Domain, Endpoint, LaneId, LaneInfo, Outcome, Port, Sink, Slot, Transport, Urgency};
use weftline_core::{Hint, Secret, WorkerId};

const WIRE_ID: u8 = 125;

#[derive(Clone, Copy)]
enum News {
    Opened,
    Refused,
    Lost,
    Unreachable,
}

#[derive(Default)]
struct Record {
    /// What the next poll reports.
    news: Vec<News>,
    calls: usize,
    /// The one lane, until it is closed.
    lane: Option<LaneId>,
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
        Some(&mut self.room[..len])
    }

    fn commit(&mut self, _: Slot, _: usize, _: Urgency) -> Outcome {
        Outcome::Sent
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
                    record.lane = Some(sink.opened(Slot(0), info));
                }
                News::Refused => _ = sink.frame(record.lane.unwrap(), &[20, 0, 1].map(u64::to_le_bytes).concat(), 0),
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
