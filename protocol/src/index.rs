//! Typed indices into the engine's tables, so that a peer cannot be passed where a request or a lane is meant.

macro_rules! indices {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u32);

        impl $name {
            #[inline(always)]
            pub const fn new(index: usize) -> Self {
                Self(index as u32)
            }

            #[inline(always)]
            pub const fn get(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

indices! {
    /// A place in the peer table. A forgotten peer's place is used again.
    PeerIx;
    /// A place in the request table. A finished request's place is used again.
    RequestIx;
    /// A place in the lane table.
    LaneIx;
    /// One of a worker's ports. A lower index is a better transport.
    PortIx;
}

/// A set of peers that lists its members without a look at any other peer.
#[derive(Default)]
pub struct PeerSet {
    members: Vec<PeerIx>,
    is_member: Vec<bool>,
}

impl PeerSet {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn insert(&mut self, peer: PeerIx) {
        if peer.get() >= self.is_member.len() {
            self.is_member.resize(peer.get() + 1, false);
        }
        if !std::mem::replace(&mut self.is_member[peer.get()], true) {
            self.members.push(peer);
        }
    }

    /// Removes the member that was inserted last.
    pub fn pop(&mut self) -> Option<PeerIx> {
        let peer = self.members.pop()?;
        self.is_member[peer.get()] = false;
        Some(peer)
    }
}
