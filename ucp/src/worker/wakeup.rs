//! Sleeping until a worker has something to do.
//!
//! UCP's callers sleep on one descriptor with no timeout. So it is an epoll set that holds weftline's descriptor, each
//! listener's, and a timer for the longest sleep that weftline allows.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, epoll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use weftline::Error;
use weftline_core::poller::Poller;

use super::{Locked, State, Worker};
use crate::abi::*;
use crate::status::{Result, Status, status};

/// The sleep while a call is open, whose socket is not in the set.
const NAP: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

pub struct Wakeup {
    pub set: Poller,
    timer: OwnedFd,
    /// Whether the set is a member of one of the caller's.
    has_joined: bool,
}

impl State {
    fn wakeup(&mut self) -> Result<&mut Wakeup> {
        let wakeup = match self.wakeup.take() {
            Some(wakeup) => wakeup,
            None => {
                let set = Poller::new()?;
                let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)
                    .map_err(|cause| Error::system("create a timer", cause))?;
                let listeners = self.listeners.iter().map(|(_, listener)| listener.inner.as_fd());
                listeners.chain([self.inner.descriptor()?, timer.as_fd()]).try_for_each(|fd| set.add(fd, 0, false))?;
                Wakeup { set, timer, has_joined: false }
            }
        };
        Ok(self.wakeup.insert(wakeup))
    }

    /// Has the caller's epoll set report this worker's events, with `user_data`.
    pub fn join_callers_set(&mut self, callers: c_int, user_data: Cookie, is_edge_triggered: bool) -> Result {
        if callers < 0 {
            return Err(Status::INVALID_PARAM.because("the event descriptor is negative"));
        }
        let wakeup = self.wakeup()?;
        wakeup.has_joined = true;
        let flags =
            epoll::EventFlags::IN | if is_edge_triggered { epoll::EventFlags::ET } else { epoll::EventFlags::empty() };
        // SAFETY: the caller keeps its descriptor open during the call.
        let callers = unsafe { BorrowedFd::borrow_raw(callers) };
        epoll::add(callers, &wakeup.set, epoll::EventData::new_ptr(user_data), flags).map_err(|cause| {
            Status::INVALID_PARAM.because(Error::system("join the event descriptor's epoll set", cause))
        })
    }

    /// Prepares for a sleep on the set, which it returns. It fails as `BUSY` if there is work now.
    fn arm(&mut self, worker: &Locked<'_>) -> Result<c_int> {
        self.post_held(worker);
        let calls = if self.endpoints.is_calling() { NAP } else { LONGEST_SLEEP };
        let listeners = self.listeners.iter().map(|(_, listener)| listener.inner.next_timeout());
        let limit = listeners.fold(calls, Duration::min).min(self.tend_peers()).max(NAP).min(self.inner.arm()?);
        self.collect(worker);
        self.pace.look_next();
        if limit.is_zero() || self.has_notices() || worker.requests().finished().first().is_some() {
            return Err(Status::BUSY);
        }
        let wakeup = self.wakeup()?;
        let time = Itimerspec { it_interval: Timespec::default(), it_value: limit.try_into().unwrap_or_default() };
        timerfd_settime(&wakeup.timer, TimerfdTimerFlags::empty(), &time)
            .map_err(|cause| Error::system("set a timer", cause))?;
        Ok(wakeup.set.as_fd().as_raw_fd())
    }
}

fn arm(worker: Option<&Worker>) -> Result<c_int> {
    let worker = worker.require("worker")?.lock();
    worker.worker.context.check_feature(UCP_FEATURE_WAKEUP)?;
    worker.with(|state| state.arm(&worker))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: Option<&Worker>, out: Out<c_int>) -> Status {
    status(|| {
        let (worker, out) = (worker.require("worker")?, out.require("room for the descriptor")?);
        worker.context.check_feature(UCP_FEATURE_WAKEUP)?;
        worker.lock().with(|state| match state.wakeup()? {
            Wakeup { has_joined: true, .. } => Err(Status::UNSUPPORTED),
            Wakeup { set, .. } => {
                out.write(set.as_fd().as_raw_fd());
                Ok(())
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: Option<&Worker>) -> Status {
    status(|| arm(worker).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: Option<&Worker>) -> Status {
    status(|| match arm(worker) {
        Err(Status::BUSY) => Ok(()),
        armed => {
            // SAFETY: the set stays open for as long as its worker.
            let mut set = [PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(armed?) }, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut set, None))
                .map_err(|cause| Error::system("wait for events", cause))?;
            Ok(())
        }
    })
}

/// Any thread may call it, in any thread mode.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: Option<&Worker>) -> Status {
    status(|| worker.require("worker").map(|worker| worker.waker.wake()))
}

/// It may return at any time, and its caller looks at the memory again.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: Option<&Worker>, _address: Cookie) {
    std::hint::spin_loop();
}
