//! A real worker with operations of each kind under way, and a peer whose lanes carry any frames.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use weftline::{
    Access, Address, Atomic, Context, Error, ErrorKind, HandlerId, Pattern, RemoteKey, Result, SendOptions, Tag,
};
use weftline_core::memory::{AdapterMemory, MemoryDomain, Region, Registration};
use weftline_core::settings::Settings;
use weftline_core::transport::{
    Domain, Endpoint, LaneId, LaneInfo, Outcome, Port, Sink, Slot, Transport, Urgency, WHOLE_FRAME,
};
use weftline_core::{Hint, Secret, WorkerId};

use super::Input;

const MAX_RESERVE: usize = 3000;
const GUARD: u8 = 0xEE;

enum Event {
    Open(Box<LaneInfo>),
    /// A frame, and whether it comes in two pieces.
    Frame(Vec<u8>, bool),
    Stall,
    Lose(ErrorKind),
}

#[derive(Default)]
struct Script {
    /// Each names its lane by slot.
    events: VecDeque<(usize, Event)>,
    /// The words in the heads of the worker's frames, among them the ids of its operations.
    words: Vec<u64>,
}

/// A transport that does what its script says.
#[derive(Clone, Default)]
pub struct Mock {
    script: Arc<Mutex<Script>>,
    lanes: [Option<LaneId>; 2],
    /// Whether each slot has been opened and not closed.
    taken: [bool; 2],
    calls: Vec<WorkerId>,
    room: Vec<u8>,
}

impl Mock {
    pub const WIRE_ID: u8 = 126;

    pub fn context(&self) -> Context {
        weftline::Builder::empty().transport(self.clone()).set("WEFTLINE_LINGER", "0").build().unwrap()
    }
}

impl Transport for Mock {
    fn name(&self) -> &'static str {
        "mock"
    }
    fn wire_id(&self) -> u8 {
        Self::WIRE_ID
    }
    fn open(&self, _: &Settings) -> Result<Box<dyn Domain>> {
        Ok(Box::new(self.clone()))
    }
}

impl Domain for Mock {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }
    fn memory(&self) -> Option<&dyn MemoryDomain> {
        Some(self)
    }
    fn port(&self, _: WorkerId) -> Result<Box<dyn Port>> {
        Ok(Box::new(self.clone()))
    }
}

impl MemoryDomain for Mock {
    unsafe fn register(&self, _: Region, _: Access) -> Result<Box<dyn Registration>> {
        Err(Error::new(ErrorKind::Unavailable, "it only imports"))
    }
    fn as_adapter(&self) -> Option<&dyn AdapterMemory> {
        Some(self)
    }
}

impl AdapterMemory for Mock {
    fn invalidate(&self, _: usize, _: usize) {}
    fn export(&self, _: &dyn Registration) -> Result<Vec<u8>> {
        Err(Error::new(ErrorKind::Unavailable, "it only imports"))
    }
    fn import(&self, _: &[u8]) -> Result<Box<dyn Registration>> {
        Ok(Box::new(self.clone()))
    }
}

impl Registration for Mock {
    fn key(&self) -> &[u8] {
        b"key"
    }
}

impl Endpoint for Mock {
    fn reserve(&mut self, Slot(slot): Slot, len: usize) -> Option<&mut [u8]> {
        assert!(self.taken[slot] && len <= MAX_RESERVE);
        self.room.resize(len, 0);
        Some(&mut self.room)
    }

    fn commit(&mut self, _: Slot, len: usize, _: Urgency) -> Outcome {
        let words = &mut self.script.lock().words;
        for word in self.room[..len].as_chunks().0.iter().take(3).skip(1).map(|word| u64::from_le_bytes(*word)) {
            words.extend((words.len() < 40 && !words.contains(&word)).then_some(word));
        }
        Outcome::Sent
    }

    fn is_settled(&mut self, _: Slot) -> bool {
        true
    }

    fn close(&mut self, Slot(slot): Slot) {
        assert!(std::mem::take(&mut self.taken[slot]));
        self.lanes[slot] = None;
    }
}

impl Port for Mock {
    fn hints(&self) -> Vec<Vec<u8>> {
        vec![Vec::new()]
    }
    fn start(&mut self, _: &Address) {}
    fn connect(&mut self, peer: &Address, _: Instant) {
        self.calls.push(peer.id());
    }
    fn stop_connecting(&mut self, _: WorkerId) {
        self.calls.clear();
    }
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let Some((slot, event)) = self.script.lock().events.pop_front() else {
            return self.calls.pop().filter(|_| self.lanes == [None; 2]).map(|peer| sink.unreachable(peer)).is_some();
        };
        match (event, self.lanes[slot]) {
            (Event::Open(info), _) if !self.taken[slot] => {
                (self.lanes[slot], self.taken[slot]) = (Some(sink.opened(Slot(slot), *info)), true);
            }
            (Event::Frame(frame, cut), Some(lane)) => {
                let (first, rest) = frame.split_at(if cut { WHOLE_FRAME.min(frame.len()) } else { frame.len() });
                sink.frame(lane, first, rest.len());
                match (!rest.is_empty()).then(|| sink.as_stream().landing(lane).filter(|room| room.len == rest.len())) {
                    // SAFETY: the sink vouches for its landing, which is then written as `landed` says.
                    Some(Some(room)) => unsafe {
                        room.start.copy_from_nonoverlapping(rest.as_ptr(), room.len);
                        sink.as_stream().landed(lane, room.len);
                    },
                    Some(None) => _ = sink.more(lane, rest),
                    None => {}
                }
            }
            (Event::Stall, Some(lane)) => sink.as_stream().stalled(lane, Some("on purpose".into())),
            (Event::Lose(kind), Some(lane)) => {
                self.lanes[slot] = None;
                sink.lost(lane, Error::new(kind, "on purpose"));
            }
            _ => {}
        }
        true
    }
    fn maintain(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
        false
    }
}

