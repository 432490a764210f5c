//! What the datagram lanes between one pair of ports share: an AH, and whether that host's beacons can be reached.

use std::collections::HashMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use slab::Slab;

use crate::ibv::AddressHandle;
use crate::port_address::Location;

/// A rail's position in the worker, our address on it, and the peer's.
pub type Ends = (usize, Location, Location);

#[derive(Clone, Copy)]
pub struct RouteId(u32);

/// Whether a probe gets through to the beacons at the far end of a route.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Unknown,
    Yes,
    No,
}

pub struct Route {
    pub ah: Arc<AddressHandle>,
    pub reach: Reach,
    /// The tag of the lane that is to find `reach` out.
    pub scout: Option<u64>,
    ends: Ends,
    lanes: usize,
}

#[derive(Default)]
pub struct Routes {
    routes: Slab<Route>,
    by_ends: HashMap<Ends, usize>,
}

impl Routes {
    /// Adds a lane to the route between these ends. Its AH replaces the route's, whose next hop may have changed.
    pub(super) fn join(&mut self, ends: Ends, ah: Arc<AddressHandle>) -> RouteId {
        let new = || self.routes.insert(Route { ah: ah.clone(), reach: Reach::Unknown, scout: None, ends, lanes: 0 });
        let index = *self.by_ends.entry(ends).or_insert_with(new);
        self.routes[index].ah = ah;
        self.routes[index].lanes += 1;
        RouteId(index as u32)
    }

    pub(super) fn leave(&mut self, route: RouteId) {
        self[route].lanes -= 1;
        if self[route].lanes == 0 {
            self.by_ends.remove(&self.routes.remove(route.0 as usize).ends);
        }
    }

    /// Our end of a route.
    pub fn origin(&self, route: RouteId) -> Location {
        self[route].ends.1
    }

    /// Whether a peer there that computes could not be told from one that is gone, but by a reliable connection.
    pub fn needs_connection(&self, route: RouteId) -> bool {
        self[route].reach == Reach::No
    }
}

impl Index<RouteId> for Routes {
    type Output = Route;

    fn index(&self, route: RouteId) -> &Route {
        &self.routes[route.0 as usize]
    }
}

impl IndexMut<RouteId> for Routes {
    fn index_mut(&mut self, route: RouteId) -> &mut Route {
        &mut self.routes[route.0 as usize]
    }
}
