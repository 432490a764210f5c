//! The side channel over which the two processes agree on each trial: one JSON value a line.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::greeting::{self, Key};
use crate::{Usage, output, run};

pub const DEFAULT_PORT: &str = "13370";
const LONGEST_LINE: u64 = 16 << 20;
const TO_CONNECT: Duration = Duration::from_secs(5);
const TO_GREET: Duration = Duration::from_secs(10);

pub struct Control {
    channel: BufReader<File>,
    child: Option<Child>,
}

impl Control {
    fn over(channel: impl Into<OwnedFd>, child: Option<Child>) -> Self {
        Self { channel: BufReader::new(channel.into().into()), child }
    }

    /// Starts a local process that serves.
    pub fn child(cpu: Option<usize>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["perf", "--serve-parent"])
            .args(cpu.map(|cpu| format!("--cpus={cpu}")))
            .stdin(OwnedFd::from(theirs));
        Ok(Self::over(ours, Some(run::spawn_dependent(&mut command).context("cannot start the second process")?)))
    }

    pub fn parent() -> Result<Self> {
        Ok(Self::over(std::io::stdin().as_fd().try_clone_to_owned()?, None))
    }

    /// Waits for the first caller that is a `weftline perf` with the same key.
    pub fn listen(address: &str) -> Result<Self> {
        let key = Key::load()?;
        let listener = match address.parse::<u16>() {
            Ok(port) => TcpListener::bind(("::", port)).or_else(|_| TcpListener::bind(("0.0.0.0", port))),
            Err(_) => TcpListener::bind(&resolve("--listen", address)?[..]),
        };
        let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
        output::complain(&format!("listening on {}\n", listener.local_addr()?));
        Ok(Self::over(greeting::admit(&listener, &key)?, None))
    }

    pub fn connect(address: &str) -> Result<Self> {
        let targets = resolve("--connect", address)?;
        let key = Key::load()?;
        let mut outcome = Err(anyhow!("it has no address"));
        for target in targets {
            outcome = outcome.or_else(|_| Ok(TcpStream::connect_timeout(&target, TO_CONNECT)?));
        }
        let greeted = outcome.and_then(|stream| greeting::call(stream, &key, TO_GREET));
        Ok(Self::over(greeted.with_context(|| format!("cannot reach a `weftline perf --listen` at {address}"))?, None))
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.channel.get_mut().write_all(line.as_bytes()).context("the other process has gone")
    }

    /// The next message, or `None` once the other side has hung up.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        (&mut self.channel).take(LONGEST_LINE).read_line(&mut line).context("the other process has gone")?;
        (!line.is_empty())
            .then(|| serde_json::from_str(&line).context("the other process is of another version"))
            .transpose()
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            // Between trials it holds nothing, and after a failure it is of no use. Errors mean that it has gone.
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn resolve(flag: &str, address: &str) -> Result<Vec<std::net::SocketAddr>> {
    match address.to_socket_addrs() {
        Ok(found) => Ok(found.collect()),
        Err(cause) if cause.kind() == std::io::ErrorKind::InvalidInput => {
            Err(Usage(format!("{flag}: {address:?} is not HOST:PORT")).into())
        }
        Err(cause) => Err(cause).with_context(|| format!("cannot look up {address}")),
    }
}
