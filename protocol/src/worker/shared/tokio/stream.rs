//! A byte stream with tokio's `AsyncRead` and `AsyncWrite`.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use weftline_core::{Error, ErrorKind, Result};

use crate::message::{PeerId, SendOptions, StreamId};
use crate::streams::Key;
use crate::worker::shared::{Operation, SharedWorker};

/// The most that one write takes.
const LONGEST_WRITE: usize = 256 << 10;
/// A write waits while this many earlier ones are unfinished.
const MAX_UNFINISHED_WRITES: usize = 16;

/// A [byte stream](crate::Stream) of a shared worker, from [`SharedWorker::stream`]. It needs the feature `tokio`.
///
/// A write copies its bytes and returns before they are sent, so `flush` the stream before the worker is dropped.
/// `shutdown` ends this direction of the stream, and the peer then reads the end of the file. So it does when the
/// connection is closed. Dropping the stream ends nothing.
///
/// ```
/// # use weftline::StreamId;
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
/// # let mut worker = context.worker()?;
/// # let peer = worker.add_peer(&worker.address().clone());
/// # let worker = worker.into_tokio()?;
///
/// let mut stream = worker.stream(peer, StreamId(0));
/// stream.write_all(b"hello").await?;
/// stream.shutdown().await?;
///
/// let mut text = String::new();
/// stream.read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct AsyncStream {
    worker: SharedWorker,
    key: Key,
    has_read_the_end: bool,
    /// Oldest first.
    writes: VecDeque<Operation>,
    /// Why nothing more can be written. A stream that has lost a write must not go on after the gap.
    write_error: Option<Error>,
    is_shut_down: bool,
}

impl SharedWorker {
    /// The byte stream with this id between this worker and `peer`. It needs the feature `tokio`.
    ///
    /// From the first call on, the worker receives all streams' bytes ahead of their readers, up to
    /// `WEFTLINE_RECEIVE_BUDGET`, and [`next_readable_stream`](crate::Worker::next_readable_stream) no longer names them.
    pub fn stream(&self, peer: PeerId, id: StreamId) -> AsyncStream {
        let mut locked = self.0.lock();
        locked.readers.start_using();
        locked.changed();
        AsyncStream {
            worker: self.clone(),
            key: (peer, id),
            has_read_the_end: false,
            writes: VecDeque::new(),
            write_error: None,
            is_shut_down: false,
        }
    }
}

impl AsyncStream {
    /// Takes the results of the oldest writes, until at most `most` are left.
    fn poll_writes(&mut self, context: &mut Context<'_>, most: usize) -> Poll<Result<()>> {
        while self.write_error.is_none() && self.writes.len() > most {
            self.write_error = ready!(Pin::new(&mut self.writes[0]).poll(context)).result().err();
            self.writes.pop_front();
        }
        Poll::Ready(self.write_error.clone().map_or(Ok(()), Err))
    }
}

impl AsyncRead for AsyncStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.has_read_the_end || buffer.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        // A task whose reads never wait must still let the driver and other tasks run.
        let budget = ready!(tokio::task::coop::poll_proceed(context));
        let mut locked = this.worker.0.lock();
        // A read may connect, or start to receive a long write.
        locked.wake_sleepers();
        let mut stream = locked.worker.stream(this.key.0, this.key.1);
        let Some(bytes) = stream.try_fill()? else {
            locked.readers.add(this.key, context.waker());
            return Poll::Pending;
        };
        let len = bytes.len().min(buffer.remaining());
        buffer.put_slice(&bytes[..len]);
        if len == 0 {
            this.has_read_the_end = true;
            stream.discard();
        } else {
            io::BufRead::consume(&mut stream, len);
        }
        budget.made_progress();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for AsyncStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.is_shut_down {
            return Poll::Ready(Err(
                Error::new(ErrorKind::Closed, "cannot write to a stream that was shut down").into()
            ));
        }
        let budget = ready!(tokio::task::coop::poll_proceed(context));
        ready!(self.poll_writes(context, MAX_UNFINISHED_WRITES - 1))?;
        let ((peer, id), len) = (self.key, bytes.len().min(LONGEST_WRITE));
        let write = self.worker.send(peer, SendOptions::stream(id), bytes[..len].to_vec());
        self.writes.push_back(write);
        budget.made_progress();
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_writes(context, 0).map_err(io::Error::from)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_shut_down {
            // The peer must not see an orderly end after a write that failed.
            ready!(self.poll_writes(context, 0))?;
            let end = self.worker.send(self.key.0, SendOptions::end_of_stream(self.key.1), Vec::new());
            self.writes.push_back(end);
            self.is_shut_down = true;
        }
        self.poll_flush(context)
    }
}

impl Drop for AsyncStream {
    fn drop(&mut self) {
        // Otherwise the waker of a read that was given up stays until the stream's next bytes or its connection's end.
        if !self.worker.0.is_held_by_this_thread() {
            self.worker.0.lock().readers.remove(self.key);
        }
    }
}
