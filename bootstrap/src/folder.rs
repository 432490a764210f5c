//! Exchanging addresses through a shared folder, in which an earlier run may have left anything.
//!
//! Nothing is believed unless it quotes something that the reader has just made up:
//!
//! | file | written by | holds, a line each |
//! |---|---|---|
//! | `call` | rank 0, again and again | its worker's name, the job's size, a count, and who is still missing |
//! | `rank-N` | rank N, for each call that it sees | the name from the call, and its address |
//! | `table` | rank 0, once all have answered *its* call | every address |
//!
//! A rank takes the table that holds its own address. Files are private, and appear whole by renaming.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;
use weftline_core::{Address, Error, ErrorKind, Result};

/// The first line of each file.
const FORMAT: &str = "weftline rendezvous 1";
const CALL_INTERVAL: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// An error names this many missing ranks.
const NAMED: usize = 32;

pub struct Folder {
    path: PathBuf,
    /// Who owns the files that we make here. Anyone else's are ignored.
    owner: u32,
    ranks: usize,
    started: Instant,
    timeout: Duration,
}

impl Folder {
    pub fn open(path: PathBuf, ranks: usize, timeout: Duration) -> Result<Self> {
        let owner = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            NamedTempFile::new_in(&path)?.as_file().metadata().map(|metadata| metadata.uid())
        };
        let owner = owner()
            .map_err(|cause| Error::system(format_args!("use the rendezvous folder {}", path.display()), cause))?;
        Ok(Self { path, owner, ranks, started: Instant::now(), timeout })
    }

    pub fn exchange(&self, rank: usize, own: &Address) -> Result<Vec<Address>> {
        let (addresses, mine) = if rank == 0 {
            (self.gather(own), "call".into())
        } else {
            (self.answer(rank, own), format!("rank-{rank}"))
        };
        // Left behind, it would do no harm.
        let _ = fs::remove_file(self.path.join(mine));
        addresses
    }

    fn gather(&self, own: &Address) -> Result<Vec<Address>> {
        let name = format!("{:032x}", own.id().bits());
        let mut addresses = vec![None; self.ranks];
        addresses[0] = Some(own.clone());
        let mut calls = 0;
        loop {
            for (rank, address) in addresses.iter_mut().enumerate().filter(|(_, address)| address.is_none()) {
                if let [call, text] = &self.read(&format!("rank-{rank}"))[..]
                    && *call == name
                {
                    *address = Some(
                        text.parse().map_err(|why| Error::new(ErrorKind::Address, format!("rank {rank}: {why}")))?,
                    );
                }
            }
            let missing: Vec<usize> = (0..self.ranks).filter(|&rank| addresses[rank].is_none()).collect();
            if missing.is_empty() {
                let addresses: Vec<Address> = addresses.into_iter().flatten().collect();
                self.write("table", addresses.iter().map(Address::to_string))?;
                return Ok(addresses);
            }
            if self.started.elapsed() >= CALL_INTERVAL * calls {
                calls += 1;
                self.write("call", [name.clone(), self.ranks.to_string(), calls.to_string(), list(&missing)])?;
            }
            self.pause(|| list(&missing))?;
        }
    }

    fn answer(&self, rank: usize, own: &Address) -> Result<Vec<Address>> {
        let (text, mut answered, mut missing) = (own.to_string(), String::new(), list(&[0]));
        let first_call = self.read("call");
        loop {
            // In this order, so that a call of the job's next exchange is never answered with this address.
            let (call, table) = (self.read("call"), self.read("table"));
            if table.len() == self.ranks && table[rank] == text {
                return table.iter().map(|line| line.parse()).collect();
            }
            if let [name, ranks, _, waiting] = &call[..] {
                let (alive, agreed) = (call != first_call, *ranks == self.ranks.to_string());
                if alive && !agreed {
                    let message = format!(
                        "rank 0 in {} has a job of {ranks} ranks, and rank {rank} one of {}",
                        self.path.display(),
                        self.ranks
                    );
                    return Err(Error::new(ErrorKind::Setting, message));
                }
                if agreed && *name != answered {
                    self.write(&format!("rank-{rank}"), [name.clone(), text.clone()])?;
                    answered.clone_from(name);
                }
                if alive {
                    missing.clone_from(waiting);
                }
            }
            self.pause(|| missing.clone())?;
        }
    }

    /// Sleeps a little, or fails if the time is up.
    fn pause(&self, missing: impl Fn() -> String) -> Result<()> {
        let waited = self.started.elapsed();
        if waited >= self.timeout {
            let (path, timeout, setting) = (self.path.display(), self.timeout, crate::TIMEOUT.name);
            let message =
                format!("{} of {} did not turn up in {path} within {timeout:?} ({setting})", missing(), self.ranks);
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        // However large the job, all its ranks together look about a thousand times a second.
        let shortest = Duration::from_millis(self.ranks as u64).min(LONGEST_PAUSE);
        std::thread::sleep((waited / 8).min(Duration::from_millis(50)).max(shortest));
        // Opening the folder makes a network file system look for new files.
        let _ = fs::read_dir(&self.path);
        Ok(())
    }

    /// The lines of a file after its format; none if it is missing, unreadable or not ours.
    fn read(&self, name: &str) -> Vec<String> {
        let (path, mut text) = (self.path.join(name), String::new());
        let ours = fs::symlink_metadata(&path).is_ok_and(|metadata| metadata.is_file() && metadata.uid() == self.owner);
        let read = ours && fs::File::open(path).and_then(|mut file| file.read_to_string(&mut text)).is_ok();
        let mut lines = text.lines();
        if read && lines.next() == Some(FORMAT) { lines.map(String::from).collect() } else { Vec::new() }
    }

    fn write(&self, name: &str, lines: impl IntoIterator<Item = String>) -> Result<()> {
        let text: String = [FORMAT.into()].into_iter().chain(lines).map(|line| line + "\n").collect();
        let path = self.path.join(name);
        let write = || {
            weftline_core::limits::check_file_size(text.len())?;
            let mut file = NamedTempFile::new_in(&self.path)?;
            file.write_all(text.as_bytes())?;
            file.into_temp_path().persist(&path).map_err(|failure| failure.error)
        };
        write().map_err(|cause| Error::system(format_args!("write {}", path.display()), cause))
    }
}

