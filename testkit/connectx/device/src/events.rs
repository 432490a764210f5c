//! Event channels. Each is a FIFO in the fabric's folder, so any process can wake its reader.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::IntoRawFd;
use std::path::PathBuf;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};
use zerocopy::IntoBytes;

use crate::fabric::{Fabric, Owner};
use crate::interpose::{self, Role};
use crate::{Outcome, shared};

/// From `enum ibv_event_type`.
#[derive(Clone, Copy)]
pub enum Event {
    CqError = 0,
    RequestError = 2,
    AccessError = 3,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    LidChange = 11,
    LastWqeReached = 16,
}

/// The bytes in one record of a completion channel, and of an asynchronous one.
pub const COMPLETION_RECORD: usize = 8;
pub const ASYNC_RECORD: usize = 16;

/// The events that one object has sent to one channel.
#[derive(Clone, Copy)]
pub struct Source {
    /// 0 if there is none.
    channel: u32,
    /// The library's pointer to the object, with which each record starts.
    cookie: u64,
    sent: u32,
}

fn path(channel: u32) -> PathBuf {
    shared::folder().join(format!("channel-{channel:x}"))
}

/// Opening for both directions neither blocks nor risks `SIGPIPE`. It fails once the channel is closed.
fn connect(channel: u32) -> Option<File> {
    match open(path(channel), OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()) {
        Ok(fd) => Some(fd.into()),
        Err(rustix::io::Errno::NOENT) => None,
        Err(errno) => crate::fatal(format_args!("cannot reach an event channel: {errno}")),
    }
}

pub fn unlink(channel: u32) {
    _ = fs::remove_file(path(channel));
}

impl Source {
    pub fn new(channel: u32, cookie: u64) -> Self {
        Self { channel, cookie, sent: 0 }
    }

    fn send(&mut self, record: &[u64]) {
        if self.channel != 0 && connect(self.channel).is_some_and(|mut fifo| fifo.write_all(record.as_bytes()).is_ok())
        {
            self.sent += 1;
        }
    }

    pub fn notify(&mut self) {
        self.send(&[self.cookie]);
    }

    pub fn raise(&mut self, event: Event) {
        self.send(&[self.cookie, event as u64]);
    }

    pub fn sent(self) -> u32 {
        self.sent
    }

    /// Takes back the unread events, and gives the number read, which the library waits to see acknowledged.
    pub fn retire(self, record: usize) -> u32 {
        let Some(mut fifo) = (self.sent > 0).then(|| connect(self.channel)).flatten() else { return self.sent };
        let mut unread = Vec::new();
        // The read ends with `WouldBlock`, and keeps what came before.
        _ = fifo.read_to_end(&mut unread);
        let (ours, others): (Vec<_>, Vec<_>) =
            unread.chunks(record).partition(|record| record.starts_with(self.cookie.as_bytes()));
        _ = fifo.write_all(&others.concat());
        self.sent.saturating_sub(ours.len() as u32)
    }
}

impl Fabric {
    /// Gives the new channel's number and its descriptor.
    pub fn open_channel(&mut self, caller: Owner) -> Outcome<(u32, u32)> {
        let id = self.channels.insert(caller, ())?;
        let opened = mkfifoat(CWD, path(id), Mode::RUSR | Mode::WUSR)
            .and_then(|()| open(path(id), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()));
        self.counters().live.channels += 1;
        let fd = opened.inspect_err(|_| self.close_channel(id))?.into_raw_fd();
        interpose::assign(fd, Role::Channel(id));
        Ok((id, fd as u32))
    }

    pub fn close_channel(&mut self, id: u32) {
        unlink(id);
        self.channels.remove(id);
        self.counters().live.channels -= 1;
    }
}
