//! `weftline check`: every rank exchanges verified bytes with every other, and one prints a summary of the job.

mod account;
mod adapter;
mod gather;
mod summary;
mod trade;

use std::ffi::{OsStr, OsString};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use weftline::{EndpointState, Job, Tag, Worker};

use self::account::Account;
use self::gather::{Round, gather};
use self::summary::Summary;
use self::trade::{Trade, others};
use crate::matrix::{Figure, Matrix};
use crate::{Exit, output, run};

const CONNECTED: Round = Round { report: Tag(3), verdict: Tag(4) };
const TRADED: Round = Round { report: Tag(5), verdict: Tag(6) };
/// Once a dial has failed, how long a rank waits for the others' reports.
const PATIENCE: Duration = Duration::from_secs(5);
/// A launcher ends the job at the first failing exit. Ranks that are cut off get this long to print their own summary.
const TO_PRINT: Duration = Duration::from_millis(500);

const EXAMPLES: &str = "Examples:
  weftline check -n 4
  weftline check --adapter   # this host's RDMA ports
  mpirun weftline check   # or mpiexec, or srun --mpi=pmi2
  weftline check --rank 0 --ranks 2 --rendezvous /shared/job   # on one host
  weftline check --rank 1 --ranks 2 --rendezvous /shared/job   # on the other";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Start no job, and try each RDMA port of this host: doorbells, revoked keys, flush ordering, XGVMI and speed
    #[arg(long, conflicts_with_all = ["local", "rank", "ranks", "rendezvous", "bytes", "verbose", "plot"])]
    adapter: bool,
    /// Start this many ranks on this host [default: 2, unless this is a rank of a job]
    #[arg(short = 'n', value_name = "N", conflicts_with_all = ["rank", "ranks", "rendezvous"])]
    local: Option<NonZeroUsize>,
    /// Be this rank of a job that is started some other way
    #[arg(long, value_name = "R")]
    rank: Option<usize>,
    /// How many ranks that job has
    #[arg(long, value_name = "N")]
    ranks: Option<NonZeroUsize>,
    /// A folder that all its ranks can write
    #[arg(long, value_name = "DIR")]
    rendezvous: Option<String>,
    /// What each rank sends to each other, such as 32MiB [default: 16MiB, less in a large job]
    #[arg(long, value_name = "N", value_parser = weftline_core::settings::size)]
    bytes: Option<usize>,
    /// Also print each rank's paths to each peer
    #[arg(short, long)]
    verbose: bool,
    /// Print one JSON object for each peer of each rank, or for each port, and no summary
    #[arg(long)]
    json: bool,
    /// Draw the bandwidth between each two ranks, coloured by transport
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    if arguments.adapter {
        crate::take_all_descriptors();
        return adapter::main(arguments.json);
    }
    let given = [
        ("WEFTLINE_RANK", arguments.rank.map(|rank| rank.to_string())),
        ("WEFTLINE_RANKS", arguments.ranks.map(|ranks| ranks.to_string())),
        ("WEFTLINE_RENDEZVOUS", arguments.rendezvous.clone()),
    ];
    let set = |builder: weftline::Builder, (name, value): &(&str, Option<String>)| {
        value.iter().fold(builder, |builder, value| builder.set(name, value))
    };
    let context = given.iter().fold(weftline::builder(), set).build()?;
    if arguments.local.is_some() || !Job::is_launched(&context) {
        let mut passed = vec![OsString::from("check")];
        passed.extend(arguments.bytes.map(|bytes| format!("--bytes={bytes}").into()));
        passed.extend(arguments.verbose.then(|| "--verbose".into()));
        passed.extend(arguments.json.then(|| "--json".into()));
        passed.extend(arguments.plot.iter().map(|path| [OsStr::new("--plot"), path.as_ref()].join("=".as_ref())));
        let ranks = arguments.local.map_or(2, usize::from);
        return run::launch(ranks, std::env::current_exe()?.as_os_str(), &passed, None);
    }
    crate::take_all_descriptors();
    let mut worker = context.worker()?;
    let job = Job::join(&mut worker)?;
    take_part(&mut worker, &job, arguments)
}

fn take_part(worker: &mut Worker, job: &Job, arguments: &Arguments) -> Result<()> {
    let pairs = (job.size() * (job.size() - 1)).max(1);
    let bytes = arguments.bytes.unwrap_or(1 << ((1 << 30) / pairs).clamp(64 << 10, 16 << 20).ilog2());
    let mut trades = vec![Trade::default(); job.size()];
    trade::connect(worker, job, &mut trades)?;
    // Nobody trades unless all have connected, since a rank that has given a peer up would keep it waiting.
    let mut connected = Summary::of_rank(job.rank());
    let failed = trades.iter().position(|trade| trade.error.is_some());
    if let Some(peer) = failed {
        connected.add_failure((job.rank(), peer), "", None);
    }
    let deadline = || Instant::now() + PATIENCE;
    let all_connected = gather(worker, job, CONNECTED, connected, failed.map(|_| deadline()), |_| {})?;
    if all_connected {
        trade::exchange(worker, job, bytes, &mut trades)?;
    }

    // Nobody leaves before the verdict, so the paths are all still there.
    let (mut summary, mut details) = (Summary::of_rank(job.rank()), String::new());
    summary.matrix = arguments.plot.is_some().then(|| Matrix::new(Figure::MegabytesPerSecond, job.size()));
    for (rank, peer) in others(job) {
        let (mut trade, endpoint) = (std::mem::take(&mut trades[rank]), worker.endpoint(peer)?);
        if let EndpointState::Ended(error) = endpoint.state() {
            trade.error.get_or_insert(error.to_string());
        }
        let report = endpoint.report();
        let account = Account { ranks: (job.rank(), rank), trade, bytes, report };
        summary.add(&account);
        match (arguments.json, arguments.verbose) {
            (true, _) => details += &account.as_json(),
            (false, true) => details += &account.as_text(),
            (false, false) => {}
        }
    }
    // Ranks that were started one by one have outputs of their own. Any others share one, so only one of them writes.
    let is_started_alone = arguments.rank.is_some();
    let mut printed = Ok(());
    if is_started_alone {
        printed = details.split_inclusive('\n').try_for_each(output::print);
    } else {
        summary.details.insert(job.rank(), details);
    }
    let (mut has_concluded, mut drawn) = (false, Ok(()));
    let is_ok = gather(worker, job, TRADED, summary, (!all_connected).then(deadline), |summary| {
        has_concluded = true;
        let text = if arguments.json { String::new() } else { summary.as_text(job.size(), bytes) };
        printed = summary.details.values().chain([&text]).try_for_each(|text| output::print(text));
        output::complain(&summary.failures());
        // Ranks that are cut off from rank 0 would overwrite its picture.
        if let (Some(matrix), Some(path), 0) = (&summary.matrix, &arguments.plot, job.rank()) {
            let title = format!("Bandwidth between ranks, with {} each way", output::size(bytes));
            drawn = matrix.draw(path, &title, |rank| rank.to_string());
        }
    })? && all_connected;
    if is_started_alone && !has_concluded && !arguments.json {
        let verdict = if is_ok { "ok" } else { "FAILED" };
        printed =
            printed.and(output::print(&format!("rank {}: {verdict}; a lower rank has the summary\n", job.rank())));
    }
    if is_ok {
        return drawn.and(printed);
    }
    std::thread::sleep(TO_PRINT);
    Err(Exit { status: 1, message: has_concluded.then(|| "the check has failed".into()) }.into())
}
