//! Carries a job's addresses along a tree of its ranks, so that each asks its launcher only for its neighbours'.
//!
//! It has a worker of its own, so the program's worker sees no connection, message or event of it.

use std::time::{Duration, Instant};

use tracing::subscriber::{NoSubscriber, with_default};

use crate::{Address, Context, Error, ErrorKind, Pattern, PeerId, Result, Tag, Worker};

const LINES: Tag = Tag(0);

pub struct Courier {
    context: Context,
    worker: Option<Worker>,
}

impl Courier {
    pub fn new(context: Context) -> Self {
        Self { context, worker: None }
    }
}

fn receive(worker: &mut Worker, from: PeerId, deadline: Instant) -> Result<Vec<u8>> {
    loop {
        if let Some(claim) = worker.claim(Pattern::tagged(LINES).source(from))? {
            let mut lines = vec![0; claim.status().len];
            return worker.recv(claim, &mut lines).map(|_| lines);
        }
        if !worker.wait_for_activity(Some(deadline.saturating_duration_since(Instant::now()))) {
            return Err(Error::new(ErrorKind::TimedOut, "a neighbour has sent no addresses"));
        }
    }
}

fn all_gather(
    worker: &mut Worker,
    parent: Option<&Address>,
    children: &[Address],
    own: &[u8],
    timeout: Duration,
) -> Result<Vec<u8>> {
    let (deadline, mut lines) = (Instant::now() + timeout, own.to_vec());
    let parent = parent.map(|parent| worker.add_peer(parent));
    let children: Vec<PeerId> = children.iter().map(|child| worker.add_peer(child)).collect();
    // Both ends of each edge dial at once, since only one of them may be able to.
    for &neighbour in children.iter().chain(&parent) {
        worker.endpoint(neighbour)?.start_connect();
    }
    for &child in &children {
        lines.extend(receive(worker, child, deadline)?);
    }
    if let Some(parent) = parent {
        worker.send(parent, LINES, &lines)?;
        lines = receive(worker, parent, deadline)?;
    }
    children.iter().try_for_each(|&child| worker.send(child, LINES, &lines))?;
    Ok(lines)
}

impl weftline_bootstrap::Courier for Courier {
    fn open(&mut self) -> Option<Address> {
        self.worker = self.context.worker().ok();
        self.worker.as_ref().map(|worker| worker.address().clone())
    }

    fn all_gather(
        &mut self,
        parent: Option<&Address>,
        children: &[Address],
        own: &[u8],
        timeout: Duration,
    ) -> Option<Vec<u8>> {
        let mut worker = self.worker.take()?;
        // The program's own worker will meet the same paths, and say what there is to say of them.
        with_default(NoSubscriber::new(), move || all_gather(&mut worker, parent, children, own, timeout).ok())
    }

    fn close(&mut self) {
        with_default(NoSubscriber::new(), || self.worker = None);
    }
}
