//! The devices' keys to peers' numbered memory. A number alone means nothing to a device, so the initiator asks.

use std::collections::HashMap;
use std::sync::Arc;

use crate::message::PeerId;

/// The keys with which devices reach some memory, each with its transport's wire id.
pub type DeviceKeys = Arc<[(u8, Box<[u8]>)]>;

/// Beyond this many regions, all are forgotten and those in use are asked for again.
const MAX_REGIONS: usize = 1 << 16;
/// Accesses between two requests for a key that has not come. The owner may have registered other memory since.
const ASK_EVERY: u32 = 256;

enum Knowledge {
    /// With the accesses that are left until the next request.
    Asked(u32),
    Known(DeviceKeys),
}

pub enum Lookup {
    Known(DeviceKeys),
    Unknown,
    /// The caller sends a request for the key.
    Ask,
}

#[derive(Default)]
pub struct LearnedKeys(HashMap<(PeerId, u64), Knowledge, foldhash::fast::FixedState>);

impl LearnedKeys {
    pub fn look_up(&mut self, peer: PeerId, region: u64) -> Lookup {
        if self.0.len() >= MAX_REGIONS {
            self.0.clear();
        }
        match self.0.entry((peer, region)).or_insert(Knowledge::Asked(0)) {
            Knowledge::Known(keys) => Lookup::Known(keys.clone()),
            Knowledge::Asked(left @ 0) => {
                *left = ASK_EVERY;
                Lookup::Ask
            }
            Knowledge::Asked(left) => {
                *left -= 1;
                Lookup::Unknown
            }
        }
    }

    /// Takes the answer to a request. One that was not asked for is dropped.
    pub fn learn(&mut self, peer: PeerId, region: u64, keys: DeviceKeys) {
        if let Some(knowledge) = self.0.get_mut(&(peer, region)) {
            *knowledge = Knowledge::Known(keys);
        }
    }

    /// Forgets a key that a device has refused, since the number may stand for other memory by now.
    pub fn forget(&mut self, peer: PeerId, region: u64) {
        self.0.remove(&(peer, region));
    }
}
