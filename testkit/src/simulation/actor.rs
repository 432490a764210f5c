//! A program on one worker: it does random things, and tells the model what it did and what it saw.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use fastrand::Rng;
use parking_lot::Mutex;
use weftline::{
    Access, Address, Atomic, HandlerId, Memory, Pattern, PeerEvent, PeerId, RemoteKey, Request, SendOptions, Tag,
    Worker,
};
use weftline_protocol::simulation::progress_at;

use super::model::{Deed, Model, SLOT, SLOTS, TAGS, contents};
use super::network::World;
use super::port::open_worker;

const HANDLER: HandlerId = HandlerId(1);
/// On both sides of each switch between protocols.
const SIZES: [usize; 10] = [0, 8, 8, 100, 100, 1100, 2500, 7000, 19_000, 45_000];
/// Marks the context of a receive that a handler has made. The rest is the number of its send.
const BY_HANDLER: u64 = 1 << 63;

pub struct Actor {
    host: usize,
    worker: Worker,
    /// A counter, constant bytes for gets, and a slot for each put.
    memory: Memory,
    peers: Vec<(Address, PeerId, RemoteKey)>,
    requests: Vec<Request>,
    /// The sends whose handler has run.
    handled: mpsc::Receiver<u64>,
    alive: bool,
}

impl Actor {
    pub fn new(host: usize, world: &Arc<Mutex<World>>, random: &mut Rng) -> Self {
        let budget = [0, 256 << 10, 32 << 20][random.usize(..3)];
        let mut worker = open_worker(world, host, budget, random);
        let memory = worker.context().allocate(SLOT * (2 + SLOTS), Access::ALL).unwrap();
        memory.write(SLOT, contents(host as u64, SLOT)).unwrap();
        let (report, handled) = mpsc::channel();
        worker.set_handler(HANDLER, move |message| {
            let (send, len) = (message.user_data().unwrap(), message.payload_len());
            assert_eq!(message.header(), send.to_le_bytes());
            report.send(send).unwrap();
            message.receive_into(Vec::with_capacity(len), send | BY_HANDLER);
        });
        Self { host, worker, memory, peers: Vec::new(), requests: Vec::new(), handled, alive: true }
    }

    /// Its address and its key.
    pub fn card(&self) -> (Address, Vec<u8>) {
        (self.worker.address().clone(), self.memory.pack_key())
    }

    pub fn meet(&mut self, cards: &[(Address, Vec<u8>)]) {
        for (address, key) in cards {
            let key = self.worker.context().unpack_key(key).unwrap();
            self.peers.push((address.clone(), self.worker.add_peer(address), key));
        }
    }

    pub fn operate(&mut self, other: usize, random: &mut Rng, model: &mut Model) {
        let (host, (_, peer, key), len) = (self.host, &self.peers[other], SIZES[random.usize(..SIZES.len())]);
        let (peer, worker) = (*peer, &mut self.worker);
        let request = match random.u8(..64) {
            _ if !self.alive => return,
            0..32 => return self.send(other, len, random, model),
            // More than the first credit covers.
            32 => return (0..115).for_each(|_| self.send(other, 1100, &mut Rng::with_seed(0), model)),
            33..52 => {
                let (source, tag) = (random.bool().then_some(other), random.bool().then(|| random.u64(..TAGS)));
                let pattern = tag.map_or(Pattern::any_tag(), |tag| Pattern::tagged(Tag(tag)));
                let room = if random.u8(..8) == 0 { len } else { SIZES[SIZES.len() - 1] };
                let number = model.begin(host, Deed::Receive { source, tag, room });
                worker.recv_owned(source.map_or(pattern, |_| pattern.source(peer)), Vec::with_capacity(room), number)
            }
            52..56 => {
                worker.post_atomic(peer, key.at(0), Atomic::add(1u64), model.begin(host, Deed::Add { to: other }))
            }
            56..58 => worker.get_owned(peer, key.at(SLOT), vec![0; SLOT], model.begin(host, Deed::Get { from: other })),
            58..62 => {
                let Some(slot) = model.free_slot(other) else { return };
                let number = model.begin(host, Deed::Put { to: other, slot });
                worker.put_owned(peer, key.at(SLOT * (2 + slot)), contents(number, SLOT).to_vec(), number)
            }
            _ => {
                let Some(number) = random.choice(0..self.requests.len()) else { return };
                worker.cancel(self.requests[number]);
                return;
            }
        };
        self.requests.push(request);
    }

