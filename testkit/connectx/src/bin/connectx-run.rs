//! Runs a command on a fresh software ConnectX.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, ValueEnum};
use weftline_connectx::{Fabric, Fault};

const FAULTS: [(&str, Fault); 7] = [
    ("no-devx", Fault::NoDevx),
    ("no-ksm", Fault::NoKsm),
    ("key-creation-fails", Fault::KeyCreationFails),
    ("xgvmi-not-advertised", Fault::XgvmiNotAdvertised),
    ("xgvmi-refused", Fault::XgvmiRefused),
    ("no-blueflame", Fault::NoBlueFlame),
    ("no-iova", Fault::NoIova),
];

#[derive(Clone, Copy, ValueEnum)]
enum Node {
    /// Eight ports of 400 Gb/s on two NUMA nodes
    Gpu,
    /// A management port of 25 Gb/s, and a port of 200 Gb/s
    Managed,
}

/// Runs a command on a fresh software ConnectX.
///
/// Exits with 120 if the command misused the device, with 125 if it could not be run, and otherwise as it did.
#[derive(Parser)]
#[command(name = "connectx-run")]
struct Options {
    /// The number of devices [default: 2]
    #[arg(long, value_name = "COUNT")]
    devices: Option<u8>,
    /// A kind of node to stand for, in place of a number of equal devices
    #[arg(long, conflicts_with = "devices")]
    node: Option<Node>,
    /// Run each request this long after its doorbell
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 0)]
    latency: u32,
    /// Notice accesses through MRs whose memory was remapped
    #[arg(long)]
    pinning: bool,
    /// A fault to inject; may be repeated
    #[arg(long, value_parser = fault_parser())]
    fault: Vec<Fault>,
    /// The BlueFlame registers granted to each context
    #[arg(long, value_name = "COUNT")]
    registers: Option<u32>,
    /// The longest message [default: 1 GiB]
    #[arg(long, value_name = "BYTES")]
    max_message: Option<u32>,
    /// Make registers ordinary, unchecked memory
    #[arg(long)]
    plain_registers: bool,
    /// Yield the CPU after each register store
    #[arg(long)]
    yielding: bool,
    /// Print the counters at the end, on standard error
    #[arg(long)]
    counters: bool,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

fn fault_parser() -> impl TypedValueParser<Value = Fault> {
    let named = |name: String| FAULTS.iter().find(|fault| fault.0 == name).expect("clap checked the name").1;
    PossibleValuesParser::new(FAULTS.map(|fault| fault.0)).map(named)
}

fn run(options: &Options) -> io::Result<u8> {
    let mut builder = Fabric::builder().plain_registers(options.plain_registers).yielding(options.yielding);
    builder = builder.latency(Duration::from_micros(options.latency.into())).pinning(options.pinning);
    builder = match options.node {
        Some(Node::Gpu) => builder.gpu_node(),
        Some(Node::Managed) => builder.managed_node(),
        None => builder,
    };
    builder = options.fault.iter().fold(builder, |builder, &fault| builder.fault(fault));
    builder = options.devices.map_or(builder, |count| builder.devices(count));
    builder = options.registers.map_or(builder, |count| builder.registers(count));
    builder = options.max_message.map_or(builder, |bytes| builder.max_message(bytes));
    let fabric = builder.build()?;

    let status = Command::new(&options.command[0]).args(&options.command[1..]).envs(fabric.env()).status()?;
    let counters = fabric.counters()?;
    if options.counters || counters.violations() > 0 {
        eprintln!("connectx-run: {counters:#?}");
    }
    if counters.violations() > 0 {
        return Ok(120);
    }
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(125) as u8)
}

fn main() -> ExitCode {
    let options = Options::parse();
    ExitCode::from(run(&options).unwrap_or_else(|error| {
        eprintln!("connectx-run: cannot run {}: {error}", options.command[0].display());
        125
    }))
}
