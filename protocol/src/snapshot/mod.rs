//! What a worker holds and waits for at one moment: see [`Worker::snapshot`](crate::Worker::snapshot).
//!
//! A snapshot has no payload, secret or key, and its size is bounded. With `serde` it is the `snapshot` of
//! `weftline inspect --json`.

pub(crate) mod ages;
pub(crate) mod socket;
pub(crate) mod tags;
pub(crate) mod tally;
pub(crate) mod text;

use serde::{Deserialize, Serialize};

#[doc(hidden)]
pub use self::socket::SOCKET_PREFIX;
pub use self::tags::{MpiEnvelope, TagLayout};
#[doc(hidden)]
pub use self::text::Bytes;
use crate::peers::Counters;

/// A worker at one moment. `{}` prints it for people, with the oldest entries of each long queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The worker's id, as 32 hexadecimal digits. Logs show the first 8.
    pub worker: String,
    /// The rank that a launcher has given the process.
    pub rank: Option<usize>,
    /// A count of frames and one-sided operations. If two snapshots have the same, nothing has moved between them.
    pub activity: u64,
    /// The unfinished operations, oldest first.
    pub operations: Queue,
    /// The messages that have arrived, or whose RTS has, and that no receive has taken.
    pub unexpected: Queue,
    /// Up to 4,096 of the peers that have been used. Those that are waited for or have trouble come first.
    pub peers: Vec<Peer>,
    /// How many further peers the worker knows.
    pub other_peers: usize,
    /// The memory that the protocol holds.
    pub memory: HeldMemory,
}

/// A summary of a queue of any length.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Queue {
    /// Its entries, with those that are alike in one group.
    pub groups: Vec<Group>,
    /// How many entries are only counted, as the queue is very long or concerns very many peers.
    pub omitted: u64,
}

/// Operations or messages that differ only in size and age, or in their tags too.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Group {
    /// What they are.
    pub kind: Kind,
    /// The [id](Peer::worker) of their source or destination. A receive from any source has none.
    pub peer: Option<String>,
    /// What they are matched by.
    pub matching: Matching,
    /// What they wait for.
    pub waits_for: Wait,
    /// How many they are.
    pub count: u64,
    /// Their sizes together. That of a posted receive is its buffer's.
    pub bytes: u64,
    /// The oldest has waited for at least this many milliseconds. Messages have no age.
    pub age_ms: Option<u64>,
}

/// The kind of an operation or of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// A receive.
    Receive,
    /// A probe that the program repeats, and that finds nothing.
    Probe,
    /// A send.
    Send,
    /// A put.
    Put,
    /// A get.
    Get,
    /// An atomic operation.
    Atomic,
    /// A flush or a fence.
    Flush,
    /// A message in the unexpected queue.
    Message,
    /// A message that was claimed.
    ClaimedMessage,
}

/// What a message is matched by, or what a receive takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "space")]
#[non_exhaustive]
pub enum Matching {
    /// A tag, of which the bits in `mask` count.
    Tagged {
        /// The tag.
        #[serde(with = "hexadecimal")]
        tag: u64,
        /// All ones, but for a receive with wildcards.
        #[serde(with = "hexadecimal")]
        mask: u64,
    },
    /// A tag whose [layout](TagLayout) is known.
    Mpi(MpiEnvelope),
    /// Tags other than those of the peer's other groups.
    OtherTags,
    /// The plain space, which streams use too.
    Plain,
    /// The space of weftline's own collectives.
    Collective,
    /// The handler of an active message.
    Active {
        /// Its id.
        handler: u16,
    },
    /// Nothing, as for a one-sided operation.
    None,
}

/// What an operation waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Wait {
    /// A message that matches.
    Message,
    /// The rest of the message that it has matched.
    Data,
    /// A connection, or a path in place of one that was lost.
    Connection,
    /// Credit, which the peer gives as it receives earlier messages.
    Credit,
    /// A receive that matches.
    Receive,
    /// Room in the lane, which the peer makes by polling.
    Room,
    /// The peer's acknowledgement or answer.
    Acknowledgement,
    /// The device that carries it out.
    Device,
    /// The one-sided operations that were posted before it.
    EarlierOperations,
}

/// One peer, and the connection with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Peer {
    /// Its [id](Snapshot::worker).
    pub worker: String,
    /// Its rank, if its address gives one.
    pub rank: Option<usize>,
    /// What the text calls it: by its rank, or else by its context or its id.
    pub name: String,
    /// How far the connection is.
    pub state: PeerState,
    /// Why the connection has ended, or what has become of the paths that were tried for it.
    pub reason: Option<String>,
    /// The paths in use.
    pub lanes: Vec<Lane>,
    /// What the endpoint has done.
    pub counters: Counters,
}

/// How far a connection is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PeerState {
    /// Nothing has used it.
    Idle,
    /// Paths are being tried, or the peer has not answered yet.
    Connecting,
    /// It has a lane.
    Open,
    /// It has lost its last lane, and paths are being tried for another.
    Searching,
    /// One side has closed it.
    Closed,
    /// It has broken, or could not be made.
    Failed,
}

/// A path in use. Its counters include the protocol's own frames and heads.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lane {
    /// The transport's name.
    pub transport: String,
    /// The device and the two ends.
    pub path: String,
    /// The transport's evidence, while the network does not deliver on it.
    pub stall: Option<String>,
    /// Frames sent.
    pub frames_sent: u64,
    /// Bytes sent in frames, or written by its device.
    pub bytes_sent: u64,
    /// Frames received.
    pub frames_received: u64,
    /// Bytes received in frames, or read by its device.
    pub bytes_received: u64,
}

/// The bytes that a worker's protocol holds. The transports' rings and buffers are not among them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeldMemory {
    /// Messages that have not been received, with their records.
    pub unreceived: u64,
    /// What `WEFTLINE_RECEIVE_BUDGET` allows of those, beyond 128 KiB for each peer.
    pub receive_budget: u64,
    /// Copies of sent frames, kept for a failover until they are acknowledged.
    pub retained: u64,
    /// Buffers that are kept for later messages.
    pub spare_buffers: u64,
    /// The table of requests, which is as long as the most that were ever unfinished.
    pub requests: u64,
}

/// Tools such as `jq` round a JSON number to 53 bits, so a tag is stored as text.
mod hexadecimal {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(number: &u64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{number:#x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
        let text = String::deserialize(deserializer)?;
        let number = text.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        number.ok_or_else(|| D::Error::custom("expected a tag or a mask such as \"0x1f\""))
    }
}
