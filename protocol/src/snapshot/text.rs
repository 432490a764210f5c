//! A snapshot in words.

use std::fmt::{self, Display, Formatter};

use super::{Group, HeldMemory, Kind, Matching, MpiEnvelope, Peer, PeerState, Queue, Snapshot, Wait};

/// The lines of each list that are printed.
const MOST_LINES: usize = 12;

/// Prints an amount of memory with three digits, such as `1.50 MiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let power = self.0.checked_ilog(1024).unwrap_or(0);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let (whole, scaled) = (self.0.is_multiple_of(1024u64.pow(power)), self.0 as f64 / 1024f64.powi(power as i32));
        let decimals = if whole { 0 } else { 2usize.saturating_sub(scaled.log10() as usize) };
        f.pad(&format!("{scaled:.decimals$} {unit}"))
    }
}

/// Text that came from a transport, on one line.
pub fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

impl Group {
    /// The group in words, with a name for its [other end](Snapshot::other_end): `send of 16 B to rank 1 (tag 7)`.
    pub fn describe(&self, other_end: &str) -> String {
        let (noun, plural, direction) = match self.kind {
            Kind::Receive => ("receive", "receives", "from"),
            Kind::Probe => ("probe", "probes", "for a message from"),
            Kind::Send => ("send", "sends", "to"),
            Kind::Put => ("put", "puts", "to"),
            Kind::Get => ("get", "gets", "from"),
            Kind::Atomic => ("atomic operation", "atomic operations", "on"),
            Kind::Flush => ("flush", "flushes", "of"),
            Kind::Message => ("message", "messages", "from"),
            Kind::ClaimedMessage => ("claimed message", "claimed messages", "from"),
        };
        let what = if self.count == 1 { noun.into() } else { format!("{} {plural}", self.count) };
        let size = match self.kind {
            Kind::Probe | Kind::Flush => String::new(),
            _ => format!(" of {}{}", Bytes(self.bytes), if self.count == 1 { "" } else { " in all" }),
        };
        let matching = if self.matching == Matching::None { String::new() } else { format!(" ({})", self.matching) };
        format!("{what}{size} {direction} {other_end}{matching}")
    }

    /// As [`describe`](Self::describe), with what an operation waits for and its age.
    pub fn describe_wait(&self, other_end: &str) -> String {
        let wait = self.age_ms.map(|age| format!(", waiting for {} for {:.1} s", self.waits_for, age as f64 / 1e3));
        self.describe(other_end) + &wait.unwrap_or_default()
    }
}

impl Snapshot {
    /// A group's source or destination in words.
    pub fn other_end(&self, group: &Group) -> String {
        match (&group.peer, group.matching) {
            (Some(id), _) => match self.peers.iter().find(|peer| peer.worker == *id) {
                Some(peer) => one_line(&peer.name),
                None => format!("worker {:.8}", one_line(id)),
            },
            (None, Matching::Mpi(MpiEnvelope { communicator: 0, source: Some(rank), .. })) => format!("rank {rank}"),
            (None, Matching::Mpi(MpiEnvelope { source: Some(rank), .. })) => format!("the communicator's rank {rank}"),
            (None, _) => "any source".into(),
        }
    }

    fn write_queue(&self, f: &mut Formatter<'_>, title: &str, queue: &Queue) -> fmt::Result {
        let total = |groups: &[Group]| groups.iter().fold(queue.omitted, |sum, group| sum.saturating_add(group.count));
        writeln!(f, "  {title}: {}", total(&queue.groups))?;
        let (shown, rest) = queue.groups.split_at(queue.groups.len().min(MOST_LINES));
        for group in shown {
            writeln!(f, "    {}", group.describe_wait(&self.other_end(group)))?;
        }
        if total(rest) > 0 {
            writeln!(f, "    and {} more", total(rest))?;
        }
        Ok(())
    }
}

