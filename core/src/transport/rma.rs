//! One-sided operations, as a transport carries them out.

use crate::memory::Region;

/// What an atomic operation does with its operand. The numbers are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicCode {
    /// Adds the operand, wrapping round.
    Add = 0,
    /// Keeps the bits that the operand has.
    And = 1,
    /// Sets the bits that the operand has.
    Or = 2,
    /// Flips the bits that the operand has.
    Xor = 3,
    /// Stores the operand.
    Swap = 4,
    /// Stores the operand if the word has the expected value.
    CompareSwap = 5,
    /// Stores the operand if it is less than the word.
    Min = 6,
    /// Stores the operand if it is greater than the word.
    Max = 7,
    /// As `Min`, in two's complement.
    SignedMin = 8,
    /// As `Max`, in two's complement.
    SignedMax = 9,
    /// Stores 1 if neither the operand nor the word is 0, and otherwise 0.
    LogicalAnd = 10,
    /// Stores 1 if the operand or the word is not 0, and otherwise 0.
    LogicalOr = 11,
    /// Stores 1 if just one of the operand and the word is 0, and otherwise 0.
    LogicalXor = 12,
}

impl AtomicCode {
    /// What a word of `bits` bits becomes, in the low bits. A compare-and-swap is taken to have matched.
    pub fn combine(self, word: u64, operand: u64, bits: u32) -> u64 {
        let signed = |value: &u64| (value << (64 - bits)) as i64;
        match self {
            Self::Add => word.wrapping_add(operand),
            Self::And => word & operand,
            Self::Or => word | operand,
            Self::Xor => word ^ operand,
            Self::Swap | Self::CompareSwap => operand,
            Self::Min => word.min(operand),
            Self::Max => word.max(operand),
            Self::SignedMin => std::cmp::min_by_key(word, operand, signed),
            Self::SignedMax => std::cmp::max_by_key(word, operand, signed),
            Self::LogicalAnd => u64::from(word != 0 && operand != 0),
            Self::LogicalOr => u64::from(word != 0 || operand != 0),
            Self::LogicalXor => u64::from((word != 0) != (operand != 0)),
        }
    }
}

/// A one-sided operation for [`Endpoint::access`](super::Endpoint::access).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(alias = "RMA")]
pub enum Native {
    /// Writes these bytes to the peer's memory.
    Put(Region),
    /// Reads the peer's memory into these bytes.
    Get(Region),
    /// An operation on a 64-bit word, its operand, and the value that a compare-and-swap expects.
    Atomic(AtomicCode, u64, u64),
}

/// How a one-sided operation ended.
#[derive(Clone, Debug)]
pub enum Accessed {
    /// The operation has taken effect, and the target can see that. An atomic gives the old value.
    Done(u64),
    /// The target's memory is unchanged: the operation was refused, never started, or was a get that failed. A get's
    /// buffer holds nothing of use. The protocol repeats the operation through the target's worker.
    Undone,
    /// The operation may or may not have taken effect, for this reason.
    Unknown(String),
}
