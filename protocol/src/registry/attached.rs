//! The peers' memory that a context has mapped.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use weftline_core::memory::Mapping;

type PackedKey = Box<[u8]>;

/// Mappings by packed key, so that all copies of a key share one.
#[derive(Default)]
pub struct Attached(Mutex<HashMap<PackedKey, Weak<dyn Mapping>>>);

impl Attached {
    pub fn get_or_attach(
        &self,
        packed: &[u8],
        attach: impl FnOnce() -> Option<Box<dyn Mapping>>,
    ) -> Option<Arc<dyn Mapping>> {
        let mut mappings = self.0.lock();
        if let Some(mapping) = mappings.get(packed).and_then(Weak::upgrade) {
            return Some(mapping);
        }
        let mapping = Arc::from(attach()?);
        if mappings.len() == mappings.capacity() {
            mappings.retain(|_, mapping| mapping.strong_count() > 0);
            let live = mappings.len();
            mappings.reserve(live);
        }
        mappings.insert(packed.into(), Arc::downgrade(&mapping));
        Some(mapping)
    }
}