impl Display for Snapshot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let rank = self.rank.map_or(String::new(), |rank| format!(" of rank {rank}"));
        writeln!(f, "worker {:.8}{rank}", one_line(&self.worker))?;
        self.write_queue(f, "unfinished operations", &self.operations)?;
        self.write_queue(f, "unexpected messages", &self.unexpected)?;
        let peers = self.peers.len().saturating_add(self.other_peers);
        writeln!(f, "  peers: {peers}")?;
        let shown = &self.peers[..self.peers.len().min(MOST_LINES)];
        shown.iter().try_for_each(|peer| write_peer(f, peer))?;
        if !shown.is_empty() && peers > shown.len() {
            let which = if shown.len() == self.peers.len() { "unused" } else { "more" };
            writeln!(f, "    and {} {which}", peers - shown.len())?;
        }
        let HeldMemory { unreceived, receive_budget, retained, spare_buffers, requests } = self.memory;
        let [unreceived, budget, retained, spare, requests] =
            [unreceived, receive_budget, retained, spare_buffers, requests].map(Bytes);
        write!(f, "  memory: {unreceived} unreceived (the budget is {budget}), ")?;
        write!(f, "{retained} kept for failover, {spare} spare, {requests} of requests")
    }
}

fn write_peer(f: &mut Formatter<'_>, peer: &Peer) -> fmt::Result {
    let state = match peer.state {
        PeerState::Idle => "idle",
        PeerState::Connecting => "connecting",
        PeerState::Open => "open",
        PeerState::Searching => "searching for a path",
        PeerState::Closed => "closed",
        PeerState::Failed => "failed",
    };
    write!(f, "    {}: {state}", one_line(&peer.name))?;
    let counters = &peer.counters;
    for (count, name) in [
        (counters.rendezvous_sends, "rendezvous sends"),
        (counters.unexpected_messages, "unexpected messages"),
        (counters.credit_asks, "requests for credit"),
        (counters.mapped_accesses, "mapped accesses"),
        (counters.copied_accesses, "copied accesses"),
        (counters.native_accesses, "native accesses"),
        (counters.emulated_accesses, "emulated accesses"),
    ] {
        if count > 0 {
            write!(f, "; {name}: {count}")?;
        }
    }
    writeln!(f)?;
    if let Some(reason) = &peer.reason {
        writeln!(f, "      {}", one_line(reason))?;
    }
    for lane in &peer.lanes {
        let (path, sent, received) =
            (format!("{} {}", lane.transport, lane.path), Bytes(lane.bytes_sent), Bytes(lane.bytes_received));
        let stall = lane.stall.as_ref().map_or(String::new(), |stall| format!("; STALLED: {}", one_line(stall)));
        writeln!(f, "      {}: {sent} out, {received} in{stall}", one_line(&path))?;
    }
    Ok(())
}

impl Display for Matching {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Tagged { mask: 0, .. } => f.write_str("any tag"),
            Self::Tagged { tag: tag @ ..0x1_0000_0000, mask: u64::MAX } => write!(f, "tag {tag}"),
            Self::Tagged { tag, mask: u64::MAX } => write!(f, "tag {tag:#x}"),
            Self::Tagged { tag, mask } => write!(f, "tag {tag:#x} under mask {mask:#x}"),
            Self::Mpi(envelope) => {
                match envelope.tag {
                    _ if envelope.is_collective => f.write_str("a collective")?,
                    _ if envelope.has_other_tags => f.write_str("other tags")?,
                    Some(tag) => write!(f, "tag {tag}")?,
                    None => f.write_str("any tag")?,
                }
                match envelope.communicator {
                    0 => f.write_str(" on MPI_COMM_WORLD"),
                    number => write!(f, " on communicator {number}"),
                }
            }
            Self::OtherTags => f.write_str("other tags"),
            Self::Collective => f.write_str("a collective"),
            Self::Plain => f.write_str("no tag"),
            Self::Active { handler } => write!(f, "handler {handler}"),
            Self::None => Ok(()),
        }
    }
}

impl Display for Wait {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Message => "a message",
            Self::Data => "the rest of its message",
            Self::Connection => "a connection",
            Self::Credit => "credit",
            Self::Receive => "its receive",
            Self::Room => "room",
            Self::Acknowledgement => "an acknowledgement",
            Self::Device => "the device",
            Self::EarlierOperations => "earlier operations",
        })
    }
}
