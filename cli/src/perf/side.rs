//! One thread's side of a trial, and the timed loops.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hdrhistogram::Histogram;
use weftline::{Access, ActiveMessage, Claim, HandlerId, Memory, Pattern, PeerId, RemoteKey, SendOptions, Tag};

use super::link::{Link, Post};
use super::trial::{Bytes, NotConnected, Test, ThreadMode, Trial};
use crate::pattern;

/// One iteration in this many, at most, is timed by itself. It is prime, so as to meet every phase of a ring.
const SAMPLE_EVERY: u64 = 61;

/// What a thread's tags mean. The thread's number fills the upper bits.
#[derive(Clone, Copy)]
enum Topic {
    /// A key, a round's count, or an empty answer.
    Control,
    Data,
    /// Places in a deep queue, which fill the lower bits.
    Queue,
}

/// What the handler of active messages has seen.
#[derive(Default)]
struct Inbox {
    /// Payloads that were here. Only the handler writes it.
    handled: AtomicU64,
    /// How many payloads are still with the sender, and those, each with its message's number.
    kept: AtomicU64,
    claims: Mutex<std::collections::VecDeque<(u64, Claim)>>,
    fault: Mutex<Option<anyhow::Error>>,
}

pub struct Side<L> {
    link: L,
    peer: PeerId,
    thread: u16,
    trial: Trial,
    leads: bool,
    /// The number of the round's first iteration, which seeds its bytes.
    first: u64,
    buffers: Vec<Vec<u8>>,
    inbox: Arc<Inbox>,
    fetched: u64,
    memory: Memory,
    key: RemoteKey,
    pub samples: Histogram<u32>,
}

fn tag(thread: u16, topic: Topic) -> Tag {
    Tag(u64::from(thread) << 40 | (topic as u64) << 32)
}

/// Each buffer with a tag of its own.
fn queue(thread: u16, buffers: &mut [Vec<u8>]) -> impl DoubleEndedIterator<Item = (Tag, &mut Vec<u8>)> {
    buffers.iter_mut().enumerate().map(move |(at, buffer)| (Tag(tag(thread, Topic::Queue).0 | at as u64), buffer))
}

/// Counts a payload that is here, having checked it if `verify` gives its size, and keeps one that is not.
fn handler(inbox: Arc<Inbox>, verify: Option<usize>) -> impl FnMut(ActiveMessage<'_>) + Send {
    let (mut number, mut handled) = (0, 0);
    move |message| {
        number += 1;
        let Some(payload) = message.payload() else {
            inbox.claims.lock().expect("no holder panics").push_back((number - 1, message.keep()));
            inbox.kept.fetch_add(1, Ordering::Release);
            return;
        };
        if let Some(Err(fault)) = verify.map(|size| pattern::verify(payload, size, number - 1)) {
            inbox.fault.lock().expect("no holder panics").get_or_insert(fault);
        }
        handled += 1;
        inbox.handled.store(handled, Ordering::Release);
    }
}

impl<L: Link> Side<L> {
    pub fn new(mut link: L, thread: u16, address: &str, trial: &Trial, leads: bool) -> Result<Self> {
        let (address, inbox) = (address.parse()?, Arc::<Inbox>::default());
        let (peer, context) = link.with(|worker| {
            worker.set_handler(HandlerId(thread), handler(inbox.clone(), trial.verifies().then_some(trial.size)));
            (worker.add_peer(&address), worker.context().clone())
        });
        let window = trial.window();
        let mut buffers = trial.buffers(if trial.test == Test::TagExchange { 2 * window } else { window.max(2) })?;
        let uses_memory = trial.test.is_one_sided() || trial.test == Test::TagLibraryStream;
        let memory = context.allocate(if uses_memory { window * trial.size.max(8) } else { 0 }, Access::ALL)?;
        if matches!(trial.test, Test::GetLatency | Test::GetStream | Test::TagLibraryStream) {
            for at in 0..window {
                trial.fill(at as u64, &mut buffers[..1]);
                memory.write(at * trial.size, &buffers[0])?;
            }
        }
        link.send(peer, tag(thread, Topic::Control).into(), &mut memory.pack_key()).context(NotConnected)?;
        let mut packed = vec![0; 1024];
        let len = link.recv(Pattern::tagged(tag(thread, Topic::Control)).source(peer), &mut packed)?;
        if leads {
            link.with(|worker| trial.check_transport(worker, peer))?;
        }
        let (key, trial, samples) = (context.unpack_key(&packed[..len])?, trial.clone(), Histogram::new(3)?);
        Ok(Self { link, peer, thread, trial, leads, first: 0, buffers, inbox, fetched: 0, memory, key, samples })
    }

