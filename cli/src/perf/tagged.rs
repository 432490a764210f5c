//! The timed loops of the tagged tests, on the library's safe API.

use anyhow::Result;
use weftline::Tag;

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

/// A window's worth of messages is posted at a time, in one scope.
pub fn send_stream(side: &mut Side, count: u64) -> Result<()> {
    let peer = side.peer;
    for (first, len) in side.batches(count) {
        let buffers = &mut side.buffers[..len];
        if side.trial.verify {
            (first..).zip(&mut *buffers).for_each(|(number, buffer)| pattern::fill(buffer, number));
        }
        side.worker.scope(|scope| buffers.iter().try_for_each(|buffer| scope.send(peer, DATA, buffer).map(drop)))?;
    }
    Ok(side.worker.recv(side.pattern(ALL_ARRIVED), &mut []).map(drop)?)
}

pub fn receive_stream(side: &mut Side, count: u64) -> Result<()> {
    let from_peer = side.pattern(DATA);
    for (first, len) in side.batches(count) {
        let buffers = &mut side.buffers[..len];
        side.worker.scope(|scope| buffers.iter_mut().try_for_each(|buffer| scope.recv(from_peer, buffer).map(drop)))?;
        if side.trial.verify {
            (first..)
                .zip(&*buffers)
                .try_for_each(|(number, buffer)| pattern::verify(buffer, side.trial.size, number))?;
        }
    }
    Ok(side.worker.send(side.peer, ALL_ARRIVED, &[])?)
}
