//! The TCP transport of weftline. Programs use the `weftline` crate.
//!
//! `discover` describes this host as a `network`, `filter` rules addresses out, and `advert` puts the rest
//! into the worker's address. `plan` ranks the pairs of addresses, `link` races them, and `stream` carries frames.

mod advert;
mod burst;
mod discover;
mod filter;
#[doc(hidden)]
pub mod fuzzing;
mod health;
mod link;
mod listener;
mod network;
mod plan;
mod port;
mod stream;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use weftline_core::report::DeviceInfo;
use weftline_core::settings::{CONNECT_TIMEOUT, Declaration, LINGER, Setting, Settings};
use weftline_core::transport::{Domain, Port, Transport};
use weftline_core::{Error, ErrorKind, Result, WorkerId};

use crate::network::Network;

const NAME: &str = "tcp";
const WIRE_ID: u8 = 2;

static PORT_RANGE: Setting<RangeInclusive<u16>> = Setting {
    name: "WEFTLINE_TCP_PORT_RANGE",
    default: "any",
    help: "The ports to listen on, such as 7000-7009. Each worker of a host needs one.",
    parse: listener::parse_ports,
};

static SILENCE: Setting<Duration> = Setting {
    name: "WEFTLINE_TCP_SILENCE",
    default: "30s",
    help: "The longest outage that a connection survives. A peer whose host answers nothing for longer has failed. Its \
           kernel answers for a peer that is busy or stopped.",
    parse: |text| match weftline_core::settings::duration(text)? {
        time if time >= Duration::from_secs(3) => Ok(time),
        _ => Err("the least is 3s".into()),
    },
};

/// TCP over every usable interface.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl Transport for Tcp {
    fn name(&self) -> &'static str {
        NAME
    }

    fn wire_id(&self) -> u8 {
        WIRE_ID
    }

    fn settings(&self) -> Vec<&'static dyn Declaration> {
        vec![&filter::INCLUDE, &filter::EXCLUDE, &PORT_RANGE, &SILENCE]
    }

    fn open(&self, settings: &Settings) -> Result<Box<dyn Domain>> {
        let mut network = discover::network()?;
        filter::apply(settings, &mut network)?;
        if network.usable().next().is_none() {
            let message = format!("no interface is up with an address; there are {}", network.inventory());
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(Box::new(TcpDomain(Arc::new(Host {
            network,
            ports: settings.get(&PORT_RANGE)?,
            connect_timeout: settings.get(&CONNECT_TIMEOUT)?,
            silence: settings.get(&SILENCE)?,
            linger: settings.get(&LINGER)?,
        }))))
    }
}

/// This host and its settings, shared by the ports of a context.
struct Host {
    network: Network,
    ports: RangeInclusive<u16>,
    connect_timeout: Duration,
    silence: Duration,
    linger: Duration,
}

struct TcpDomain(Arc<Host>);

impl Domain for TcpDomain {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        vec![
            ("reaches", "any host that one side can call".into()),
            ("eager limit", format!("{} bytes", stream::EAGER_LIMIT)),
            ("one-sided operations", "served by the target".into()),
            ("rails", "one for each device, with striping and failover".into()),
        ]
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        self.0.network.devices.iter().map(network::Device::describe).collect()
    }

    fn port(&self, _worker: WorkerId) -> Result<Box<dyn Port>> {
        Ok(Box::new(port::TcpPort::new(self.0.clone())?))
    }
}
