//! Version 1 of PMI's wire protocol, which MPICH's launchers and Slurm's `pmi2` plugin speak: on an inherited
//! socket, each line of `name=value` words is answered by one.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::SendFlags;
use weftline_core::{Address, Error, ErrorKind, Result};

use crate::launcher::{self, Store};

/// Some launchers cut a whole line, and not just a value, at 1,024 characters.
const LONGEST_PIECE: usize = 640;
const LONGEST_LINE: u64 = 64 << 10;
/// Ends each piece of a value but the last.
const CONTINUED: char = '+';

pub struct Pmi {
    socket: BufReader<UnixStream>,
    place: (usize, usize),
    timeout: Duration,
    store: String,
    piece: usize,
}

fn broken(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("cannot use the launcher's PMI: {why}"))
}

fn number<T: std::str::FromStr>(name: &str) -> Result<T> {
    let text = std::env::var(name).unwrap_or_default();
    text.parse().map_err(|_| broken(format_args!("{name}={text:?} is no number")))
}

/// As `write_all`, without SIGPIPE.
fn send_all(socket: &UnixStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::retry_on_intr(|| rustix::net::send(socket, bytes, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

impl Pmi {
    pub fn from_environment(timeout: Duration) -> Result<Self> {
        let (descriptor, place) = (number("PMI_FD")?, (number("PMI_RANK")?, number("PMI_SIZE")?));
        // SAFETY: this only copies a descriptor, if there is one.
        let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) };
        // SAFETY: the copy is new, and so ours alone.
        let file = (copy >= 0).then(|| unsafe { std::fs::File::from_raw_fd(copy) });
        let socket = file.filter(|file| file.metadata().is_ok_and(|metadata| metadata.file_type().is_socket()));
        let missing = || broken(format_args!("PMI_FD={descriptor} is no socket; a wrapper may have closed it"));
        Self::open(std::os::fd::OwnedFd::from(socket.ok_or_else(missing)?).into(), place, timeout)
    }

    pub fn open(socket: UnixStream, place: (usize, usize), timeout: Duration) -> Result<Self> {
        let mut this = Self { socket: BufReader::new(socket), place, timeout, store: String::new(), piece: 0 };
        this.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let longest = this.ask("get_maxes", "maxes")?.get("vallen_max").and_then(|text| text.parse::<usize>().ok());
        // That counts a terminator, and we add a mark.
        let piece = longest.and_then(|longest| longest.checked_sub(2)).filter(|&piece| piece > 0);
        this.piece = piece.ok_or_else(|| broken("it takes no values"))?.min(LONGEST_PIECE);
        this.store =
            this.ask("get_my_kvsname", "my_kvsname")?.remove("kvsname").ok_or_else(|| broken("it names no store"))?;
        Ok(this)
    }

    fn ask(&mut self, command: &str, expected: &str) -> Result<HashMap<String, String>> {
        let (mut line, verb) = (Vec::new(), command.split(' ').next().unwrap_or(command));
        let mut converse = || {
            self.socket.get_ref().set_read_timeout(Some(self.timeout.max(Duration::from_millis(1))))?;
            send_all(self.socket.get_ref(), format!("cmd={command}\n").as_bytes())?;
            (&mut self.socket).take(LONGEST_LINE).read_until(b'\n', &mut line)
        };
        match converse() {
            Ok(0) => return Err(broken(format_args!("it hung up at `{verb}`"))),
            Ok(_) => {}
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Err(launcher::timed_out(self.timeout)),
            Err(cause) => return Err(Error::system("talk to the launcher", cause)),
        }
        let line = String::from_utf8_lossy(&line);
        let words = line.split_whitespace().filter_map(|word| word.split_once('='));
        let answer: HashMap<String, String> = words.map(|(name, value)| (name.into(), value.into())).collect();
        if answer.get("cmd").is_none_or(|name| name != expected) || answer.get("rc").is_some_and(|code| code != "0") {
            return Err(broken(format_args!(
                "it answered `{verb}` with {:?}",
                line.chars().take(120).collect::<String>()
            )));
        }
        Ok(answer)
    }
}

impl Store for Pmi {
    fn place(&self) -> (usize, usize) {
        self.place
    }

    fn publish(&mut self, key: &str, value: &str, timeout: Duration) -> Result<()> {
        self.timeout = timeout;
        for (at, start) in (0..value.len()).step_by(self.piece).enumerate() {
            let mut piece = value[start..value.len().min(start + self.piece)].to_string();
            piece.extend((start + self.piece < value.len()).then_some(CONTINUED));
            self.ask(
                &format!("put kvsname={} key={key}-{}-{at} value={piece}", self.store, self.place.0),
                "put_result",
            )?;
        }
        self.ask("barrier_in", "barrier_out").map(drop)
    }

    fn fetch(&mut self, rank: usize, key: &str) -> Result<String> {
        let mut value = String::new();
        for at in 0..2 * Address::MAX_LEN {
            let mut answer = self.ask(&format!("get kvsname={} key={key}-{rank}-{at}", self.store), "get_result")?;
            value += &answer.remove("value").unwrap_or_default();
            if !value.ends_with(CONTINUED) {
                break;
            }
            value.pop();
        }
        Ok(value)
    }

    fn finalize(&mut self) {
        // The process is exiting, and has nobody to tell of a failure.
        let _ = self.ask("finalize", "finalize_ack");
    }

    fn abort(&mut self, status: i32) {
        // It has no answer. A launcher that does not know it still sees the socket close without `finalize`.
        let _ = send_all(self.socket.get_ref(), format!("cmd=abort exitcode={status}\n").as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::{Barrier, Mutex};

    use weftline_core::{Hint, Secret};

    use super::*;

    /// One rank's end of a launcher that, like some real ones, cuts long values short without a word.
    fn serve(socket: UnixStream, store: &Mutex<HashMap<String, String>>, barrier: &Barrier) {
        for line in BufReader::new(&socket).lines().map(Result::unwrap) {
            let words: HashMap<_, _> = line.split(' ').map(|word| word.split_once('=').unwrap()).collect();
            let answer = match words["cmd"] {
                "init" => "response_to_init rc=0".into(),
                "get_maxes" => "maxes kvsname_max=256 keylen_max=64 vallen_max=100".into(),
                "get_my_kvsname" => "my_kvsname kvsname=job".into(),
                "put" => {
                    store.lock().unwrap().insert(words["key"].into(), words["value"].chars().take(99).collect());
                    "put_result rc=0 msg=success".into()
                }
                "barrier_in" => (barrier.wait(), "barrier_out".into()).1,
                _ => format!("get_result rc=0 value={}", store.lock().unwrap()[words["key"]]),
            };
            writeln!(&socket, "cmd={answer}").unwrap();
        }
    }

    #[test]
    fn long_addresses_arrive_whole_in_each_of_two_exchanges() {
        let (store, barrier, timeout) = (Mutex::default(), Barrier::new(3), Duration::from_secs(60));
        let address =
            |hints| Address::new(Secret::generate().unwrap(), &vec![Hint { transport: 2, bytes: vec![1; 26] }; hints]);
        let rounds = [[0, 1, 200].map(address), [8, 0, 3].map(address)];
        std::thread::scope(|scope| {
            for rank in 0..3 {
                let ((ours, theirs), rounds) = (UnixStream::pair().unwrap(), &rounds);
                scope.spawn(|| serve(theirs, &store, &barrier));
                scope.spawn(move || {
                    let mut pmi = Pmi::open(ours, (rank, 3), timeout).unwrap();
                    for (round, all) in (1..).zip(rounds) {
                        assert_eq!(
                            launcher::trade(&mut pmi, round, &all[rank], None, timeout).unwrap(),
                            (rank, all.to_vec())
                        );
                    }
                });
            }
        });
    }

    #[test]
    fn a_launcher_that_refuses_or_is_silent_is_named() {
        for (said, expected) in
            [("cmd=response_to_init rc=-1\n", "answered `init`"), ("", "WEFTLINE_RENDEZVOUS_TIMEOUT")]
        {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            theirs.write_all(said.as_bytes()).unwrap();
            let error = Pmi::open(ours, (0, 2), Duration::from_millis(20)).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
