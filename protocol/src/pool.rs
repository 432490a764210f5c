//! Storage for the payloads of unmatched messages, which in a steady state allocates nothing.

use weftline_core::memory::copy;

const INLINE: usize = 30;
const SMALLEST_CLASS: usize = 64;
/// Spare buffers beyond this are freed.
const MAX_SPARE: usize = 8 << 20;

pub enum Payload {
    Inline(u8, [u8; INLINE]),
    Pooled(Vec<u8>),
    /// A buffer whose size fits no class.
    Foreign(Box<[u8]>),
}

impl Payload {
    pub const EMPTY: Self = Self::Inline(0, [0; INLINE]);

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Pooled(bytes) => bytes,
            Self::Foreign(bytes) => bytes,
        }
    }
}

/// A payload on its way in: lent by the transport, or gathered from pieces.
pub enum Incoming<'a> {
    Lent(&'a [u8]),
    Gathered(Vec<u8>),
}

impl Incoming<'_> {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Lent(bytes) => bytes,
            Self::Gathered(bytes) => bytes,
        }
    }
}

/// Spare buffers, by the power of two that is their capacity.
#[derive(Default)]
pub struct Pool {
    classes: [Vec<Vec<u8>>; 32],
    spare: usize,
}

impl Pool {
    /// An empty buffer with room for `len` bytes, which is at most a frame's, unless memory has run out.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<Vec<u8>> {
        let capacity = len.max(SMALLEST_CLASS).next_power_of_two();
        let reused = self.classes[capacity.ilog2() as usize].pop().inspect(|buffer| self.spare -= buffer.capacity());
        let mut buffer = reused.unwrap_or_default();
        buffer.try_reserve_exact(capacity).is_ok().then_some(buffer)
    }

    /// The bytes of the buffers that it keeps.
    pub fn spare(&self) -> usize {
        self.spare
    }

    /// Takes back what `take` gave.
    pub fn give(&mut self, mut buffer: Vec<u8>) {
        if self.spare + buffer.capacity() <= MAX_SPARE {
            self.spare += buffer.capacity();
            buffer.clear();
            self.classes[buffer.capacity().ilog2() as usize].push(buffer);
        }
    }

    pub fn keep(&mut self, incoming: Incoming<'_>) -> Payload {
        let mut payload = Payload::EMPTY;
        self.keep_in(&mut payload, incoming);
        payload
    }

    /// Fills an empty payload where it lies. Moving one that was just filled would wait for the stores.
    #[inline(always)]
    pub fn keep_in(&mut self, payload: &mut Payload, incoming: Incoming<'_>) {
        match (incoming, payload) {
            (Incoming::Gathered(bytes), payload) => *payload = Payload::Pooled(bytes),
            (Incoming::Lent(bytes), Payload::Inline(len, inline)) if bytes.len() <= INLINE => {
                *len = bytes.len() as u8;
                // SAFETY: it has room for them.
                unsafe { copy(bytes.as_ptr(), inline.as_mut_ptr(), bytes.len()) };
            }
            (Incoming::Lent(bytes), payload) => match self.take(bytes.len()) {
                Some(mut buffer) => {
                    buffer.extend_from_slice(bytes);
                    *payload = Payload::Pooled(buffer);
                }
                None => *payload = Payload::Foreign(bytes.into()),
            },
        }
    }

    #[inline]
    pub fn release(&mut self, payload: Payload) {
        if let Payload::Pooled(buffer) = payload {
            self.give(buffer);
        }
    }

    #[inline]
    pub fn discard(&mut self, incoming: Incoming<'_>) {
        if let Incoming::Gathered(buffer) = incoming {
            self.give(buffer);
        }
    }
}
