//! How `--listen` and `--connect` meet: each side names its version, and proves that it has the user's key.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use weftline_core::handshake::{Handshake, MAX_UNPROVEN, Stage};
use weftline_core::{Address, Secret};

use crate::output;

/// The first bytes that each side sends.
const VERSION: &[u8] = b"weftline perf 2\n";

/// The user's key, as the address whose secret the transports' handshake proves.
pub struct Key(Address);

impl Key {
    pub fn load() -> Result<Self> {
        // The prefix keeps a proof for `perf` from opening any other listener of this user.
        Ok(Self(Address::new(Secret::from_key(&[VERSION, &weftline::user_key()?].concat()), &[])))
    }
}

/// A connection whose other side is not yet admitted. Its few bytes always fit in the socket, so it waits only to read.
struct Greeting {
    stream: TcpStream,
    /// How many bytes of the other side's `VERSION` have arrived.
    heard: usize,
    handshake: Handshake,
}

impl Greeting {
    fn start(mut stream: TcpStream, handshake: Handshake) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.write_all(VERSION)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, heard: 0, handshake })
    }

    /// Reads what has arrived. Returns whether both sides have proven the key.
    fn advance(&mut self, key: &Key) -> Result<bool> {
        while self.heard < VERSION.len() {
            let mut byte = [0];
            match self.stream.read_exact(&mut byte) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(false),
                read => read.context("it did not greet")?,
            }
            ensure!(byte[0] == VERSION[self.heard], "it is not `weftline perf`, or is of another version");
            self.heard += 1;
        }
        loop {
            match self.handshake.advance(self.stream.as_fd()) {
                Ok(Stage::Proven) => self.handshake.proceed(&key.0, 0),
                Ok(Stage::Accepted) => return Ok(true),
                Ok(Stage::Declined) => bail!("it declined the call"),
                Ok(_) => return Ok(false),
                // The other side is of another release, and the error says so.
                Err(error) if error.kind() == weftline::ErrorKind::Unavailable => return Err(error.into()),
                Err(_) if self.handshake.is_calling() => bail!("it has another key; {}", weftline::user_key_advice()),
                Err(_) => bail!("it has another key"),
            }
        }
    }

    fn finish(self) -> Result<TcpStream> {
        self.stream.set_nonblocking(false)?;
        Ok(self.stream)
    }
}

/// Greets the listener at the other end of `stream`.
pub fn call(stream: TcpStream, key: &Key, timeout: Duration) -> Result<TcpStream> {
    let deadline = Instant::now() + timeout;
    let mut greeting = Greeting::start(stream, Handshake::call(&key.0)?)?;
    while !greeting.advance(key)? {
        let left = deadline.checked_duration_since(Instant::now());
        let left = left.with_context(|| format!("it did not answer within {timeout:?}"))?;
        wait(&mut [PollFd::new(&greeting.stream, PollFlags::IN)], Some(&left.try_into()?))?;
    }
    greeting.finish()
}

/// Waits for the first caller that has the key. Callers are greeted side by side, so a silent one holds up nobody.
pub fn admit(listener: &TcpListener, key: &Key) -> Result<TcpStream> {
    let ignore = |caller, why: anyhow::Error| output::complain(&format!("ignored a call from {caller}: {why:#}\n"));
    let mut callers: Vec<(SocketAddr, Greeting)> = Vec::new();
    listener.set_nonblocking(true)?;
    loop {
        let mut sockets = vec![PollFd::new(listener, PollFlags::IN)];
        sockets.extend(callers.iter().map(|(_, greeting)| PollFd::new(&greeting.stream, PollFlags::IN)));
        wait(&mut sockets, None)?;
        for (caller, mut greeting) in std::mem::take(&mut callers) {
            match greeting.advance(key) {
                Ok(true) => return greeting.finish(),
                Ok(false) => callers.push((caller, greeting)),
                Err(why) => ignore(caller, why),
            }
        }
        let crowded = match listener.accept() {
            Ok((stream, caller)) => {
                match Greeting::start(stream, Handshake::answer(&key.0)) {
                    Ok(greeting) => callers.push((caller, greeting)),
                    Err(why) => ignore(caller, why),
                }
                callers.len() > MAX_UNPROVEN
            }
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => false,
            // Hanging up on a caller frees a descriptor.
            Err(_) if !callers.is_empty() => true,
            Err(cause) => return Err(cause).context("cannot accept a call"),
        };
        if crowded {
            ignore(callers.remove(0).0, anyhow!("it has proven no key, and later callers need its place"));
        }
    }
}

fn wait(sockets: &mut [PollFd<'_>], timeout: Option<&Timespec>) -> Result<()> {
    match poll(sockets, timeout) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(cause) => Err(cause).context("cannot wait for the other side"),
    }
}
