use weftline::*;

fn misuse(worker: &mut Worker, peer: PeerId) -> Result<()> {
    let mut message = [0; 8];
    worker.scope(|scope| {
        scope.send(peer, Tag(1), &message)?;
        message[0] = 1; // error[E0506]
        Ok(())
    })
}

fn main() {
    let _ = misuse;
}
