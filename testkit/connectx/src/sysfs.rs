//! The part of sysfs through which libibverbs finds devices.

use std::path::Path;
use std::{fs, io};

use weftline_connectx_ledger::guid;

/// The PCI identity of a ConnectX-5, by which libmlx5 claims a device.
const MODALIAS: &str = "pci:v000015B3d00001017sv0";

/// The device number of `/dev/null`, which stands in for every device node.
const NODE: &str = "1:3";

pub fn write(root: &Path, devices: u8, partition_keys: &[u16]) -> io::Result<()> {
    let put = |folder: &str, name: &str, text: &str| {
        let path = root.join("class").join(folder).join(name);
        fs::create_dir_all(path.parent().expect("the path is below the root"))?;
        fs::write(path, format!("{text}\n"))
    };
    put("infiniband_verbs", "abi_version", "6")?;
    for index in 0..devices {
        let name = format!("mlx5_{index}");
        let guid = [48, 32, 16, 0].map(|shift| format!("{:04x}", guid(index) >> shift & 0xffff)).join(":");
        let node = format!("infiniband_verbs/uverbs{index}");
        for (file, text) in [("abi_version", "1"), ("ibdev", &name), ("dev", NODE), ("device/modalias", MODALIAS)] {
            put(&node, file, text)?;
        }
        for (file, text) in [
            ("device/modalias", MODALIAS),
            ("node_type", "1: CA"),
            ("node_guid", &guid),
            ("ports/1/gids/0", &format!("fe80:0000:0000:0000:{guid}")),
        ] {
            put(&format!("infiniband/{name}"), file, text)?;
        }
        for (entry, key) in partition_keys.iter().enumerate() {
            put(&format!("infiniband/{name}"), &format!("ports/1/pkeys/{entry}"), &format!("{key:#06x}"))?;
        }
    }
    Ok(())
}
