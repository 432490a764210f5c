//! The tags and user data of a group's messages, which travel in weftline's collective space.
//!
//! | bits of the tag | hold |
//! |---|---|
//! | 0 to 23 | the number of the call, which counts the group's collectives and wraps round |
//! | 24 to 28 | the [`Operation`] |
//! | 29 | 1 in a [`Notice`], and 0 in a message of data |
//! | 30 to 61 | the group's id |
//!
//! | bits of the user data | in a message of data | in a notice |
//! |---|---|---|
//! | 0 to 23 | the root | the witness |
//! | 24 to 47 | the size | the subject |
//! | 48 to 63 | the rest of the size | the [`Cause`] |
//!
//! A receive matches only the group and the source. Messages between two ranks keep their order, so the next one must
//! belong to the receiver's own call, and any difference in the other bits shows that the two calls disagree.

use std::fmt;

use weftline::{Pattern, SendOptions, Status, Tag};

/// The most ranks that a group can have.
pub const MAX_RANKS: usize = 1 << RANK_BITS;

const RANK_BITS: u32 = 24;
const RANK_MASK: u64 = (1 << RANK_BITS) - 1;
const NUMBER_MASK: u64 = (1 << OPERATION_SHIFT) - 1;
const OPERATION_SHIFT: u32 = 24;
const NOTICE: u64 = 1 << 29;
const GROUP_SHIFT: u32 = 30;
const GROUP_MASK: u64 = (u32::MAX as u64) << GROUP_SHIFT;

/// Tells a group's messages from those of the other groups of the same workers.
#[derive(Clone, Copy, Debug)]
pub struct GroupId(pub u32);

impl GroupId {
    #[inline]
    fn bits(self) -> u64 {
        u64::from(self.0) << GROUP_SHIFT
    }

    /// Matches the group's data and its notices.
    pub fn any_message(self) -> Pattern {
        Pattern::collective(Tag(self.bits())).mask(GROUP_MASK)
    }

    /// Matches the data of any call.
    #[inline]
    pub fn any_data(self) -> Pattern {
        Pattern::collective(Tag(self.bits())).mask(GROUP_MASK | NOTICE)
    }

    /// Matches the data of the call with this number.
    pub fn data_of_call(self, number: u64) -> Pattern {
        Pattern::collective(Tag(self.bits() | number & NUMBER_MASK)).mask(GROUP_MASK | NOTICE | NUMBER_MASK)
    }

    /// Matches the group's notices.
    pub fn any_notice(self) -> Pattern {
        Pattern::collective(Tag(self.bits() | NOTICE)).mask(GROUP_MASK | NOTICE)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Create,
    Split,
    Barrier,
    Broadcast,
    Reduce,
    Allreduce,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
}

/// The name of each [`Operation`], in their order.
const OPERATION_NAMES: [&str; 14] = [
    "Group::new",
    "split",
    "barrier",
    "broadcast",
    "reduce",
    "allreduce",
    "gather",
    "gatherv",
    "scatter",
    "scatterv",
    "allgather",
    "allgatherv",
    "alltoall",
    "alltoallv",
];

impl Operation {
    pub fn name(self) -> &'static str {
        OPERATION_NAMES[self as usize]
    }
}

/// What every rank must give a collective alike.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub operation: Operation,
    /// 0 for an operation that has no root.
    pub root: usize,
    /// The bytes of each rank, or a hash of the counts where those vary.
    pub size: usize,
}

/// A call's number and [`Arguments`], as each of its messages carries them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signature {
    /// The bits of the tag below `NOTICE`.
    tag: u64,
    user_data: u64,
}

impl Signature {
    #[inline]
    pub fn new(number: u64, Arguments { operation, root, size }: Arguments) -> Self {
        Self {
            tag: (operation as u64) << OPERATION_SHIFT | number & NUMBER_MASK,
            user_data: (size as u64) << RANK_BITS | root as u64 & RANK_MASK,
        }
    }

