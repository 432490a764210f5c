//! The order in which a worker prefers its context's ports: as the user has listed them, then the fastest, then the
//! nearest to its CPU. The workers of a host take turns among the ports that are equal in all three.

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;

use crate::device::Device;
use crate::host::{self, HeldName};

/// Takes the first free turn on one of the ports, and gives that port's place.
fn take_turn(equals: &[Arc<Device>]) -> Option<(usize, HeldName)> {
    for turn in 0.. {
        let (round, place) = (turn / equals.len(), turn % equals.len());
        let port = foldhash::fast::FixedState::default().hash_one((&equals[place].adapter.folder, equals[place].port));
        match host::hold_name(&format!("weftline-rail-{port:x}-{round}")) {
            Ok(name) => return Some((place, name)),
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
            Err(_) => break,
        }
    }
    None
}

/// Sorts the ports for a worker on this thread's CPU. The worker keeps the turn.
pub fn sort(devices: &mut [Arc<Device>]) -> Option<HeldName> {
    if devices.len() < 2 {
        return None;
    }
    let cpu = rustix::thread::sched_getcpu();
    let merit =
        |device: &Arc<Device>| (device.rank, Reverse(device.bandwidth), host::distance(cpu, &device.adapter.folder));
    let mut ranked: Vec<_> = devices.iter().map(|device| (merit(device), device.clone())).collect();
    ranked.sort_by_key(|(merit, _)| *merit);
    let equals = ranked.iter().take_while(|(merit, _)| *merit == ranked[0].0).count();
    for (place, (_, device)) in devices.iter_mut().zip(ranked) {
        *place = device;
    }
    let (place, turn) = if equals > 1 { take_turn(&devices[..equals]) } else { None }?;
    devices[..equals].rotate_left(place);
    Some(turn)
}
