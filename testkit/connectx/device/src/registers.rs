//! UAR pages, and the rules for storing to their registers.
//!
//! A store to the start of a half rings the doorbell. It is either alone, or the same thread goes on to copy the whole
//! request in order. Rings on a BlueFlame register alternate between its halves, whichever queue they are for.

use std::ffi::{c_int, c_long};

use rustix::io::Errno;
use weftline_connectx_ledger::Fault;

use crate::Outcome;
use crate::fabric::{Fabric, Owner};
use crate::ioctl::Request;
use crate::table::slot_of;
use crate::wqe::{BLOCK, Head, Segments};

const PAGE: usize = 4096;
const ARM: usize = 0x20;
const FIRST_REGISTER: usize = 0x800;
pub const REGISTER: usize = 512;
const HALF: usize = REGISTER / 2;
const DOORBELL: usize = 8;

#[derive(Clone, Copy)]
pub struct Page {
    blueflame: bool,
    /// Its last two mappings.
    addresses: [Option<usize>; 2],
    registers: [Register; 2],
}

#[derive(Clone, Copy, Default)]
struct Register {
    last_half: Option<usize>,
    bursts: [Option<Burst>; 2],
}

/// What one thread has stored to a half since it rang.
#[derive(Clone, Copy)]
struct Burst {
    thread: c_int,
    stored: usize,
    /// The request as it stood in the queue, and how much of it a copy takes.
    request: [u8; HALF],
    length: usize,
}

impl Burst {
    fn is_partial(&self) -> bool {
        DOORBELL < self.stored && self.stored < self.length
    }
}

impl Fabric {
    pub fn create_page(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        let (blueflame, settings) = (request.value(0x1001) == 0, self.ledger.settings);
        if blueflame && settings.has(Fault::NoBlueFlame) {
            return Err(Errno::OPNOTSUPP);
        }
        let held = self.pages.select(|owner, page| owner.context == caller.context && page.blueflame).len();
        if blueflame && held >= settings.blueflame_pages as usize {
            return Err(Errno::NOMEM);
        }
        let id = self.pages.insert(caller, Page { blueflame, addresses: [None; 2], registers: Default::default() })?;
        self.counters().live.pages += 1;
        if settings.plain_registers != 0 {
            caller.process.wake();
        }
        request.reply_handle(0x1000, id);
        request.reply(0x1002, &(u64::from(id) * PAGE as u64));
        request.reply(0x1003, &(PAGE as u32));
        request.reply(0x1004, &(slot_of(id) as u32));
        Ok(())
    }

    pub fn destroy_page(&mut self, caller: Owner, handle: u64) -> Outcome {
        self.pages.remove(self.pages.claim(caller, handle)?);
        self.counters().live.pages -= 1;
        Ok(())
    }

    /// `map` makes anonymous memory with the given protection.
    pub fn map_page(
        &mut self,
        context: u32,
        offset: u64,
        length: usize,
        map: impl Fn(c_int) -> c_long,
    ) -> Outcome<c_long> {
        let caller = self.caller(context).filter(|_| length == PAGE).ok_or(Errno::INVAL)?;
        let id = self.pages.claim(caller, offset / PAGE as u64)?;
        let mapped = map(if self.ledger.settings.plain_registers == 0 { libc::PROT_NONE } else { libc::PROT_WRITE });
        let address = usize::try_from(mapped).map_err(|_| Errno::NOMEM)?;
        // libmlx5 unmaps a page before it destroys it, so the address may still be on record.
        if let Some(earlier) = self.page_at(address) {
            self.pages[earlier].addresses = self.pages[earlier].addresses.map(|old| old.filter(|&old| old != address));
        }
        self.pages[id].addresses = [Some(address), self.pages[id].addresses[0]];
        Ok(mapped)
    }

    pub fn page_at(&self, address: usize) -> Option<u32> {
        let (pid, start) = (std::process::id(), Some(address - address % PAGE));
        let mut pages = self.pages.iter();
        pages.find(|(_, owner, page)| owner.process.pid == pid && page.addresses.contains(&start)).map(|(id, ..)| id)
    }

