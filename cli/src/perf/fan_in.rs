//! The test of many senders: the leader receives from every serving process, and names no source.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use weftline::{Pattern, PeerId, Tag, Worker};

use super::link::Link;
use super::trial::{Bytes, Trial};

/// A round's count, of which 0 ends the trial.
const COUNT: Tag = Tag(0);
const DATA: Tag = Tag(1);
/// How long a receive waits before it asks whether the senders are still there.
const TIMEOUT: Duration = Duration::from_millis(100);

pub struct Receiver<'a> {
    worker: Worker,
    senders: Vec<PeerId>,
    trial: &'a Trial,
    buffers: Vec<Vec<u8>>,
}

impl<'a> Receiver<'a> {
    pub fn new(mut worker: Worker, addresses: &[String], trial: &'a Trial) -> Result<Self> {
        let senders: Vec<_> =
            addresses.iter().map(|address| Ok(worker.add_peer(&address.parse()?))).collect::<Result<_>>()?;
        for &sender in &senders {
            worker.endpoint(sender)?.connect()?;
            trial.check_transport(&mut worker, sender)?;
        }
        Ok(Self { worker, senders, trial, buffers: trial.buffers(trial.window())? })
    }

    /// The time until `count` messages of each sender have arrived.
    pub fn round(&mut self, count: u64) -> Result<Duration> {
        let start = Instant::now();
        self.senders.iter().try_for_each(|&sender| self.worker.send(sender, COUNT, &count.to_le_bytes()))?;
        let mut left = count.saturating_mul(self.senders.len() as u64);
        while left > 0 {
            let len = left.min(self.buffers.len() as u64) as usize;
            self.receive(len)?;
            if self.trial.bytes != Bytes::Untouched {
                // Senders interleave freely, so all messages of a round have the same bytes.
                self.buffers[..len].chunks_mut(1).try_for_each(|buffer| self.trial.check(count, buffer))?;
            }
            left -= len as u64;
        }
        Ok(start.elapsed())
    }

    /// A receive that names no source outlives a sender's death, so a long wait probes for each sender by name.
    fn receive(&mut self, len: usize) -> Result<()> {
        let (buffers, senders) = (&mut self.buffers[..len], &self.senders);
        self.worker.scope(|scope| {
            let mut last = None;
            for buffer in buffers {
                last = Some(scope.recv(Pattern::tagged(DATA), buffer)?);
            }
            while last.as_ref().is_some_and(|last| !scope.is_finished(last, TIMEOUT)) {
                senders.iter().try_for_each(|&sender| scope.probe(Pattern::tagged(COUNT).source(sender)).map(drop))?;
            }
            Ok(())
        })
    }
}

/// Sends the rounds that the leader asks for.
pub fn send(mut worker: Worker, addresses: &[String], trial: &Trial) -> Result<()> {
    let leader = worker.add_peer(&addresses.first().context("the other process has no worker")?.parse()?);
    let mut buffers = trial.buffers(trial.window())?;
    loop {
        let mut word = [0; 8];
        worker.recv(Pattern::tagged(COUNT).source(leader), &mut word)?;
        let count = u64::from_le_bytes(word);
        if count == 0 {
            return Ok(());
        }
        for first in (0..count).step_by(buffers.len()) {
            let buffers = &mut buffers[..(count - first).min(trial.window() as u64) as usize];
            if trial.bytes != Bytes::Untouched {
                buffers.chunks_mut(1).for_each(|buffer| trial.fill(count, buffer));
            }
            worker.send_all(leader, DATA.into(), buffers)?;
        }
    }
}
