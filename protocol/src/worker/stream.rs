//! Byte streams: ordered bytes from one peer, without the boundaries of its writes.

use std::io::{self, BufRead, Read, Write};

use weftline_core::{Error, ErrorKind, Result};

use super::Worker;
use super::deadline::timed_out;
use crate::message::{Pattern, PeerId, SendOptions, StreamId};
use crate::streams::Key;

/// An ordered stream of bytes in each direction between a worker and a peer, from [`Worker::stream`]. Two workers have
/// a stream for each [`StreamId`], and none needs opening.
///
/// [`Read`], [`BufRead`] and [`Write`] block. To write without blocking, give [`SendOptions::stream`] to any form of
/// send. To read without blocking, use [`arrived`](Self::arrived). No receive matches a stream's bytes. A stream ends
/// when its writer [shuts it down](Self::shutdown), or when the connection is closed.
///
/// ```
/// # use std::io::{Read, Write};
/// # use weftline::StreamId;
/// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
/// # let mut worker = context.worker()?;
/// # let peer = worker.add_peer(&worker.address().clone());
/// let mut stream = worker.stream(peer, StreamId(0));
/// stream.write_all(b"he")?;
/// stream.write_all(b"llo")?;
/// let mut word = [0; 5];
/// stream.read_exact(&mut word)?;
/// assert_eq!(&word, b"hello");
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[doc(alias = "ucp_stream")]
pub struct Stream<'a> {
    worker: &'a mut Worker,
    key: Key,
}

impl Worker {
    /// The byte stream with this id between this worker and `peer`.
    pub fn stream(&mut self, peer: PeerId, id: StreamId) -> Stream<'_> {
        Stream { worker: self, key: (peer, id) }
    }

    /// Names a stream on which something has arrived since this call last named it. It makes no progress.
    ///
    /// This call and the reads of any stream also receive long writes ahead of their readers, up to
    /// `WEFTLINE_RECEIVE_BUDGET`. That lets those writes finish.
    #[inline]
    pub fn next_readable_stream(&mut self) -> Option<(PeerId, StreamId)> {
        self.streams.collect(&mut self.engine);
        self.streams.next_news()
    }
}

impl Stream<'_> {
    /// Returns the next bytes that have arrived, or an empty slice. They stay until they are
    /// [consumed](BufRead::consume). It makes no progress. It fails once all has been read and the stream has ended or
    /// the peer has failed.
    pub fn arrived(&mut self) -> Result<&[u8]> {
        let Worker { streams, engine, .. } = &mut *self.worker;
        if !streams.fill(engine, self.key)? {
            if streams.has_ended(self.key) {
                return Err(Error::new(ErrorKind::Closed, "the stream's writer has shut it down"));
            }
            engine.probe(&Pattern::any_stream().source(self.key.0))?;
        }
        Ok(streams.ready(self.key))
    }

    /// What a read gives without waiting: the next bytes, an empty slice at the stream's end, or `None` for nothing yet.
    pub(super) fn try_fill(&mut self) -> Result<Option<&[u8]>> {
        // A write that was cut off leaves its error with the stream, and that is no orderly end.
        let is_whole = self.worker.streams.fill(&mut self.worker.engine, self.key).is_ok();
        match self.arrived() {
            Err(error) if is_whole && error.kind() == ErrorKind::Closed => Ok(Some(&[])),
            bytes => Ok(Some(bytes?).filter(|bytes| !bytes.is_empty())),
        }
    }

    /// Ends this worker's direction of the stream. The peer reads the end of the file after all that was written, and can
    /// still write. Write nothing to this stream afterwards.
    pub fn shutdown(&mut self) -> Result<()> {
        self.worker.send(self.key.0, SendOptions::end_of_stream(self.key.1), &[])
    }

    /// Whether any bytes have arrived or are arriving. Unlike a read, it opens no connection.
    pub fn has_bytes(&mut self) -> bool {
        self.worker.streams.fill(&mut self.worker.engine, self.key).unwrap_or(false)
    }

    /// Drops all that has arrived and has not been read.
    pub fn discard(&mut self) {
        self.worker.streams.discard(&mut self.worker.engine, self.key);
    }
}

impl BufRead for Stream<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let key = self.key;
        self.worker.wait_until_deadline(|worker, _| !matches!(Stream { worker, key }.arrived(), Ok([])));
        Ok(self.try_fill()?.ok_or_else(|| timed_out("the bytes of a stream"))?)
    }

    fn consume(&mut self, len: usize) {
        self.worker.streams.consume(self.key, len);
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let len = if room.is_empty() { 0 } else { self.fill_buf()?.read(room)? };
        self.consume(len);
        Ok(len)
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (peer, id) = self.key;
        self.worker.send(peer, SendOptions::stream(id), bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
