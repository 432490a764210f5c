//! The library's `tracing` events. None is on a fast path, and a healthy job has no warning.
//!
//! A subscriber is the caller's code, so its panic is contained.

use std::collections::HashSet;
use std::sync::Once;

use crate::unwind::contain;

/// What costs the user speed or time. A worker warns once of each, however many peers it concerns.
#[derive(PartialEq, Eq, Hash)]
pub enum Concern {
    /// A pair could not use this transport, and has taken a worse one.
    PassedOver(&'static str),
    /// A lane on this device was lost, or cannot be made.
    LostRail(String),
    NoCredit,
}

#[derive(Default)]
pub struct Warnings(HashSet<Concern>);

impl Warnings {
    pub fn once(&mut self, concern: Concern, text: impl FnOnce() -> String) {
        if self.0.insert(concern) { warn(text) } else { debug(text) }
    }
}

pub fn warn_once_in_process(once: &Once, text: impl FnOnce() -> String) {
    once.call_once(|| warn(text));
}

pub fn warn(text: impl FnOnce() -> String) {
    _ = contain(|| tracing::warn!(target: "weftline", "{}", text()));
}

pub fn info(text: impl FnOnce() -> String) {
    _ = contain(|| tracing::info!(target: "weftline", "{}", text()));
}

pub fn debug(text: impl FnOnce() -> String) {
    _ = contain(|| tracing::debug!(target: "weftline", "{}", text()));
}
