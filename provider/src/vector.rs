//! Address vectors. Both types are tables: an `fi_addr_t` is the lowest index that was free.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, OnceLock};

use weftline::Address;
use weftline_core::WorkerId;

use crate::abi::{self, AvAttr, Cookie, Event, Fid, Table, table};
use crate::domain::{Domain, Place};
use crate::events::{EventQueue, Events};
use crate::fault::{Fault, Result, check_flags, count, guard, refuse, status};
use crate::host;
use crate::name::{self, Format, Name};
use crate::object::{Class, Foreign, Object, cannot_bind, class};

#[derive(Default)]
pub struct Names {
    names: Vec<Option<Name>>,
    free: BTreeSet<usize>,
    /// The entries that hold 64-byte names.
    by_worker: HashMap<WorkerId, u64>,
}

impl Names {
    pub fn get(&self, addr: u64) -> Result<&Name> {
        let name = self.names.get(addr as usize).and_then(Option::as_ref);
        name.ok_or_else(|| refuse(libc::EINVAL, format_args!("the address vector has no entry {addr}")))
    }

    /// One more than the highest entry.
    pub fn places(&self) -> usize {
        self.names.len()
    }

    /// The address of an entry that has a 64-byte name.
    pub fn address_at(&self, addr: usize) -> Option<Address> {
        match self.names.get(addr)? {
            Some(Name::Own(address)) => Some(address.clone()),
            _ => None,
        }
    }

    pub fn entry_of(&self, worker: WorkerId) -> Option<u64> {
        self.by_worker.get(&worker).copied()
    }

    fn insert(&mut self, name: Name) -> u64 {
        let at = self.free.pop_first().unwrap_or(self.names.len());
        self.names.resize(self.names.len().max(at + 1), None);
        if let Name::Own(address) = &name {
            self.by_worker.entry(address.id()).or_insert(at as u64);
        }
        self.names[at] = Some(name);
        at as u64
    }

    fn remove(&mut self, addr: u64) -> Result {
        if let Name::Own(address) = self.get(addr)?
            && self.entry_of(address.id()) == Some(addr)
        {
            self.by_worker.remove(&address.id());
        }
        self.names[addr as usize] = None;
        self.free.insert(addr as usize);
        Ok(())
    }
}

#[repr(C)]
pub struct Vector {
    calls: &'static Table<6>,
    pub place: Place,
    /// Whether insertions report through `events`.
    asynchronous: bool,
    events: OnceLock<Arc<Events>>,
}

table!(static CALLS: Table<6> = "fi_ops_av" [insert, insertsvc, insertsym, remove, lookup, straddr]);

impl Class for Vector {
    class!(Vector, abi::CLASS_AV);

    fn close(&self) -> Result {
        self.place.domain.enter(|state| {
            state.check_unused("an address vector", |endpoint| endpoint.uses_vector(self.place.index))?;
            state.bound.vectors.remove(self.place.index);
            Ok(())
        })
    }

    fn bind(&self, other: Foreign<'_>, flags: u64) -> Result {
        check_flags("fi_av_bind", flags, 0)?;
        let queue = other.get::<EventQueue>().ok_or_else(|| cannot_bind("an address vector"))?;
        self.events.set(queue.events.clone()).map_err(|_| refuse(libc::EINVAL, "the address vector has an event queue"))
    }
}

pub unsafe extern "C" fn open(
    domain: &Object<Domain>,
    attr: &mut AvAttr,
    out: *mut *mut Fid,
    context: Cookie,
) -> c_int {
    status(|| {
        check_flags("fi_av_open", attr.flags, abi::EVENT | abi::SYMMETRIC)?;
        if !attr.name.is_null() {
            return Err(refuse(libc::ENOSYS, "address vectors are not shared between processes"));
        }
        if attr.kind == 0 {
            attr.kind = abi::AV_TABLE;
        }
        let place = domain.place(|state| state.bound.vectors.insert(Names::default()))?;
        let vector =
            Vector { calls: &CALLS, place, asynchronous: attr.flags & abi::EVENT != 0, events: OnceLock::new() };
        // SAFETY: the caller has room for a pointer.
        unsafe { Object::publish(vector, context, out) }
    })
}

