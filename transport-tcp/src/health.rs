//! The kernel's evidence about a connection: what has been acknowledged, the peer's window, and stalls.
//!
//! A peer that does not read closes its window and still answers probes, which is neither a stall nor a death.

use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use socket2::{Socket, TcpKeepalive};
use weftline_core::exit::Settle;

/// Timeouts in a row, without a byte acknowledged, that make a stall: 1.4 seconds on a local network.
const STALL_TIMEOUTS: u8 = 3;
/// The kernel counts time in ticks of up to 10 ms.
const CLOCK_SLACK: Duration = Duration::from_millis(20);
const ESTABLISHED: u8 = 1;
const CLOSE_WAIT: u8 = 8;

/// The fields of `struct tcp_info` that matter here. The libc crate's copy ends before the newer ones.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Info {
    state: u8,
    _ca_state: u8,
    retransmits: u8,
    probes: u8,
    _to_last_ack_recv: [u32; 13],
    last_ack_recv_ms: u32,
    _to_bytes_acked: [u32; 15],
    pub bytes_acked: u64,
    bytes_received: u64,
    _segs_out: u32,
    segs_in: u32,
    _to_snd_wnd: [u32; 21],
    /// It keeps its starting value on kernels before 5.4, which do not report it.
    pub snd_wnd: u32,
}

const _: () = assert!(std::mem::offset_of!(Info, bytes_acked) == 120 && std::mem::offset_of!(Info, snd_wnd) == 228);

pub fn info(socket: RawFd) -> Info {
    // SAFETY: it holds only integers.
    let mut info = Info { snd_wnd: u32::MAX, ..unsafe { std::mem::zeroed() } };
    let mut len = size_of::<Info>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `info`, and nothing if it fails.
    unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len) };
    info
}

/// The bytes that were written and that the peer's kernel has not acknowledged.
pub fn unacknowledged(socket: RawFd) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int, and nothing if it fails.
    unsafe { libc::ioctl(socket, libc::TIOCOUTQ as _, &raw mut bytes) };
    bytes.unsigned_abs().into()
}

/// How much more the kernel would charge to the socket's send buffer without refusing a write, at the least.
pub fn room(socket: RawFd) -> usize {
    const SO_MEMINFO: libc::c_int = 55;
    let mut set = [libc::pollfd { fd: socket, events: libc::POLLOUT, revents: 0 }];
    let (mut words, mut len) = ([0u32; 6], 24);
    // SAFETY: the kernel writes at most `len` bytes to `words`, and the one entry of `set`.
    let writable = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, SO_MEMINFO, words.as_mut_ptr().cast(), &mut len);
        libc::poll(set.as_mut_ptr(), 1, 0) == 1
    };
    // A socket that polls as writable takes one short write, whatever its figures say.
    let [.., limit, _, queued] = words;
    if writable { (limit.saturating_sub(queued) as usize / 2).clamp(4 << 10, 128 << 10) } else { 0 }
}

/// What `bytes_acked` will be once all that has been written so far is acknowledged.
pub fn written(socket: &Socket) -> u64 {
    loop {
        let (before, queued) = (info(socket.as_raw_fd()).bytes_acked, unacknowledged(socket.as_raw_fd()));
        if info(socket.as_raw_fd()).bytes_acked == before {
            return before + queued;
        }
    }
}

/// A lane's socket at exit. The kernel resets a closed socket that has unread input, and throws away what it had not
/// yet delivered. A finished send lies within the peer's window, so waiting for it takes network time, never the
/// peer's.
pub struct Undelivered(pub RawFd);

impl Settle for Undelivered {
    fn settle(&mut self) -> bool {
        let info = info(self.0);
        !matches!(info.state, ESTABLISHED | CLOSE_WAIT) || info.snd_wnd == 0 || unacknowledged(self.0) == 0
    }
}

/// Makes the kernel fail an idle connection whose other host has been silent for `silence`.
pub fn keep_alive(socket: &Socket, silence: Duration) -> std::io::Result<()> {
    let seconds = |seconds: u64| Duration::from_secs(seconds.clamp(1, 32767));
    let (idle, interval) = (seconds(silence.as_secs() / 3), seconds(silence.as_secs() / 8));
    let probes = ((silence - idle).as_secs() / interval.as_secs()).clamp(2, 127) as u32;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(probes))
}

/// Makes the kernel fail a connection whose bytes stay unacknowledged for `limit`.
pub fn limit_unacknowledged(socket: &Socket, limit: Duration) -> std::io::Result<()> {
    // TCP_USER_TIMEOUT is an int of milliseconds, which makes 24 days.
    const LONGEST: Duration = Duration::from_millis(i32::MAX as u64);
    socket.set_tcp_user_timeout(Some(limit.min(LONGEST)))
}

/// What a look at a connection with unacknowledged bytes found.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Delivering,
    Stalled(String),
    Dead(String),
}

