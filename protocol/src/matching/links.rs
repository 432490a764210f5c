//! Circular doubly linked lists whose links lie inside the nodes, beside their keys.

use super::Key;

/// The head of an empty list.
pub const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
pub struct Link {
    pub next: u32,
    previous: u32,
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
