//! What pinning means: a limit on locked memory, and pages that an MR keeps when the process has mapped others.
//!
//! The model moves bytes by virtual address. To notice where a real device would have used old pages, an MR holds a
//! sample of its pages in a pipe, which keeps the pages themselves and no copy. A transfer is stale if its bytes in
//! such a page differ from those at the page's address.

use std::ffi::c_void;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};

use rustix::io::Errno;
use weftline_connectx_ledger::Holdings;

use crate::fabric::{Fabric, Owner};
use crate::keys::{Backing, ON_DEMAND};
use crate::memory::{self, Span};
use crate::shared;
use crate::wqe::BLOCK;
use crate::{Outcome, fatal};

const PAGE: u64 = 4096;
/// What a pipe holds.
const SAMPLE: u64 = 16;

/// Evenly spread pages of an MR, in a pipe of its process.
#[derive(Clone, Copy)]
pub struct Sample {
    pipe: i32,
    first: u64,
    stride: u64,
    count: u64,
}

fn pipe() -> (std::io::PipeReader, std::io::PipeWriter) {
    std::io::pipe().unwrap_or_else(|error| fatal(format_args!("cannot make a pipe for pinned pages: {error}")))
}

impl Sample {
    /// Pins some pages of this process's memory.
    pub fn take(address: u64, length: u64) -> Self {
        let first = address / PAGE * PAGE;
        let pages = (address + length - first).div_ceil(PAGE);
        let (count, (reader, writer)) = (pages.min(SAMPLE), pipe());
        let stride = (pages - 1) / (count - 1).max(1) * PAGE;
        for page in (0..count).map(|index| (first + index * stride) as *mut c_void) {
            // SAFETY: neither call changes what the page holds. As in a real pin, a page that can be written first
            // stops being the shared page of zeroes.
            let held = unsafe {
                libc::madvise(page, 1, libc::MADV_POPULATE_WRITE);
                libc::vmsplice(writer.as_raw_fd(), &libc::iovec { iov_base: page, iov_len: PAGE as usize }, 1, 0)
            };
            if held != PAGE as isize {
                fatal("cannot pin a page");
            }
        }
        Self { pipe: reader.into_raw_fd(), first, stride, count }
    }

    /// Only the MR's own process calls this, and once.
    pub fn release(self) {
        // SAFETY: `take` gave up the descriptor, and nothing else closes it.
        drop(unsafe { OwnedFd::from_raw_fd(self.pipe) });
    }

    /// Whether a pinned page differs, within `span`, from what is mapped at its address.
    fn differs(self, span: Span) -> bool {
        let Ok(held) = File::open(format!("/proc/{}/fd/{}", span.pid, self.pipe)) else { return false };
        let (mut reader, writer) = pipe();
        let mut pinned = vec![0; (self.count * PAGE) as usize];
        // SAFETY: the call takes only descriptors and numbers.
        let shown = unsafe { libc::tee(held.as_raw_fd(), writer.as_raw_fd(), pinned.len(), libc::SPLICE_F_NONBLOCK) };
        if shown != pinned.len() as isize || reader.read_exact(&mut pinned).is_err() {
            fatal("cannot read pinned pages");
        }
        (0..).zip(pinned.chunks(PAGE as usize)).any(|(index, page)| {
            let start = self.first + index * self.stride;
            let (from, to) = (span.address.max(start), (span.address + span.length).min(start + PAGE));
            let mut mapped = vec![0; to.saturating_sub(from) as usize];
            let source = Span { address: from, length: mapped.len() as u64, ..span };
            from < to
                && memory::copy(&[source], &[Span::of_mut(&mut mapped)]).is_ok()
                && mapped != page[(from - start) as usize..(to - start) as usize]
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn connectx_holdings(device: u8) -> Holdings {
    let (fabric, pid) = (shared::lock(), std::process::id());
    let queue_pairs = fabric.qps.select(|owner, _| (owner.device, owner.process.pid) == (device, pid)).len() as u64;
    Holdings { queue_pairs, pinned_bytes: fabric.pinned_bytes(device, pid) }
}

impl Fabric {
    /// Fails if `bytes` more would take the caller's process past its locked-memory limit on the device.
    pub fn check_locked_memory(&self, caller: Owner, bytes: u64) -> Outcome {
        let limit = self.device(caller).locked_memory;
        if limit == u64::MAX {
            return Ok(());
        }
        let total = self.pinned_bytes(caller.device, caller.process.pid) + bytes.next_multiple_of(PAGE);
        if total <= limit { Ok(()) } else { Err(Errno::NOMEM) }
    }

    fn pinned_bytes(&self, device: u8, pid: u32) -> u64 {
        let pinned_keys = self.keys.iter().filter(|(_, _, key)| key.rights & ON_DEMAND == 0);
        let mrs = pinned_keys.filter(|(_, _, key)| matches!(key.backing, Backing::Memory { .. }));
        let pinned = (mrs.map(|(_, owner, key)| (owner, key.length)))
            .chain(self.cqs.iter().map(|(_, owner, cq)| (owner, u64::from(cq.entries * cq.entry_size))))
            .chain(self.srqs.iter().map(|(_, owner, srq)| (owner, u64::from(srq.entries * srq.stride))))
            .chain(self.qps.iter().map(|(_, owner, qp)| (owner, u64::from(qp.send_blocks) * BLOCK as u64)));
        let own = pinned.filter(|(owner, _)| (owner.device, owner.process.pid) == (device, pid));
        own.map(|(_, bytes)| bytes.next_multiple_of(PAGE)).sum()
    }

    /// Counts what a transfer, which has just moved these spans, has met in their MRs.
    pub fn note_access(&mut self, spans: &[Span]) {
        for &span in spans.iter().filter(|span| span.key != 0 && span.length > 0) {
            let key = &mut self.keys[span.key];
            let Backing::Memory { sample, touched: (low, high), .. } = &mut key.backing else { continue };
            if key.rights & ON_DEMAND != 0 {
                let (first, end) = (span.address / PAGE, (span.address + span.length).div_ceil(PAGE));
                let before = *high - *low;
                *low = if before == 0 { first } else { first.min(*low) };
                *high = end.max(*high);
                self.ledger.counters.first_touches += *high - *low - before;
            // The program may write its bytes during one comparison, and hardly during three.
            } else if sample.is_some_and(|sample| (0..3).all(|_| sample.differs(span))) {
                let what = format!("a transfer used the MR of {:#x}, which was remapped since", span.address);
                self.violation(|count| &mut count.stale_accesses, what);
            }
        }
    }
}
