//! An endpoint's life as C sees it: opening, binding, enabling, options, cancelling and closing.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};

use weftline::Worker;
use weftline::snapshot::TagLayout;
use weftline_core::settings::LINGER;

use super::lookup::Lookups;
use super::one_sided::written::Written;
use super::peers::Peers;
use super::{Endpoint, Kind, Side, messages, one_sided};
use crate::abi::{self, Cookie, Fid, Info, Table, absent, table};
use crate::counter::Counter;
use crate::domain::{Bound, Domain, Place};
use crate::events::EventQueue;
use crate::fault::{AGAIN, Fault, Result, check_flags, refuse, status};
use crate::info::{RX_FLAGS, TX_FLAGS};
use crate::name::{self, Format, Name};
use crate::object::{Class, Foreign, Object, cannot_bind, class};
use crate::queue::Queue;
use crate::vector::Vector;
use crate::{host, info};

pub type Ep = Object<Handle>;

#[repr(C)]
pub struct Handle {
    calls: &'static Table<7>,
    connection_calls: &'static Table<9>,
    plain_calls: &'static Table<9>,
    rma_calls: &'static Table<9>,
    tagged_calls: &'static Table<9>,
    atomic_calls: &'static Table<13>,
    collective_calls: &'static Table<10>,
    place: Place,
    name: Box<Name>,
}

table!(static CALLS: Table<7> = "fi_ops_ep" [
    cancel, getopt, setopt, tx_ctx = absent, rx_ctx = absent, rx_size_left = absent, tx_size_left = absent,
]);
table!(static CONNECTION_CALLS: Table<9> = "fi_ops_cm" [
    setname = absent, getname, getpeer = absent, connect = absent, listen = absent, accept = absent, reject = absent,
    shutdown = absent, join = absent,
]);
static COLLECTIVE_CALLS: Table<10> = Table::new([absent as *const (); 10]);

impl Handle {
    #[inline(always)]
    fn enter<T>(&self, body: impl FnOnce(&mut Endpoint, &mut Bound) -> Result<T>) -> Result<T> {
        self.place.domain.enter(|state| body(&mut state.endpoints[self.place.index], &mut state.bound))
    }

    /// Runs the body of a call that moves data. A caller that is told to try again may do just that, and no more.
    #[inline(always)]
    pub fn transfer(&self, body: impl FnOnce(messages::Scope<'_>) -> Result) -> isize {
        let posted = |endpoint: &mut Endpoint, bound: &mut Bound| {
            if !endpoint.enabled {
                return Err(refuse(abi::EOPBADSTATE, "the endpoint is not enabled"));
            }
            body((endpoint, bound)).inspect_err(|&fault| endpoint.after_refusal(fault, bound))
        };
        status(|| self.enter(posted)) as isize
    }
}

impl Endpoint {
    #[cold]
    fn after_refusal(&mut self, fault: Fault, bound: &mut Bound) {
        if fault == AGAIN {
            self.progress(bound);
        }
    }

    /// Waits for the injects that were copied, for as long as their peers keep taking some.
    fn leave(mut self, bound: &Bound) {
        self.read_events(bound);
        let (mut left, linger) =
            (self.ops.copies(), self.worker.context().given_settings().get(&LINGER).unwrap_or_default());
        while left > 0
            && let Some(completion) = self.worker.wait_any(Some(linger))
        {
            left -= usize::from(self.ops.discard(&completion));
        }
        if left > 0 {
            let why = format!("their peers took none for {linger:?} ({})", LINGER.name);
            host::log(abi::LOG_WARN, format_args!("an endpoint closed with {left} injects undelivered: {why}"));
        }
        host::log(abi::LOG_INFO, format_args!("endpoint {} closed: {}", self.worker.address().id(), self.account));
    }
}

impl Class for Handle {
    class!(Handle, abi::CLASS_EP);

    fn close(&self) -> Result {
        self.place.domain.enter(|state| {
            state.endpoints.remove(self.place.index).leave(&state.bound);
            Ok(())
        })
    }

