//! Counters of finished operations.

use std::ffi::c_int;
use std::time::Instant;

use crate::abi::{self, CntrAttr, Cookie, Fid, Table, table};
use crate::domain::{self, Domain, Place};
use crate::fault::{Fault, Result, check_flags, guard, refuse, status};
use crate::object::{Class, Object, class};

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub successes: u64,
    pub errors: u64,
}

#[repr(C)]
pub struct Counter {
    calls: &'static Table<7>,
    pub place: Place,
}

table!(static CALLS: Table<7> = "fi_ops_cntr" [read, readerr, add, set, wait, adderr, seterr]);

impl Class for Counter {
    class!(Counter, abi::CLASS_CNTR);

    fn close(&self) -> Result {
        self.place.domain.enter(|state| {
            state.check_unused("a counter", |endpoint| endpoint.uses_counter(self.place.index))?;
            state.bound.counters.remove(self.place.index);
            Ok(())
        })
    }
}

impl Counter {
    fn look(&self) -> Tally {
        let tally = guard(|| {
            self.place.domain.enter(|state| {
                state.progress();
                Ok(state.bound.counters[self.place.index])
            })
        });
        tally.unwrap_or(Tally { successes: 0, errors: u64::MAX })
    }

    fn change(&self, change: impl FnOnce(&mut Tally)) -> c_int {
        status(|| {
            self.place.domain.enter(|state| {
                change(&mut state.bound.counters[self.place.index]);
                Ok(())
            })
        })
    }
}

pub unsafe extern "C" fn open(domain: &Object<Domain>, attr: &CntrAttr, out: *mut *mut Fid, context: Cookie) -> c_int {
    status(|| {
        check_flags("fi_cntr_open", attr.flags, 0)?;
        domain::check_wait(attr.wait_obj)?;
        if attr.events != 0 {
            return Err(refuse(libc::ENOSYS, "counters count completions alone"));
        }
        let place = domain.place(|state| state.bound.counters.insert(Tally::default()))?;
        // SAFETY: the caller has room for a pointer.
        unsafe { Object::publish(Counter { calls: &CALLS, place }, context, out) }
    })
}

extern "C" fn read(counter: &Object<Counter>) -> u64 {
    counter.look().successes
}

extern "C" fn readerr(counter: &Object<Counter>) -> u64 {
    counter.look().errors
}

extern "C" fn add(counter: &Object<Counter>, value: u64) -> c_int {
    counter.change(|tally| tally.successes = tally.successes.wrapping_add(value))
}

extern "C" fn adderr(counter: &Object<Counter>, value: u64) -> c_int {
    counter.change(|tally| tally.errors = tally.errors.wrapping_add(value))
}

extern "C" fn set(counter: &Object<Counter>, value: u64) -> c_int {
    counter.change(|tally| tally.successes = value)
}

extern "C" fn seterr(counter: &Object<Counter>, value: u64) -> c_int {
    counter.change(|tally| tally.errors = value)
}

extern "C" fn wait(counter: &Object<Counter>, threshold: u64, timeout: c_int) -> c_int {
    status(|| {
        let Place { domain, index } = &counter.place;
        let errors = domain.enter(|state| Ok(state.bound.counters[*index].errors))?;
        let start = Instant::now();
        loop {
            let left = domain::timeout(timeout).map(|timeout| timeout.saturating_sub(start.elapsed()));
            let reached = domain.wait(left, |state| match state.bound.counters[*index] {
                tally if tally.successes >= threshold => Ok(Some(())),
                tally if tally.errors != errors => Err(Fault(abi::EAVAIL)),
                _ => Ok(None),
            });
            if reached != Err(domain::INTERRUPTED) {
                return reached?.ok_or(Fault(libc::ETIMEDOUT));
            }
        }
    })
}
