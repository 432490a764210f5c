//! One rank of weftline in the race's rows of collectives. It follows `drivers/patterns.c` step for step, and takes the
//! same orders from `race.py`.
//!
//! Usage: race-collectives SOCKET RANKS RANK

use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{read, write};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType, connect, socket};
use weftline::{Address, Worker};
use weftline_collectives::Group;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

struct Rank {
    worker: Worker,
    group: Group,
}

impl Rank {
    /// Runs `count` iterations of the test, and returns their seconds.
    fn round(&mut self, test: &str, data: &mut [f64], count: usize) -> Result<f64> {
        let Self { worker, group } = self;
        let (rank, last) = (group.rank(), data.len() - 1);
        group.barrier(worker)?;
        let start = Instant::now();
        match test {
            "barrier" => (0..count).try_for_each(|_| group.barrier(worker))?,
            "allreduce" => {
                for number in 0..count {
                    data[last] = (number + rank) as f64;
                    group.allreduce(worker, data, |a, b| a + b)?;
                    assert_eq!(data[last], (2 * number + 1) as f64);
                }
            }
            "broadcast" | "broadcast-stream" => {
                let takes_turns = test == "broadcast";
                for number in 0..count {
                    let root = if takes_turns { number % 2 } else { 0 };
                    if rank == root {
                        data[last] = number as f64;
                    }
                    group.broadcast(worker, root, data)?;
                    assert_eq!(data[last], number as f64);
                }
                group.barrier(worker)?;
            }
            _ => return Err(format!("there is no test {test}").into()),
        }
        Ok(start.elapsed().as_secs_f64())
    }

    fn trial(&mut self, order: &str) -> Result<f64> {
        let [test, size, count, ..] = order.split(' ').collect::<Vec<_>>()[..] else {
            return Err(format!("cannot read the trial {order:?}").into());
        };
        let (size, count): (usize, usize) = (size.parse()?, count.parse()?);
        let mut data = vec![1.0; size.div_ceil(size_of::<f64>()).max(1)];
        self.round(test, &mut data, count.div_ceil(10))?;
        self.round(test, &mut data, count)
    }
}

fn main() -> Result<()> {
    let [_, path, ranks, rank] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: race-collectives SOCKET RANKS RANK".into());
    };
    let (ranks, rank): (usize, u8) = (ranks.parse()?, rank.parse()?);
    let control = socket(AddressFamily::UNIX, SocketType::SEQPACKET, None)?;
    connect(&control, &SocketAddrUnix::new(path.as_str())?)?;
    let hear = || -> Result<String> {
        let mut message = [0; 8192];
        let len = read(&control, &mut message)?;
        Ok(str::from_utf8(&message[..len])?.into())
    };

    let mut worker = weftline::context()?.worker()?;
    write(&control, format!("{}{}", char::from(rank), worker.address()).as_bytes())?;
    let peers = (0..ranks).map(|_| Ok(worker.add_peer(&hear()?.parse::<Address>()?))).collect::<Result<Vec<_>>>()?;
    let group = Group::new(&mut worker, &peers)?;
    weftline_benches::pin(&[usize::from(rank > 0)]);

    let mut own = Rank { worker, group };
    loop {
        let order = hear()?;
        if order.is_empty() {
            return Ok(());
        }
        write(&control, format!("{rank} {:.9}", own.trial(&order)?).as_bytes())?;
        while poll(&mut [PollFd::new(&control, PollFlags::IN)], Some(&Timespec::default()))? == 0 {
            own.worker.progress();
            std::thread::yield_now();
        }
        hear()?;
    }
}