/// # Safety
/// `out` is null or has room for each name's address. With `FI_SYNC_ERR`, `context` has room for each one's error.
unsafe fn insert_all(
    vector: &Object<Vector>,
    names: impl Iterator<Item = Result<Name>>,
    out: *mut u64,
    (flags, context): (u64, *mut c_int),
) -> Result<usize> {
    check_flags("fi_av_insert", flags, abi::MORE | if vector.asynchronous { 0 } else { abi::SYNC_ERR })?;
    let events = vector.asynchronous.then(|| vector.events.get().ok_or(Fault(abi::ENOEQ))).transpose()?;
    let report = |data: usize, error| {
        let event = Event {
            fid: std::ptr::from_ref(vector).expose_provenance(),
            context: context as Cookie,
            data: data as u64,
        };
        events.inspect(|events| events.report_insertion(event, error));
    };
    vector.place.domain.enter(|state| {
        let mut inserted = 0;
        for (at, name) in names.enumerate() {
            let addr = name.map(|name| state.bound.vectors[vector.place.index].insert(name));
            inserted += usize::from(addr.inspect_err(|fault| report(at, fault.0)).is_ok());
            // SAFETY: the caller's promise.
            unsafe {
                if !out.is_null() {
                    out.add(at).write(addr.unwrap_or(abi::ADDR_NOTAVAIL));
                }
                if flags & abi::SYNC_ERR != 0 {
                    context.add(at).write(addr.map_or_else(|fault| fault.0, |_| 0));
                }
            }
        }
        report(inserted, 0);
        Ok(if vector.asynchronous { 0 } else { inserted })
    })
}

unsafe extern "C" fn insert(
    vector: &Object<Vector>,
    names: *const u8,
    len: usize,
    out: *mut u64,
    flags: u64,
    context: *mut c_int,
) -> c_int {
    let format = vector.place.domain.format;
    // SAFETY: the caller passes `len` names back to back, and the room that `insert_all` needs.
    count(|| unsafe {
        insert_all(vector, (0..len).map(|at| format.read(names.add(at * format.size()).cast())), out, (flags, context))
    }) as c_int
}

unsafe extern "C" fn insertsvc(
    vector: &Object<Vector>,
    node: *const c_char,
    service: *const c_char,
    out: *mut u64,
    flags: u64,
    context: *mut c_int,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { insertsym(vector, node, 1, service, 1, out, flags, context) }
}

unsafe extern "C" fn insertsym(
    vector: &Object<Vector>,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    out: *mut u64,
    flags: u64,
    context: *mut c_int,
) -> c_int {
    count(|| {
        let format = vector.place.domain.format;
        if format == Format::Own {
            return Err(refuse(libc::EINVAL, "a node and a service need a domain whose names are socket addresses"));
        }
        if nodes.saturating_mul(services) > c_int::MAX as usize {
            return Err(refuse(libc::EINVAL, format_args!("{nodes} nodes with {services} services each are too many")));
        }
        // SAFETY: the caller passes C strings or null.
        let (node, service) = unsafe { (name::text(node), name::text(service)) };
        let names = (0..nodes).filter(|_| services > 0).flat_map(|nth| {
            let first = name::resolve_nth(node, nth, service, format);
            (0..services).map(move |nth| name::nth_port(first?, nth).map(Name::Socket))
        });
        // SAFETY: the caller passes the room that `insert_all` needs.
        unsafe { insert_all(vector, names, out, (flags, context)) }
    }) as c_int
}

unsafe extern "C" fn remove(vector: &Object<Vector>, addrs: *const u64, len: usize, flags: u64) -> c_int {
    let index = vector.place.index;
    status(|| {
        check_flags("fi_av_remove", flags, 0)?;
        vector.place.domain.enter(|state| {
            // SAFETY: the caller passes that many.
            (0..len).map(|at| unsafe { addrs.add(at).read() }).try_for_each(|addr| {
                state.bound.vectors[index].remove(addr)?;
                let users = state.endpoints.iter_mut().filter(|(_, endpoint)| endpoint.uses_vector(index));
                users.for_each(|(_, endpoint)| endpoint.forget(addr, &state.bound));
                Ok(())
            })
        })
    })
}

unsafe extern "C" fn lookup(vector: &Object<Vector>, addr: u64, out: *mut u8, room: &mut usize) -> c_int {
    status(|| {
        vector.place.domain.enter(|state| {
            // SAFETY: the caller has that room.
            unsafe { state.bound.vectors[vector.place.index].get(addr)?.write(out, room) };
            Ok(())
        })
    })
}

unsafe extern "C" fn straddr(
    vector: &Object<Vector>,
    name: *const c_void,
    out: *mut c_char,
    room: &mut usize,
) -> *const c_char {
    // SAFETY: the caller passes a name.
    let text = guard(|| unsafe { vector.place.domain.format.read(name) }.map(host::c_string));
    let text = text.unwrap_or_else(|_| c"(not a name)".into());
    // SAFETY: the caller has that room.
    unsafe { host::copy_text(&text, out, std::mem::replace(room, text.count_bytes() + 1)) };
    out
}
