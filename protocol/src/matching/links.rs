//! Circular doubly linked lists over small integers. A node is in at most one list of a `Links`.

/// The head of an empty list.
pub const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Link {
    next: u32,
    previous: u32,
}

#[derive(Default)]
pub struct Links(Vec<Link>);

impl Links {
    /// Appends `node` to the list that starts at `head`.
    #[inline(always)]
    pub fn push(&mut self, head: &mut u32, node: u32) {
        if node as usize >= self.0.len() {
            self.grow(node);
        }
        if *head == NONE {
            *head = node;
            self.0[node as usize] = Link { next: node, previous: node };
        } else {
            let last = std::mem::replace(&mut self.0[*head as usize].previous, node);
            self.0[last as usize].next = node;
            self.0[node as usize] = Link { next: *head, previous: last };
        }
    }

    #[cold]
    fn grow(&mut self, node: u32) {
        self.0.resize(node as usize + 1, Link::default());
    }

    /// Takes `node` out of the list that starts at `head`.
    #[inline(always)]
    pub fn remove(&mut self, head: &mut u32, node: u32) {
        let Link { next, previous } = self.0[node as usize];
        if next == node {
            *head = NONE;
            return;
        }
        self.0[previous as usize].next = next;
        self.0[next as usize].previous = previous;
        if *head == node {
            *head = next;
        }
    }

    /// The list that starts at `head`, oldest first.
    #[inline]
    pub fn iter(&self, head: u32) -> impl Iterator<Item = u32> {
        let mut upcoming = head;
        std::iter::from_fn(move || {
            let node = upcoming;
            let next = self.0.get(node as usize)?.next;
            upcoming = if next == head { NONE } else { next };
            Some(node)
        })
    }
}
