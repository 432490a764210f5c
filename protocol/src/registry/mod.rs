//! What a context knows of its own memory and of its peers'. `memory` is the public face of it.

mod attached;
mod learned;
mod owner;
mod regions;
mod views;
mod window;

use std::sync::Arc;

pub use learned::{DeviceKeys, LearnedKeys, Lookup};
pub use owner::{Listing, OwnerId, is_listed};
pub use regions::{Devices, Serial};
pub use views::Views;
use weftline_core::{Result, random};
pub use window::{Refusal, Window};

use self::attached::Attached;
use self::owner::WorkerList;
use self::regions::Regions;

pub struct Registry {
    /// Random. It ties the context's keys to its workers' addresses.
    pub context_id: [u8; 8],
    pub regions: Regions,
    pub workers: Arc<WorkerList>,
    pub attached: Attached,
}

impl Registry {
    pub fn new() -> Result<Self> {
        Ok(Self {
            context_id: random()?,
            regions: Regions::default(),
            workers: Arc::default(),
            attached: Attached::default(),
        })
    }
}
