//! What the tests that need an adapter share. `ci/rdma` runs them with the registry `ci/dat.conf`.

use weftline::Builder;
use weftline_transport_udapl::Udapl;

/// This transport alone, on this adapter.
pub fn builder(adapter: &str) -> Builder {
    Builder::empty().declare(&weftline_bootstrap::SETTINGS).transport(Udapl).set("WEFTLINE_UDAPL_ADAPTER", adapter)
}

/// Whether the adapters are missing, in which case the test has been reported as skipped.
pub fn lacks_adapters() -> bool {
    let reason = |adapter| builder(adapter).build().unwrap().transports().remove(0).unavailable;
    let provider = std::env::var("UDAPL_TEST_PROVIDER").unwrap_or_default();
    let why = ["cma0", "cma1", "scm0", "scm1"].into_iter().filter(|name| name.starts_with(&provider)).find_map(reason);
    why.inspect(|why| weftline_testkit::skip(&format!("this needs the VM of ci/rdma: {why}"))).is_some()
}
