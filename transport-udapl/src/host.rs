//! The host's RDMA ports, as sysfs lists them. They say whether loading DAT could be of any use: its providers print,
//! start threads and need a patch, which a program that gains nothing from them should be spared.

use std::fs;
use std::path::Path;

use weftline_core::report::DeviceInfo;

/// An active port that this process may open.
#[derive(Debug, PartialEq, Eq)]
pub struct RdmaPort {
    /// Such as `mlx5_0`.
    pub device: String,
    number: String,
}

impl RdmaPort {
    /// Whether one of a better transport's devices is this port, and is in use or was left out by choice.
    pub fn is_taken(&self, better: &[DeviceInfo]) -> bool {
        let name = format!("{}:{}", self.device, self.number);
        let mut same = better.iter().filter(|info| info.name == name || info.name == self.device);
        same.any(|info| info.unusable.is_none() || info.passed_over)
    }
}

/// The active InfiniBand, RoCE and iWARP ports, where `root` holds `sys` and `dev`.
pub fn active_ports(root: &Path) -> Vec<RdmaPort> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let read = |file: &Path| fs::read_to_string(file).unwrap_or_default().trim().to_string();
    let mut ports = Vec::new();
    for node in entries(&root.join("sys/class/infiniband_verbs")) {
        // A container sees its host's devices in sysfs, whether or not it was given their nodes.
        let rights = rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK;
        if rustix::fs::access(root.join("dev/infiniband").join(node.file_name()), rights).is_err() {
            continue;
        }
        let device = read(&node.path().join("ibdev"));
        let folder = root.join("sys/class/infiniband").join(&device);
        // The other types, such as EFA's and usNIC's, have no reliable connections.
        if !matches!(read(&folder.join("node_type")).as_str(), "1: CA" | "4: RNIC") {
            continue;
        }
        for port in entries(&folder.join("ports")) {
            if read(&port.path().join("state")) == "4: ACTIVE" {
                ports.push(RdmaPort { device: device.clone(), number: port.file_name().to_string_lossy().into() });
            }
        }
    }
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_active_port_with_a_node_and_reliable_connections_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        assert_eq!(active_ports(root.path()), []);
        let devices = [
            ("iwarp0", "4: RNIC", "4: ACTIVE", true),
            ("down0", "1: CA", "1: DOWN", true),
            ("efa0", "7: unspecified", "4: ACTIVE", true),
            ("hidden0", "1: CA", "4: ACTIVE", false),
        ];
        for (index, (device, kind, state, has_node)) in devices.into_iter().enumerate() {
            write(format!("sys/class/infiniband_verbs/uverbs{index}/ibdev"), device);
            write(format!("sys/class/infiniband/{device}/node_type"), kind);
            write(format!("sys/class/infiniband/{device}/ports/1/state"), state);
            if has_node {
                write(format!("dev/infiniband/uverbs{index}"), "");
            }
        }
        assert_eq!(active_ports(root.path()), [RdmaPort { device: "iwarp0".into(), number: "1".into() }]);
    }

    #[test]
    fn a_port_is_free_unless_a_better_transport_uses_it_or_has_passed_it_over() {
        let port = RdmaPort { device: "mlx5_1".into(), number: "1".into() };
        let used = |name| DeviceInfo::new(name, Vec::new(), None);
        let mut unused = DeviceInfo::new("mlx5_1", Vec::new(), Some("a reason".into()));
        assert!(port.is_taken(&[used("mlx5_1:1")]));
        assert!(!port.is_taken(&[used("mlx5_1:2"), used("mlx5_10:1"), unused.clone()]));
        unused.passed_over = true;
        assert!(port.is_taken(&[unused]));
    }
}
