use weftline::*;

fn misuse(worker: &mut Worker, peer: PeerId) -> Result<()> {
    let claim = worker.claim(Pattern::any_tag().source(peer))?.unwrap();
    worker.recv(claim, &mut [0])?;
    worker.recv(claim, &mut [0]).map(drop) // error[E0382]
}

fn main() {
    let _ = misuse;
}
