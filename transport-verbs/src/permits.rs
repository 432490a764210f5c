//! Counting things that end in many ways, such as the QPs of a dial that may fail or become a lane.

use std::sync::Arc;

/// Counts its permits that have not been dropped.
#[derive(Default)]
pub struct Permits(Arc<()>);

pub struct Permit(#[expect(dead_code, reason = "it is kept for its drop")] Arc<()>);

impl Permits {
    pub fn take(&self) -> Permit {
        Permit(self.0.clone())
    }

    pub fn taken(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}