    fn pattern(&self, topic: Topic) -> Pattern {
        Pattern::tagged(tag(self.thread, topic)).source(self.peer)
    }

    fn tell(&mut self, word: u64) -> Result<()> {
        self.link.send(self.peer, tag(self.thread, Topic::Control).into(), &mut word.to_le_bytes().into())
    }

    fn hear(&mut self) -> Result<u64> {
        let mut word = vec![0; 8];
        self.link.recv(self.pattern(Topic::Control), &mut word)?;
        Ok(u64::from_le_bytes(word.try_into().map_err(|_| anyhow!("the other process is of another version"))?))
    }

    /// Tells the server that a round of `count` iterations comes, and waits until it is ready. 0 dismisses it.
    pub fn announce(&mut self, count: u64) -> Result<()> {
        self.samples.reset();
        self.tell(count).and_then(|()| self.hear()).map(drop)
    }

    pub fn follow(&mut self) -> Result<()> {
        loop {
            let count = self.hear()?;
            self.tell(0)?;
            if count == 0 {
                return Ok(());
            }
            self.run(count)?;
        }
    }

    pub fn run(&mut self, count: u64) -> Result<()> {
        match (self.trial.test, self.leads) {
            (Test::TagLatency, _) => self.tag_ping_pong(count)?,
            (Test::AmLatency, _) => self.active_ping_pong(count)?,
            (Test::PutLatency, _) => self.put_ping_pong(count)?,
            (Test::TagStream, true) => self.send_stream(count, |thread| tag(thread, Topic::Data).into())?,
            (Test::AmStream, true) => self.send_stream(count, |thread| SendOptions::active(HandlerId(thread), &[]))?,
            (Test::TagStream, false) => self.receive_stream(count)?,
            (Test::TagLibraryStream, _) => self.library_stream(count)?,
            (Test::TagExchange, _) => self.exchange(count)?,
            (Test::TagPosted, _) => self.posted(count)?,
            (Test::TagUnexpected, _) => self.unexpected(count)?,
            (Test::TagFanIn, _) => bail!("tag-fan-in has no pairs"),
            (Test::AmStream, false) => self.await_active(self.first + count).and_then(|()| self.tell(0))?,
            (Test::PutStream, true) => self.put_stream(count)?,
            (Test::GetLatency, true) => self.repeat(count, |side, _| side.get(1))?,
            (Test::GetStream, true) => self.batches(count).try_for_each(|(_, len)| self.get(len))?,
            (Test::FetchAddLatency, true) => self.repeat(count, Self::fetch_add)?,
            // The target of one-sided operations serves them while it waits for the next round.
            (Test::PutStream | Test::GetLatency | Test::GetStream | Test::FetchAddLatency, false) => {}
        }
        self.first += count;
        Ok(())
    }

    /// The round cut into windows: the number of each one's first iteration, and its length.
    fn batches(&self, count: u64) -> impl Iterator<Item = (u64, usize)> + use<L> {
        let (window, end) = (self.trial.window(), self.first + count);
        (self.first..end).step_by(window).map(move |first| (first, (end - first).min(window as u64) as usize))
    }

    /// Runs `iteration` for each number of the round, and times a few of the runs.
    #[inline(always)]
    fn repeat(&mut self, count: u64, mut iteration: impl FnMut(&mut Self, u64) -> Result<()>) -> Result<()> {
        let every = if self.leads { (count / 100).clamp(1, SAMPLE_EVERY) } else { u64::MAX };
        let mut until_sample = every;
        for number in self.first..self.first + count {
            until_sample -= 1;
            let start = (until_sample == 0).then(Instant::now);
            iteration(self, number)?;
            if let Some(start) = start {
                self.samples.record(start.elapsed().as_nanos() as u64)?;
                until_sample = every;
            }
        }
        Ok(())
    }

    /// The leader serves and then receives; the server does the reverse.
    #[inline(always)]
    fn ping_pong(
        &mut self,
        count: u64,
        serve: impl Fn(&mut Self, u64) -> Result<()>,
        receive: impl Fn(&mut Self, u64) -> Result<()>,
    ) -> Result<()> {
        // The server's first receive is out of the loop, so that each closure is inlined once.
        if !self.leads {
            receive(self, self.first)?;
        }
        let (lag, end) = (u64::from(!self.leads), self.first + count);
        self.repeat(count, |side, number| {
            side.fill(number, 1);
            serve(side, number)?;
            if number + lag < end { receive(side, number + lag) } else { Ok(()) }
        })
    }

    #[inline(always)]
    fn fill(&mut self, first: u64, len: usize) {
        if self.trial.bytes != Bytes::Untouched {
            self.trial.fill(first, &mut self.buffers[..len]);
        }
    }

