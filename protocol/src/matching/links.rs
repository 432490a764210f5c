//! Circular doubly linked lists of numbered nodes.

use super::{Key, count_step};

/// The head of an empty list.
pub const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
pub struct Link {
    pub next: u32,
    pub previous: u32,
}

/// The nodes of the list that starts at `head`, in order. `next` reads a node's link.
pub fn walk(head: u32, next: impl Fn(u32) -> u32) -> impl Iterator<Item = u32> {
    let first = Some(head).filter(|&head| head != NONE);
    std::iter::successors(first, move |&node| Some(next(node)).filter(|&next| next != head)).inspect(|_| count_step())
}

/// Links that are kept apart from their nodes, for a table that few queues need.
pub struct Apart<'a, K> {
    /// Gives a node's key.
    pub key: K,
    /// By node number. It grows as needed.
    pub links: &'a mut Vec<Link>,
}

impl<K: Fn(u32) -> Key> Links for Apart<'_, K> {
    fn key(&self, node: u32) -> Key {
        (self.key)(node)
    }

    fn link(&mut self, node: u32) -> &mut Link {
        if node as usize >= self.links.len() {
            self.links.resize(node as usize + 1, Link::default());
        }
        &mut self.links[node as usize]
    }
}

/// Numbered nodes, seen through one of their links.
pub trait Links {
    fn key(&self, node: u32) -> Key;
    fn link(&mut self, node: u32) -> &mut Link;

    /// Appends `node` to the list that starts at `head`.
    #[inline(always)]
    fn append(&mut self, head: &mut u32, node: u32) {
        if *head == NONE {
            *head = node;
            *self.link(node) = Link { next: node, previous: node };
        } else {
            let last = std::mem::replace(&mut self.link(*head).previous, node);
            self.link(last).next = node;
            *self.link(node) = Link { next: *head, previous: last };
        }
    }

    /// Puts `node` behind `predecessor` in the list that starts at `head`, or first if there is no predecessor.
    fn insert(&mut self, head: &mut u32, node: u32, predecessor: Option<u32>) {
        match predecessor {
            Some(predecessor) => {
                let mut successor = self.link(predecessor).next;
                self.append(&mut successor, node);
            }
            None => {
                self.append(head, node);
                *head = node;
            }
        }
    }

    /// Takes `node` out of the list that starts at `head`.
    #[inline(always)]
    fn unlink(&mut self, head: &mut u32, node: u32) {
        let Link { next, previous } = *self.link(node);
        if next == node {
            *head = NONE;
            return;
        }
        self.link(previous).next = next;
        self.link(next).previous = previous;
        if *head == node {
            *head = next;
        }
    }
}
