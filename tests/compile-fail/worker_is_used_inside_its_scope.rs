use weftline::*;

fn misuse(worker: &mut Worker, peer: PeerId) -> Result<()> {
    worker.scope(|_| worker.send(peer, Tag(1), &[1])) // error[E0501], error[E0500]
}

fn main() {
    let _ = misuse;
}
