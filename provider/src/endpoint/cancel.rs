//! From the context that `fi_cancel` is given to the worker's request.
//!
//! Most programs never cancel, so the index is built by the first cancel, in one walk over the worker's requests.
//! Posts then add to it, until they have cost as much as that walk did and it is dropped. Finished requests stay in it
//! until then, and the worker refuses to cancel them. So both a post and a cancel take constant time on average.

use std::collections::HashMap;

use weftline::{Request, Worker};

use crate::abi::Cookie;

/// The fewest posts that an index outlives.
const MIN_POSTS: usize = 1024;

#[derive(Default)]
pub struct CancelIndex {
    /// Oldest first. Callers use a context again, and may give one to several operations at once.
    by_context: HashMap<Cookie, Vec<Request>>,
    /// How many more posts the index takes. At 0 there is no index.
    posts_left: usize,
}

impl CancelIndex {
    #[inline(always)]
    pub fn on_post(&mut self, context: Cookie, request: Request) {
        if self.posts_left > 0 {
            self.add(context, request);
        }
    }

    #[cold]
    fn add(&mut self, context: Cookie, request: Request) {
        self.by_context.entry(context).or_default().push(request);
        self.posts_left -= 1;
        if self.posts_left == 0 {
            self.by_context = HashMap::new();
        }
    }

    /// Cancels one operation that has `context`, if any can be. `context_of` gives the context of a worker's request.
    pub fn cancel(&mut self, context: Cookie, worker: &mut Worker, context_of: impl Fn(u64) -> Option<Cookie>) {
        if self.posts_left == 0 {
            let requests = worker.requests();
            // The walk also passes the worker's free places, which the upper bound counts.
            let places = requests.size_hint().1.unwrap_or(0);
            for (request, word) in requests {
                if let Some(context) = context_of(word) {
                    self.by_context.entry(context).or_default().push(request);
                }
            }
            self.posts_left = MIN_POSTS.max(places).max(self.by_context.len());
        }
        if let Some(requests) = self.by_context.get_mut(&context) {
            while requests.pop().is_some_and(|request| !worker.cancel(request)) {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use weftline::{ErrorKind, Posted, Tag};

    use super::*;

    fn post(index: &mut CancelIndex, worker: &mut Worker, context: Cookie) {
        // SAFETY: an empty buffer is valid for ever.
        let posted = unsafe { worker.post_recv(Tag(context as u64), &mut [], context as u64) };
        let Ok(Posted::Pending(request)) = posted else { panic!("no message was sent") };
        index.on_post(context, request);
    }

    #[test]
    fn cancels_beside_a_crowd_of_receives_do_not_each_walk_it() {
        const CROWD: usize = 5000;
        const CANCELS: usize = 20_000;
        let context = weftline::builder().set("WEFTLINE_TRANSPORTS", "shm").build().unwrap();
        let (mut worker, mut index, visits) = (context.worker().unwrap(), CancelIndex::default(), Cell::new(0));
        let context_of = |word| {
            visits.set(visits.get() + 1);
            Some(word as Cookie)
        };
        for context in 2..2 + CROWD {
            post(&mut index, &mut worker, context);
        }
        for _ in 0..CANCELS {
            post(&mut index, &mut worker, 1);
            // The second finds nothing to cancel.
            index.cancel(1, &mut worker, context_of);
            index.cancel(1, &mut worker, context_of);
            let completion = worker.next_completion().unwrap();
            assert_eq!((completion.context(), completion.result().unwrap_err().kind()), (1, ErrorKind::Cancelled));
            assert!(worker.next_completion().is_none());
        }
        assert!(visits.get() <= 2 * (CROWD + CANCELS), "{} requests were visited", visits.get());
        assert!(index.by_context.values().map(Vec::len).sum::<usize>() <= CROWD);
    }
}
