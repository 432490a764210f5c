//! What is remembered of a peer whose path has died, for as long as the protocol goes on calling it.
//!
//! On Ethernet, finding the way to a port that does not answer blocks for a second. So a way that was not found is
//! seldom looked for again, and that of a lost lane not at all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_core::{Error, ErrorKind, Result};

use crate::device::Device;
use crate::ibv::Destination;
use crate::lane::Lane;
use crate::place::{Location, Pairing};

/// The rail, and the locations of this end and the other.
type Ends = (usize, Location, Location);

/// How long a way that was not found counts as missing at first. Each further miss makes that four times as long.
const REST: Duration = Duration::from_secs(30);

struct Known {
    way: Result<Arc<Destination>>,
    since: Instant,
    rest: Duration,
}

#[derive(Default)]
pub struct Detour(Vec<(Ends, Known)>);

impl Detour {
    fn keep(&mut self, ends: Ends, way: Result<Arc<Destination>>) {
        let missed = self.0.extract_if(.., |known| known.0 == ends).find(|(_, known)| known.way.is_err());
        let rest = missed.map_or(REST, |(_, known)| 4 * known.rest);
        self.0.push((ends, Known { way, since: Instant::now(), rest }));
    }

    pub fn remember(&mut self, lane: &Lane) {
        self.keep((lane.rail, lane.card.to.location, lane.card.place.location), Ok(lane.way.clone()));
    }

    pub fn way(&mut self, device: &Device, Pairing { rail, origin, place, .. }: &Pairing) -> Result<Arc<Destination>> {
        if let Some(ailment) = device.ailment().strip_prefix("; ") {
            return Err(Error::new(ErrorKind::Unreachable, ailment));
        }
        let (ends, index) = ((*rail, origin.location, place.location), device.gid_index(origin)?);
        match self.0.iter().find(|known| known.0 == ends) {
            Some((_, Known { way: Ok(way), .. })) if way.attributes.grh.sgid_index == index => Ok(way.clone()),
            Some((_, Known { way: Err(error), since, rest })) if since.elapsed() < *rest => Err(error.clone()),
            _ => {
                let way = device.way(origin, &place.location).map(Arc::new);
                self.keep(ends, way.clone());
                way
            }
        }
    }
}
