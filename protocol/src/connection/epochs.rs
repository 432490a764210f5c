//! Which connection a lane belongs to. No I/O.
//!
//! A new lane may be a further rail, a replacement for one that died, or the start of the next connection, and the two
//! sides may have given the old connection up at different times. So each side numbers its connections, in *epochs*
//! that only grow, and begins every lane with a [`Hello`] that gives the epochs as it knows them.

use crate::wire::Hello;

pub struct Epochs {
    /// Ours for this connection, or for the next if there is none.
    own: u64,
    /// The peer's for this connection, or 0 until its hello has come.
    peer: u64,
    /// The peer's for the last connection that has ended here.
    ended: u64,
    /// How many connections have opened.
    openings: u32,
}

impl Epochs {
    pub fn new(own: u64, ended: u64) -> Self {
        Self { own, peer: 0, ended, openings: 0 }
    }

    /// Our epoch, cut to what an envelope stores.
    #[inline]
    pub fn current(&self) -> u32 {
        self.own as u32
    }

    pub fn ended(&self) -> u64 {
        self.ended
    }

    pub fn openings(&self) -> u32 {
        self.openings
    }

    /// Whether there has never been a connection, so that a new lane cannot be mistaken for one of an earlier one.
    pub fn is_first_contact(&self) -> bool {
        self.openings == 0 && self.ended == 0
    }

    /// Whether a hello has shown that the peer has this connection too.
    pub fn is_confirmed(&self) -> bool {
        self.peer != 0
    }

    pub fn hello(&self, wanted: bool, retains: bool) -> Hello {
        Hello { epoch: self.own, yours: self.peer, ended: self.ended, wanted, retains }
    }

    /// Whether the peer has ended the connection that has our present epoch, or has gone on to a later one.
    pub fn is_outdated_by(&self, hello: &Hello) -> bool {
        hello.ended >= self.own || (self.is_confirmed() && hello.epoch > self.peer)
    }

    /// Whether the hello was written for a connection that has ended here.
    pub fn is_stale(&self, hello: &Hello) -> bool {
        hello.epoch <= self.ended || hello.epoch < self.peer || (hello.yours != 0 && hello.yours != self.own)
    }

    pub fn opened(&mut self) {
        self.openings = self.openings.wrapping_add(1);
    }

    pub fn confirm(&mut self, hello: &Hello) {
        self.peer = hello.epoch;
    }

    /// Leaves the present epoch behind, and takes `next` for the next connection.
    pub fn advance(&mut self, next: u64) {
        self.own = next;
        self.ended = self.ended.max(std::mem::take(&mut self.peer));
    }
}
