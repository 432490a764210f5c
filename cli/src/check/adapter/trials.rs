//! What weftline assumes of an adapter, each with a trial that fails if it is not so. A trial repeats its step until its
//! time is up, and says what it has found.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, bail};
use weftline::{Access, Context, DeviceInfo, ErrorKind};

use super::pair::Pair;
use crate::pattern;

pub struct Trial {
    pub name: &'static str,
    pub run: fn(&Context, &DeviceInfo, Duration) -> Result<String>,
}

pub static TRIALS: [Trial; 5] = [
    Trial { name: "doorbells", run: doorbells },
    Trial { name: "revoked keys", run: revoked_keys },
    Trial { name: "flush ordering", run: flush_ordering },
    Trial { name: "exported keys", run: exported_keys },
    Trial { name: "speed", run: speed },
];

const NO_DEVICE_ACCESS: &str = "not tried, as the adapter gets no access to memory";

fn fact<'a>(port: &'a DeviceInfo, name: &str) -> Option<&'a str> {
    port.facts.iter().find(|fact| fact.0 == name).map(|fact| fact.1.as_str())
}

/// Calls `step` with 1, 2 and so on, at least `least` times and until the time is up. Returns how often.
fn repeat(time: Duration, least: u64, mut step: impl FnMut(u64) -> Result<()>) -> Result<u64> {
    let (start, mut count) = (Instant::now(), 0);
    while count < least || start.elapsed() < time {
        count += 1;
        step(count)?;
    }
    Ok(count)
}

/// A BlueFlame copy of one to four blocks must not mix with another thread's. libmlx5 has 16 registers by default.
fn doorbells(context: &Context, _: &DeviceInfo, time: Duration) -> Result<String> {
    const THREADS: usize = 28;
    const LONGEST: u64 = 226;
    let mut pairs = Vec::new();
    // A low `ulimit -l` allows fewer workers, and so a weaker trial.
    while pairs.len() < THREADS {
        match Pair::connect(context) {
            Ok(pair) => pairs.push(pair),
            Err(_) if pairs.len() >= 2 => break,
            Err(error) => return Err(error),
        }
    }
    let mut paths = BTreeMap::<String, usize>::new();
    for pair in &mut pairs {
        *paths.entry(pair.data_path()?).or_default() += 1;
    }
    let talk = |thread: u64, pair: &mut Pair| {
        repeat(time, LONGEST, |count| pair.carry((count % LONGEST + 1) as usize, thread << 32 | count))
    };
    let messages = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..).zip(&mut pairs).map(|(thread, pair)| scope.spawn(move || talk(thread, pair))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a thread has panicked"))?)
            .sum::<Result<u64>>()
    })?;
    let paths: Vec<_> = paths.iter().map(|(path, count)| format!("{count} {path}")).collect();
    Ok(format!("{messages} messages of 1 to {LONGEST} bytes from {} threads ({})", pairs.len(), paths.join("; ")))
}

/// The driver may give a revoked rkey to the next registration, here of the very same bytes.
fn revoked_keys(context: &Context, _: &DeviceInfo, time: Duration) -> Result<String> {
    const LEN: usize = 4096;
    let mut pair = Pair::connect(context)?;
    let mut memory = Some(context.register(vec![0; LEN], Access::ALL)?);
    let rounds = repeat(time, 3, |round| {
        let old = memory.take().context("the last round has registered it")?;
        let key = context.unpack_key(&old.pack_key())?;
        pair.put(&key, LEN, round).context("a put with a good key failed")?;
        let new = memory.insert(context.register(old.into_vec(), Access::ALL)?);
        match pair.put(&key, LEN, 0) {
            Err(error) if error.kind() == ErrorKind::Revoked => {}
            Err(error) => bail!("a put with a revoked key was not refused in good order: {error}"),
            Ok(()) => bail!("a put with a revoked key succeeded"),
        }
        let mut bytes = [0; LEN];
        new.read(0, &mut bytes)?;
        pattern::verify(&bytes, LEN, round).context("a put with a revoked key has changed memory")
    })?;
    Ok(format!("{rounds} puts with a revoked key were refused, and changed nothing"))
}

/// A put that has finished must be in memory. Its last bytes are the likeliest to be late, and so are read first.
fn flush_ordering(context: &Context, _: &DeviceInfo, time: Duration) -> Result<String> {
    const LENS: [usize; 5] = [8, 200, 4096, 60_000, 300_000];
    let (mut pair, memory) = (Pair::connect(context)?, context.register(vec![0; LENS[4]], Access::ALL)?);
    let (key, mut bytes) = (context.unpack_key(&memory.pack_key())?, vec![0; LENS[4]]);
    let puts = repeat(time, LENS.len() as u64, |count| {
        let len = LENS[count as usize % LENS.len()];
        pair.put(&key, len, count)?;
        let (start, end) = bytes[..len].split_at_mut(len - 8);
        memory.read(len - 8, end)?;
        memory.read(0, start)?;
        pattern::verify(&bytes[..len], len, count).context("a finished put was not in memory")
    })?;
    Ok(if pair.has_emulated()? {
        NO_DEVICE_ACCESS.into()
    } else {
        format!("{puts} puts were in memory when they finished")
    })
}

/// A port whose XGVMI probe has passed must be able to use an exported key.
fn exported_keys(context: &Context, port: &DeviceInfo, _: Duration) -> Result<String> {
    const LEN: usize = 100_000;
    match fact(port, "exported keys") {
        Some("work") => {}
        other => return Ok(other.unwrap_or("unsupported: the port is not driven by mlx5").into()),
    }
    let (mut pair, memory) = (Pair::connect(context)?, context.register(vec![0; LEN], Access::ALL)?);
    let imported = context.import(&memory.export_key()?)?;
    pair.put(&context.unpack_key(&imported.pack_key())?, LEN, 1)?;
    pattern::verify(&memory.into_vec(), LEN, 1)?;
    Ok("the XGVMI probe passed, and a put through an imported key arrived".into())
}

/// The bytes pass through the adapter and its PCIe link both ways, and never reach the cable.
fn speed(context: &Context, port: &DeviceInfo, time: Duration) -> Result<String> {
    const LEN: usize = 1 << 20;
    const WINDOW: usize = 4;
    let mut pair = Pair::connect(context)?;
    let [source, room] = [context.allocate(LEN, Access::READ)?, context.allocate(LEN, Access::READ)?];
    let mut bytes = vec![0; LEN];
    pattern::fill(&mut bytes, 1);
    source.write(0, &bytes)?;
    let key = context.unpack_key(&source.pack_key())?;
    let mut window = |_| {
        let Pair { initiator, target, peer } = &mut pair;
        initiator.scope(|scope| {
            let gets: Vec<_> =
                (0..WINDOW).map(|_| scope.get(*peer, key.at(0), room.slice(..)?)).collect::<Result<_, _>>()?;
            while !gets.iter().all(|get| scope.is_finished(get, Duration::ZERO)) {
                scope.progress();
                target.progress();
            }
            Ok(())
        })
    };
    // The first windows register the room, and make the lane's further QPs.
    repeat(Duration::ZERO, 3, &mut window)?;
    let start = Instant::now();
    let windows = repeat(time, 1, &mut window)?;
    let gigabits = (windows as usize * WINDOW * LEN) as f64 / start.elapsed().as_secs_f64() / 125e6;
    room.read(0, &mut bytes)?;
    pattern::verify(&bytes, LEN, 1)?;
    Ok(format!(
        "it reads its own host's memory at {gigabits:.1} Gb/s; the port has {}",
        fact(port, "speed").unwrap_or("no speed")
    ))
}