    pub fn store(&mut self, page: u32, address: usize, bytes: &[u8], thread: c_int) {
        let offset = address % PAGE;
        match offset.checked_sub(FIRST_REGISTER).filter(|&inside| inside < 2 * REGISTER) {
            Some(inside) => {
                let (register, half, at) = (inside / REGISTER, inside / HALF % 2, inside % HALF);
                if let Some(head) = Segments(bytes).take::<Head>().filter(|_| at == 0) {
                    if !self.serves(page, head.qp()) {
                        let what = format!("doorbell for QP {:#x}, which is not on that page", head.qp());
                        return self.violation(|count| &mut count.stray_stores, what);
                    }
                    self.ring_doorbell(page, register, half, head, thread);
                }
                self.continue_burst(page, (register, half, at), bytes, thread);
            }
            None if offset == ARM && bytes.len() == DOORBELL => self.arm(page, bytes),
            None => self.violation(|count| &mut count.stray_stores, format_args!("store at {offset:#x} of a UAR page")),
        }
    }

    fn serves(&self, page: u32, qp: u32) -> bool {
        self.qps.get(qp).is_some_and(|(_, qp)| qp.page == slot_of(page))
    }

    fn ring_doorbell(&mut self, page: u32, register: usize, half: usize, head: Head, thread: c_int) {
        let (id, index) = (head.qp(), head.index.get());
        let blueflame = self.pages[page].blueflame;
        let state = &mut self.pages[page].registers[register];
        let overwritten = state.bursts[half].take();
        let abandoned = state.bursts[1 - half].take_if(|burst| burst.thread == thread);
        let last_half = state.last_half.replace(half);
        self.counters().doorbells += 1;
        self.counters().registers_rung += u64::from(last_half.is_none());
        if overwritten.iter().chain(&abandoned).any(Burst::is_partial) {
            self.violation(|count| &mut count.torn_stores, format_args!("QP {id:#x} rang into an unfinished copy"));
        }
        if blueflame && last_half == Some(half) {
            self.violation(|count| &mut count.wrong_halves, format_args!("QP {id:#x} rang half {half} again"));
        }

        let length = if blueflame { HALF.min(usize::from(head.blocks()) * BLOCK) } else { DOORBELL };
        let mut burst = Burst { thread, stored: 0, request: [0; HALF], length };
        self.read_blocks(id, index, &mut burst.request[..length]);
        self.pages[page].registers[register].bursts[half] = Some(burst);

        let (record, end) = (self.send_record(id), index.wrapping_add(head.blocks()));
        let stale = record.wrapping_sub(end) >= 0x8000;
        if stale {
            let what = format!("QP {id:#x} rang for blocks up to {end} while its record said {record}");
            self.violation(|count| &mut count.stale_records, what);
        }
        // A late record is reported, and the request still runs, so that a test ends and reads the counter.
        self.qps[id].rung = if stale { end } else { record };
        self.run(id);
    }

    fn continue_burst(&mut self, page: u32, (register, half, at): (usize, usize, usize), bytes: &[u8], thread: c_int) {
        let burst = self.pages[page].registers[register].bursts[half].as_mut().filter(|burst| {
            burst.thread == thread && burst.stored == at && burst.request[at..burst.length].starts_with(bytes)
        });
        let Some(burst) = burst.filter(|_| bytes.len() >= DOORBELL) else {
            let what = format!("torn store of {} bytes at {at} in half {half} of a register", bytes.len());
            return self.violation(|count| &mut count.torn_stores, what);
        };
        burst.stored += bytes.len();
        let whole = burst.stored == burst.length && burst.length > DOORBELL;
        self.counters().blueflame_copies += u64::from(whole);
    }

    fn arm(&mut self, page: u32, bytes: &[u8]) {
        let [command, id] = Segments(bytes).take::<[[u8; 4]; 2]>().expect("eight bytes").map(u32::from_be_bytes);
        if self.cqs.get(id).is_none_or(|(_, cq)| cq.page != slot_of(page)) {
            return self.violation(|count| &mut count.stray_stores, format_args!("CQ {id:#x} armed on another's page"));
        }
        if self.arming_record(id) != Some(command) {
            self.violation(|count| &mut count.stale_records, format_args!("CQ {id:#x} armed before its record"));
        }
        self.cqs[id].arm(command);
    }
}
