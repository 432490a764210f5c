//! The fast paths, run so that `ci/instructions.py` gets the same count of instructions each time.
//!
//! One thread drives both workers, so none ever spins, and the clock stands still while a batch is counted.
//! The program prints each batch's name and how many operations it has.

use std::hint::black_box;
use std::sync::atomic::{AtomicI64, Ordering};

use weftline::{Access, Atomic, EndpointState, HandlerId, Pattern, PeerId, Result, SendOptions, Tag, Worker};

const BATCH: usize = 64;
const WARM_UP: usize = 40;
const COUNTED: usize = 5;

static MILLISECONDS: AtomicI64 = AtomicI64::new(1000);

/// Takes the place of the C library's, for every clock.
#[unsafe(no_mangle)]
extern "C" fn clock_gettime(_clock: libc::clockid_t, time: &mut libc::timespec) -> libc::c_int {
    let now = MILLISECONDS.load(Ordering::Relaxed);
    (time.tv_sec, time.tv_nsec) = (now / 1000, now % 1000 * 1_000_000);
    0
}

/// Callgrind counts what happens in here.
#[unsafe(no_mangle)]
#[inline(never)]
fn counted(batch: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(black_box(batch)())
}

struct Pair {
    transport: &'static str,
    sender: Worker,
    receiver: Worker,
    to: PeerId,
    from: Pattern,
}

impl Pair {
    fn new(transport: &'static str) -> Result<Self> {
        let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", transport).set("WEFTLINE_TCP_IF_INCLUDE", "lo");
        let context = builder.set("WEFTLINE_LINGER", "0").build()?;
        let (mut sender, mut receiver) = (context.worker()?, context.worker()?);
        let (to, from) = (sender.add_peer(receiver.address()), receiver.add_peer(sender.address()));
        sender.endpoint(to)?.start_connect();
        let mut pair = Self { transport, sender, receiver, to, from: Pattern::tagged(Tag(1)).source(from) };
        loop {
            match (pair.sender.endpoint(to)?.state(), pair.receiver.endpoint(from)?.state()) {
                (EndpointState::Open, EndpointState::Open) => return Ok(pair),
                (EndpointState::Ended(error), _) => return Err(error),
                _ => pair.tick(),
            }
        }
    }

    /// Lets a millisecond pass, and both sides do the maintenance that is then due.
    fn tick(&mut self) {
        MILLISECONDS.fetch_add(1, Ordering::Relaxed);
        while self.sender.progress() | self.receiver.progress() {}
    }

    fn count(&mut self, name: &str, mut batch: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        for round in 0..WARM_UP + COUNTED {
            self.tick();
            if round < WARM_UP {
                batch(self)?;
            } else {
                counted(&mut || batch(self))?;
                println!("{} {name} {BATCH}", self.transport);
            }
        }
        Ok(())
    }

    fn count_each(&mut self, name: &str, mut operation: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.count(name, |pair| (0..BATCH).try_for_each(|_| operation(pair)))
    }

    fn messages(&mut self) -> Result<()> {
        let (word, mut room) = (vec![7; 8], vec![vec![0; 8]; BATCH]);
        self.count_each("send-and-recv", |pair| {
            pair.sender.send(pair.to, Tag(1), black_box(&word))?;
            pair.receiver.recv(pair.from, &mut room[0]).map(drop)
        })?;
        self.count("scoped-stream", |Self { sender, receiver, to, from, .. }| {
            receiver.scope(|scope| {
                room.iter_mut().try_for_each(|room| scope.recv(*from, room).map(drop))?;
                sender.scope(|scope| (0..BATCH).try_for_each(|_| scope.send(*to, Tag(1), black_box(&word)).map(drop)))
            })
        })?;
        self.count("unexpected-last-first", |Self { sender, receiver, to, .. }| {
            let mut tags = (0..BATCH as u64).map(Tag);
            sender.scope(|scope| tags.clone().try_for_each(|tag| scope.send(*to, tag, black_box(&word)).map(drop)))?;
            tags.try_rfold((), |(), tag| receiver.recv(tag, &mut room[0]).map(drop))
        })?;
        self.receiver.set_handler(HandlerId(1), |message| _ = black_box(message.payload()));
        self.count_each("active-message", |pair| {
            pair.sender.send(pair.to, SendOptions::active(HandlerId(1), &[]), black_box(&word))?;
            while !pair.receiver.progress() {}
            Ok(())
        })
    }

    fn mapped_memory(&mut self) -> Result<()> {
        let memory = self.receiver.context().allocate(8, Access::ALL)?;
        let (key, word) = (self.sender.context().unpack_key(&memory.pack_key())?, vec![7; 8]);
        self.count_each("put", |pair| pair.sender.put(pair.to, key.at(0), black_box(&word)))?;
        self.count_each("fetch-add", |pair| pair.sender.fetch_atomic(pair.to, key.at(0), Atomic::add(1u64)).map(drop))
    }
}

fn main() -> Result<()> {
    let mut shm = Pair::new("shm")?;
    shm.messages()?;
    shm.mapped_memory()?;
    shm.count_each("idle-progress", |pair| Ok(_ = pair.receiver.progress()))?;
    Pair::new("tcp")?.messages()
}
