//! A worker's allowance of memory for wide rings.
//!
//! A wide ring starts with one step of memory. One that carries long records grows, since two cores that share no cache
//! trade lines fastest once those have left the reader's own cache. Growth leaves half the allowance for other lanes.

pub const STEP: usize = 256 << 10;
pub const LARGEST: usize = 4 * STEP;
/// A reader of more wide rings than this goes through more than its own cache already.
pub const MOST_GROWING: usize = 2;
const STEPS: usize = 24;

pub struct Allowance {
    spare_steps: usize,
    /// Whether a lane has taken its first step since the last call of `take_news`.
    has_new_holder: bool,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { spare_steps: STEPS, has_new_holder: false }
    }
}

impl Allowance {
    pub fn is_spent(&self) -> bool {
        self.spare_steps == 0
    }

    /// Takes a lane's first step. The allowance is not spent.
    pub fn take_first(&mut self) {
        self.spare_steps -= 1;
        self.has_new_holder = true;
    }

    /// Takes a further step, if that leaves enough.
    pub fn take_further(&mut self) -> bool {
        let is_granted = self.spare_steps > STEPS / 2;
        self.spare_steps -= usize::from(is_granted);
        is_granted
    }

    pub fn give_back(&mut self, bytes: usize) {
        self.spare_steps += bytes / STEP;
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_new_holder)
    }
}