    #[inline]
    pub fn of_message(status: &Status) -> Self {
        Self { tag: status.tag.0 & (NOTICE - 1), user_data: status.user_data.unwrap_or(0) }
    }

    #[inline]
    pub fn send_options(self, group: GroupId) -> SendOptions<'static> {
        SendOptions::collective(Tag(group.bits() | self.tag)).user_data(self.user_data)
    }

    /// Says how another rank's signature differs from this one, in words that follow that rank's name.
    pub fn difference(self, other: Self) -> String {
        let name = |signature: Self| OPERATION_NAMES.get((signature.tag >> OPERATION_SHIFT) as usize).copied();
        let [own_name, other_name] = [self, other].map(|signature| name(signature).unwrap_or("an unknown operation"));
        let [own_root, other_root] = [self, other].map(|signature| signature.user_data & RANK_MASK);
        let [own_size, other_size] = [self, other].map(|signature| signature.user_data >> RANK_BITS);
        if self.tag & NUMBER_MASK != other.tag & NUMBER_MASK {
            format!(
                "sent this for another collective ({other_name}), so one of the two calls had the wrong root or order"
            )
        } else if own_name != other_name {
            format!("called {other_name}")
        } else if own_root != other_root {
            format!("gave the root {other_root}, and this rank gave {own_root}")
        } else if own_name.ends_with('v') {
            "gave other counts than this rank".into()
        } else {
            format!("gave {other_size} bytes, and this rank gave {own_size}")
        }
    }
}

/// Why a group has failed.
#[derive(Clone, Copy, Debug)]
pub enum Cause {
    /// The subject died or left.
    Lost,
    /// The subject's call differed from the witness's.
    Mismatch,
    /// The witness's timeout ran out while it waited for the subject.
    TimedOut,
    /// The witness's own arguments were wrong.
    Argument,
    /// The witness revoked the group.
    Revoked,
}

const CAUSES: [Cause; 5] = [Cause::Lost, Cause::Mismatch, Cause::TimedOut, Cause::Argument, Cause::Revoked];

/// An empty message that says that its sender has given the group up.
#[derive(Clone, Copy, Debug)]
pub struct Notice {
    /// The first call in which the sender has not done its part.
    pub number: u64,
    pub cause: Cause,
    /// The rank that first met the failure.
    pub witness: usize,
    /// The other rank that the cause names.
    pub subject: usize,
}

impl Notice {
    pub fn of_message(status: &Status) -> Self {
        let word = status.user_data.unwrap_or(0);
        Self {
            number: status.tag.0 & NUMBER_MASK,
            cause: CAUSES.get((word >> (2 * RANK_BITS)) as usize).copied().unwrap_or(Cause::Revoked),
            witness: (word & RANK_MASK) as usize,
            subject: (word >> RANK_BITS & RANK_MASK) as usize,
        }
    }

    pub fn send_options(self, group: GroupId) -> SendOptions<'static> {
        let word = (self.cause as u64) << (2 * RANK_BITS) | (self.subject as u64) << RANK_BITS | self.witness as u64;
        SendOptions::collective(Tag(group.bits() | NOTICE | self.number & NUMBER_MASK)).user_data(word)
    }

    /// Whether the sender failed in the call with this number or in an earlier one.
    pub fn affects_call(self, number: u64) -> bool {
        number.wrapping_sub(self.number) & NUMBER_MASK <= NUMBER_MASK / 2
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { witness, subject, .. } = self;
        match self.cause {
            Cause::Lost => write!(f, "rank {subject} has died or left, as rank {witness} found"),
            Cause::Mismatch => {
                write!(f, "the calls of ranks {witness} and {subject} disagree; the error of rank {witness} says how")
            }
            Cause::TimedOut => write!(f, "rank {witness} timed out while it waited for rank {subject}"),
            Cause::Argument => write!(f, "rank {witness} gave a wrong argument; its own error says which"),
            Cause::Revoked => write!(f, "rank {witness} revoked the group"),
        }
    }
}