    /// Sends a message of any size.
    pub fn send_any(&mut self, to: usize, random: &mut Rng, model: &mut Model) {
        if self.alive {
            self.send(to, SIZES[random.usize(..SIZES.len())], random, model);
        }
    }

    fn send(&mut self, to: usize, len: usize, random: &mut Rng, model: &mut Model) {
        let (manner, tag) = (random.u8(..8), random.u64(..TAGS));
        let tag = Some(tag).filter(|_| manner != 0);
        let number = model.begin(self.host, Deed::Send { to, tag, len });
        let header = number.to_le_bytes();
        let options = tag.map_or(SendOptions::active(HANDLER, &header), |tag| Tag(tag).into()).user_data(number);
        let options = match manner {
            1 => options.synchronous(),
            2 => options.delivered(),
            _ => options,
        };
        self.requests.push(self.worker.send_owned(self.peers[to].1, options, contents(number, len).to_vec(), number));
    }

    /// Closes, aborts, forgets or connects again.
    pub fn disturb(&mut self, other: usize, random: &mut Rng, model: &mut Model) {
        if !self.alive {
            return;
        }
        // The ids in what is ready would lose their meaning.
        self.observe(model);
        let (mut endpoint, choice) = (self.worker.endpoint(self.peers[other].1).unwrap(), random.usize(..8));
        let name = ["aborts", "forgets", "closes", "closes", "connects"][choice.min(4)];
        model.trace(format_args!("{} {name} {other}", self.host));
        match choice {
            0 => endpoint.abort(),
            1 => endpoint.forget(),
            2 | 3 => endpoint.start_close(),
            _ => endpoint.start_connect(),
        }
        if choice < 2 {
            model.note_rupture(self.host, other);
        }
        self.observe(model);
        self.peers[other].1 = self.worker.add_peer(&self.peers[other].0);
    }

    pub fn die(&mut self, model: &mut Model) {
        self.observe(model);
        self.alive = false;
        model.note_death(self.host);
    }

    pub fn progress(&mut self, now: Instant, model: &mut Model) -> bool {
        let moved = self.alive && progress_at(&mut self.worker, now);
        self.observe(model);
        moved
    }

    fn host_of(&self, peer: PeerId) -> Option<usize> {
        self.peers.iter().position(|known| known.1 == peer)
    }

    fn observe(&mut self, model: &mut Model) {
        self.handled.try_iter().for_each(|send| model.note_handler(self.host, send));
        while let Some(completion) = self.worker.next_completion() {
            let context = completion.context();
            let number = if context & BY_HANDLER == 0 { context } else { model.receiver_of(context & !BY_HANDLER) };
            let source = completion.status().and_then(|status| self.host_of(status.peer));
            model.finish(number, source, completion);
        }
        while let Some(event) = self.worker.next_event() {
            let peer = self.host_of(event.peer()).expect("an event names a peer");
            model.trace(format_args!("{}: of {peer}: {event:?}", self.host));
            match event {
                PeerEvent::Arrived(_) => model.note_arrival(self.host, peer),
                PeerEvent::Closed(_) => model.note_close(self.host, peer),
                PeerEvent::Failed(_, error) => model.note_failure(self.host, peer, &error),
                _ => panic!("{event:?}"),
            }
        }
    }

    /// Posts a receive for each message that has none. Returns whether there was any.
    pub fn receive_the_rest(&mut self, model: &mut Model) -> bool {
        let mut any = false;
        while let Some(claim) = self.alive.then(|| self.worker.claim_arrived(Pattern::any_tag()).unwrap()).flatten() {
            let room = claim.status().len;
            let number = model.begin(self.host, Deed::Receive { source: None, tag: None, room });
            self.worker.recv_owned(claim, Vec::with_capacity(room), number);
            any = true;
        }
        any
    }

    /// Tells the model how things stand once all is quiet, and cancels the receives that nothing came for.
    pub fn account(&mut self, model: &mut Model) {
        let mut bytes = vec![0; self.memory.size()];
        self.memory.read(0, &mut bytes).unwrap();
        model.check_rest(self.host, &bytes);
        if !self.alive {
            return;
        }
        for other in (0..self.peers.len()).filter(|&other| other != self.host) {
            model.check_lanes(self.host, other, &self.worker.endpoint(self.peers[other].1).unwrap().report());
        }
        self.requests.iter().for_each(|&request| _ = self.worker.cancel(request));
        self.observe(model);
    }
}
