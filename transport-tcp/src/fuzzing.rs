//! The parsers of this crate, for the fuzz targets. Nothing here touches a network.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use weftline_core::fork::Private;
use weftline_core::settings::Settings;
use weftline_core::transport::Sink;
use weftline_core::{Address, Error, Result};

use crate::advert::Advert;
use crate::network::Network;
use crate::plan::Plan;
use crate::stream::{Read, SCRATCH, Stream};
use crate::{WIRE_ID, filter};

/// How many paths a made-up host with these filters would try to `peer`.
pub fn plan(include: &str, exclude: &str, peer: &Address) -> Result<usize> {
    let lines = ["lo 127.0.0.1/8", "eth0 10.0.0.1/24 10.1.0.1/24@eth0:0 fd00::1/64 fe80::1/64", "ib0 10.3.0.1/16"];
    let (mut network, mut settings) = (Network::from_lines(&lines), Settings::default());
    network.add_route("0.0.0.0/0", "eth0", Some("10.0.0.254"));
    settings.set(filter::INCLUDE.name, include);
    settings.set(filter::EXCLUDE.name, exclude);
    filter::apply(&settings, &mut network)?;
    let plan =
        Advert::parse(peer.hints(WIRE_ID)).map(|advert| Plan::new(&network, &advert, |_| None)).unwrap_or_default();
    assert!(plan.candidates.iter().all(|path| network.usable().any(|(_, address)| address.ip() == path.local.ip())));
    Ok(plan.candidates.len())
}

/// Reads a lane whose peer makes these writes and hangs up. Returns how it ended.
pub fn read<'a>(mut writes: impl Iterator<Item = &'a [u8]>, sink: &mut dyn Sink) -> Error {
    let (ours, mut theirs) = UnixStream::pair().expect("there are descriptors left");
    ours.set_nonblocking(true).expect("it is a socket");
    let Ok(socket) = Private::open(|| Ok::<_, std::convert::Infallible>(OwnedFd::from(ours).into()));
    let mut stream = Stream::new(socket, Duration::ZERO, Instant::now());
    let mut scratch = vec![0; SCRATCH];
    loop {
        match stream.read(&mut scratch, sink) {
            Read::Something => {}
            Read::Nothing => match writes.next() {
                Some(bytes) => theirs.write_all(bytes).expect("the socket takes a write"),
                None => theirs.shutdown(std::net::Shutdown::Write).expect("it is connected"),
            },
            Read::Ended(error) => return error,
        }
    }
}
