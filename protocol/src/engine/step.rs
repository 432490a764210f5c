//! What one class of output makes of its turn.

pub enum Step {
    /// It has sent this many bytes, or has made other headway.
    Sent(usize),
    /// It has nothing to send, or waits for something other than room in the primary lane.
    Idle,
    /// It waits for room in the primary lane.
    NoRoom,
}
