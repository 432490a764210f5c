use weftline::*;

fn misuse(worker: &mut Worker, peer: PeerId) -> Result<()> {
    worker.post_send(peer, Tag(1), &[1], 0).map(drop) // error[E0133]
}

fn main() {
    let _ = misuse;
}
