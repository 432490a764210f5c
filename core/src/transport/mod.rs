//! The traits that a transport implements.
//!
//! | trait | one for each | in UCT | in verbs |
//! |---|---|---|---|
//! | [`Transport`] | kind of transport | component | provider |
//! | [`Domain`], with its [`MemoryDomain`] | context | memory domain | devices and their protection domains |
//! | [`Port`] | worker | interface | completion queues and connection manager |
//! | [`Endpoint`] | lane, which a [`Slot`] names | endpoint | connected QP |
//! | [`Sink`] | poll | callbacks | work completions |
//!
//! A *lane* is a reliable, ordered path that carries *frames* to and from one peer. Calls go down through `Port` and
//! `Endpoint`, and events come up through `Sink`. A transport never looks inside a frame. What only one kind of
//! transport needs is in [`ring`] and [`stream`].

mod endpoint;
mod lane;
mod port;
pub mod ring;
mod rma;
mod sink;
pub mod stream;

pub use endpoint::{Endpoint, Outcome, SHORT_BODY, Urgency};
pub use lane::{LaneId, LaneInfo, MAX_FRAME, Slot, WHOLE_FRAME};
pub use port::Port;
pub use rma::{Accessed, AtomicCode, Native};
pub use sink::Sink;

use crate::memory::MemoryDomain;
use crate::report::DeviceInfo;
use crate::settings::{Declaration, Settings};
use crate::{Result, WorkerId};

/// A kind of transport, before any device is opened.
pub trait Transport: Send + Sync {
    /// Its name in `WEFTLINE_TRANSPORTS` and in reports.
    fn name(&self) -> &'static str;

    /// Marks its hints in an address. Values below 128 are weftline's own. Transports with the same id can talk
    /// to each other, and a context uses the first of them that opens.
    fn wire_id(&self) -> u8;

    /// The settings that it reads.
    fn settings(&self) -> Vec<&'static dyn Declaration> {
        Vec::new()
    }

    /// Finds and opens its devices. An error of kind `Setting` fails the context; any other only
    /// makes this transport unavailable, with that reason.
    fn open(&self, settings: &Settings) -> Result<Box<dyn Domain>>;

    /// Takes the place of `open` where `WEFTLINE_TRANSPORTS` allows this transport without naming it. `better` holds
    /// the devices of the open transports that rank above it, so one that is costly to open can see if it is needed.
    fn open_unnamed(&self, settings: &Settings, _better: &[DeviceInfo]) -> Result<Box<dyn Domain>> {
        self.open(settings)
    }
}

/// A transport's share of a context.
#[doc(alias("uct_md", "fid_domain"))]
pub trait Domain: Send + Sync {
    /// What it can do on this host, as (name, value) pairs.
    fn capabilities(&self) -> Vec<(&'static str, String)>;

    /// Every device that it found.
    fn devices(&self) -> Vec<DeviceInfo> {
        Vec::new()
    }

    /// Its way to register memory, if peers can reach memory through it.
    fn memory(&self) -> Option<&dyn MemoryDomain> {
        None
    }

    /// Whether a path of this transport can fail while the peer is alive and a slower transport still reaches it.
    #[doc(alias = "failover")]
    fn fails_alone(&self) -> bool {
        false
    }

    /// Opens a port that peers can dial. Ports share nothing on the fast path.
    fn port(&self, worker: WorkerId) -> Result<Box<dyn Port>>;
}
