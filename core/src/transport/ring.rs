//! What a transport adds whose frames arrive in rings that the processor reads, as in shared memory or in a CQ, and one
//! whose peers can copy each other's memory.

use std::mem::MaybeUninit;

use super::lane::Slot;
use crate::memory::Region;

/// What the sender of a message needs in order to copy a share of it, while the receiver copies the rest.
pub type Invitation = [u64; 3];

/// What came of a sender's help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assisted {
    /// There may be more to do after the next poll.
    Again,
    /// The receiver needs no more help. It may still be reading the message.
    Enough,
    /// The sender has copied every byte, and the message will arrive even if this process exits.
    AllSent,
}

/// Reading a ring without a poll, and sharing a copy between both sides.
pub trait RingEndpoint {
    /// The lane's next frame, if it is whole and can be had in nanoseconds. With `spin`, an empty lane is watched for
    /// about a microsecond. A peek that gives a frame is followed by `skip` or `skip_many`, if only of none.
    fn peek(&mut self, slot: Slot, spin: bool) -> Option<&[u8]>;

    /// Moves past the frame of `len` bytes that `peek` has just given, so that no poll delivers it.
    fn skip(&mut self, slot: Slot, len: usize);

    /// As `peek`, for as many of the next frames as are there and fit `room`. An empty frame stands for something
    /// that only a poll can take.
    fn peek_many<'a, 'r>(&'a mut self, slot: Slot, spin: bool, room: &'r mut [MaybeUninit<&'a [u8]>])
    -> &'r [&'a [u8]];

    /// Moves past the first `count` of the frames that `peek_many` has just given. It may be 0, after `peek` too.
    fn skip_many(&mut self, slot: Slot, count: usize);

    /// Whether a message of `len` bytes, which is past the lane's eager limit, should be lent eagerly all the same.
    fn takes_eagerly(&mut self, _slot: Slot, _len: usize) -> bool {
        false
    }

    /// The invitation for the get that has just been started with `token`, if the peer should help with it.
    fn invitation(&mut self, _slot: Slot, _token: u64) -> Option<Invitation> {
        None
    }

    /// Copies a bounded share of `source`, which the peer is getting.
    ///
    /// # Safety
    /// The source is valid during the call. It is read as the body of [`lend`](super::Endpoint::lend) is.
    #[doc(alias = "cooperative_copy")]
    unsafe fn assist(&mut self, _slot: Slot, _invitation: Invitation, _source: Region) -> Assisted {
        Assisted::Enough
    }
}
