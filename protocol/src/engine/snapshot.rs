//! Reading a [`Snapshot`] off the parts.

use std::collections::HashSet;
use std::time::Instant;

use weftline_core::ErrorKind;

use super::parts::Parts;
use super::report;
use crate::connection::Protocol;
use crate::context::rank_in;
use crate::credit::Shortage;
use crate::index::PeerIx;
use crate::matcher::Message;
use crate::matching::{Filter, Key, PLAIN, both_ends};
use crate::message::{SendMode, SendOptions, Space, Tag, sender_of};
use crate::peers::Counters;
use crate::ports::Ports;
use crate::requests::{Record, State, Verb};
use crate::snapshot::ages::{Ages, is_waiting};
use crate::snapshot::tags::Purpose;
use crate::snapshot::tally::{Entry, Tally};
use crate::snapshot::text::one_line;
use crate::snapshot::{HeldMemory, Kind, Lane, Matching, Peer, PeerState, Snapshot, TagLayout, Wait};

/// The entries of each queue that are looked at. The rest are only counted, so a long queue holds no message up.
const MOST_VISITS: usize = 8192;
const MOST_PEERS: usize = 4096;
/// The characters of a peer's reason.
const LONGEST_REASON: usize = 500;

/// What a snapshot needs beyond the parts.
#[derive(Default)]
pub struct Notes {
    pub ages: Ages,
    pub layout: Option<TagLayout>,
    /// A probe that keeps finding nothing, and when that was first noticed.
    pub probe: Option<(Filter, Instant)>,
}

pub fn take(parts: &Parts, ports: &Ports, notes: &Notes) -> Snapshot {
    let (now, own) = (parts.timers.now(), parts.local.address());
    let (operations, unexpected) = (operations(parts, notes, now), unexpected(parts, notes.layout));
    let peers = peers(parts, &operations.peers().collect());
    let peers: Vec<Peer> = peers.map(|peer| describe_peer(parts, ports, peer, notes.layout)).collect();
    let id_of = |peer: PeerIx| format!("{:032x}", parts.peers[peer].address().id().bits());
    Snapshot {
        worker: format!("{:032x}", own.id().bits()),
        rank: rank_in(own),
        activity: parts.peers.indices().fold(0, |sum, peer| sum.wrapping_add(activity(parts, peer))),
        operations: operations.into_queue(now, id_of),
        unexpected: unexpected.into_queue(now, id_of),
        other_peers: parts.peers.len() - peers.len(),
        peers,
        memory: memory(parts),
    }
}

fn operations(parts: &Parts, notes: &Notes, now: Instant) -> Tally {
    let since = |request| notes.ages.since(parts.requests.id(request)).unwrap_or(now);
    let mut tally = Tally::default();
    if let Some(probe) = notes.probe.and_then(|(filter, since)| receive(Kind::Probe, filter, since, notes.layout)) {
        tally.add(probe);
    }

    let (len, sample) = parts.matcher.sample_posted(MOST_VISITS);
    let posted = |(request, filter)| {
        let entry = receive(Kind::Receive, filter, since(request), notes.layout)?;
        Some(Entry { bytes: parts.requests[request].data().len(), ..entry })
    };
    tally.add_sample(len, sample.map(posted));

    // Every other request is bound to its peer. Each peer that has any gets an equal share of the visits.
    let lists = || parts.peers.indices().map(|peer| parts.requests.of(peer).all()).filter(|list| !list.is_empty());
    let bound = |&request| {
        let record = &parts.requests[request];
        is_waiting(record.state()).then(|| under_way(parts, record, since(request), notes.layout))
    };
    let share = (MOST_VISITS / lists().count().max(1)).max(2);
    let sample = lists().flat_map(|list| both_ends(|| list.iter(), list.len(), share)).take(MOST_VISITS);
    tally.add_sample(lists().map(<[_]>::len).sum(), sample.map(bound));
    tally
}

/// A posted receive or a probe, unless it is one that an MPI always has for its own messages.
fn receive(kind: Kind, filter: Filter, since: Instant, layout: Option<TagLayout>) -> Option<Entry> {
    let (key, mask) = filter.key_and_mask();
    let (kind, matching, waits_for) = match layout.map(|layout| layout.decode(key.tag, mask.tag)) {
        None => (kind, matching(key, mask.tag, None), Wait::Message),
        Some(_) if key.origin & PLAIN != 0 => return None,
        Some(Purpose::Internal) => return None,
        Some(Purpose::Program(envelope)) => (kind, Matching::Mpi(envelope), Wait::Message),
        Some(Purpose::Acknowledgement(envelope)) => (Kind::Send, Matching::Mpi(envelope), Wait::Receive),
    };
    let peer = filter.source().map(|source| PeerIx::new(source as usize));
    Some(Entry { kind, peer, matching, waits_for, bytes: 0, since: Some(since) })
}

