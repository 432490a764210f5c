//! The tasks that wait on a shared worker for something other than an operation.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Instant;

use crate::message::StreamId;
use crate::streams::Key;
use crate::worker::Worker;

/// Tasks that are woken by any change to the worker, and look for themselves whether it was the one that they await.
#[derive(Default)]
pub struct Watchers {
    tasks: Vec<Waker>,
    /// Counts how often all were woken.
    round: u64,
    /// When one of them must be woken even if nothing changes.
    alarm: Option<Instant>,
}

/// Where a task stands among the watchers, so that polling it again adds no second entry.
#[derive(Clone, Copy)]
pub struct Place {
    round: u64,
    index: usize,
}

impl Watchers {
    pub fn add(&mut self, task: &Waker, earlier: Option<Place>) -> Place {
        if let Some(place) = earlier.filter(|place| place.round == self.round) {
            self.tasks[place.index].clone_from(task);
            return place;
        }
        self.tasks.push(task.clone());
        Place { round: self.round, index: self.tasks.len() - 1 }
    }

    /// Adds all of them to `woken`.
    #[inline]
    pub fn wake_all(&mut self, woken: &mut Vec<Waker>) {
        if !self.tasks.is_empty() {
            self.round += 1;
            woken.append(&mut self.tasks);
        }
    }

    pub fn alarm(&self) -> Option<Instant> {
        self.alarm
    }

    /// Returns whether that has moved the alarm forward.
    pub fn wake_by(&mut self, time: Instant) -> bool {
        let is_earlier = self.alarm.is_none_or(|alarm| time < alarm);
        if is_earlier {
            self.alarm = Some(time);
        }
        is_earlier
    }

    /// Clears the alarm if its time has come, and returns whether it had.
    pub fn take_due_alarm(&mut self) -> bool {
        self.alarm.take_if(|alarm| *alarm <= Instant::now()).is_some()
    }
}

/// Tasks that each wait for the bytes of one stream, and are woken only for that stream.
#[derive(Default)]
pub struct Readers {
    tasks: BTreeMap<Key, Waker>,
    /// Whether any task uses streams. Long writes are then received ahead of their readers.
    is_in_use: bool,
}

#[cfg(feature = "tokio")]
impl Readers {
    pub fn start_using(&mut self) {
        self.is_in_use = true;
    }

    pub fn add(&mut self, stream: Key, task: &Waker) {
        self.tasks.insert(stream, task.clone());
    }

    pub fn remove(&mut self, stream: Key) {
        self.tasks.remove(&stream);
    }
}

impl Readers {
    /// Adds to `woken` the tasks whose streams have bytes, or whose connections have ended.
    #[inline]
    pub fn wake_ready(&mut self, worker: &mut Worker, woken: &mut Vec<Waker>) {
        if !self.is_in_use {
            return;
        }
        while let Some(stream) = worker.next_readable_stream() {
            woken.extend(self.tasks.remove(&stream));
        }
        for peer in worker.take_ended_peers() {
            while let Some((&stream, _)) = self.tasks.range((peer, StreamId(0))..=(peer, StreamId(u32::MAX))).next() {
                woken.extend(self.tasks.remove(&stream));
            }
        }
    }
}
