//! The table of a context's live regions.
//!
//! A region is known on the wire by a random id alone, and its owner checks every access against its own
//! record. Each worker that serves a region has a lock of its own on it, so workers share nothing while they
//! serve, and revoking takes each lock in turn.

use std::collections::{HashMap, hash_map};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use weftline_core::memory::Registration;

use super::window::Window;

/// One worker's hold on a region. The memory is valid while the lock is held and the window is there.
pub type View = Mutex<Option<Window>>;

/// The registrations that let devices reach a region, each with its transport's wire id.
pub type Devices = Vec<(u8, Box<dyn Registration>)>;

/// Tells a region from a later one under the same id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Serial(u64);

struct Entry {
    window: Window,
    views: Vec<Weak<View>>,
    devices: Devices,
    serial: Serial,
}

#[derive(Default)]
pub struct Regions(Mutex<HashMap<u64, Entry>>);

impl Regions {
    /// Adds a region, unless its id is taken.
    pub fn insert(&self, id: u64, window: Window, devices: Devices) -> Option<Serial> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let mut regions = self.0.lock();
        let hash_map::Entry::Vacant(place) = regions.entry(id) else { return None };
        let serial = Serial(SERIALS.fetch_add(1, Ordering::Relaxed));
        place.insert(Entry { window, views: Vec::new(), devices, serial });
        Some(serial)
    }

    pub fn view(&self, id: u64) -> Option<Arc<View>> {
        let mut regions = self.0.lock();
        let entry = regions.get_mut(&id)?;
        let view = Arc::new(Mutex::new(Some(entry.window)));
        entry.views.retain(|view| view.strong_count() > 0);
        entry.views.push(Arc::downgrade(&view));
        Some(view)
    }

    /// Calls `look` with a region's registrations, unless the region was revoked.
    pub fn with_devices<T>(&self, id: u64, serial: Serial, look: impl FnOnce(&Devices) -> T) -> Option<T> {
        self.0.lock().get(&id).filter(|entry| entry.serial == serial).map(|entry| look(&entry.devices))
    }

    /// Gives a region that has no registrations those that `register` makes, unless the region was revoked.
    pub fn add_devices(&self, id: u64, serial: Serial, register: impl FnOnce() -> Devices) {
        if let Some(entry) =
            self.0.lock().get_mut(&id).filter(|entry| entry.serial == serial && entry.devices.is_empty())
        {
            entry.devices = register();
        }
    }

    /// The key with which a device of this transport reaches a region.
    pub fn device_key(&self, id: u64, transport: u8) -> Option<Box<[u8]>> {
        let regions = self.0.lock();
        let (_, registration) = regions.get(&id)?.devices.iter().find(|(wire_id, _)| *wire_id == transport)?;
        Some(registration.key().into())
    }

    pub fn revoke(&self, id: u64, serial: Serial) {
        // The table stays locked, so that a second revoker does not return before the first has finished.
        let mut regions = self.0.lock();
        if let hash_map::Entry::Occupied(entry) = regions.entry(id)
            && entry.get().serial == serial
        {
            for view in entry.remove().views.iter().filter_map(Weak::upgrade) {
                *view.lock() = None;
            }
        }
    }
}
