//! `weftline check --adapter`: tries on each RDMA port of this host what only hardware can confirm, and reports it.

mod pair;
mod trials;

use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde_json::json;
use weftline::{Builder, DeviceInfo};

use self::trials::{TRIALS, Trial};
use crate::{Exit, output};

/// The time for all trials of all ports, and the most for one.
const TOTAL_TIME: Duration = Duration::from_secs(48);
const LONGEST_TRIAL: Duration = Duration::from_secs(3);
/// A trial that has not ended this long after its time has lost a request.
const HUNG_AFTER: Duration = Duration::from_secs(60);

/// The transports that drive adapters themselves, of those that this build has.
fn transports() -> Vec<&'static str> {
    weftline::builder().transport_names().into_iter().filter(|name| matches!(*name, "mlx5" | "verbs")).collect()
}

fn builder() -> Builder {
    weftline::builder().set("WEFTLINE_TRANSPORTS", &transports().join(","))
}

fn file(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).map_or("unknown".into(), |text| text.trim().into())
}

fn host_facts() -> Vec<(&'static str, String)> {
    let cpus = file("/proc/cpuinfo");
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    vec![
        ("weftline", env!("CARGO_PKG_VERSION").into()),
        ("kernel", file("/proc/sys/kernel/osrelease")),
        ("processor", model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into()),
    ]
}

fn port_facts(port: &DeviceInfo) -> Vec<(&'static str, String)> {
    let folder = Path::new("/sys/class/infiniband").join(port.name.split(':').next().unwrap_or_default());
    let mut facts = vec![("board", file(folder.join("board_id"))), ("firmware", file(folder.join("fw_ver")))];
    facts.extend(port.facts.iter().cloned());
    facts
}

/// Runs a trial on a thread of its own, which is left behind if it hangs.
fn attempt(trial: &'static Trial, port: &DeviceInfo, time: Duration) -> Result<String> {
    let (context, port) = (builder().set("WEFTLINE_VERBS_DEVICES", &port.name).build()?, port.clone());
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || sender.send((trial.run)(&context, &port, time)))?;
    receiver
        .recv_timeout(time + HUNG_AFTER)
        .map_err(|_| anyhow!("it did not end, so a request or its completion was lost"))?
}

fn as_lines(facts: &[(&str, String)], indent: &str) -> String {
    facts.iter().map(|(name, value)| format!("{indent}{name}: {value}\n")).collect()
}

fn as_object(facts: &[(&str, String)]) -> serde_json::Value {
    facts.iter().cloned().collect()
}

pub fn main(as_json: bool) -> Result<()> {
    if transports().is_empty() {
        bail!("this build has no RDMA transport; install it with `--features mlx5`");
    }
    let (opened, closed): (Vec<_>, Vec<_>) =
        builder().build()?.transports().into_iter().partition(|transport| transport.unavailable.is_none());
    let Some(transport) = opened.first() else {
        let verbs = closed.into_iter().find(|transport| transport.name == "verbs");
        bail!("no RDMA port can be used: {}", verbs.and_then(|verbs| verbs.unavailable).unwrap_or_default());
    };
    let print_text = |text: &str| if as_json { Ok(()) } else { output::print(text) };
    let host = [host_facts(), vec![("transport", transport.name.into())], transport.capabilities.clone()].concat();
    print_text(&as_lines(&host, ""))?;

    let (ports, unusable): (Vec<_>, Vec<_>) = transport.devices.iter().partition(|port| port.unusable.is_none());
    let time = LONGEST_TRIAL.min(TOTAL_TIME / (ports.len() * TRIALS.len()) as u32);
    let mut failures = Vec::new();
    for port in &ports {
        let (facts, mut results) = (port_facts(port), Vec::new());
        print_text(&format!("\n{}\n{}", port.name, as_lines(&facts, "  ")))?;
        for trial in &TRIALS {
            let outcome = attempt(trial, port, time);
            let (is_ok, found) = (outcome.is_ok(), outcome.unwrap_or_else(|error| format!("{error:#}")));
            print_text(&format!("  {:6} {}: {found}\n", if is_ok { "ok" } else { "FAILED" }, trial.name))?;
            results.push(json!({"name": trial.name, "ok": is_ok, "found": found}));
            failures.extend((!is_ok).then(|| format!("{} on {}", trial.name, port.name)));
        }
        if as_json {
            let (host, facts) = (as_object(&host), as_object(&facts));
            let report =
                json!({"format": output::FORMAT, "port": port.name, "host": host, "facts": facts, "trials": results});
            output::print(&format!("{report}\n"))?;
        }
    }
    for port in unusable {
        print_text(&format!("\n{} was not tried: {}\n", port.name, port.unusable.as_deref().unwrap_or_default()))?;
    }
    if failures.is_empty() {
        return print_text(&format!("\nok: {} trials passed\n", ports.len() * TRIALS.len()));
    }
    let message = format!("these failed, so do not use those ports, and send us this report: {}", failures.join(", "));
    Err(Exit { status: 1, message: Some(message) }.into())
}
