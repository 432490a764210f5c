//! The regions that one worker has served, so that it finds each again without the context's lock.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::regions::{Regions, View};

#[derive(Default)]
pub struct Views(HashMap<u64, Arc<View>, foldhash::fast::FixedState>);

impl Views {
    /// This worker's view of the live region with this id.
    pub fn get(&mut self, regions: &Regions, region: u64) -> Option<&View> {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, view| view.lock().is_some());
            self.0.reserve(self.0.len() + 1);
        }
        match self.0.entry(region) {
            // A revoked region's number may have been given to another since.
            Entry::Occupied(mut known) if known.get().lock().is_none() => {
                known.insert(regions.view(region)?);
                Some(known.into_mut())
            }
            Entry::Occupied(known) => Some(known.into_mut()),
            Entry::Vacant(unknown) => Some(unknown.insert(regions.view(region)?)),
        }
    }
}
