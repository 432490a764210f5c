//! Sends that complete only once the peer has them: `FI_TRANSMIT_COMPLETE` and `FI_DELIVERY_COMPLETE`.
//!
//! The message goes as a synchronous send, which the peer acknowledges when a receive takes it. Behind it goes a
//! receipt: an empty synchronous active message, which the peer acknowledges on arrival. If the message went eagerly,
//! the peer has it by then, so the first of the two acknowledgements completes the send. If it may have gone by
//! rendezvous, only the receive's does.

use weftline::{Completion, PeerId, SendOptions, Source, Worker};

use super::ops::{Extra, Note, RECEIPT};
use super::pieces::Pieces;
use super::{Endpoint, handlers};
use crate::domain::Bound;
use crate::fault::Result;

/// A longer synchronous send goes by rendezvous on every transport, and so waits for its receive.
const MAX_COPY: usize = 32 << 10;
/// The low bits of a receipt's context hold its send's place, and the bits above them its serial number.
const PLACE_BITS: u32 = 32;
const SERIALS: u64 = 1 << 28;

pub struct Delivery {
    /// The worker keeps the send until a receive takes it, when the caller may long have its buffer back.
    bytes: Vec<u8>,
    /// The context of its receipt.
    receipt: u64,
    peer: PeerId,
    /// How many sends to the peer had gone by rendezvous when it was posted.
    rendezvous_sends: Option<u64>,
}

fn rendezvous_sends(worker: &mut Worker, peer: PeerId) -> Option<u64> {
    worker.endpoint(peer).ok().map(|endpoint| endpoint.counters().rendezvous_sends)
}

impl Endpoint {
    pub(super) fn send_with_receipt(
        &mut self,
        bound: &mut Bound,
        (addr, peer): (u64, PeerId),
        options: SendOptions<'_>,
        data: Pieces<'_>,
        note: Note,
    ) -> Result {
        if note.len > MAX_COPY {
            return self.post_send(bound, (addr, peer), options.synchronous(), data.source(), note, Extra::None);
        }
        self.receipts = (self.receipts + 1) % SERIALS;
        let receipt = RECEIPT | self.receipts << PLACE_BITS | self.ops.next();
        let bytes = data.to_vec();
        // SAFETY: the operation holds the vector, whose bytes do not move with it.
        let source = unsafe { Source::from_raw_parts(bytes.as_ptr(), bytes.len()) };
        let delivery = Delivery { bytes, receipt, peer, rendezvous_sends: rendezvous_sends(&mut self.worker, peer) };
        self.post_send(bound, (addr, peer), options.synchronous(), source, note, Extra::Delivery(delivery.into()))?;
        // SAFETY: it has no bytes. If it is refused, the send waits for its receive.
        _ = unsafe {
            self.worker.post_send(peer, SendOptions::active(handlers::RECEIPT, &[]).synchronous(), &[], receipt)
        };
        Ok(())
    }

    #[cold]
    pub(super) fn on_receipt(&mut self, completion: &Completion, bound: &mut Bound) {
        let Some((note, extra)) = self.ops.get_mut(completion.context() % (1 << PLACE_BITS)) else { return };
        if let Extra::Delivery(delivery) = extra
            && delivery.receipt == completion.context()
            && completion.result().is_ok()
            && delivery.rendezvous_sends == rendezvous_sends(&mut self.worker, delivery.peer)
        {
            *extra = Extra::Unreported(std::mem::take(&mut delivery.bytes));
            self.succeed(&note, None, bound);
        }
    }
}
