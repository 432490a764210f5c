//! Finding the ports to test on.

use std::sync::LazyLock;

use weftline::Builder;

pub fn ports() -> &'static [String] {
    static PORTS: LazyLock<Vec<String>> = LazyLock::new(|| {
        let transports = weftline::builder().set("WEFTLINE_TRANSPORTS", "verbs").build().unwrap().transports();
        let devices = transports.into_iter().flat_map(|transport| transport.devices);
        devices.filter(|device| device.unusable.is_none()).map(|device| device.name).collect()
    });
    &PORTS
}

pub fn skip() {
    weftline_testkit::skip("there is no RDMA device; ci/verbs runs this on soft-RoCE");
}

/// Verbs alone on these ports, with a timeout that notices a death within the time that the tests allow.
pub fn on(ports: &str) -> Builder {
    let timeout = if ports.starts_with("rxe") { "250ms" } else { "30ms" };
    let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", "verbs").set("WEFTLINE_VERBS_TIMEOUT", timeout);
    builder.set("WEFTLINE_VERBS_DEVICES", ports)
}
