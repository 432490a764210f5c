use weftline::*;

fn misuse(worker: &mut Worker, peer: PeerId) -> Result<()> {
    let pending = worker.scope(|scope| scope.send(peer, Tag(1), &[1]))?;
    worker.scope(|scope| scope.wait(pending).map(drop))
}

fn main() {
    let _ = misuse;
}