fn list(ranks: &[usize]) -> String {
    let named = ranks.iter().take(NAMED).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks.len() {
        1 => format!("rank {named}"),
        ..=NAMED => format!("ranks {named}"),
        all => format!("ranks {named} and {} more", all - NAMED),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use weftline_core::Secret;

    use super::*;

    /// Runs the given (rank, job size, delay in ms) side by side.
    fn meet(path: &Path, ranks: &[(usize, usize, u64)], timeout: u64) -> Vec<(Address, Result<Vec<Address>>)> {
        let one = |&(rank, size, delay): &(usize, usize, u64)| {
            std::thread::sleep(Duration::from_millis(delay));
            let own = Address::new(Secret::generate().unwrap(), &[]);
            let all = Folder::open(path.into(), size, Duration::from_millis(timeout)).unwrap().exchange(rank, &own);
            (own, all)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = ranks.iter().map(|rank| scope.spawn(|| one(rank))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    #[test]
    fn leftovers_of_an_earlier_run_do_no_harm_whoever_is_late() {
        let folder = tempfile::tempdir().unwrap();
        for late in 0..3 {
            let stale = Folder::open(folder.path().into(), 3, Duration::ZERO).unwrap();
            let address = Address::new(Secret::generate().unwrap(), &[]).to_string();
            stale.write("call", ["old", "3", "1", "rank 1"].map(String::from)).unwrap();
            stale.write("rank-1", ["old".into(), address]).unwrap();
            fs::write(folder.path().join("rank-2"), b"\xff\x00").unwrap();
            let met = meet(folder.path(), &[0, 1, 2].map(|rank| (rank, 3, if rank == late { 80 } else { 0 })), 60_000);
            let own: Vec<_> = met.iter().map(|(own, _)| own.clone()).collect();
            assert!(met.into_iter().all(|(_, all)| all.unwrap() == own));
        }
        let left: Vec<_> = fs::read_dir(folder.path())
            .unwrap()
            .map(|entry| entry.unwrap().metadata().unwrap().mode() & 0o777)
            .collect();
        assert_eq!(left, [0o600]);
    }

    /// Asserts that each of the last `count` ranks ends with an error that holds `text`. The ranks fail at a timeout, and
    /// on a slow host a rank that is there may miss it, so they meet again with longer ones.
    fn assert_fails_with(path: &Path, ranks: &[(usize, usize, u64)], count: usize, text: &str) {
        let mut outcomes = Vec::new();
        for timeout in [500, 5000, 50_000] {
            let met = meet(path, ranks, timeout).into_iter().skip(ranks.len() - count);
            outcomes = met.map(|(_, all)| all.unwrap_err().to_string()).collect();
            if outcomes.iter().all(|error| error.contains(text)) {
                return;
            }
        }
        panic!("{outcomes:?} do not say {text:?}");
    }

    #[test]
    fn every_rank_names_the_one_that_never_turned_up() {
        let folder = tempfile::tempdir().unwrap();
        for (present, missing) in [([0, 1], "rank 2 of 3"), ([1, 2], "rank 0 of 3")] {
            assert_fails_with(folder.path(), &present.map(|rank| (rank, 3, 0)), 2, missing);
        }
    }

    #[test]
    fn ranks_that_disagree_on_the_size_say_so() {
        let folder = tempfile::tempdir().unwrap();
        assert_fails_with(folder.path(), &[(0, 2, 0), (1, 3, 0)], 1, "a job of 2 ranks, and rank 1 one of 3");
    }
}