/// Follows one connection while it has unacknowledged bytes, when keepalive does not.
#[derive(Default)]
pub struct Watch {
    /// Since when it has been retrying, and how much was acknowledged then.
    stuck: Option<(Instant, u64)>,
    /// The last look, if it found the peer's window closed and nothing to read.
    closed: Option<(Instant, Info)>,
    /// When the peer's host was last heard, once it has shown that its own keepalives get here.
    heard: Option<Instant>,
    /// The silence that the peer allows, within which it sends several keepalives.
    pub peer_silence: Duration,
}

impl Watch {
    /// While the peer's window is closed, our kernel ends up probing only every two minutes. But the peer's has nothing
    /// to send once we have read it all, and so sends keepalives. Returns for how long those have stayed away.
    fn missing_keepalives(&mut self, info: &Info, has_input: bool, now: Instant) -> Duration {
        let before = std::mem::replace(&mut self.closed, (!has_input && info.snd_wnd == 0).then_some((now, *info)));
        let counts = |info: &Info| (info.bytes_received, info.bytes_acked);
        match before.filter(|(_, before)| self.closed.is_some() && counts(before) == counts(info)) {
            None => self.heard = None,
            Some((then, before)) if before.segs_in != info.segs_in => {
                // Unlike the answer to a probe, a keepalive does not count as an acknowledgement.
                let unasked = Duration::from_millis(info.last_ack_recv_ms.into()) > now - then + CLOCK_SLACK;
                self.heard = (unasked || self.heard.is_some()).then_some(now);
            }
            Some(_) => {}
        }
        self.heard.map_or(Duration::ZERO, |heard| now - heard)
    }

    pub fn judge(&mut self, info: &Info, has_input: bool, silence: Duration, now: Instant) -> Verdict {
        let missing = self.missing_keepalives(info, has_input, now);
        if missing >= silence.max(self.peer_silence) {
            return Verdict::Dead(format!("its host has sent no keepalive for {} s", missing.as_secs()));
        }
        let unanswered = Duration::from_millis(info.last_ack_recv_ms.into());
        let retransmitting = info.retransmits > 0 && info.snd_wnd > 0;
        let stuck = self.stuck.filter(|&(_, acked)| acked == info.bytes_acked).unwrap_or((now, info.bytes_acked));
        self.stuck = retransmitting.then_some(stuck);
        // With a closed window the kernel probes ever more rarely, so only probes that went unanswered count.
        let tries = if retransmitting { info.retransmits } else { info.probes };
        let time = if retransmitting { unanswered.max(now - stuck.0) } else { unanswered };
        if tries < STALL_TIMEOUTS {
            return Verdict::Delivering;
        }
        let evidence = format!("nothing was acknowledged in {tries} tries");
        if time >= silence {
            Verdict::Dead(format!("{evidence} and {} s", time.as_secs()))
        } else {
            Verdict::Stalled(evidence)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_window_is_no_stall_and_lost_packets_are() {
        let (start, silence) = (Instant::now(), Duration::from_secs(30));
        let state = |retransmits, probes, snd_wnd, last_ack_recv_ms| Info {
            retransmits,
            probes,
            snd_wnd,
            last_ack_recv_ms,
            ..info(-1)
        };
        let mut watch = Watch::default();
        assert_eq!(watch.judge(&state(0, 1, 0, 120_000), false, silence, start), Verdict::Delivering);
        assert!(matches!(watch.judge(&state(0, 3, 0, 120_000), false, silence, start), Verdict::Dead(_)));
        // Small packets still come back while large ones vanish.
        assert!(matches!(watch.judge(&state(3, 0, 9000, 5), false, silence, start), Verdict::Stalled(_)));
        assert!(matches!(watch.judge(&state(7, 0, 9000, 5), false, silence, start + silence), Verdict::Dead(_)));
    }

    #[test]
    fn behind_a_closed_window_only_keepalives_that_came_before_are_missed() {
        let (start, silence) = (Instant::now(), Duration::from_secs(30));
        // Each look is its second, the segments so far, the seconds since an acknowledgement, and whether input waits.
        let is_dead = |peer_silence, looks: &[(u64, u32, u32, bool)]| {
            let mut watch = Watch { peer_silence: Duration::from_secs(peer_silence), ..Watch::default() };
            looks.iter().any(|&(second, segs_in, unanswered, has_input)| {
                let info = Info { segs_in, last_ack_recv_ms: 1000 * unanswered, snd_wnd: 0, ..info(-1) };
                watch.judge(&info, has_input, silence, start + Duration::from_secs(second)) != Verdict::Delivering
            })
        };
        let keepalive_then_nothing = [(9, 5, 9, false), (10, 6, 10, false), (40, 6, 40, false)];
        assert!(is_dead(30, &keepalive_then_nothing) && !is_dead(60, &keepalive_then_nothing));
        assert!(!is_dead(30, &[(9, 5, 9, false), (10, 6, 10, false), (3600, 400, 50, false), (3629, 400, 79, false)]));
        // A proxy answers probes, and may send no keepalive.
        assert!(!is_dead(30, &[(9, 5, 9, false), (10, 6, 0, false), (100, 6, 90, false)]));
        // With our own window closed, what came was a probe, and the next may be minutes away.
        assert!(!is_dead(30, &[(9, 5, 9, true), (10, 6, 10, true), (11, 6, 11, false), (100, 6, 100, false)]));
    }
}
