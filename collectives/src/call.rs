//! One collective call at one rank: the sends and receives from which the algorithms are built.

use weftline::zerocopy::IntoBytes;
use weftline::{Element, ErrorKind, Pattern, SendOptions, Status, Target, Worker};

use crate::failure::{Failure, Outcome};
use crate::position::Position;
use crate::watch::Watch;

pub struct Call<'a> {
    pub worker: &'a mut Worker,
    pub watch: Watch<'a>,
    /// This rank's place on the ring that starts at the call's root.
    pub position: Position,
}

/// Where a message of exactly `len` bytes goes.
pub struct Room<'a> {
    pub target: Target<'a>,
    pub len: usize,
}

impl<'a> From<&'a mut [u8]> for Room<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { len: bytes.len(), target: bytes.into() }
    }
}

impl Call<'_> {
    #[inline]
    pub fn send<T: Element>(&mut self, to: usize, data: &[T]) -> Outcome {
        if self.send_at_once(to, data.as_bytes()) {
            return Ok(());
        }
        self.transfer(to, [Some(data.as_bytes())], to, [None])
    }

    /// Receives a message that must fill `room` exactly.
    #[inline]
    pub fn receive<T: Element>(&mut self, from: usize, room: &mut [T]) -> Outcome {
        let room = room.as_mut_bytes();
        match self.worker.recv_if_next(self.pattern(from), &mut *room, true) {
            Some(status) => self.watch.check_message(from, Ok(status), room.len()),
            None => self.transfer(from, [None], from, [Some(room.into())]),
        }
    }

    /// Sends and receives at once, so that ranks which send to each other cannot deadlock.
    #[inline]
    pub fn exchange<T: Element>(&mut self, to: usize, data: &[T], from: usize, room: &mut [T]) -> Outcome {
        if self.send_at_once(to, data.as_bytes()) {
            return self.receive(from, room);
        }
        self.transfer(to, [Some(data.as_bytes())], from, [Some(room.as_mut_bytes().into())])
    }

    /// As [`exchange`](Self::exchange), for spans that may wrap round the end of their buffer. Each piece that is not
    /// empty is a message of its own, since only contiguous bytes can be moved without a copy.
    pub fn exchange_pieces<T: Element>(
        &mut self,
        to: usize,
        data: [&[T]; 2],
        from: usize,
        room: [&mut [T]; 2],
    ) -> Outcome {
        if data[1].is_empty() && room[1].is_empty() {
            return self.exchange(to, data[0], from, room[0]);
        }
        self.transfer_pieces(to, data, from, room.map(|piece| piece.as_mut_bytes().into()))
    }

    /// As [`exchange_pieces`](Self::exchange_pieces), into any kind of buffer.
    pub fn transfer_pieces<T: Element>(
        &mut self,
        to: usize,
        data: [&[T]; 2],
        from: usize,
        room: [Room<'_>; 2],
    ) -> Outcome {
        let ([data, wrapped_data], [room, wrapped_room]) = (data.map(<[T]>::as_bytes), room);
        let data = [Some(data), Some(wrapped_data).filter(|piece| !piece.is_empty())];
        self.transfer(to, data, from, [Some(room), Some(wrapped_room).filter(|piece| piece.len > 0)])
    }

    #[inline]
    fn options(&self) -> SendOptions<'static> {
        self.watch.signature.send_options(self.watch.members.id)
    }

    #[inline]
    fn pattern(&self, from: usize) -> Pattern {
        self.watch.members.id.any_data().source(self.watch.members.peers[from])
    }

    /// Returns false if nothing was sent. An error shows again when the message is sent in the usual way.
    #[inline]
    fn send_at_once(&mut self, to: usize, bytes: &[u8]) -> bool {
        let (peer, options) = (self.watch.members.peers[to], self.options());
        bytes.len() <= Worker::TRY_SEND_LIMIT && matches!(self.worker.try_send(peer, options, bytes), Ok(true))
    }

    /// Posts the sends and the receives, and waits for all of them.
    fn transfer<const N: usize>(
        &mut self,
        to: usize,
        data: [Option<&[u8]>; N],
        from: usize,
        room: [Option<Room<'_>>; N],
    ) -> Outcome {
        let (options, pattern, watch) = (self.options(), self.pattern(from), &self.watch);
        let (peer, send_failed) = (watch.members.peers[to], |error| Failure::Lost(to, error));
        self.worker.scope(|scope| {
            let (mut sends, mut receives) = ([const { None }; N], [const { None }; N]);
            for (send, bytes) in sends.iter_mut().zip(data.into_iter().flatten()) {
                *send = Some(scope.send(peer, options, bytes).map_err(send_failed)?);
            }
            for (receive, Room { target, len }) in receives.iter_mut().zip(room.into_iter().flatten()) {
                *receive = Some((scope.recv(pattern, target).map_err(|error| Failure::Lost(from, error))?, len));
            }
            for (receive, len) in receives.into_iter().flatten() {
                watch.check_message(from, watch.wait(scope, receive, from)?, len)?;
            }
            for send in sends.into_iter().flatten() {
                watch.wait(scope, send, to)?.map_err(send_failed)?;
            }
            Ok(())
        })
    }
}

impl Watch<'_> {
    /// Fails unless a receive from `rank` has taken a message of this call that has `expected` bytes.
    #[inline]
    fn check_message(&self, rank: usize, received: weftline::Result<Status>, expected: usize) -> Outcome {
        let len = match received {
            Ok(status) => self.check_signature(rank, &status).map(|()| status.len)?,
            Err(error) => match error.kind() {
                ErrorKind::Truncated { length } => length,
                _ => return Err(Failure::Lost(rank, error)),
            },
        };
        if len != expected {
            let how = format!("sent {len} bytes in place of {expected}, so its size, root or order of calls differs");
            return Err(Failure::Mismatch(rank, how));
        }
        Ok(())
    }
}
