//! What transports say about themselves and about the choices that they made.

/// A device that a transport found, whether or not it can be used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The system's name for it.
    pub name: String,
    /// Its addresses, speed and so on, as (name, value) pairs.
    pub facts: Vec<(&'static str, String)>,
    /// Why it is not used, if it is not.
    pub unusable: Option<String>,
    /// Whether it is unused by choice, as when a setting leaves it out. Other transports then leave it alone too,
    /// unless `WEFTLINE_TRANSPORTS` names them.
    pub passed_over: bool,
}

impl DeviceInfo {
    /// Describes a device.
    pub fn new(name: impl Into<String>, facts: Vec<(&'static str, String)>, unusable: Option<String>) -> Self {
        Self { name: name.into(), facts, unusable, passed_over: false }
    }
}

/// What became of a path that is not in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathState {
    /// It is being tried, or waits for its turn.
    Trying,
    /// It was ruled out without a try.
    Rejected,
    /// It was tried or used, and failed.
    Failed,
    /// It was tried, and one end had run out of descriptors, ports or memory.
    Exhausted,
}

/// A path to a peer that is not in use, and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PathReport {
    /// The transport's name.
    pub transport: &'static str,
    /// The device and the two ends, as far as they are known.
    pub path: String,
    /// How far it got.
    pub state: PathState,
    /// What happened, or what it waits for.
    pub reason: String,
}

impl PathReport {
    /// Describes a path.
    pub fn new(transport: &'static str, path: impl Into<String>, state: PathState, reason: impl Into<String>) -> Self {
        Self { transport, path: path.into(), state, reason: reason.into() }
    }

    /// Describes a path that was tried, and failed with `error`.
    pub fn failed(transport: &'static str, path: impl Into<String>, error: &crate::Error) -> Self {
        let state = if error.kind() == crate::ErrorKind::Limit { PathState::Exhausted } else { PathState::Failed };
        Self::new(transport, path, state, error.to_string())
    }
}

impl std::fmt::Display for PathReport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let gap = if self.path.is_empty() { "" } else { " " };
        write!(f, "{}{gap}{}: {}", self.transport, self.path, self.reason)
    }
}
