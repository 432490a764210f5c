//! An adapter's asynchronous events. All workers of a context share their descriptor, so whichever reads an event
//! records it where its owner looks.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Adapter;
use crate::sys::{ibv_ack_async_event, ibv_async_event, ibv_event_type, ibv_get_async_event};

// As numbers, since a newer kernel may report an event that the enum lacks.
const DEVICE_FATAL: u32 = ibv_event_type::IBV_EVENT_DEVICE_FATAL as u32;
const PORT_ACTIVE: u32 = ibv_event_type::IBV_EVENT_PORT_ACTIVE as u32;
const LID_CHANGE: u32 = ibv_event_type::IBV_EVENT_LID_CHANGE as u32;
const GID_CHANGE: u32 = ibv_event_type::IBV_EVENT_GID_CHANGE as u32;
const LAST_WQE_REACHED: u32 = ibv_event_type::IBV_EVENT_QP_LAST_WQE_REACHED as u32;

impl Adapter {
    /// Is readable while there are events.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the open context owns it.
        unsafe { BorrowedFd::borrow_raw((*self.context.raw()).async_fd) }
    }

    /// Whether it has stopped for good, or was removed.
    pub fn is_dead(&self) -> bool {
        self.is_dead.load(Ordering::Relaxed)
    }

    /// Reads the events so far. Returns whether the adapter has died, or a port may have come up or changed its
    /// address. A port that goes down is left to the retries of its QPs, which outlast a short outage.
    pub fn read_events(&self) -> bool {
        let (mut event, mut has_changed) = (MaybeUninit::<ibv_async_event>::zeroed(), false);
        let event = event.as_mut_ptr();
        // SAFETY: the context is open, and the call fills in the event. Destroying a QP waits until its events are
        // acknowledged, so until then the QP is alive, and with it the flag that `QueuePair` has made its context.
        unsafe {
            while ibv_get_async_event(self.context.raw(), event) == 0 {
                match (&raw const (*event).event_type).cast::<u32>().read() {
                    DEVICE_FATAL => {
                        self.is_dead.store(true, Ordering::Relaxed);
                        has_changed = true;
                    }
                    PORT_ACTIVE | LID_CHANGE | GID_CHANGE => has_changed = true,
                    // Pairs with the load in `QueuePair::is_drained`.
                    LAST_WQE_REACHED => {
                        (*(*(*event).element.qp).qp_context.cast::<AtomicBool>()).store(true, Ordering::Release)
                    }
                    _ => {}
                }
                ibv_ack_async_event(event);
            }
        }
        has_changed
    }
}
