//! What sysfs and the processor say about a port's surroundings. Where they say nothing, the answer is the plain one.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::{fs, io};

use weftline_core::fork::Private;

/// RoCE v2's customary class for lossless traffic: DSCP 26, with the bit that asks for congestion marks.
const LOSSLESS_CLASS: u8 = 106;

fn number<T: std::str::FromStr>(file: &Path) -> Option<T> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// The traffic class for RoCE v2: the one that the administrator has given the port, or else the customary one.
pub fn roce_traffic_class(adapter: &Path, port: u8) -> u8 {
    let rules = fs::read_to_string(adapter.join(format!("tc/{port}/traffic_class"))).unwrap_or_default();
    let global = rules.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok());
    global.unwrap_or(LOSSLESS_CLASS)
}

/// How many links the interface with this folder spreads its traffic over: more than one for a bond, or a VLAN on one.
pub fn bonded_links(interface: &Path) -> usize {
    let entries = fs::read_dir(interface).into_iter().flatten().flatten();
    let lower = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"lower_"));
    let mut folders = [interface.to_owned()].into_iter().chain(lower.map(|entry| entry.path()));
    folders.find_map(|folder| number(&folder.join("bonding/ad_num_ports"))).unwrap_or(1).max(1)
}

/// The NUMA distance from a CPU to the adapter with this folder.
pub fn distance(cpu: usize, adapter: &Path) -> Option<u32> {
    // The adapter's folder is class/infiniband/NAME.
    let all = adapter.ancestors().nth(3)?.join("devices/system/node");
    let names = fs::read_dir(&all).ok()?.flatten().map(|entry| entry.file_name());
    let mut nodes: Vec<u32> = names.filter_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok()).collect();
    nodes.sort_unstable();
    let own = nodes.iter().find(|node| all.join(format!("node{node}/cpu{cpu}")).exists())?;
    let place = nodes.binary_search(&number(&adapter.join("device/numa_node"))?).ok()?;
    fs::read_to_string(all.join(format!("node{own}/distance"))).ok()?.split_whitespace().nth(place)?.parse().ok()
}

/// Whether PCIe writes reach full speed only with relaxed ordering, as on AMD's processors from Zen on.
pub fn prefers_relaxed_ordering() -> bool {
    // Only AMD's have SSE4a, and of those only Zen has the SHA instructions.
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("sha");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// The host's CPUs, whichever of them this process may use.
pub fn cpus() -> usize {
    // SAFETY: it reads no memory of ours.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(1)
}

/// A name that one worker of the host holds. It is that of a socket, which the kernel frees with the worker's process.
pub struct HeldName(#[expect(dead_code, reason = "it is kept for its name")] Private<UnixDatagram>);

/// Fails with `AddrInUse` if another worker holds the name.
pub fn hold_name(name: &str) -> io::Result<HeldName> {
    Private::open(|| UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)).map(HeldName)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sysfs(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        root
    }

    #[test]
    fn a_ports_own_traffic_class_wins_over_the_customary_one() {
        let root = sysfs(&[
            ("tc/1/traffic_class", "Global tclass=162\ndst_ip=10.0.0.1,tclass=8\n"),
            ("tc/2/traffic_class", "dst_ip=10.0.0.1,tclass=8\n"),
        ]);
        assert_eq!([1, 2, 3].map(|port| roce_traffic_class(root.path(), port)), [162, 106, 106]);
    }

    #[test]
    fn a_bond_has_its_links_under_a_vlan_too() {
        let root = sysfs(&[
            ("bond0/bonding/ad_num_ports", "2\n"),
            ("vlan7/lower_bond1/bonding/ad_num_ports", "4\n"),
            ("standby/bonding/ad_num_ports", "\n"),
        ]);
        let links = ["bond0", "vlan7", "standby", "eth0"].map(|name| bonded_links(&root.path().join(name)));
        assert_eq!(links, [2, 4, 1, 1]);
    }

    #[test]
    fn distances_are_listed_by_the_nodes_that_exist() {
        let root = sysfs(&[
            ("devices/system/node/node0/distance", "10 12 32\n"),
            ("devices/system/node/node2/distance", "12 10 33\n"),
            ("devices/system/node/node2/cpu5", ""),
            ("devices/system/node/node10/distance", "32 33 10\n"),
            ("class/infiniband/a/device/numa_node", "10\n"),
            ("class/infiniband/b/device/numa_node", "0\n"),
            ("class/infiniband/c/device/numa_node", "-1\n"),
        ]);
        let distances = ["a", "b", "c"].map(|name| distance(5, &root.path().join("class/infiniband").join(name)));
        assert_eq!(distances, [Some(33), Some(12), None]);
    }
}