    #[inline(always)]
    fn verify(&mut self, first: u64, buffers: std::ops::Range<usize>) -> Result<()> {
        if self.trial.bytes == Bytes::Untouched { Ok(()) } else { self.trial.check(first, &mut self.buffers[buffers]) }
    }

    #[inline(never)]
    fn tag_ping_pong(&mut self, count: u64) -> Result<()> {
        let (data, from_peer) = (tag(self.thread, Topic::Data), self.pattern(Topic::Data));
        self.ping_pong(
            count,
            |side, _| side.link.send(side.peer, data.into(), &mut side.buffers[0]),
            |side, number| side.link.recv(from_peer, &mut side.buffers[1]).and_then(|_| side.verify(number, 1..2)),
        )
    }

    #[inline(never)]
    fn active_ping_pong(&mut self, count: u64) -> Result<()> {
        self.ping_pong(
            count,
            |side, _| side.link.send(side.peer, SendOptions::active(HandlerId(side.thread), &[]), &mut side.buffers[0]),
            |side, number| side.await_active(number + 1),
        )
    }

    /// Waits until the payloads of `total` active messages have arrived, and fetches those that were kept.
    #[inline(always)]
    fn await_active(&mut self, total: u64) -> Result<()> {
        let (inbox, buffer, fetched, trial) = (&*self.inbox, &mut self.buffers[1], &mut self.fetched, &self.trial);
        self.link.spin_until(self.peer, L::await_news, |link| {
            while *fetched < inbox.kept.load(Ordering::Acquire) {
                let (number, claim) =
                    inbox.claims.lock().expect("no holder panics").pop_front().context("a claim is lost")?;
                let len = link.with(|worker| worker.recv(claim, &mut *buffer))?.len;
                if trial.verifies() {
                    pattern::verify(&buffer[..len], trial.size, number)?;
                }
                *fetched += 1;
            }
            Ok(inbox.handled.load(Ordering::Acquire) + *fetched >= total)
        })?;
        if trial.verifies() { inbox.fault.lock().expect("no holder panics").take().map_or(Ok(()), Err) } else { Ok(()) }
    }

    /// Each side watches the last byte of its memory, as is usual for this test. The order in which one put's
    /// bytes land is not promised, so with `--verify` it waits for them all.
    #[inline(never)]
    fn put_ping_pong(&mut self, count: u64) -> Result<()> {
        let last = self.trial.size.checked_sub(1).context("put-latency needs a size of at least 1")?;
        let mark = |number: u64| (number % 255) as u8 + 1;
        let serve = |side: &mut Self, number| {
            side.buffers[0][last] = mark(number);
            side.link.put_all(side.peer, &side.key, &mut side.buffers[..1])
        };
        self.ping_pong(count, serve, |side, number| {
            let (memory, mut seen) = (&side.memory, [0]);
            side.link.spin_until(
                side.peer,
                |link| link.with(weftline::Worker::progress),
                |_| Ok(memory.read(last, &mut seen).map(|()| seen[0] == mark(number))?),
            )?;
            let (start, buffer) = (side.trial.verifies().then(Instant::now), &mut side.buffers[1][..last]);
            while let Some(start) = start {
                memory.read(0, buffer)?;
                match pattern::verify(buffer, last, number) {
                    Err(_) if start.elapsed().as_secs() < 5 => std::thread::yield_now(),
                    outcome => return outcome,
                }
            }
            Ok(())
        })
    }

    #[inline(never)]
    fn send_stream(&mut self, count: u64, options: impl Fn(u16) -> SendOptions<'static>) -> Result<()> {
        let options = options(self.thread);
        for (first, len) in self.batches(count) {
            self.fill(first, len);
            self.link.send_all(self.peer, options, &mut self.buffers[..len])?;
        }
        self.hear().map(drop)
    }

    #[inline(never)]
    fn receive_stream(&mut self, count: u64) -> Result<()> {
        let from_peer = self.pattern(Topic::Data);
        for (first, len) in self.batches(count) {
            self.link.recv_all(from_peer, &mut self.buffers[..len])?;
            self.verify(first, 0..len)?;
        }
        self.tell(0)
    }

