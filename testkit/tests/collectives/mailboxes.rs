//! A network that delivers each frame at once, and counts the messages.
//!
//! A poll costs nothing for a lane that has no frame, so half a million connections fit in a test.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use weftline::{Address, Builder, PeerId, Result, Worker};
use weftline_core::WorkerId;
use weftline_core::settings::Settings;
use weftline_core::transport::{Domain, Endpoint, LaneId, LaneInfo, Outcome, Port, Sink, Slot, Transport, Urgency};

use crate::turns::{Task, VirtualClock};

const LONGEST_FRAME: usize = 3000;
/// No collective leaves every rank waiting for this many rounds.
const MOST_IDLE_ROUNDS: usize = 1000;

/// What one rank has sent.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// Messages, whether eager or announced by an RTS.
    pub messages: usize,
    /// The lengths of those messages.
    pub bytes: usize,
}

impl Traffic {
    /// `docs/formats.md` has the layout of a frame.
    fn count(&mut self, frame: &[u8]) {
        const EAGER: u8 = 1;
        const RTS: u8 = 2;
        const HAS_USER_DATA: u8 = 2;
        self.bytes += match frame[0] {
            EAGER => frame.len() - if frame[1] & HAS_USER_DATA == 0 { 16 } else { 24 },
            RTS => usize::from_le_bytes(*frame[16..].first_chunk().expect("an RTS has a length")),
            _ => return,
        };
        self.messages += 1;
    }
}

enum Mail {
    Connected,
    Frame(Vec<u8>),
}

struct Host {
    address: Address,
    /// Each entry has the number of the host at the other end.
    inbox: VecDeque<(usize, Mail)>,
    sent: Traffic,
}

#[derive(Default)]
struct Network {
    hosts: Vec<Host>,
    numbers: HashMap<WorkerId, usize>,
    has_delivered: bool,
}

#[derive(Clone, Default)]
pub struct Mailboxes(Arc<Mutex<Network>>);

impl Mailboxes {
    pub fn sent_by(&self, rank: usize) -> Traffic {
        self.0.lock().hosts[rank].sent
    }

    /// Runs `program` on each of `size` ranks in turns, and gives their results in the order in which they ended.
    pub fn run<R: 'static>(size: usize, program: impl Fn(&mut Worker, &[PeerId], &Self) -> R + 'static) -> Vec<R> {
        let (_clock, network) = (VirtualClock::start(), Self::default());
        // With no spin, a worker yields as soon as it has to wait.
        let builder = Builder::empty().transport(network.clone()).set("WEFTLINE_SPIN", "0");
        let context = builder.set("WEFTLINE_LINGER", "0").build().unwrap();
        let workers: Vec<_> = (0..size).map(|_| context.worker().unwrap()).collect();
        let addresses: Vec<_> = workers.iter().map(|worker| worker.address().clone()).collect();
        let (program, results) = (Rc::new(program), Rc::new(RefCell::new(Vec::new())));

        let start = |mut worker: Worker| {
            let peers: Vec<_> = addresses.iter().map(|address| worker.add_peer(address)).collect();
            let (program, results, network) = (program.clone(), results.clone(), network.clone());
            Task::new(Box::new(move || {
                let result = program(&mut worker, &peers, &network);
                results.borrow_mut().push(result);
                while results.borrow().len() < size {
                    worker.progress();
                    std::thread::yield_now();
                }
            }))
        };
        let (mut tasks, mut idle_rounds) = (Vec::from_iter(workers.into_iter().map(start)), 0);
        while !tasks.is_empty() {
            tasks.retain_mut(|task| !task.take_turn());
            idle_rounds = if std::mem::take(&mut network.0.lock().has_delivered) { 0 } else { idle_rounds + 1 };
            assert!(idle_rounds < MOST_IDLE_ROUNDS, "{} ranks hang", size - results.borrow().len());
        }
        results.take()
    }
}

impl Transport for Mailboxes {
    fn name(&self) -> &'static str {
        "mailboxes"
    }

    fn wire_id(&self) -> u8 {
        202
    }

    fn open(&self, _: &Settings) -> Result<Box<dyn Domain>> {
        Ok(Box::new(self.clone()))
    }
}

impl Domain for Mailboxes {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn port(&self, _: WorkerId) -> Result<Box<dyn Port>> {
        Ok(Box::new(Mailbox { network: self.0.clone(), host: 0, lanes: HashMap::new(), room: [0; LONGEST_FRAME] }))
    }
}

/// A worker's port. A lane's slot is the number of the host at its other end.
struct Mailbox {
    network: Arc<Mutex<Network>>,
    host: usize,
    lanes: HashMap<usize, LaneId>,
    room: [u8; LONGEST_FRAME],
}

impl Endpoint for Mailbox {
    fn reserve(&mut self, _: Slot, len: usize) -> Option<&mut [u8]> {
        Some(&mut self.room[..len])
    }

    fn commit(&mut self, Slot(peer): Slot, len: usize, _: Urgency) -> Outcome {
        let hosts = &mut self.network.lock().hosts;
        hosts[self.host].sent.count(&self.room[..len]);
        hosts[peer].inbox.push_back((self.host, Mail::Frame(self.room[..len].to_vec())));
        Outcome::Sent
    }

    fn is_settled(&mut self, _: Slot) -> bool {
        true
    }

    fn close(&mut self, Slot(peer): Slot) {
        self.lanes.remove(&peer);
    }
}

impl Port for Mailbox {
    fn hints(&self) -> Vec<Vec<u8>> {
        vec![Vec::new()]
    }

    fn start(&mut self, own: &Address) {
        let mut network = self.network.lock();
        self.host = network.hosts.len();
        network.numbers.insert(own.id(), self.host);
        network.hosts.push(Host { address: own.clone(), inbox: VecDeque::new(), sent: Traffic::default() });
    }

    fn connect(&mut self, peer: &Address, _: Instant) {
        let mut network = self.network.lock();
        let peer = network.numbers[&peer.id()];
        network.hosts[peer].inbox.push_back((self.host, Mail::Connected));
        network.hosts[self.host].inbox.push_back((peer, Mail::Connected));
    }

    fn stop_connecting(&mut self, _: WorkerId) {}

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let Some((peer, mail)) = self.network.lock().hosts[self.host].inbox.pop_front() else { return false };
        self.network.lock().has_delivered = true;
        match (mail, self.lanes.get(&peer)) {
            (Mail::Connected, None) => {
                let address = self.network.lock().hosts[peer].address.clone();
                let info = LaneInfo::new(address, 1, String::new(), LONGEST_FRAME);
                self.lanes.insert(peer, sink.opened(Slot(peer), info));
            }
            (Mail::Frame(frame), Some(&lane)) => _ = sink.frame(lane, &frame, 0),
            // Both hosts have dialled, or this one has closed the lane.
            (Mail::Connected, Some(_)) | (Mail::Frame(_), None) => {}
        }
        true
    }

    fn maintain(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
        false
    }
}
