//! Round trips and streams over each usable transport, against a worker on another thread.

#![expect(missing_docs, reason = "criterion's macro makes a public function")]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use weftline::{Context, Pattern, PeerId, Result, SendOptions, Tag, TransportInfo, Worker};

const SIZES: [usize; 4] = [8, 4 << 10, 64 << 10, 1 << 20];
const WINDOW: usize = 32;

/// Takes messages until the peer leaves, and answers those whose user data gives a length to answer with.
fn serve(mut worker: Worker, peer: PeerId) {
    let mut buffer = vec![0; SIZES[3]];
    while let Ok(status) = worker.recv(Pattern::any_tag().source(peer), &mut buffer) {
        if let Some(len) = status.user_data {
            worker.send(peer, Tag(0), &buffer[..len as usize]).expect("the peer waits for it");
        }
    }
}

fn measure(criterion: &mut Criterion, context: &Context, transport: &TransportInfo) -> Result<()> {
    let (mut worker, mut server) = (context.worker()?, context.worker()?);
    let (peer, client) = (worker.add_peer(server.address()), server.add_peer(worker.address()));
    let server = std::thread::spawn(move || serve(server, client));
    worker.endpoint(peer)?.connect()?;
    let report = worker.endpoint(peer)?.report();
    assert!(report.lanes.iter().all(|lane| lane.transport == transport.name), "{report:#?}");
    let (mut group, answer) =
        (criterion.benchmark_group(weftline_benches::label(transport)), Pattern::any_tag().source(peer));
    let asking = |len: usize| SendOptions::tagged(Tag(0)).user_data(len as u64);
    for size in SIZES {
        let mut buffer = vec![1; size];
        group.throughput(Throughput::Bytes(2 * size as u64)).bench_function(format!("round-trip/{size}"), |bencher| {
            bencher.iter(|| {
                worker
                    .send(peer, asking(size), &buffer)
                    .and_then(|()| worker.recv(answer, &mut buffer))
                    .expect("it works")
            });
        });
        let mut window = || {
            worker.scope(|scope| {
                (1..WINDOW).try_for_each(|_| scope.send(peer, Tag(0), &buffer).map(drop))?;
                scope.send(peer, asking(0), &buffer)?;
                scope.recv(answer, &mut []).map(drop)
            })
        };
        group.throughput(Throughput::Bytes((WINDOW * size) as u64));
        group.bench_function(format!("window-of-{WINDOW}/{size}"), |bencher| {
            bencher.iter(|| window().expect("it works"))
        });
    }
    drop(worker);
    server.join().expect("the server does not panic");
    Ok(())
}

fn transports(criterion: &mut Criterion) {
    let named =
        |list: &str| weftline::builder().set("WEFTLINE_TRANSPORTS", list).build().expect("the settings are right");
    let all = named("all").transports();
    for (place, name) in all.iter().map(|transport| transport.name).enumerate() {
        // The transports above it would take its place. Those below it stay open for a failover, as by default.
        let fallbacks = all[place + 1..].iter().filter(|transport| transport.unavailable.is_none());
        let context = named(&fallbacks.fold(name.to_string(), |list, transport| list + "," + transport.name));
        let transport =
            context.transports().into_iter().find(|transport| transport.name == name).expect("it is listed");
        match &transport.unavailable {
            None => measure(criterion, &context, &transport).expect("the transport opens"),
            Some(why) => println!("{name} is skipped: {why}"),
        }
    }
}

criterion_group!(benches, transports);
criterion_main!(benches);