    /// A stream between slices of the two memories. Bytes that are touched pass through the ordinary buffers.
    #[inline(never)]
    fn library_stream(&mut self, count: u64) -> Result<()> {
        let (size, touches) = (self.trial.size, self.trial.bytes != Bytes::Untouched);
        let (peer, data, from_peer) = (self.peer, tag(self.thread, Topic::Data), self.pattern(Topic::Data));
        ensure!(
            self.trial.thread_mode != ThreadMode::SharedWorker,
            "tag-library-stream needs a worker for each thread"
        );
        for (first, len) in self.batches(count) {
            if touches && self.leads {
                self.fill(first, len);
                (0..len).try_for_each(|at| self.memory.write(at * size, &self.buffers[at]))?;
            }
            let mut slices = (0..len).map(|at| self.memory.slice(at * size..(at + 1) * size));
            self.link.with(|worker| {
                worker.scope(|scope| match self.leads {
                    true => slices.try_for_each(|slice| scope.send(peer, data, slice?).map(drop)),
                    false => slices.try_for_each(|slice| scope.recv(from_peer, slice?).map(drop)),
                })
            })?;
            if touches && !self.leads {
                (0..len).try_for_each(|at| self.memory.read(at * size, &mut self.buffers[at]))?;
                self.verify(first, 0..len)?;
            }
        }
        if self.leads { self.hear().map(drop) } else { self.tell(0) }
    }

    /// The first window of buffers is sent, and the second received into.
    #[inline(never)]
    fn exchange(&mut self, count: u64) -> Result<()> {
        let (peer, data, from_peer) = (self.peer, tag(self.thread, Topic::Data), self.pattern(Topic::Data));
        let window = self.trial.window();
        for (first, len) in self.batches(count) {
            self.fill(first, len);
            let (sent, received) = self.buffers.split_at_mut(window);
            let receives = received[..len].iter_mut().map(|buffer| Post::Recv(from_peer, buffer));
            self.link.post_all(receives.chain(sent[..len].iter_mut().map(|buffer| Post::Send(peer, data, buffer))))?;
            self.verify(first, window..window + len)?;
        }
        if self.leads { self.hear().map(drop) } else { self.tell(0) }
    }

    /// The server posts a window of receives and says so. The leader sends their messages, last first.
    #[inline(never)]
    fn posted(&mut self, count: u64) -> Result<()> {
        let (peer, control, mut ready) = (self.peer, tag(self.thread, Topic::Control), vec![0; 8]);
        for (first, len) in self.batches(count) {
            if self.leads {
                self.fill(first, len);
                self.hear()?;
                let places = queue(self.thread, &mut self.buffers[..len]).rev();
                self.link.post_all(places.map(|(tag, buffer)| Post::Send(peer, tag, buffer)))?;
            } else {
                let places = queue(self.thread, &mut self.buffers[..len]);
                let receives = places.map(|(tag, buffer)| Post::Recv(Pattern::tagged(tag).source(peer), buffer));
                self.link.post_all(receives.chain([Post::Send(peer, control, &mut ready)]))?;
                self.verify(first, 0..len)?;
            }
        }
        if self.leads { self.hear().map(drop) } else { self.tell(0) }
    }

    /// The leader sends a window of messages and says so. The server receives them, last first, and answers.
    #[inline(never)]
    fn unexpected(&mut self, count: u64) -> Result<()> {
        let (peer, control, mut sent) = (self.peer, tag(self.thread, Topic::Control), vec![0; 8]);
        for (first, len) in self.batches(count) {
            if self.leads {
                self.fill(first, len);
                let places = queue(self.thread, &mut self.buffers[..len]);
                let sends = places.map(|(tag, buffer)| Post::Send(peer, tag, buffer));
                self.link.post_all(sends.chain([Post::Send(peer, control, &mut sent)]))?;
                self.hear()?;
            } else {
                self.hear()?;
                let places = queue(self.thread, &mut self.buffers[..len]).rev();
                self.link
                    .post_all(places.map(|(tag, buffer)| Post::Recv(Pattern::tagged(tag).source(peer), buffer)))?;
                self.verify(first, 0..len)?;
                self.tell(0)?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn put_stream(&mut self, count: u64) -> Result<()> {
        for (first, len) in self.batches(count) {
            self.fill(first, len);
            self.link.put_all(self.peer, &self.key, &mut self.buffers[..len])?;
            if self.trial.verifies() {
                self.buffers.iter_mut().for_each(|buffer| buffer.fill(0));
                self.link.get_all(self.peer, &self.key, &mut self.buffers[..len])?;
                self.verify(first, 0..len)?;
            }
        }
        Ok(self.link.with(|worker| worker.flush())?)
    }

    fn get(&mut self, len: usize) -> Result<()> {
        self.link.get_all(self.peer, &self.key, &mut self.buffers[..len])?;
        self.verify(0, 0..len)
    }

    fn fetch_add(&mut self, number: u64) -> Result<()> {
        let old = self.link.fetch_add(self.peer, &self.key)?;
        ensure!(old == number, "fetch-add number {number} returned {old}");
        Ok(())
    }
}
