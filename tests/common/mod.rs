//! Two connected workers in one process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use weftline::{PeerId, SharedWorker, Worker};

/// A length that every transport sends by rendezvous.
pub const LARGE: usize = 3 << 20;

pub const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

pub fn worker_over(transport: &str) -> Worker {
    let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", transport).set("WEFTLINE_TCP_IF_INCLUDE", "lo");
    builder.build().unwrap().worker().unwrap()
}

/// The test's own worker, and another one whose progress a thread makes.
pub struct Pair {
    pub worker: Worker,
    /// `other`, as `worker` names it.
    pub peer: PeerId,
    pub other: SharedWorker,
    /// `worker`, as `other` names it.
    pub back: PeerId,
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Pair {
    pub fn over(transport: &str) -> Self {
        let (mut worker, mut other) = (worker_over(transport), worker_over(transport));
        let (peer, back) = (worker.add_peer(other.address()), other.add_peer(worker.address()));
        let (other, is_over) = (other.into_shared().unwrap(), Arc::new(AtomicBool::new(false)));
        let thread = std::thread::spawn({
            let (other, is_over) = (other.clone(), is_over.clone());
            move || other.wait_until(|_| is_over.load(Ordering::Relaxed).then_some(()))
        });
        let greeting = other.send(back, weftline::SendOptions::plain(), Vec::new());
        worker.recv(weftline::Pattern::plain(), &mut []).unwrap();
        greeting.wait().result().unwrap();
        Self { worker, peer, other, back, is_over, thread: Some(thread) }
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        // Neither worker then lingers for the other.
        _ = self.worker.endpoint(self.peer).map(|mut endpoint| endpoint.abort());
        self.other.with(|_| self.is_over.store(true, Ordering::Relaxed));
        self.thread.take().unwrap().join().unwrap();
    }
}

pub fn over_each_transport(test: impl Fn(&mut Pair)) {
    for transport in TRANSPORTS {
        println!("over {transport}");
        test(&mut Pair::over(transport));
    }
}
