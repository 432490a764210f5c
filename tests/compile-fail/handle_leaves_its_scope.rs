use weftline::*;

fn misuse(worker: &mut Worker, peer: PeerId) -> Result<()> {
    let pending = worker.scope(|scope| scope.send(peer, Tag(1), &[1]))?; // error
    worker.scope(|scope| scope.wait(pending).map(drop)) // error[E0521]
}

fn main() {
    let _ = misuse;
}
