#![doc = include_str!("../README.md")]

mod job;

pub use job::Job;
pub use weftline_core::memory::Access;
pub use weftline_core::report::{DeviceInfo, PathReport, PathState};
pub use weftline_core::settings::SettingInfo;
pub use weftline_core::{Address, Error, ErrorKind, Result};
pub use weftline_protocol::*;

/// Opens every built-in transport that works here, with the settings of the environment.
pub fn context() -> Result<Context> {
    builder().build()
}

/// As [`context`], with the chance to set settings from code or to add a transport.
pub fn builder() -> Builder {
    let builder = Builder::empty().declare(&weftline_bootstrap::SETTINGS);
    #[cfg(feature = "shm")]
    let builder = builder.transport(weftline_transport_shm::Shm);
    #[cfg(feature = "mlx5")]
    let builder = builder.transport(weftline_transport_verbs::Mlx5);
    #[cfg(feature = "verbs")]
    let builder = builder.transport(weftline_transport_verbs::Verbs);
    #[cfg(feature = "udapl")]
    let builder = builder.transport(weftline_transport_udapl::Udapl);
    #[cfg(feature = "tcp")]
    let builder = builder.transport(weftline_transport_tcp::Tcp);
    builder
}
