//! Processes that share an adapter are told apart without a write to the provider's copy of its address.

use std::ffi::CString;
use std::path::Path;

use weftline::{Job, Tag, Worker};
use weftline_testkit::bytes;

use super::{again, assert_passed, builder, on_each_provider, role, until};
use crate::dat::abi::{self, AdapterAttributes, Functions, Handle};

const RANKS: usize = 4;
const CHANGED: &str = "the provider's address has changed";

/// The provider's own copy, which every opening of an adapter's name shares. It is as long as an IPv6 address.
fn providers_address(adapter: &str) -> *mut [u8; size_of::<libc::sockaddr_in6>()] {
    use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
    let (name, mut attributes) = (CString::new(adapter).unwrap(), AdapterAttributes::default());
    let (mut errors, mut handle) = (Handle::NULL, Handle::NULL);
    // SAFETY: it is libdat2, it stays loaded, the adapter stays open, and the pointers are to live values.
    unsafe {
        let dat =
            Functions::find(Box::leak(Box::new(Library::open(Some("libdat2.so.2"), RTLD_NOW | RTLD_GLOBAL).unwrap())))
                .unwrap();
        assert_eq!((dat.ia_openv)(name.as_ptr().cast_mut(), 8, &mut errors, &mut handle, 2, 0, 0), abi::SUCCESS);
        assert_eq!(
            (dat.ia_query)(handle, &mut errors, abi::IA_FIELD_ALL, &mut attributes, 0, std::ptr::null_mut()),
            abi::SUCCESS
        );
    }
    attributes.ia_address_ptr.cast_mut().cast()
}

/// Makes progress until every rank has come this far.
fn barrier(worker: &mut Worker, folder: &Path, name: &str, rank: usize) {
    std::fs::write(folder.join(format!("{name}-{rank}")), "").unwrap();
    until(|| {
        worker.progress();
        (0..RANKS).all(|rank| folder.join(format!("{name}-{rank}")).exists()).then_some(())
    });
}

/// With `poke`, it first commits the fault: it writes its service port into the provider's address.
fn be_a_rank(role: &str, poke: bool) {
    let [adapter, rank, folder] = role.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{role}") };
    let address = providers_address(adapter);
    // SAFETY: the adapter stays open.
    let look = || unsafe { address.read_volatile() };
    let before = look();
    let builder = builder(adapter).set("WEFTLINE_RANK", rank).set("WEFTLINE_RANKS", &RANKS.to_string());
    let mut worker = builder.set("WEFTLINE_RENDEZVOUS", folder).build().unwrap().worker().unwrap();
    if poke {
        let service = crate::wire::read_hint(worker.address().hints(crate::WIRE_ID).next().unwrap()).unwrap();
        // SAFETY: the adapter is open, and the provider reads this only within calls from this thread.
        unsafe { (*address.cast::<libc::sockaddr_in>()).sin_port = service.port().to_be() };
    }
    let job = Job::join(&mut worker).unwrap();
    let (me, folder) = (job.rank(), Path::new(folder));
    let others = || job.peers().iter().copied().enumerate().filter(|(rank, _)| *rank != me);
    for round in 0..2 {
        let message = |from: usize, to: usize| bytes((100 * round + 10 * from + to) as u64, 1000);
        others().for_each(|(_, peer)| worker.endpoint(peer).unwrap().start_connect());
        others().for_each(|(to, peer)| worker.send(peer, Tag(me as u64), &message(me, to)).unwrap());
        let mut senders = Vec::new();
        for _ in others() {
            let mut room = vec![0; 1000];
            let status = worker.recv(weftline::Pattern::any_tag(), &mut room).unwrap();
            let from = status.tag.0 as usize;
            assert!(status.peer == job.peers()[from] && room == message(from, me));
            senders.push(from);
        }
        senders.sort_unstable();
        assert!(senders.into_iter().eq(others().map(|(rank, _)| rank)));
        barrier(&mut worker, folder, &format!("received-{round}"), me);
        others().for_each(|(_, peer)| worker.endpoint(peer).unwrap().close().unwrap());
        barrier(&mut worker, folder, &format!("closed-{round}"), me);
    }
    drop(worker);
    assert_eq!(look(), before, "{CHANGED}");
}

fn run_ranks(provider: &str) -> Vec<std::io::Result<std::process::Output>> {
    let folder = tempfile::tempdir().unwrap();
    let start = |rank| again(&format!("{provider}0 {rank} {}", folder.path().display())).spawn().unwrap();
    (0..RANKS).map(start).collect::<Vec<_>>().into_iter().map(|rank| rank.wait_with_output()).collect()
}

#[test]
fn four_processes_on_one_adapter_connect_twice_and_leave_its_address_alone() {
    match role() {
        Some(role) => be_a_rank(&role, false),
        None => on_each_provider(|provider| run_ranks(provider).into_iter().for_each(assert_passed)),
    }
}

/// The cma provider binds each endpoint to the address, so none can be made. With scm only the comparison tells.
#[test]
fn that_test_fails_when_the_port_is_written_into_the_address() {
    if let Some(role) = role() {
        return be_a_rank(&role, true);
    }
    on_each_provider(|provider| {
        let symptom =
            if provider == "cma" { "cannot create an endpoint on cma0: DAT_INVALID_ADDRESS" } else { CHANGED };
        for output in run_ranks(provider).into_iter().map(Result::unwrap) {
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(!output.status.success() && said.contains(symptom), "{said}");
        }
    });
}
