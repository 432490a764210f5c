//! A level-triggered epoll set, for ports that keep sockets.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use crate::{Error, ErrorKind, Result};

const BATCH: usize = 64;

/// Descriptors to watch, each under a key of the caller's.
pub struct Poller(OwnedFd);

impl Poller {
    /// An empty set.
    pub fn new() -> Result<Self> {
        crate::limits::make_room_for_descriptors();
        epoll::create(epoll::CreateFlags::CLOEXEC)
            .map(Self)
            .map_err(|cause| Error::system("create an epoll set", cause))
    }

    /// Watches `fd` for input, and for room to write if `writable`.
    pub fn add(&self, fd: impl AsFd, key: u64, writable: bool) -> Result<()> {
        epoll::add(&self.0, fd, epoll::EventData::new_u64(key), interest(writable)).map_err(|cause| match cause {
            Errno::NOSPC => Error::new(ErrorKind::Limit, "cannot watch a descriptor: raise fs.epoll.max_user_watches")
                .with_source(std::io::Error::from(cause)),
            _ => Error::system("watch a descriptor", cause),
        })
    }

    /// Changes the key and the interest of a descriptor in the set.
    pub fn change(&self, fd: impl AsFd, key: u64, writable: bool) {
        // It fails only for a descriptor outside the set, which then has no events to change.
        let _ = epoll::modify(&self.0, fd, epoll::EventData::new_u64(key), interest(writable));
    }

    /// Stops watching `fd`. Closing is not enough, since a forked child may hold a copy.
    pub fn remove(&self, fd: impl AsFd) {
        // It fails only for a descriptor that is already out.
        let _ = epoll::delete(&self.0, fd);
    }

    /// The keys of a batch of ready descriptors, without waiting.
    pub fn ready(&self) -> impl ExactSizeIterator<Item = u64> + use<> {
        let mut events = [MaybeUninit::uninit(); BATCH];
        let mut keys = [0; BATCH];
        let events = epoll::wait(&self.0, &mut events, Some(&Timespec::default())).map_or(&mut [][..], |found| found.0);
        for (key, event) in keys.iter_mut().zip(events.iter()) {
            *key = event.data.u64();
        }
        keys.into_iter().take(events.len())
    }
}

fn interest(writable: bool) -> epoll::EventFlags {
    if writable { epoll::EventFlags::IN | epoll::EventFlags::OUT } else { epoll::EventFlags::IN }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
