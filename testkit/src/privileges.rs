//! Running a rank as users do: without capabilities, and with few descriptors.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

const DESCRIPTORS: u64 = 1024;

/// Drops every capability of this thread and of those that it starts, and lowers both limits on descriptors to 1,024.
/// A program that root starts afterwards has root's capabilities again, so a test can still change its network.
pub fn become_ordinary() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let lowered = |limit: Option<u64>| Some(limit.map_or(DESCRIPTORS, |limit| limit.min(DESCRIPTORS)));
    setrlimit(Resource::Nofile, Rlimit { current: lowered(current), maximum: lowered(maximum) }).unwrap();
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none }).unwrap();
}
