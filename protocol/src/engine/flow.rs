//! The frames and the timer of flow control. `credit` has the arithmetic.

use std::time::Duration;

use super::parts::Parts;
use crate::credit::{self, Shortage};
use crate::index::PeerIx;
use crate::log::Concern;
use crate::peers::Counted;
use crate::timers::Timer;
use crate::wire::{Fault, Frame};

/// A sender that spends next to nothing for this long, while the budget is tight, has its credit recalled.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// How long sends may wait for credit without a warning: for the answer to a request, and after a refusal.
const PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_IF_REFUSED: Duration = Duration::from_secs(5);

/// Asks for the credit that a message of `len` bytes lacks.
pub fn request(parts: &mut Parts, peer: PeerIx, len: usize) {
    parts.peers[peer].count(Counted::CreditRequest);
    let frame = parts.peers[peer].connection.tx.request_credit(len);
    parts.send_control(peer, frame);
    parts.timers.start(Timer::CreditWait(peer), PATIENCE);
}

pub fn warn_of_wait(parts: &mut Parts, peer: PeerIx) {
    let (record, waiting) = (&parts.peers[peer], parts.requests.of(peer).outgoing());
    let why = match record.connection.tx.shortage() {
        Shortage::Refused if waiting > 0 => {
            "it holds its fill of unreceived messages. It must receive some, or have a larger WEFTLINE_RECEIVE_BUDGET"
        }
        Shortage::Requested if waiting > 0 => "it has made no progress",
        _ => return,
    };
    parts.warnings.once(Concern::NoCredit, || format!("sends to {record} have long waited for credit: {why}"));
}

/// Notes that something which cost the peer this much credit is no longer held.
#[inline(always)]
pub fn free(parts: &mut Parts, peer: PeerIx, cost: usize) {
    if parts.peers[peer].connection.rx.credit().free(cost) {
        settle(parts, peer);
    }
}

#[cold]
#[inline(never)]
pub fn settle(parts: &mut Parts, peer: PeerIx) {
    let rx = &mut parts.peers[peer].connection.rx;
    let granted = rx.credit().settle(&mut parts.budget);
    // The fast path counts nothing towards an acknowledgement, so one travels with the credit.
    if rx.acknowledge_soon() {
        parts.agenda.mark_ready(peer);
    }
    grant(parts, peer, granted);
    schedule_sweep(parts);
}

fn grant(parts: &mut Parts, peer: PeerIx, bytes: usize) {
    if bytes > 0 {
        parts.send_control(peer, Frame::Credit { bytes: bytes as u64, is_answer: false });
    }
}

/// Counts `len` bytes that are held for the peer, and that no credit has paid for, against the budget.
pub fn hold(parts: &mut Parts, peer: PeerIx, len: usize) {
    parts.peers[peer].connection.rx.credit().hold(credit::cost(len), &mut parts.budget);
}

/// Undoes [`hold`].
pub fn let_go(parts: &mut Parts, peer: PeerIx, len: usize) {
    parts.peers[peer].connection.rx.credit().let_go(credit::cost(len), &mut parts.budget);
    schedule_sweep(parts);
}

pub fn on_request(parts: &mut Parts, peer: PeerIx, wanted: usize) {
    let rx = &mut parts.peers[peer].connection.rx;
    let bytes = rx.credit().answer(wanted, &mut parts.budget) as u64;
    rx.acknowledge_soon();
    parts.send_control(peer, Frame::Credit { bytes, is_answer: true });
    schedule_sweep(parts);
}

pub fn on_credit(parts: &mut Parts, peer: PeerIx, bytes: usize, is_answer: bool) {
    let tx = &mut parts.peers[peer].connection.tx;
    tx.deposit_credit(bytes, is_answer);
    if tx.shortage() != Shortage::Requested {
        parts.timers.stop(Timer::CreditWait(peer));
    }
    if tx.shortage() == Shortage::Refused {
        parts.timers.start(Timer::CreditWait(peer), PATIENCE_IF_REFUSED);
    }
    if tx.queue_len() > 0 {
        parts.agenda.mark_ready(peer);
    }
}

pub fn on_recall(parts: &mut Parts, peer: PeerIx) {
    let bytes = parts.peers[peer].connection.tx.surrender_credit() as u64;
    if bytes > 0 {
        parts.send_control(peer, Frame::CreditReturn { bytes });
    }
}

pub fn on_return(parts: &mut Parts, peer: PeerIx, bytes: usize) -> Result<(), Fault> {
    if !parts.peers[peer].connection.rx.credit().take_back(bytes, &mut parts.budget) {
        return Err("back more credit than it had".into());
    }
    schedule_sweep(parts);
    Ok(())
}

/// Call it after any change to the budget.
pub fn schedule_sweep(parts: &mut Parts) {
    if parts.budget.needs_sweep() {
        parts.timers.start(Timer::CreditSweep, SWEEP_INTERVAL);
    }
}

/// Recalls credit from idle senders, and gives what the budget has to those that were refused.
pub fn sweep(parts: &mut Parts) {
    for peer in parts.budget.recall_candidates().collect::<Vec<_>>() {
        if parts.peers[peer].connection.rx.credit().sweep(&mut parts.budget) {
            parts.send_control(peer, Frame::CreditRecall);
        }
    }
    while let Some(peer) = parts.budget.next_to_relieve() {
        let granted = parts.peers[peer].connection.rx.credit().relieve(&mut parts.budget);
        grant(parts, peer, granted);
    }
    schedule_sweep(parts);
}
