//! Noticing that a host has a fabric which this process will not use.

use std::path::Path;
use std::sync::Once;

use crate::log;

/// The ports that the kernel calls active, as `mlx5_0:1`.
fn active_ports() -> Vec<String> {
    let names_in = |folder: &Path| {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        entries.map(|entry| (entry.file_name().display().to_string(), entry.path()))
    };
    let mut active = Vec::new();
    for (device, folder) in names_in(Path::new("/sys/class/infiniband")) {
        for (port, folder) in names_in(&folder.join("ports")) {
            if std::fs::read_to_string(folder.join("state")).is_ok_and(|state| state.trim().ends_with(": ACTIVE")) {
                active.push(format!("{device}:{port}"));
            }
        }
    }
    active.sort();
    active
}

/// Warns if a port is active. Call it when no RDMA transport has opened, with the reason if verbs is built in.
pub fn warn(verbs_failure: Option<&String>) {
    static WARNED: Once = Once::new();
    let ports = active_ports();
    if !ports.is_empty() {
        let why = match verbs_failure {
            Some(why) => format!("verbs cannot be used: {why}"),
            None => "this build has no verbs; build with `--features verbs`".into(),
        };
        log::warn_once_in_process(&WARNED, || {
            format!("RDMA is active on {}, but other hosts will be reached over TCP: {why}", ports.join(", "))
        });
    }
}
