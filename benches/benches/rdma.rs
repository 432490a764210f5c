//! What the RDMA transports stand on: a round trip through bare verbs, and registration. Each name says its device.
//! The bench `transports` has weftline's own latency, rate and bandwidth.

#![expect(missing_docs, reason = "criterion's macro makes a public function")]

use std::io;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ibverbs::{CompletionQueue, ibv_qp_type, ibv_wc};
use weftline::Access;

/// Waits for a completion of a receive, whose id is 0.
fn await_receive(queue: &CompletionQueue<'_>) -> io::Result<()> {
    loop {
        let mut room = [ibv_wc::default()];
        if let [done] = queue.poll(&mut room)? {
            assert!(done.is_valid(), "{:?}", done.error());
            if done.wr_id() == 0 {
                return Ok(());
            }
        }
    }
}

/// Two pairs on the first port, driven in turn by one thread.
fn bare_round_trip(criterion: &mut Criterion, device: &ibverbs::Device<'_>) -> io::Result<()> {
    let context = device.open()?;
    let (domain, queue) = (context.alloc_pd()?, context.create_cq(256, 0)?);
    let gid = context.gid_table().iter().rfind(|entry| entry.port_num == 1).map_or(0, |entry| entry.gid_index);
    let prepare =
        || domain.create_qp(&queue, &queue, ibv_qp_type::IBV_QPT_RC).set_gid_index(gid).set_max_send_wr(64).build();
    let (first, second) = (prepare()?, prepare()?);
    let (to_first, to_second) = (first.endpoint(), second.endpoint());
    let mut memory = domain.allocate::<u8>(16)?;
    let mut pairs = [first.handshake(to_second)?, second.handshake(to_first)?];
    let mut round_trip = || {
        [(0, 1), (1, 0)].into_iter().try_for_each(|(from, to)| {
            // SAFETY: nothing reads or changes the memory, which outlives the pairs.
            unsafe {
                pairs[to].post_receive(&mut memory, ..8, 0)?;
                pairs[from].post_send(&mut memory, 8.., 1)?;
            }
            await_receive(&queue)
        })
    };
    let name = format!("bare verbs on {}/round-trip/8", device.name().unwrap_or_default().to_string_lossy());
    criterion.bench_function(&name, |bencher| bencher.iter(|| round_trip().expect("it works")));
    Ok(())
}

fn registration(criterion: &mut Criterion) {
    let context = weftline::builder().set("WEFTLINE_TRANSPORTS", "verbs").build().expect("the settings are right");
    let Some(transport) = context.transports().into_iter().find(|transport| transport.unavailable.is_none()) else {
        return;
    };
    let mut group = criterion.benchmark_group(weftline_benches::label(&transport));
    for size in [4 << 10, 1 << 20] {
        let mut bytes = vec![1; size];
        group.throughput(Throughput::Bytes(size as u64)).bench_function(format!("register/{size}"), |bencher| {
            bencher.iter(|| {
                bytes = context.register(std::mem::take(&mut bytes), Access::ALL).expect("it fits").into_vec()
            });
        });
    }
}

fn rdma(criterion: &mut Criterion) {
    // The library settles fork safety, which has to come first.
    registration(criterion);
    match ibverbs::devices().ok().as_ref().and_then(|devices| devices.get(0)) {
        Some(device) => bare_round_trip(criterion, &device).expect("the first device's first port works"),
        None => println!("skipped: there is no RDMA device"),
    }
}

criterion_group!(benches, rdma);
criterion_main!(benches);
