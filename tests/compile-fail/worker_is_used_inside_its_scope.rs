use weftline::*;

fn misuse(worker: &mut Worker, peer: PeerId) -> Result<()> {
    worker.scope(|_| worker.send(peer, Tag(1), &[1]))
}

fn main() {
    let _ = misuse;
}
