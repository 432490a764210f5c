use weftline::*;

fn misuse(worker: &mut Worker, peer: PeerId) -> Result<()> {
    worker.scope(|scope| {
        let message = vec![0; 8];
        scope.send(peer, Tag(1), &message).map(drop) // error[E0597]
    })
}

fn main() {
    let _ = misuse;
}
