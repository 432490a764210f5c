//! The address handles of a peer whose path has died, kept for as long as the protocol goes on dialling it.
//!
//! On Ethernet, creating an AH for a port that does not answer blocks for a second. So one that could not be created is
//! seldom tried again, and that of a lost lane is used again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_core::{Error, ErrorKind, Result};

use crate::device::Device;
use crate::ibv::AddressHandle;
use crate::lane::Lane;
use crate::port_address::{Location, Pairing};

/// The rail, and the locations of this end and the other.
type Ends = (usize, Location, Location);

/// How long an AH that could not be created counts as missing at first. Each further miss makes that four times as
/// long.
const REST: Duration = Duration::from_secs(30);

struct Known {
    ah: Result<Arc<AddressHandle>>,
    since: Instant,
    rest: Duration,
}

#[derive(Default)]
pub struct AhCache(Vec<(Ends, Known)>);

impl AhCache {
    fn keep(&mut self, ends: Ends, ah: Result<Arc<AddressHandle>>) {
        let missed = self.0.extract_if(.., |known| known.0 == ends).find(|(_, known)| known.ah.is_err());
        let rest = missed.map_or(REST, |(_, known)| 4 * known.rest);
        self.0.push((ends, Known { ah, since: Instant::now(), rest }));
    }

    pub fn remember(&mut self, lane: &Lane) {
        self.keep((lane.rail, lane.params.to.location, lane.params.port_address.location), Ok(lane.ah.clone()));
    }

    pub fn find_or_create(
        &mut self,
        device: &Device,
        Pairing { rail, origin, port_address, .. }: &Pairing,
    ) -> Result<Arc<AddressHandle>> {
        if let Some(port_error) = device.port_error().strip_prefix("; ") {
            return Err(Error::new(ErrorKind::Unreachable, port_error));
        }
        let (ends, index) = ((*rail, origin.location, port_address.location), device.gid_index(origin)?);
        match self.0.iter().find(|known| known.0 == ends) {
            Some((_, Known { ah: Ok(ah), .. })) if ah.attributes.grh.sgid_index == index => Ok(ah.clone()),
            Some((_, Known { ah: Err(error), since, rest })) if since.elapsed() < *rest => Err(error.clone()),
            _ => {
                let ah = device.create_ah(origin, &port_address.location).map(Arc::new);
                self.keep(ends, ah.clone());
                ah
            }
        }
    }
}
