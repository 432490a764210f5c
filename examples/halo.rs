//! Heat diffusion on a ring-shaped plate that is cut into strips, one for each rank. Each step, a rank puts its
//! edge rows into its neighbours' halos, with a notification. The result is checked against one process's.
//!
//!     cargo build --release --example halo && weftline run -n 4 -- target/release/examples/halo

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use weftline::{Access, HandlerId, Job, Pattern, Result, Tag};

const WIDTH: usize = 256;
const ROWS_EACH: usize = 64;
const STEPS: usize = 200;
const ROW_BYTES: usize = WIDTH * size_of::<f64>();
const HALO_ARRIVED: HandlerId = HandlerId(0);

type Row = [f64; WIDTH];

fn initial(row: usize) -> Row {
    std::array::from_fn(|column| ((row * 31 + column * 17) % 100) as f64)
}

fn step(above: &Row, strip: &[Row], below: &Row) -> Vec<Row> {
    let rows: Vec<&Row> = [above].into_iter().chain(strip).chain([below]).collect();
    let relax = |rows: &[&Row]| {
        std::array::from_fn(|at| {
            (rows[0][at] + rows[2][at] + rows[1][at.saturating_sub(1)] + rows[1][(at + 1).min(WIDTH - 1)]) / 4.0
        })
    };
    rows.windows(3).map(relax).collect()
}

fn main() -> Result<()> {
    let context = weftline::context()?;
    let mut worker = context.worker()?;
    let job = Job::join(&mut worker)?;
    let neighbours = [job.size() - 1, 1].map(|shift| job.peers()[(job.rank() + shift) % job.size()]);

    // A neighbour may be one step ahead, so there is a pair of halo rows for even steps and one for odd.
    let halos = context.allocate(4 * ROW_BYTES, Access::WRITE)?;
    let arrived = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let counts = arrived.clone();
    worker.set_handler(HALO_ARRIVED, move |message| {
        _ = counts[usize::from(message.header()[0] & 1)].fetch_add(1, Ordering::Relaxed)
    });
    neighbours.iter().try_for_each(|&peer| worker.send(peer, Tag(0), &halos.pack_key()))?;
    let mut keys = Vec::new();
    for peer in neighbours {
        let mut packed = [0; 1024];
        let status = worker.recv(Pattern::tagged(Tag(0)).source(peer), &mut packed)?;
        keys.push(context.unpack_key(&packed[..status.len])?);
    }

    let own = job.rank() * ROWS_EACH..(job.rank() + 1) * ROWS_EACH;
    let mut strip: Vec<Row> = own.clone().map(initial).collect();
    for number in 0..STEPS {
        let place = |side: usize| (number % 2 * 2 + side) * ROW_BYTES;
        // Our top row is the lower halo of the rank above, and the other way round.
        for (side, edge) in [strip[0], strip[ROWS_EACH - 1]].into_iter().enumerate() {
            let halo = keys[side].at(place(1 - side)).notify(HALO_ARRIVED, 1 - side as u64);
            worker.put(neighbours[side], halo, edge.map(f64::to_le_bytes).as_flattened())?;
        }
        while arrived.iter().any(|count| count.load(Ordering::Relaxed) <= number) {
            worker.wait_for_activity(None);
            if let Some(weftline::PeerEvent::Failed(_, error)) = worker.next_event() {
                return Err(error);
            }
        }
        let mut rows = [[[0; 8]; WIDTH]; 2];
        halos.read(place(0), rows.as_flattened_mut().as_flattened_mut())?;
        let [above, below] = rows.map(|row| row.map(f64::from_le_bytes));
        strip = step(&above, &strip, &below);
    }

    let plate: Vec<Row> = (0..job.size() * ROWS_EACH).map(initial).collect();
    let plate = (0..STEPS).fold(plate, |plate, _| step(&plate[plate.len() - 1], &plate, &plate[0]));
    assert!(strip == plate[own]);
    println!("rank {}: {STEPS} steps agree with the serial result", job.rank());
    Ok(())
}
