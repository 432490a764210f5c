//! Receive queues: a message fills the next posted buffer, which is used up only together with its completion.

use crate::completion::{Entry, Kind, SCATTER, Syndrome};
use crate::describe::MAX_RECEIVE_WQE;
use crate::fabric::Fabric;
use crate::keys::LOCAL_WRITE;
use crate::memory::{self, Failure, Span};
use crate::wqe::{Pointer, SEGMENT, Segments};

#[derive(Clone, Copy)]
pub struct Ring {
    pub pd: u32,
    pub buffer: u64,
    pub record: u64,
    pub entries: u32,
    pub stride: u32,
    /// In a shared queue each request names the next, in a segment before its buffers.
    pub linked: bool,
    pub cursor: Cursor,
}

#[derive(Clone, Copy, Default)]
pub struct Cursor {
    taken: u16,
    next: u16,
}

/// A posted receive.
struct Posted {
    index: u16,
    after: Cursor,
    buffers: Vec<Pointer>,
}

pub struct Message<'a> {
    pub kind: Kind,
    /// Empty for a write with an immediate, whose `length` bytes are already in place.
    pub data: &'a [Span],
    pub length: u64,
    pub immediate: u32,
    pub solicited: bool,
    pub source_lid: u16,
    pub source_qp: u32,
    pub service_level: u8,
    pub global: bool,
}

pub enum Refusal {
    NoBuffer,
    Gone,
    /// The receiver has failed, and a reliable sender fails with this.
    Failed(Syndrome),
}

impl Fabric {
    pub fn ring(&mut self, qp: u32) -> &mut Ring {
        match self.qps[qp].srq {
            0 => &mut self.qps[qp].own_ring,
            srq => &mut self.srqs[srq],
        }
    }

    fn next_receive(&mut self, qp: u32) -> Result<Posted, Refusal> {
        let (pid, ring) = (self.qps.owner(qp).process.pid, *self.ring(qp));
        let Cursor { taken, next: index } = ring.cursor;
        if ring.entries == 0 || memory::read_record(pid, ring.record).ok_or(Refusal::Gone)? as u16 == taken {
            return Err(Refusal::NoBuffer);
        }
        let request = &mut [0; MAX_RECEIVE_WQE][..ring.stride as usize];
        let address = ring.buffer + u64::from(u32::from(index) % ring.entries * ring.stride);
        memory::read_queue(pid, address, request).map_err(|_| Refusal::Gone)?;
        let (next, mut segments) = match ring.linked {
            true => (u16::from_be_bytes([request[2], request[3]]), Segments(&request[SEGMENT..])),
            false => (index.wrapping_add(1), Segments(request)),
        };
        let buffers = std::iter::from_fn(|| segments.take::<Pointer>()).take_while(|buffer| buffer.key != Pointer::END);
        Ok(Posted { index, after: Cursor { taken: taken.wrapping_add(1), next }, buffers: buffers.collect() })
    }

    /// The first `length` bytes of a receive's buffers.
    fn room(&self, pd: u32, buffers: &[Pointer], mut length: u64) -> Result<Vec<Span>, Syndrome> {
        let mut spans = Vec::new();
        for buffer in buffers {
            let part = buffer.length().min(length);
            if part > 0 {
                self.translate(pd, buffer.key.get(), LOCAL_WRITE, (buffer.address.get(), part), &mut spans)
                    .ok_or(Syndrome::LocalProtection)?;
            }
            length -= part;
        }
        if length == 0 { Ok(spans) } else { Err(Syndrome::LocalLength) }
    }

    pub fn deliver(&mut self, qp: u32, message: &Message) -> Result<(), Refusal> {
        let (posted, pd, length) = (self.next_receive(qp)?, self.ring(qp).pd, memory::total(message.data));
        self.qps[qp].has_received = true;
        let mut entry = Entry::new(message.kind, posted.index)
            .source(message.source_lid, message.source_qp, message.service_level, message.global)
            .immediate(message.immediate)
            .length(message.length)
            .solicited(message.solicited);
        let copied = self.room(pd, &posted.buffers, length).map(|room| {
            if !self.qps[qp].scatters_receives || !(1..=SCATTER as u64).contains(&length) {
                return self.copy(message.data, &room);
            }
            let mut data = [0; SCATTER];
            self.copy(message.data, &[Span::of_mut(&mut data)])?;
            entry = entry.scatter(&data);
            Ok(())
        });
        let syndrome = match copied {
            Ok(Ok(())) => {
                self.complete(qp, entry, Some(posted.after));
                return Ok(());
            }
            Ok(Err(Failure::Gone)) => return Err(Refusal::Gone),
            Ok(Err(Failure::Unmapped)) => Syndrome::LocalProtection,
            Err(syndrome) => syndrome,
        };
        self.complete(qp, Entry::new(Kind::ResponseError, posted.index).syndrome(syndrome), Some(posted.after));
        self.break_qp(qp, None);
        let too_long = syndrome == Syndrome::LocalLength;
        Err(Refusal::Failed(if too_long { Syndrome::RemoteInvalidRequest } else { Syndrome::RemoteOperation }))
    }

    /// Buffers in a shared queue stay for its other users.
    pub fn flush_receives(&mut self, qp: u32) {
        while self.qps[qp].srq == 0
            && let Ok(posted) = self.next_receive(qp)
        {
            let entry = Entry::new(Kind::ResponseError, posted.index).syndrome(Syndrome::Flushed);
            self.complete(qp, entry, Some(posted.after));
        }
    }

    pub fn copy(&mut self, sources: &[Span], targets: &[Span]) -> Result<(), Failure> {
        let outcome = memory::copy(sources, targets);
        self.counters().unmapped_accesses += u64::from(outcome == Err(Failure::Unmapped));
        if outcome.is_ok() {
            self.note_access(sources);
            self.note_access(targets);
        }
        outcome
    }
}