fn matching(key: Key, mask: u64, layout: Option<TagLayout>) -> Matching {
    match layout.map(|layout| layout.decode(key.tag, mask)) {
        _ if key.origin & PLAIN != 0 => untagged(key.tag),
        Some(Purpose::Program(envelope)) => Matching::Mpi(envelope),
        _ => Matching::Tagged { tag: key.tag, mask },
    }
}

/// The collective space is a part of the plain one, marked in the tag word.
fn untagged(word: u64) -> Matching {
    if SendOptions::collective(Tag(word)).label.tag == word { Matching::Collective } else { Matching::Plain }
}

/// A request that is bound to its peer.
fn under_way(parts: &Parts, record: &Record, since: Instant, layout: Option<TagLayout>) -> Entry {
    let (peer, status) = (record.peer(), record.status());
    let (kind, matching) = match record.rma().map(|rma| rma.operation().verb) {
        Some(Verb::Put) => (Kind::Put, Matching::None),
        Some(Verb::Get) => (Kind::Get, Matching::None),
        Some(Verb::Atomic(_)) => (Kind::Atomic, Matching::None),
        None if record.is_barrier() => (Kind::Flush, Matching::None),
        None => match (record.state(), record.space()) {
            (State::Placing | State::AwaitingChunks | State::WithTransport, _) => {
                (Kind::Receive, matching(Key { tag: status.tag.0, origin: 0 }, u64::MAX, layout))
            }
            // The record of a staged send does not keep its space.
            (State::Staged, _) | (_, Space::Tagged) => {
                (Kind::Send, matching(Key { tag: status.tag.0, origin: 0 }, u64::MAX, layout))
            }
            (_, Space::Plain) => (Kind::Send, untagged(status.tag.0)),
            (_, Space::Active) => (Kind::Send, Matching::Active { handler: record.label().handler().0 }),
        },
    };
    Entry { kind, peer: Some(peer), matching, waits_for: wait_of(parts, record), bytes: status.len, since: Some(since) }
}

fn wait_of(parts: &Parts, record: &Record) -> Wait {
    let (peer, len) = (record.peer(), record.status().len);
    let tx = &parts.peers[peer].connection.tx;
    let is_short = || match tx.protocol(len, record.data().region().is_some()) {
        Protocol::Copy => true,
        Protocol::Lend => !tx.lends_only_at_once() || tx.shortage() == Shortage::Refused,
        Protocol::Rendezvous => false,
    };
    match record.state() {
        _ if tx.route().is_none() => Wait::Connection,
        State::Queued if record.is_barrier() || parts.requests.of(peer).is_fenced() => Wait::EarlierOperations,
        State::Queued if tx.is_blocked() => Wait::Acknowledgement,
        State::Queued if tx.shortage() == Shortage::Requested => Wait::Credit,
        State::Queued if !parts.peers[peer].connection.outbox.has_room_for_rma() => Wait::Acknowledgement,
        State::AwaitingCts => match record.mode() {
            // Only for want of credit does a short message wait for its receive.
            SendMode::Standard if is_short() => Wait::Credit,
            SendMode::Delivered if is_short() && tx.shortage() != Shortage::Refused => Wait::Acknowledgement,
            _ => Wait::Receive,
        },
        State::Streaming if record.send().is_some_and(|send| send.next_unsent().is_none()) => Wait::Acknowledgement,
        State::Staged if tx.retains() && tx.protocol(len, true) == Protocol::Lend => Wait::Acknowledgement,
        State::AwaitingAnswer => Wait::Acknowledgement,
        State::Placing | State::AwaitingChunks => Wait::Data,
        State::WithTransport => Wait::Device,
        _ => Wait::Room,
    }
}

fn unexpected(parts: &Parts, layout: Option<TagLayout>) -> Tally {
    let entry = |kind, (key, message): (Key, &Message)| {
        let (peer, matching) = (Some(sender_of(key)), matching(key, u64::MAX, layout));
        Some(Entry { kind, peer, matching, waits_for: Wait::Receive, bytes: message.envelope.len, since: None })
    };
    let mut tally = Tally::default();
    let (len, sample) = parts.matcher.sample_unexpected(MOST_VISITS);
    tally.add_sample(len, sample.map(|message| entry(Kind::Message, message)));
    let (len, sample) = parts.matcher.sample_claimed(MOST_VISITS);
    tally.add_sample(len, sample.map(|message| entry(Kind::ClaimedMessage, message)));
    tally
}

