//! The fast paths, run so that `ci/instructions.py` gets the same count of instructions each time.
//!
//! One thread drives both workers, so none ever spins, and the clock stands still while a batch is counted.
//! The program prints each batch's name and how many operations it has. Its arguments choose the connections:
//!
//! - `local`: shared memory, and TCP over loopback.
//! - `rails NAMESPACE NAMESPACE`: TCP between two network namespaces that two links join.
//! - `mlx5`: one port of the software ConnectX, with failover to TCP as by default, and without.

use std::fs::File;
use std::hint::black_box;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicI64, Ordering};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use weftline::{Access, Atomic, Builder, EndpointState, HandlerId, Pattern, PeerId, Result, SendOptions, Tag, Worker};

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

/// Returns once the model's thread has carried out every work request that was posted before the call. Callgrind does
/// not count this.
///
/// That thread serves all QPs in each of its passes, so two messages in a row between `bystanders` outlast one pass.
#[unsafe(no_mangle)]
#[inline(never)]
fn await_device(bystanders: &mut Pair) -> Result<()> {
    for _ in 0..2 {
        let Pair { sender, receiver, to, from, .. } = bystanders;
        while !sender.try_send(*to, Tag(1), &[])? {
            sender.progress();
            receiver.progress();
        }
        while receiver.probe(*from)?.is_none() {
            sender.progress();
            std::thread::sleep(std::time::Duration::from_micros(500));
        }
        receiver.recv(*from, &mut [])?;
    }
    Ok(())
}

/// Makes the sockets that this thread opens next belong to a network namespace, if one is given.
fn enter(namespace: &Option<File>) {
    if let Some(namespace) = namespace {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).expect("it is a namespace");
    }
}

fn on_loopback(transports: &str) -> Builder {
    weftline::builder().set("WEFTLINE_TRANSPORTS", transports).set("WEFTLINE_TCP_IF_INCLUDE", "lo")
}

#[inline(always)]
fn send_batch(sender: &mut Worker, to: PeerId, mut tags: impl Iterator<Item = Tag>, word: &[u8]) -> Result<()> {
    sender.scope(|scope| scope.batch(|scope| tags.try_for_each(|tag| scope.send(to, tag, black_box(word)).map(drop))))
}

struct Pair {
    name: &'static str,
    sender: Worker,
    receiver: Worker,
    to: PeerId,
    from: Pattern,
    /// The sender's and the receiver's.
    namespaces: [Option<File>; 2],
}

impl Pair {
    /// Connects two workers by `lanes` lanes of the transport with which `name` starts.
    fn new(name: &'static str, builder: fn() -> Builder, namespaces: [Option<File>; 2], lanes: usize) -> Result<Self> {
        let open = |namespace| {
            enter(namespace);
            builder().set("WEFTLINE_LINGER", "0").build()?.worker()
        };
        let (mut sender, mut receiver) = (open(&namespaces[0])?, open(&namespaces[1])?);
        let (to, from) = (sender.add_peer(receiver.address()), receiver.add_peer(sender.address()));
        enter(&namespaces[0]);
        sender.endpoint(to)?.start_connect();
        let mut pair = Self { name, sender, receiver, to, from: Pattern::tagged(Tag(1)).source(from), namespaces };
        loop {
            if let EndpointState::Ended(error) = pair.sender.endpoint(to)?.state() {
                return Err(error);
            }
            let reports = [pair.sender.endpoint(to)?.report(), pair.receiver.endpoint(from)?.report()];
            if reports.iter().all(|report| report.lanes.len() == lanes) {
                assert!(reports[0].lanes.iter().all(|lane| name.starts_with(lane.transport)), "{:#?}", reports[0]);
                return Ok(pair);
            }
            pair.tick();
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    fn local(name: &'static str, builder: fn() -> Builder) -> Result<Self> {
        Self::new(name, builder, [None, None], 1)
    }

    /// Lets a millisecond pass, and both sides do the maintenance that is then due.
    fn tick(&mut self) {
        MILLISECONDS.fetch_add(1, Ordering::Relaxed);
        loop {
            enter(&self.namespaces[0]);
            let moved = self.sender.progress();
            enter(&self.namespaces[1]);
            if !(self.receiver.progress() | moved) {
                return;
            }
        }
    }

    fn count(&mut self, name: &str, mut batch: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        for round in 0..WARM_UP + COUNTED {
            self.tick();
            if round < WARM_UP {
                batch(self)?;
            } else {
                counted(&mut || batch(self))?;
                println!("{} {name} {BATCH}", self.name);
            }
        }
        Ok(())
    }

    fn count_each(&mut self, name: &str, mut operation: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.count(name, |pair| (0..BATCH).try_for_each(|_| operation(pair)))
    }

    /// Expected messages. `deliver` returns once what was sent can be received without a wait.
    fn expected_messages(&mut self, mut deliver: impl FnMut() -> Result<()>) -> Result<()> {
        let (word, mut room) = (vec![7; 8], vec![vec![0; 8]; BATCH]);
        self.count_each("send-and-recv", |pair| {
            pair.sender.send(pair.to, Tag(1), black_box(&word))?;
            deliver()?;
            pair.receiver.recv(pair.from, &mut room[0]).map(drop)
        })?;
        self.count("scoped-stream", |Self { sender, receiver, to, from, .. }| {
            receiver.scope(|scope| {
                room.iter_mut().try_for_each(|room| scope.recv(*from, room).map(drop))?;
                send_batch(sender, *to, std::iter::repeat_n(Tag(1), BATCH), &word)?;
                deliver()
            })
        })
    }

    fn messages(&mut self) -> Result<()> {
        self.expected_messages(|| Ok(()))?;
        let (word, mut room) = (vec![7; 8], vec![vec![0; 8]; BATCH]);
        self.count("unexpected-last-first", |Self { sender, receiver, to, .. }| {
            let mut tags = (0..BATCH as u64).map(Tag);
            send_batch(sender, *to, tags.clone(), &word)?;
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
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["local"] => {
            let mut shm = Pair::local("shm", || on_loopback("shm"))?;
            shm.messages()?;
            shm.mapped_memory()?;
            shm.count_each("idle-progress", |pair| Ok(_ = pair.receiver.progress()))?;
            Pair::local("tcp", || on_loopback("tcp"))?.messages()
        }
        ["rails", first, second] => {
            let namespaces = [first, second].map(|path| Some(File::open(path).expect("the namespace exists")));
            Pair::new("tcp two-rails", || weftline::builder().set("WEFTLINE_TRANSPORTS", "tcp"), namespaces, 2)?
                .messages()
        }
        ["mlx5"] => {
            let without_failover = || on_loopback("mlx5,tcp").set("WEFTLINE_FAILOVER", "no");
            let mut bystanders = Pair::local("mlx5", without_failover)?;
            let mut deliver = || await_device(&mut bystanders);
            Pair::local("mlx5 no-failover", without_failover)?.expected_messages(&mut deliver)?;
            Pair::local("mlx5 default", || on_loopback("mlx5,tcp"))?.expected_messages(&mut deliver)
        }
        _ => panic!("the arguments are `local`, `rails NAMESPACE NAMESPACE` or `mlx5`"),
    }
}
