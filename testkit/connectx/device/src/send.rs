//! Send queues. Requests run one at a time and in order, which also satisfies every fence.

use std::time::{Duration, Instant};

use crate::completion::{Entry, Kind, Syndrome};
use crate::describe::MAX_SEND_WQE;
use crate::fabric::Fabric;
use crate::memory::{self, Span};
use crate::transitions::State;
use crate::wqe::{self, BLOCK, Control, Data, Segments};

/// Why a request did not finish.
pub enum Halt {
    Malformed,
    Failed(Syndrome),
    /// Its port is still moving its bytes.
    Late,
    /// It may yet succeed, and fails once it has been held up for `patience`, if that is given.
    Blocked {
        failure: Syndrome,
        patience: Option<Duration>,
    },
}

/// What has held up the oldest request, and since when.
#[derive(Clone, Copy)]
pub struct Stall {
    failure: Syndrome,
    since: Instant,
}

impl Fabric {
    pub fn send_record(&self, id: u32) -> u16 {
        let qp = &self.qps[id];
        memory::read_record(self.qps.owner(id).process.pid, qp.send_record).map_or(qp.rung, |count| count as u16)
    }

    /// Fills `blocks` from the send queue, from block `index` on and round its end.
    pub fn read_blocks(&self, id: u32, index: u16, blocks: &mut [u8]) {
        let (qp, pid) = (&self.qps[id], self.qps.owner(id).process.pid);
        for (index, block) in (u32::from(index)..).zip(blocks.chunks_mut(BLOCK)) {
            if let Some(slot) = index.checked_rem(qp.send_blocks) {
                _ = memory::read_queue(pid, qp.send_buffer + u64::from(slot) * BLOCK as u64, block);
            }
        }
    }

    /// Carries out the requests that have been rung, until one must wait. A broken queue pair is flushed.
    pub fn run(&mut self, id: u32) {
        if self.port(self.qps.owner(id)).is_dead {
            return;
        }
        self.release(id);
        while let qp = &self.qps[id]
            && qp.done != qp.pace.released
            && matches!(qp.state, State::ReadyToSend | State::Error)
            && self.run_one(id)
        {}
        if self.qps[id].state == State::Error {
            self.flush_receives(id);
        }
    }

    fn run_one(&mut self, id: u32) -> bool {
        let (index, rung) = (self.qps[id].done, self.qps[id].pace.released);
        let mut request = [0; MAX_SEND_WQE];
        self.read_blocks(id, index, &mut request[..BLOCK]);
        let control: Control = Segments(&request).take().expect("a block holds a control segment");
        let head = control.head;
        let blocks = head.blocks().min(rung.wrapping_sub(index));
        self.read_blocks(id, index.wrapping_add(1), &mut request[BLOCK..BLOCK * usize::from(blocks)]);

        let well_formed = head.index == index && head.qp() == id && head.modifier == 0 && blocks == head.blocks();
        let entry = Entry::new(Kind::Request, index);
        let outcome = match request.get(size_of::<Control>()..head.bytes()).filter(|_| well_formed).map(Segments) {
            _ if self.qps[id].state == State::Error => Err(Halt::Failed(Syndrome::Flushed)),
            None => Err(Halt::Malformed),
            Some(_) if head.opcode == wqe::NOP => Ok(entry),
            Some(segments) if self.qps[id].reliable => self.run_reliable(id, control, segments, entry),
            Some(segments) => self.run_datagram(id, control, segments).map(|()| entry),
        };
        let outcome = match outcome {
            Ok(entry) => Ok(entry),
            Err(Halt::Late) => return false,
            Err(Halt::Blocked { failure, patience }) if self.keep_waiting(id, failure, patience) => return false,
            Err(Halt::Blocked { failure, .. } | Halt::Failed(failure)) => Err(failure),
            Err(Halt::Malformed) => {
                let what = format!("malformed request at block {index} of QP {id:#x}: {:02x?}", &request[..BLOCK]);
                self.violation(|count| &mut count.malformed_requests, what);
                Err(Syndrome::LocalOperation)
            }
        };
        (self.qps[id].done, self.qps[id].stall) = (index.wrapping_add(blocks), None);
        self.qps[id].pace.request_ended();
        match outcome {
            Ok(entry) if control.signalled() => self.complete(id, entry.opcode(head.opcode), None),
            Ok(_) => {}
            Err(failure) => {
                self.complete(id, Entry::new(Kind::RequestError, index).syndrome(failure).opcode(head.opcode), None);
                self.break_qp(id, None);
            }
        }
        true
    }

    fn keep_waiting(&mut self, id: u32, failure: Syndrome, patience: Option<Duration>) -> bool {
        let stall = self.qps[id].stall.filter(|stall| stall.failure == failure).unwrap_or_else(|| {
            self.counters().receiver_not_ready += u64::from(failure == Syndrome::RnrRetryExceeded);
            self.qps.owner(id).process.wake();
            Stall { failure, since: Instant::now() }
        });
        self.qps[id].stall = Some(stall);
        patience.is_none_or(|patience| stall.since.elapsed() < patience)
    }

    /// The local memory that the remaining segments name. Inline data stays where it is, in the request.
    pub fn local_spans(&self, id: u32, mut segments: Segments, right: u32) -> Result<Vec<Span>, Halt> {
        let mut spans = Vec::new();
        while !segments.0.is_empty() {
            match segments.data().ok_or(Halt::Malformed)? {
                Data::Inline(bytes) if right == crate::keys::LOCAL_READ => spans.push(Span::of(bytes)),
                Data::Inline(_) => return Err(Halt::Malformed),
                Data::Pointer(pointer) => {
                    let range = (pointer.address.get(), pointer.length());
                    self.translate(self.qps[id].pd, pointer.key.get(), right, range, &mut spans)
                        .ok_or(Halt::Failed(Syndrome::LocalProtection))?;
                }
            }
        }
        if memory::total(&spans) > self.ledger.settings.max_message.into() {
            return Err(Halt::Failed(Syndrome::LocalLength));
        }
        Ok(spans)
    }
}