fn state_of(parts: &Parts, peer: PeerIx) -> PeerState {
    let lifecycle = &parts.peers[peer].connection.lifecycle;
    match lifecycle.error() {
        Some(error) if error.kind() == ErrorKind::Closed => PeerState::Closed,
        Some(_) => PeerState::Failed,
        None if lifecycle.is_idle() => PeerState::Idle,
        None if lifecycle.is_searching() => PeerState::Searching,
        None if lifecycle.is_open() => PeerState::Open,
        None => PeerState::Connecting,
    }
}

/// The peers that are `awaited`, then those with trouble, and then the others that have been used.
fn peers(parts: &Parts, awaited: &HashSet<PeerIx>) -> impl Iterator<Item = PeerIx> + use<> {
    let importance = |peer: PeerIx| {
        let (record, state) = (&parts.peers[peer], state_of(parts, peer));
        let is_stalled = record.connection.lanes.active().iter().any(|&lane| parts.lanes[lane].stall().is_some());
        match state {
            PeerState::Idle if !awaited.contains(&peer) && activity(parts, peer) == 0 => None,
            _ if parts.peers.find(record.address().id()) != Some(peer) => None,
            _ if awaited.contains(&peer) => Some(0),
            PeerState::Idle | PeerState::Open | PeerState::Closed if !is_stalled => Some(2),
            _ => Some(1),
        }
    };
    let mut chosen: Vec<_> = parts.peers.indices().filter_map(|peer| Some((importance(peer)?, peer))).collect();
    chosen.sort_unstable();
    chosen.into_iter().take(MOST_PEERS).map(|(_, peer)| peer)
}

fn describe_peer(parts: &Parts, ports: &Ports, peer: PeerIx, layout: Option<TagLayout>) -> Peer {
    let (record, state) = (&parts.peers[peer], state_of(parts, peer));
    let (id, rank) = (record.address().id(), rank_in(record.address()));
    let reason = match state {
        PeerState::Connecting | PeerState::Searching => Some(report::tried_paths(parts, ports, peer)),
        _ => record.connection.lifecycle.error().map(ToString::to_string),
    };
    let name = match rank {
        Some(rank) => format!("rank {rank}"),
        // The endpoint context that the provider sets is an index of the MPI's, which would be taken for a rank.
        None if layout.is_some() => format!("worker {id}"),
        None => record.to_string(),
    };
    let reason = reason.filter(|text| !text.is_empty());
    let reason = reason.map(|text| one_line(&text.replace(&record.to_string(), &name)));
    let describe_lane = |&index| {
        let (lane, (sent, received)) = (&parts.lanes[index], report::traffic(parts, peer, index));
        Lane {
            transport: parts.local.transport_name(lane.route().port).into(),
            path: lane.info().path.clone(),
            stall: lane.stall().map(String::from),
            frames_sent: sent.frames(),
            bytes_sent: sent.bytes(),
            frames_received: received.frames(),
            bytes_received: received.bytes(),
        }
    };
    Peer {
        worker: format!("{:032x}", id.bits()),
        rank,
        name,
        state,
        reason: reason.map(|text| text.chars().take(LONGEST_REASON).collect()),
        lanes: record.connection.lanes.active().iter().map(describe_lane).collect(),
        counters: Counters { unfinished: parts.requests.of(peer).outgoing() as u64, ..record.counters() },
    }
}

fn activity(parts: &Parts, peer: PeerIx) -> u64 {
    let counters = parts.peers[peer].counters();
    let lanes = parts.peers[peer].connection.lanes.active().iter().map(|&lane| report::traffic(parts, peer, lane));
    let frames: u64 = lanes.map(|(sent, received)| sent.frames() + received.frames()).sum();
    frames + counters.mapped_accesses + counters.copied_accesses + counters.native_accesses
}

fn memory(parts: &Parts) -> HeldMemory {
    let connections = || parts.peers.indices().map(|peer| &parts.peers[peer].connection);
    HeldMemory {
        unreceived: connections().map(|connection| connection.rx.held() as u64).sum(),
        receive_budget: parts.budget.limit() as u64,
        retained: connections().map(|connection| connection.tx.retained() as u64).sum(),
        spare_buffers: parts.pool.spare() as u64,
        requests: (parts.requests.indices().len() * size_of::<Record>()) as u64,
    }
}
