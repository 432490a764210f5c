//! The part of sysfs through which libibverbs finds devices, and programs find out where they are.

use std::path::Path;
use std::{fs, io};

use weftline_connectx_ledger::{Device, guid};

/// The PCI identity of a ConnectX-5, by which libmlx5 claims a device.
const MODALIAS: &str = "pci:v000015B3d00001017sv0";

/// The device number of `/dev/null`, which stands in for every device node.
const NODE: &str = "1:3";

pub fn write(root: &Path, devices: &[Device]) -> io::Result<()> {
    let put_at = |path: &str, text: &str| {
        let path = root.join(path);
        fs::create_dir_all(path.parent().expect("the path is below the root"))?;
        fs::write(path, format!("{text}\n"))
    };
    let put = |folder: &str, name: &str, text: &str| put_at(&format!("class/{folder}/{name}"), text);
    // UCX looks for the PCI function two levels above a device's folder.
    put_at("vendor", "0x15b3")?;
    put_at("device", "0x1017")?;
    let nodes = devices.iter().map(|device| device.numa_node + 1).max().unwrap_or(0) as usize;
    // SAFETY: the call takes only a number.
    let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) } as usize;
    for node in 0..nodes {
        let distances: Vec<_> = (0..nodes).map(|other| if other == node { "10" } else { "21" }).collect();
        put_at(&format!("devices/system/node/node{node}/distance"), &distances.join(" "))?;
        for cpu in (node..cpus).step_by(nodes) {
            put_at(&format!("devices/system/node/node{node}/cpu{cpu}"), "")?;
        }
    }
    put("infiniband_verbs", "abi_version", "6")?;
    for (index, device) in (0..).zip(devices) {
        let name = format!("mlx5_{index}");
        let guid = [48, 32, 16, 0].map(|shift| format!("{:04x}", guid(index) >> shift & 0xffff)).join(":");
        let node = format!("infiniband_verbs/uverbs{index}");
        for (file, text) in [("abi_version", "1"), ("ibdev", &name), ("dev", NODE), ("device/modalias", MODALIAS)] {
            put(&node, file, text)?;
        }
        for (file, text) in [
            ("device/modalias", MODALIAS),
            ("device/numa_node", &device.numa_node.to_string()),
            ("node_type", "1: CA"),
            ("node_guid", &guid),
            ("ports/1/gids/0", &format!("fe80:0000:0000:0000:{guid}")),
        ] {
            put(&format!("infiniband/{name}"), file, text)?;
        }
        for (entry, key) in device.partition_keys.iter().enumerate() {
            put(&format!("infiniband/{name}"), &format!("ports/1/pkeys/{entry}"), &format!("{key:#06x}"))?;
        }
    }
    Ok(())
}
