//! The state of each device's port, and the incidents that change it.

use weftline_connectx_ledger::{Device, Incident, MAX_DEVICES};

use crate::events::{Event, Source};
use crate::fabric::{Fabric, Owner};
use crate::shared;

/// All zeroes is a port as its settings describe it.
#[derive(Clone, Copy)]
pub struct Port {
    /// Whether it is down although it started up, or the other way round.
    has_flipped: bool,
    pub is_dead: bool,
    lid_changes: u16,
    /// When it will have moved all that it has begun, on the clock of `pace`.
    pub busy_until: u64,
}

impl Fabric {
    pub fn device(&self, owner: Owner) -> &Device {
        &self.ledger.settings.devices[usize::from(owner.device)]
    }

    pub fn port(&self, owner: Owner) -> &Port {
        &self.ports[usize::from(owner.device)]
    }

    pub fn lid(&self, owner: Owner) -> u16 {
        u16::from(owner.device) + 1 + self.port(owner).lid_changes * MAX_DEVICES as u16
    }

    pub fn is_active(&self, owner: Owner) -> bool {
        !self.port(owner).is_dead && self.port(owner).has_flipped == (self.device(owner).starts_down != 0)
    }

    /// Whether packets pass between two QPs. Both ports are active and in one partition, and one is its full member.
    pub fn joins(&self, qps: [u32; 2]) -> bool {
        const FULL_MEMBER: u16 = 1 << 15;
        let key = |id| self.device(self.qps.owner(id)).partition_keys[usize::from(self.qps[id].attributes.pkey_index)];
        let [a, b] = qps.map(key);
        let share_partition = a & !FULL_MEMBER != 0 && (a ^ b) & !FULL_MEMBER == 0 && (a | b) & FULL_MEMBER != 0;
        share_partition && qps.iter().all(|&id| self.is_active(self.qps.owner(id)))
    }
}

#[unsafe(no_mangle)]
extern "C" fn connectx_inject(device: u8, incident: Incident) {
    const PORT_NUMBER: u64 = 1;
    let mut fabric = shared::lock();
    let starts_down = fabric.ledger.settings.devices[usize::from(device)].starts_down != 0;
    let port = &mut fabric.ports[usize::from(device)];
    let event = match incident {
        Incident::PortDown => {
            port.has_flipped = !starts_down;
            Event::PortError
        }
        Incident::PortUp => {
            port.has_flipped = starts_down;
            Event::PortActive
        }
        Incident::NewLid => {
            port.lid_changes += 1;
            Event::LidChange
        }
        Incident::Fatal => {
            port.is_dead = true;
            Event::DeviceFatal
        }
    };
    for (_, _, context) in fabric.contexts.iter().filter(|(_, owner, _)| owner.device == device) {
        Source::new(context.events, PORT_NUMBER).raise(event);
    }
}
