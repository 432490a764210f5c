//! Lingering at `exit`, for a process that leaves without dropping its worker.
//!
//! The kernel resets a closed socket that has unread input, and throws away what it had not yet delivered.
//! A finished send lies within the peer's window, so waiting for it takes network time and never the peer's.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::Once;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::health;

/// Each lane's socket, with the process that owns it and how long it may linger.
static SOCKETS: Mutex<BTreeMap<RawFd, (u32, Duration)>> = Mutex::new(BTreeMap::new());

/// Keeps a socket on the list. It must be dropped before the socket is.
pub struct Listed(RawFd);

impl Listed {
    pub fn new(socket: RawFd, linger: Duration) -> Self {
        static HOOK: Once = Once::new();
        // SAFETY: `linger_at_exit` takes nothing and does not unwind. The C library also runs it at `dlclose`.
        HOOK.call_once(|| _ = unsafe { libc::atexit(linger_at_exit) });
        SOCKETS.lock().insert(socket, (std::process::id(), linger));
        Self(socket)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        SOCKETS.lock().remove(&self.0);
    }
}

extern "C" fn linger_at_exit() {
    // In a forked child the lock may belong to a thread that no longer exists.
    let Some(sockets) = SOCKETS.try_lock_for(Duration::from_millis(100)) else { return };
    let start = Instant::now();
    for (&socket, &(owner, linger)) in sockets.iter() {
        let on_its_way = || {
            let info = health::info(socket);
            info.can_send() && info.snd_wnd > 0 && health::unacknowledged(socket) > 0
        };
        while owner == std::process::id() && start.elapsed() < linger && on_its_way() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