    fn bind(&self, other: Foreign<'_>, flags: u64) -> Result {
        let once = |slot: &mut Option<usize>, place: &Place| match slot {
            Some(_) => Err(refuse(libc::EINVAL, "the endpoint is bound to another object for that already")),
            None => place.beside(&self.place).map(|index| *slot = Some(index)),
        };
        self.enter(|endpoint, _| {
            if endpoint.enabled {
                Err(refuse(abi::EOPBADSTATE, "an endpoint is bound before it is enabled"))
            } else if let Some(queue) = other.get::<Queue>() {
                check_flags("binding a queue", flags, abi::SEND | abi::RECV | abi::SELECTIVE_COMPLETION)?;
                let sides = [(abi::SEND, &mut endpoint.tx), (abi::RECV, &mut endpoint.rx)];
                sides.into_iter().filter(|(flag, _)| flags & flag != 0).try_for_each(|(_, side)| {
                    once(&mut side.queue, &queue.place)
                        .map(|()| side.selective = flags & abi::SELECTIVE_COMPLETION != 0)
                })
            } else if let Some(counter) = other.get::<Counter>() {
                let kinds = [
                    (abi::SEND, Kind::Send),
                    (abi::RECV, Kind::Receive),
                    (abi::READ, Kind::Read),
                    (abi::WRITE, Kind::Write),
                ];
                // Peers' accesses count only with `FI_RMA_EVENT`, which is not offered.
                let known = kinds.iter().fold(abi::REMOTE_READ | abi::REMOTE_WRITE, |known, kind| known | kind.0);
                check_flags("binding a counter", flags, known)?;
                let mut chosen = kinds.into_iter().filter(|(flag, _)| flags & flag != 0);
                chosen.try_for_each(|(_, kind)| once(&mut endpoint.counters[kind as usize], &counter.place))
            } else if let Some(vector) = other.get::<Vector>() {
                once(&mut endpoint.peers.vector, &vector.place)
            } else {
                let queue = other.get::<EventQueue>().ok_or_else(|| cannot_bind("an endpoint"))?;
                endpoint.events = Some(queue.events.clone());
                Ok(())
            }
        })
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        self.enter(|endpoint, _| match command {
            abi::ENABLE if endpoint.peers.vector.is_none() => {
                Err(refuse(abi::ENOAV, "the endpoint has no address vector"))
            }
            abi::ENABLE => {
                endpoint.enabled = true;
                Ok(())
            }
            abi::GETOPSFLAG | abi::SETOPSFLAG => {
                // SAFETY: these commands pass flags.
                let flags = unsafe { argument.cast::<u64>().as_mut() }.ok_or(Fault(libc::EINVAL))?;
                let (side, known) = match *flags & (abi::SEND | abi::RECV) {
                    abi::SEND => (&mut endpoint.tx, TX_FLAGS),
                    abi::RECV => (&mut endpoint.rx, RX_FLAGS),
                    _ => return Err(refuse(libc::EINVAL, "the flags must name either FI_TRANSMIT or FI_RECV")),
                };
                if command == abi::GETOPSFLAG {
                    *flags = side.flags;
                    return Ok(());
                }
                check_flags("FI_SETOPSFLAG", *flags, known | abi::SEND | abi::RECV)
                    .map(|()| side.flags = *flags & known)
            }
            _ => Err(Fault(libc::ENOSYS)),
        })
    }
}

/// Opens the listener of an endpoint whose name is a socket address.
///
/// # Safety
/// The addresses of `info` have their stated lengths.
unsafe fn listen(worker: &mut Worker, info: &Info, format: Format, key: &[u8]) -> Result<Name> {
    let given = [(info.src_addr, info.src_addrlen), (info.dest_addr, info.dest_addrlen)];
    // SAFETY: the caller's promise.
    let [source, destination] = given.map(|(bytes, len)| unsafe { name::socket_address(bytes, len) });
    let address = source.unwrap_or_else(|| name::reachable(name::wildcard(format), destination));
    Ok(Name::Socket(name::reachable(worker.listen(address, key)?, destination)))
}

pub unsafe extern "C" fn open(domain: &Object<Domain>, info: &Info, out: *mut *mut Fid, context: Cookie) -> c_int {
    status(|| {
        if let Some(wish) = info::unmet(info) {
            return Err(refuse(
                libc::EINVAL,
                format_args!("the endpoint is to have {wish} that weftline does not offer"),
            ));
        }
        let (mut worker, mut peers) = (domain.shared.context.worker()?, Peers::default());
        if let Some(layout) = TagLayout::of_loaded_mpi(Some(TagLayout::OpenMpiOfi), Some(TagLayout::MpichOfi)) {
            worker.set_tag_layout(layout);
        }
        let name = match domain.shared.format {
            Format::Own => Name::Own(worker.address().clone()),
            format => {
                let lookups = peers.lookups.insert(Lookups::new(&worker)?);
                // SAFETY: an `fi_info` is consistent.
                unsafe { listen(&mut worker, info, format, lookups.key()) }?
            }
        };
        let side = |flags: Option<u64>| Side { flags: flags.unwrap_or(0), ..Side::default() };
        let endpoint = Endpoint {
            written: (info.caps & abi::RMA != 0).then(|| Written::listen(&mut worker)),
            events: None,
            directed_receives: 0,
            worker,
            ops: Default::default(),
            peers,
            tx: side(info.tx.as_ref().map(|tx| tx.op_flags)),
            rx: side(info.rx.as_ref().map(|rx| rx.op_flags)),
            send_flags: info::send_flags()?,
            counters: [None; 4],
            enabled: false,
            directed: info.caps & abi::DIRECTED_RECV != 0,
            multi_recv: Default::default(),
            claims: HashMap::new(),
            account: Default::default(),
            polls: 0,
            moved: false,
            has_sent: false,
            arrivals: Vec::new(),
        };
        let handle = Handle {
            calls: &CALLS,
            connection_calls: &CONNECTION_CALLS,
            plain_calls: &messages::PLAIN,
            rma_calls: &one_sided::rma::CALLS,
            tagged_calls: &messages::TAGGED,
            atomic_calls: &one_sided::ATOMIC,
            collective_calls: &COLLECTIVE_CALLS,
            place: domain.place(|state| state.endpoints.insert(endpoint))?,
            name: name.into(),
        };
        // SAFETY: the caller has room for a pointer.
        unsafe { Object::publish(handle, context, out) }
    })
}

unsafe extern "C" fn getname(ep: &Ep, out: *mut u8, room: &mut usize) -> c_int {
    // SAFETY: the caller has that room.
    status(|| if unsafe { ep.name.write(out, room) } { Ok(()) } else { Err(Fault(abi::ETOOSMALL)) })
}

/// An operation that is over, or too far along, is no error: its own completion says how it went.
extern "C" fn cancel(ep: &Ep, context: Cookie) -> isize {
    ep.transfer(|(endpoint, bound)| {
        if !endpoint.cancel_multi_recv(bound, context) {
            endpoint.ops.cancel(context, &mut endpoint.worker);
        }
        Ok(())
    })
}

fn check_option(level: c_int, option: c_int, room: usize) -> Result {
    match (level, option) {
        (abi::OPT_ENDPOINT, abi::OPT_MIN_MULTI_RECV) if room < size_of::<usize>() => Err(Fault(abi::ETOOSMALL)),
        (abi::OPT_ENDPOINT, abi::OPT_MIN_MULTI_RECV) => Ok(()),
        _ => Err(Fault(libc::ENOPROTOOPT)),
    }
}

unsafe extern "C" fn getopt(ep: &Ep, level: c_int, option: c_int, out: *mut usize, room: &mut usize) -> c_int {
    status(|| {
        check_option(level, option, *room)?;
        *room = size_of::<usize>();
        // SAFETY: the caller has that room.
        ep.enter(|endpoint, _| Ok(endpoint.multi_recv.least)).map(|least| unsafe { out.write_unaligned(least) })
    })
}

unsafe extern "C" fn setopt(ep: &Ep, level: c_int, option: c_int, value: *const usize, len: usize) -> c_int {
    status(|| {
        check_option(level, option, len)?;
        ep.enter(|endpoint, _| {
            // SAFETY: the value is that long.
            endpoint.multi_recv.least = unsafe { value.read_unaligned() };
            Ok(())
        })
    })
}
