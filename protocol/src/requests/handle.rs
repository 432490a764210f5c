//! How a call tells its caller whether an operation is over or goes on.

use super::record::RequestId;

/// How an operation began, within the crate.
pub enum Begun<T> {
    Done(T),
    Pending(RequestId),
}

/// Names an unfinished operation of the raw or the owned form. Dropping it changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "MPI_Request")]
pub struct Request(pub(crate) RequestId);

/// How a raw operation began: it may have finished within its call.
#[derive(Debug)]
#[must_use]
pub enum Posted<T> {
    /// It is already over, and no completion follows.
    Done(T),
    /// One [`Completion`](crate::Completion) follows.
    Pending(Request),
}

impl Posted<()> {
    #[inline(always)]
    pub(crate) fn without_value<T>(begun: Begun<T>) -> Self {
        match begun {
            Begun::Done(_) => Self::Done(()),
            Begun::Pending(id) => Self::Pending(Request(id)),
        }
    }
}
