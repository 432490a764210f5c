use weftline::*;

fn misuse(worker: &mut Worker, peer: PeerId) -> Result<()> {
    let mut room = [0; 8];
    worker.scope(|scope| {
        scope.recv(Pattern::any_tag().source(peer), &mut room)?;
        println!("{room:?}"); // error[E0502]
        Ok(())
    })
}

fn main() {
    let _ = misuse;
}
