//! Adds a transport of the program's own, and sends a message over it. `transport.rs` is the transport.
//!
//! `weftline run -n 2 -- target/debug/examples/unix_transport`

mod transport;

use weftline::{Job, Result, Tag};

fn main() -> Result<()> {
    let mut worker =
        weftline::builder().transport(transport::Unix).set("WEFTLINE_TRANSPORTS", "unix").build()?.worker()?;
    let job = Job::join(&mut worker)?;
    let next = job.peers()[(job.rank() + 1) % job.size()];
    worker.endpoint(next)?.connect()?;
    let transport = worker.endpoint(next)?.report().lanes[0].transport;
    worker.send(next, Tag(1), format!("hello from rank {} over {transport}", job.rank()).as_bytes())?;
    let mut room = [0; 64];
    let status = worker.recv(Tag(1), &mut room)?;
    println!("{}", String::from_utf8_lossy(&room[..status.len]));
    Ok(())
}
