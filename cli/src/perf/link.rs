//! The few things that the timed loops do, on a worker of their own or on a shared one. All of it is safe API.

use std::mem::take;

use anyhow::{Context, Result};
use weftline::{Atomic, Operation, Pattern, PeerId, RemoteKey, SendOptions, SharedWorker, Tag, Worker};

/// One tagged operation of a batch.
pub enum Post<'a> {
    Send(PeerId, Tag, &'a mut Vec<u8>),
    Recv(Pattern, &'a mut Vec<u8>),
}

/// Operations on several buffers are all posted before any is waited for: in one batch, on a worker of their own.
pub trait Link: Send {
    fn with<T>(&mut self, body: impl FnOnce(&mut Worker) -> T) -> T;
    fn send(&mut self, to: PeerId, options: SendOptions<'_>, buffer: &mut Vec<u8>) -> Result<()>;
    /// Returns the message's length.
    fn recv(&mut self, pattern: Pattern, buffer: &mut Vec<u8>) -> Result<usize>;
    fn send_all(&mut self, to: PeerId, options: SendOptions<'_>, buffers: &mut [Vec<u8>]) -> Result<()>;
    fn recv_all(&mut self, pattern: Pattern, buffers: &mut [Vec<u8>]) -> Result<()>;
    fn post_all<'a>(&mut self, posts: impl Iterator<Item = Post<'a>>) -> Result<()>;
    /// The buffers go side by side from the start of the memory; likewise for `get_all`.
    fn put_all(&mut self, to: PeerId, key: &RemoteKey, buffers: &mut [Vec<u8>]) -> Result<()>;
    fn get_all(&mut self, from: PeerId, key: &RemoteKey, buffers: &mut [Vec<u8>]) -> Result<()>;
    fn fetch_add(&mut self, to: PeerId, key: &RemoteKey) -> Result<u64>;
    /// Waits a while for a message, where that keeps no other thread waiting. Returns whether anything moved.
    fn await_news(&mut self) -> bool {
        self.with(Worker::progress)
    }
    /// Repeats `poll` until `done`; it fails if `peer` does.
    #[inline(always)]
    fn spin_until(
        &mut self,
        peer: PeerId,
        poll: impl Fn(&mut Self) -> bool,
        mut done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let mut idle = 0u32;
        while !done(self)? {
            if poll(self) {
                continue;
            }
            std::hint::spin_loop();
            idle = idle.wrapping_add(1);
            if idle.is_multiple_of(256) {
                if let weftline::EndpointState::Ended(error) =
                    self.with(|worker| worker.endpoint(peer).map(|endpoint| endpoint.state()))?
                {
                    return Err(error.into());
                }
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

impl Link for Worker {
    #[inline(always)]
    fn await_news(&mut self) -> bool {
        self.wait_for_activity(Some(std::time::Duration::from_millis(1)))
    }

    #[inline(always)]
    fn with<T>(&mut self, body: impl FnOnce(&mut Worker) -> T) -> T {
        body(self)
    }

    #[inline(always)]
    fn send(&mut self, to: PeerId, options: SendOptions<'_>, buffer: &mut Vec<u8>) -> Result<()> {
        Ok(Worker::send(self, to, options, &*buffer)?)
    }

    #[inline(always)]
    fn recv(&mut self, pattern: Pattern, buffer: &mut Vec<u8>) -> Result<usize> {
        Ok(Worker::recv(self, pattern, buffer)?.len)
    }

    #[inline(always)]
    fn send_all(&mut self, to: PeerId, options: SendOptions<'_>, buffers: &mut [Vec<u8>]) -> Result<()> {
        Ok(self.scope::<_, weftline::Error>(
            #[inline(always)]
            |scope| {
                scope.batch(
                    #[inline(always)]
                    |scope| {
                        for buffer in &*buffers {
                            scope.send(to, options, buffer)?;
                        }
                        Ok(())
                    },
                )
            },
        )?)
    }

    #[inline(always)]
    fn recv_all(&mut self, pattern: Pattern, buffers: &mut [Vec<u8>]) -> Result<()> {
        Ok(self.scope(|scope| buffers.iter_mut().try_for_each(|buffer| scope.recv(pattern, buffer).map(drop)))?)
    }

    #[inline(always)]
    fn post_all<'a>(&mut self, mut posts: impl Iterator<Item = Post<'a>>) -> Result<()> {
        Ok(self.scope(|scope| {
            scope.batch(|scope| {
                posts.try_for_each(
                    #[inline(always)]
                    |post| match post {
                        Post::Send(to, tag, buffer) => scope.send(to, tag, &*buffer).map(drop),
                        Post::Recv(pattern, buffer) => scope.recv(pattern, buffer).map(drop),
                    },
                )
            })
        })?)
    }

    #[inline(always)]
    fn put_all(&mut self, to: PeerId, key: &RemoteKey, buffers: &mut [Vec<u8>]) -> Result<()> {
        let mut numbered = buffers.iter().enumerate();
        Ok(self.scope(|scope| {
            scope.batch(|scope| {
                numbered.try_for_each(|(at, buffer)| scope.put(to, key.at(at * buffer.len()), buffer).map(drop))
            })
        })?)
    }

    #[inline(always)]
    fn get_all(&mut self, from: PeerId, key: &RemoteKey, buffers: &mut [Vec<u8>]) -> Result<()> {
        let mut numbered = buffers.iter_mut().enumerate();
        Ok(self.scope(|scope| {
            scope.batch(|scope| {
                numbered.try_for_each(|(at, buffer)| scope.get(from, key.at(at * buffer.len()), buffer).map(drop))
            })
        })?)
    }

    #[inline(always)]
    fn fetch_add(&mut self, to: PeerId, key: &RemoteKey) -> Result<u64> {
        Ok(self.fetch_atomic(to, key.at(0), Atomic::add(1))?)
    }
}

/// Starts an operation on each buffer, with its offset, and then waits for each to come back.
fn on_each(buffers: &mut [Vec<u8>], mut start: impl FnMut(usize, Vec<u8>) -> Operation) -> Result<()> {
    let numbered = buffers.iter_mut().enumerate();
    wait_all(numbered.map(|(at, buffer)| (start(at * buffer.len(), take(buffer)), buffer)).collect())
}

/// Puts each operation's buffer back in its place.
fn wait_all(started: Vec<(Operation, &mut Vec<u8>)>) -> Result<()> {
    for (operation, buffer) in started {
        let completion = operation.wait();
        completion.result()?;
        *buffer = completion.into_vec().context("a buffer did not come back")?;
    }
    Ok(())
}

impl Link for SharedWorker {
    fn with<T>(&mut self, body: impl FnOnce(&mut Worker) -> T) -> T {
        SharedWorker::with(self, body)
    }

    fn send(&mut self, to: PeerId, options: SendOptions<'_>, buffer: &mut Vec<u8>) -> Result<()> {
        self.send_all(to, options, std::slice::from_mut(buffer))
    }

    fn recv(&mut self, pattern: Pattern, buffer: &mut Vec<u8>) -> Result<usize> {
        self.recv_all(pattern, std::slice::from_mut(buffer)).map(|()| buffer.len())
    }

    fn send_all(&mut self, to: PeerId, options: SendOptions<'_>, buffers: &mut [Vec<u8>]) -> Result<()> {
        on_each(buffers, |_, buffer| SharedWorker::send(self, to, options, buffer))
    }

    fn recv_all(&mut self, pattern: Pattern, buffers: &mut [Vec<u8>]) -> Result<()> {
        on_each(buffers, |_, buffer| SharedWorker::recv(self, pattern, buffer))
    }

    fn post_all<'a>(&mut self, posts: impl Iterator<Item = Post<'a>>) -> Result<()> {
        let start = |post| match post {
            Post::Send(to, tag, buffer) => (SharedWorker::send(self, to, tag, take(buffer)), buffer),
            Post::Recv(pattern, buffer) => (SharedWorker::recv(self, pattern, take(buffer)), buffer),
        };
        wait_all(posts.map(start).collect())
    }

    fn put_all(&mut self, to: PeerId, key: &RemoteKey, buffers: &mut [Vec<u8>]) -> Result<()> {
        on_each(buffers, |offset, buffer| self.put(to, key.at(offset), buffer))
    }

    fn get_all(&mut self, from: PeerId, key: &RemoteKey, buffers: &mut [Vec<u8>]) -> Result<()> {
        on_each(buffers, |offset, buffer| self.get(from, key.at(offset), buffer))
    }

    fn fetch_add(&mut self, to: PeerId, key: &RemoteKey) -> Result<u64> {
        self.atomic(to, key.at(0), Atomic::add(1u64)).wait().result()?.user_data.context("no old value came")
    }
}