/// A frame that mostly has the length and the number that its kind needs, so that it reaches its handler.
fn frame(input: &mut Input<'_>, sequence: &mut u32, words: &[u64]) -> Vec<u8> {
    const WORDS: [usize; 28] = [0, 1, 3, 3, 4, 1, 1, 1, 1, 1, 0, 2, 1, 5, 4, 6, 1, 3, 1, 3, 2, 2, 0, 1, 1, 1, 2, 1];
    let (kind, flags) = (input.below(WORDS.len()), input.any::<u8>() >> input.one_of(&[7, 3, 2, 0]));
    let (count, odd) = (WORDS[kind] + usize::from(flags & 2 != 0), input.below(16));
    let number = if odd == 15 { input.any() } else { *sequence };
    *sequence += u32::from(!matches!(kind, 11 | 12 | 19..=21));
    let mut frame = [[kind as u8, flags, 0, 0], number.to_le_bytes()].concat();
    for _ in 0..if odd == 14 { input.below(8) } else { count } {
        let word = match input.below(4) {
            0 => input.one_of(&[0, 1, 8, 64, 1500, 5000, u64::MAX, 1 << 62, 1 | 9 << 32]),
            1 => input.any(),
            _ => input.one_of(words),
        };
        frame.extend(word.to_le_bytes());
    }
    let payload = if odd == 13 || matches!(kind, 1 | 2 | 11 | 13 | 16 | 21 | 25) {
        input.one_of(&[0, 8, 64, 1500, 5000])
    } else {
        0
    };
    frame.resize((frame.len() + payload).saturating_sub(usize::from(odd == 12)), 7);
    frame
}

pub fn frames(bytes: &[u8]) -> bool {
    let (mut input, mock, mut exposed) = (Input::new(bytes), Mock::default(), [GUARD; 5200]);
    let (context, mut targets) = (mock.context(), Vec::new());
    // SAFETY: it outlives the registration, and is only read afterwards.
    let memory = unsafe { context.register_numbered(exposed[100..].as_mut_ptr(), 5000, Access::ALL, 1) }.unwrap();
    let mut worker = context.worker().unwrap();
    let address = Address::new(Secret::from_key(b"fuzz"), &[Hint { transport: Mock::WIRE_ID, bytes: Vec::new() }]);
    let (peer, key, siblings) = (worker.add_peer(&address), RemoteKey::numbered(1), input.any());
    worker.set_handler(HandlerId(1), |mut message| _ = message.reply(Tag(1), message.header().to_vec()));
    let open = |slot| {
        let mut info = LaneInfo::new(address.clone(), slot as u64, String::new(), MAX_RESERVE);
        info.has_siblings = siblings;
        (slot, Event::Open(Box::new(info)))
    };
    mock.script.lock().words.push(1);
    let (mut event, mut sequence, mut requests) = (Some(open(0)), 0, Vec::new());
    for _ in 0..100 {
        mock.script.lock().events.extend(event.take());
        (0..3).for_each(|_| _ = worker.progress());
        if !input.is_left() {
            break;
        }
        let (slot, len) = (usize::from(input.below(4) == 3), input.one_of(&[0, 8, 64, 1500, 5000]));
        let pattern = Pattern::any_tag().source(peer);
        match input.below(24) {
            0 => requests.push(worker.send_owned(peer, Tag(1), vec![1; len], 0)),
            1 => requests.push(worker.send_owned(peer, SendOptions::tagged(Tag(1)).synchronous(), vec![1; len], 0)),
            2 => requests.push(worker.put_owned(peer, key.at(0), vec![1; len], 0)),
            3 => requests.push(worker.get_owned(peer, key.at(0), vec![0; len], 0)),
            4 => requests.push(worker.post_atomic(peer, key.at(0), Atomic::add(1u64), 0)),
            5..9 => {
                let mut target = vec![GUARD; len + 5000];
                // SAFETY: it is kept, and left alone, until its operation has ended.
                let posted = unsafe { worker.post_recv(pattern, &mut target[..len], 0) };
                requests.extend(if let Ok(weftline::Posted::Pending(request)) = posted { Some(request) } else { None });
                targets.push((target, len));
            }
            9 => _ = requests.last().map(|&request| worker.cancel(request)),
            10 => event = Some(open(slot)),
            11 => {
                let lose = Event::Lose(input.one_of(&[ErrorKind::PeerFailed, ErrorKind::Unreachable]));
                event = Some((slot, if input.any() { Event::Stall } else { lose }));
            }
            _ => {
                let frame = frame(&mut input, &mut sequence, &mock.script.lock().words);
                event = Some((slot, Event::Frame(frame, input.any())));
            }
        }
    }
    worker.endpoint(peer).unwrap().abort();
    let ended = |request| worker.wait_timeout(request, Default::default()).unwrap().expect("an operation hangs");
    let succeeded = requests.into_iter().map(ended).filter(|completion| completion.result().is_ok()).count();
    let (own, mut room) = (worker.address().clone(), [0]);
    let own = worker.add_peer(&own);
    worker.send(own, Tag(5), &[5]).and_then(|()| worker.recv(Pattern::any_tag().source(own), &mut room)).unwrap();
    drop((worker, memory));
    let mut guards = targets.iter().map(|(target, len)| &target[*len..]).chain([&exposed[..100], &exposed[5100..]]);
    assert!(room == [5] && guards.all(|guard| guard == &[GUARD; 5000][..guard.len()]));
    succeeded > 0
}
