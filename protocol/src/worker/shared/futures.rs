//! What a task can await besides an operation: events, probes, and the opening and closing of connections.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::Poll;
use std::time::Duration;

use weftline_core::Result;

use super::SharedWorker;
use crate::events::PeerEvent;
use crate::message::{Claim, Pattern, PeerId, Status};
use crate::service::Caller;
use crate::worker::Worker;
use crate::worker::steps::{Advance, Calling, Closing, Connecting, IfDown, exchange};

/// Each of these futures starts when it is first polled, and needs a running driver. Dropping one loses no event and no
/// message, so they can be used with `select!` and with timeouts.
impl SharedWorker {
    /// Waits for the next [`PeerEvent`]. If several tasks wait, one of them gets each event.
    pub async fn next_event(&self) -> PeerEvent {
        let Ok(event) = self.run_steps(|worker| Ok::<_, Infallible>(Advance::of(worker.next_event()))).await;
        event
    }

    /// Waits until a message that fits `pattern` has arrived, and describes it. The message stays for a receive. It
    /// fails if the source that the pattern names has failed or closed.
    ///
    /// Whatever happens to the worker wakes each task that probes or claims. Where many tasks wait, prefer
    /// [`recv_vec`](Self::recv_vec), which wakes only the task whose message has come.
    #[doc(alias = "MPI_Probe")]
    pub async fn probe(&self, pattern: impl Into<Pattern>) -> Result<Status> {
        let pattern = pattern.into();
        self.run_steps(|worker| worker.probe_arrived(pattern).map(Advance::of)).await
    }

    /// As [`probe`](Self::probe), and sets the message aside for the receive that is given the claim.
    #[doc(alias = "MPI_Mprobe")]
    pub async fn claim(&self, pattern: impl Into<Pattern>) -> Result<Claim> {
        let pattern = pattern.into();
        self.run_steps(|worker| worker.claim_arrived(pattern).map(Advance::of)).await
    }

    /// As [`Endpoint::connect`](crate::Endpoint::connect). If the future is dropped, the connecting goes on.
    pub async fn connect(&self, peer: PeerId) -> Result<()> {
        let connecting = self.with(|worker| Connecting::start(worker, peer))?;
        self.run_steps(|worker| connecting.advance(worker)).await
    }

    /// As [`Endpoint::close`](crate::Endpoint::close). If the future is dropped while it still waits for unfinished
    /// operations, the connection stays open. After that, the closing goes on.
    pub async fn close(&self, peer: PeerId) -> Result<()> {
        let mut closing = self.with(|worker| Closing::start(worker, peer));
        self.run_steps(|worker| closing.advance(worker)).await
    }

    /// As [`Worker::call`].
    pub async fn call(&self, address: SocketAddr, key: &[u8], timeout: Duration) -> Result<PeerId> {
        let mut calling = Calling::new(address, key, timeout, IfDown::Fail);
        self.run_steps(|worker| calling.advance(worker)).await
    }

    /// As [`Worker::call_when_up`].
    pub async fn call_when_up(&self, address: SocketAddr, key: &[u8], timeout: Duration) -> Result<PeerId> {
        let mut calling = Calling::new(address, key, timeout, IfDown::Retry);
        self.run_steps(|worker| calling.advance(worker)).await
    }

    /// Accepts a client of a listener, and gives its id once the two workers have exchanged their addresses. That needs
    /// the client to make progress, so a server awaits it in the client's own task. Dropping the future hangs up.
    pub async fn accept(&self, client: Caller) -> Result<PeerId> {
        let mut answer = client.accept();
        self.run_steps(|worker| exchange(worker, &mut answer)).await
    }

    /// Calls `advance` after each change to the worker, and at the time that it asks for, until it is done or fails.
    async fn run_steps<T, E>(&self, mut advance: impl FnMut(&mut Worker) -> Result<Advance<T>, E>) -> Result<T, E> {
        let mut place = None;
        // A step that posts or dials leaves the ports to be armed again. If every poll woke the driver for that, the
        // driver and this task would wake each other for ever. Only the first step does such things, and those which
        // follow a wait for a time.
        let mut may_have_posted = true;
        poll_fn(|context| {
            let mut locked = self.0.lock();
            let outcome = match advance(&mut locked.worker) {
                Ok(Advance::Done(value)) => Ok(value),
                Err(error) => Err(error),
                Ok(unfinished) => {
                    let must_arm_again = match unfinished {
                        Advance::AwaitsTime(time) => {
                            may_have_posted = true;
                            locked.watchers.wake_by(time)
                        }
                        _ => std::mem::take(&mut may_have_posted),
                    };
                    if must_arm_again {
                        locked.wake_sleepers();
                    }
                    place = Some(locked.watchers.add(context.waker(), place));
                    return Poll::Pending;
                }
            };
            locked.changed();
            Poll::Ready(outcome)
        })
        .await
    }
}
