//! A shared worker on tokio: the driver sleeps in the runtime's reactor, and tasks await their messages.
//!
//!     cargo build --example tokio && weftline run -n 3 -- target/debug/examples/tokio

use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use weftline::{Job, Pattern, Tag};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut worker = weftline::context()?.worker()?;
    let job = Job::join(&mut worker)?;
    let worker = worker.into_shared()?;

    let descriptor = worker.descriptor().try_clone_to_owned()?;
    // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
    let descriptor = Arc::new(unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?);
    tokio::spawn(worker.driver_with(move |limit| {
        let descriptor = descriptor.clone();
        async move {
            if let Ok(Ok(mut readiness)) = tokio::time::timeout(limit, descriptor.readable()).await {
                readiness.clear_ready();
            }
        }
    }));

    // One task for each peer, which trades numbers with it, pausing for long enough that the driver sleeps.
    let mut tasks = tokio::task::JoinSet::new();
    for &peer in job.peers() {
        let (worker, own) = (worker.clone(), job.rank() as u8);
        tasks.spawn(async move {
            let mut sum = 0;
            for _ in 0..100 {
                tokio::time::sleep(std::time::Duration::from_millis(u64::from(own % 3))).await;
                let receive = worker.recv(Pattern::tagged(Tag(1)).source(peer), Vec::with_capacity(1));
                worker.send(peer, Tag(1), vec![own]).await.result()?;
                let completion = receive.await;
                completion.result()?;
                sum += completion.into_vec().into_iter().flatten().map(usize::from).sum::<usize>();
            }
            weftline::Result::Ok(sum)
        });
    }
    let sum = tasks.join_all().await.into_iter().sum::<weftline::Result<usize>>()?;
    assert_eq!(sum, 100 * (0..job.size()).map(|rank| rank % 256).sum::<usize>());
    println!("rank {}: the sum is {sum}", job.rank());
    Ok(())
}
