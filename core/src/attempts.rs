//! A port's unfinished connections, by key and by peer, so that setting up with many peers is not quadratic.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};

use slab::Slab;

use crate::WorkerId;

/// Connections that are being set up, each under a small key.
pub struct Attempts<T> {
    all: Slab<(Option<WorkerId>, T)>,
    by_peer: HashMap<WorkerId, Vec<usize>>,
}

impl<T> Default for Attempts<T> {
    fn default() -> Self {
        Self { all: Slab::new(), by_peer: HashMap::new() }
    }
}

impl<T> Attempts<T> {
    /// The key that the next one gets.
    pub fn vacant_key(&self) -> usize {
        self.all.vacant_key()
    }

    /// Adds one, whose peer may not be known yet.
    pub fn insert(&mut self, peer: Option<WorkerId>, attempt: T) -> usize {
        let key = self.all.insert((None, attempt));
        peer.into_iter().for_each(|peer| self.identify(key, peer));
        key
    }

    /// Notes whom one is with.
    pub fn identify(&mut self, key: usize, peer: WorkerId) {
        if self.all[key].0.replace(peer).is_none() {
            self.by_peer.entry(peer).or_default().push(key);
        }
    }

    /// Takes one out.
    pub fn remove(&mut self, key: usize) -> T {
        let (peer, attempt) = self.all.remove(key);
        if let Some(peer) = peer {
            let mut keys = self.by_peer.remove(&peer).unwrap_or_default();
            keys.retain(|&other| other != key);
            self.by_peer.extend((!keys.is_empty()).then_some((peer, keys)));
        }
        // An empty slab still walks all the places that it has had.
        if self.all.is_empty() {
            *self = Self::default();
        }
        attempt
    }

    /// The one with this key, if it is still there.
    pub fn get(&self, key: usize) -> Option<&T> {
        self.all.get(key).map(|entry| &entry.1)
    }

    /// All, with their keys.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> + Clone {
        self.all.iter().map(|(key, entry)| (key, &entry.1))
    }

    /// Those with `peer`.
    pub fn with(&self, peer: WorkerId) -> impl Iterator<Item = (usize, &T)> {
        self.by_peer.get(&peer).into_iter().flatten().map(|&key| (key, &self[key]))
    }

    /// The keys of those with `peer`.
    pub fn keys_with(&self, peer: WorkerId) -> Vec<usize> {
        self.by_peer.get(&peer).cloned().unwrap_or_default()
    }
}

impl<T> Index<usize> for Attempts<T> {
    type Output = T;

    fn index(&self, key: usize) -> &T {
        &self.all[key].1
    }
}

impl<T> IndexMut<usize> for Attempts<T> {
    fn index_mut(&mut self, key: usize) -> &mut T {
        &mut self.all[key].1
    }
}
