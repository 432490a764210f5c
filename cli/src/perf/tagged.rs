//! The timed loops of the tagged tests, on the library's safe API.

use anyhow::{Context, Result};
use weftline::{Completion, Tag};

use super::trial::Side;
use crate::pattern;

const DATA: Tag = Tag(2);
pub const ALL_ARRIVED: Tag = Tag(3);

pub fn ping_pong(side: &mut Side, count: u64) -> Result<()> {
    let (verify, size, from_peer, leads) = (side.trial.verify, side.trial.size, side.pattern(DATA), side.leads);
    let send = |side: &mut Side, seed| {
        if verify {
            pattern::fill(&mut side.buffers[0], seed);
        }
        side.worker.send(side.peer, DATA, &side.buffers[0])
    };
    side.repeat(count, |side, number| {
        if leads {
            send(side, 2 * number)?;
        }
        let status = side.worker.recv(from_peer, &mut side.buffers[1])?;
        if verify {
            pattern::verify(&side.buffers[1][..status.len], size, 2 * number + u64::from(leads))?;
        }
        if !leads {
            send(side, 2 * number + 1)?;
        }
        Ok(())
    })
}

/// The context and the buffer of the next operation to finish.
#[inline]
pub fn next_buffer(side: &mut Side) -> Result<(u64, Vec<u8>)> {
    let completion: Completion = side.worker.wait_any(None).context("no operation is left")?;
    completion.result()?;
    Ok((completion.context(), completion.into_vec().context("a buffer did not come back")?))
}

/// Posts `count` operations through `post`, each on a buffer of the window, and waits for them all.
#[inline]
pub fn windowed(
    side: &mut Side,
    count: u64,
    mut post: impl FnMut(&mut Side, u64, Vec<u8>),
    mut finished: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let (first, window) = (side.first, count.min(side.buffers.len() as u64));
    for (number, buffer) in (first..).zip(side.buffers.split_off(side.buffers.len() - window as usize)) {
        post(side, number, buffer);
    }
    for next in first + window..first + window + count {
        let (number, buffer) = next_buffer(side)?;
        finished(number, &buffer)?;
        if next < first + count { post(side, next, buffer) } else { side.buffers.push(buffer) }
    }
    Ok(())
}

pub fn send_stream(side: &mut Side, count: u64) -> Result<()> {
    let post = |side: &mut Side, number, mut buffer: Vec<u8>| {
        if side.trial.verify {
            pattern::fill(&mut buffer, number);
        }
        side.worker.send_owned(side.peer, DATA, buffer, number);
    };
    windowed(side, count, post, |_, _| Ok(()))?;
    Ok(side.worker.recv(side.pattern(ALL_ARRIVED), &mut []).map(drop)?)
}

pub fn receive_stream(side: &mut Side, count: u64) -> Result<()> {
    let (verify, size, from_peer) = (side.trial.verify, side.trial.size, side.pattern(DATA));
    let post = |side: &mut Side, number, buffer| _ = side.worker.recv_owned(from_peer, buffer, number);
    windowed(side, count, post, |number, bytes| if verify { pattern::verify(bytes, size, number) } else { Ok(()) })?;
    Ok(side.worker.send(side.peer, ALL_ARRIVED, &[])?)
}
