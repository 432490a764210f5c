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
/// How long the last retransmission gets for its answer.
const LAST_ROUND_TRIP: Duration = Duration::from_secs(1);
/// Every IP path carries a segment of this length.
const SHORT_SEGMENT: u64 = 1200;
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
    _to_snd_mss: [u32; 3],
    snd_mss: u32,
    _rcv_mss: u32,
    /// Segments in flight.
    unacked: u32,
    _to_last_ack_recv: [u32; 7],
    last_ack_recv_ms: u32,
    pmtu: u32,
    _to_total_retrans: [u32; 9],
    total_retrans: u32,
    _pacing_rates: [u64; 2],
    pub bytes_acked: u64,
    bytes_received: u64,
    _segs_out: u32,
    segs_in: u32,
    _to_data_segs_out: [u32; 3],
    data_segs_out: u32,
    _to_snd_wnd: [u32; 17],
    pub snd_wnd: u32,
    /// Not the kernel's: whether `snd_wnd` is the peer's window. Otherwise it is the bytes in flight, which fit that.
    pub knows_window: bool,
}

const KERNELS_PART: usize = std::mem::offset_of!(Info, knows_window);
const _: () = assert!(std::mem::offset_of!(Info, bytes_acked) == 120 && KERNELS_PART == 232);

/// Looks at a socket to which the stream has been written up to position `written`.
///
/// Linux before 5.4 does not report the window, and gVisor reports no acknowledged bytes. There both are worked out
/// from the lengths of the socket's queues.
pub fn info(socket: RawFd, written: u64) -> Info {
    // SAFETY: it holds only integers and a `bool`, for all of which zero is valid.
    let mut info: Info = unsafe { std::mem::zeroed() };
    let mut len = KERNELS_PART as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `info`, which are integers, and nothing if it fails.
    unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len) };
    // The peer has acknowledged the handshake, so a count of zero is one that is not kept.
    info.knows_window = len as usize == KERNELS_PART && info.bytes_acked > 0;
    if !info.knows_window {
        let (queued, unsent) = (unacknowledged(socket), queue_length(socket, SIOCOUTQNSD));
        info.bytes_acked = written.saturating_sub(queued);
        info.snd_wnd = queued.saturating_sub(unsent) as u32;
    }
    info
}

/// Asks for the bytes that were written and have never been transmitted.
const SIOCOUTQNSD: u32 = 0x894b;

fn queue_length(socket: RawFd, request: u32) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: both requests that are passed here write one int, and nothing if they fail.
    unsafe { libc::ioctl(socket, request as _, &raw mut bytes) };
    bytes.unsigned_abs().into()
}

/// The bytes that were written and that the peer's kernel has not acknowledged.
pub fn unacknowledged(socket: RawFd) -> u64 {
    queue_length(socket, libc::TIOCOUTQ as u32)
}

/// Throws away the input of a socket that is about to be closed, which would otherwise be reset.
pub fn discard_input(socket: &Socket) {
    // SAFETY: with `MSG_TRUNC` a TCP socket writes nothing to the buffer.
    unsafe { libc::recv(socket.as_raw_fd(), std::ptr::null_mut(), 1 << 30, libc::MSG_TRUNC | libc::MSG_DONTWAIT) };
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
        let (before, queued) = (info(socket.as_raw_fd(), 0).bytes_acked, unacknowledged(socket.as_raw_fd()));
        if info(socket.as_raw_fd(), 0).bytes_acked == before {
            return before + queued;
        }
    }
}

/// A lane's socket at exit. The kernel resets a closed socket that has unread input, and throws away what it had not
/// yet delivered. A finished send lies within the peer's window, so waiting for it takes network time, never the
/// peer's. Where the window is not known, the last `try_send` may lie beyond it, and is waited for too.
pub struct Undelivered(pub RawFd);

impl Settle for Undelivered {
    fn settle(&mut self) -> bool {
        let info = info(self.0, 0);
        let is_closed = info.knows_window && info.snd_wnd == 0;
        !matches!(info.state, ESTABLISHED | CLOSE_WAIT) || is_closed || unacknowledged(self.0) == 0
    }
}

/// After how long an idle connection sends a keepalive, and how often it repeats one that has no answer.
fn keepalive_times(silence: Duration) -> (Duration, Duration) {
    let seconds = |seconds: u64| Duration::from_secs(seconds.clamp(1, 32767));
    (seconds(silence.as_secs() / 6), seconds(silence.as_secs() / 15))
}

/// The longest gap between two keepalives that get through, around an outage that is shorter than `silence`.
pub fn longest_gap(silence: Duration) -> Duration {
    let (idle, interval) = keepalive_times(silence);
    idle + silence + 2 * interval
}

/// Makes the kernel fail an idle connection once keepalives that span `silence` have had no answer.
pub fn keep_alive(socket: &Socket, silence: Duration) -> std::io::Result<()> {
    let (idle, interval) = keepalive_times(silence);
    let probes = (silence.div_duration_f64(interval).ceil() as u32).saturating_add(1).min(127);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(interval).with_retries(probes))
}

/// Keeps retransmissions from growing far apart, where the kernel allows that: from Linux 6.15 on. Its own limit of 15
/// tries then still comes after `silence`.
pub fn hasten_retransmission(socket: &Socket, silence: Duration) {
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    let longest = (silence / 8).as_millis().clamp(1000, 120_000) as libc::c_int;
    // SAFETY: the kernel reads one int.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, (&raw const longest).cast(), 4) };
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

/// A run of retransmissions or window probes that have brought nothing.
#[derive(Clone, Copy)]
struct Stuck {
    since: Instant,
    /// How much had been acknowledged.
    bytes_acked: u64,
    /// The tries at the first look after the allowed silence. An outage may have ended since the last of those.
    tries_in_time: Option<u8>,
    /// When a further try was first seen.
    last_try: Option<Instant>,
}

impl Info {
    /// Names an MTU black hole, if long segments are stuck and only short ones have passed.
    fn mtu_advice(&self, in_flight: u64) -> String {
        let delivered = self.data_segs_out.saturating_sub(self.total_retrans).saturating_sub(self.unacked);
        let (stuck, mean) = (in_flight.min(self.snd_mss.into()), self.bytes_acked / u64::from(delivered.max(1)));
        if stuck <= SHORT_SEGMENT || mean >= stuck / 2 {
            return String::new();
        }
        let cause = "so unless the host is down, the likely cause is an MTU black hole";
        format!("; short packets passed and long ones do not, {cause}: check that every link takes MTU {}", self.pmtu)
    }
}

/// The looks in a row that have found the peer's window open, and no more acknowledged than before.
///
/// The kernel counts no tries for a packet that a device of this host drops, as long as the peer's packets arrive.
struct Standstill {
    since: Instant,
    bytes_acked: u64,
    lasted: Duration,
    mtu_advice: String,
}

/// Follows one connection while it has unacknowledged bytes, when keepalive does not.
#[derive(Default)]
pub struct Watch {
    stuck: Option<Stuck>,
    standstill: Option<Standstill>,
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

    fn note_standstill(&mut self, info: &Info, mtu_advice: &str, now: Instant) {
        let earlier = self.standstill.take().filter(|earlier| earlier.bytes_acked == info.bytes_acked);
        let since = earlier.map_or(now, |earlier| earlier.since);
        if info.snd_wnd > 0 {
            let (bytes_acked, mtu_advice) = (info.bytes_acked, mtu_advice.into());
            self.standstill = Some(Standstill { since, bytes_acked, lasted: now - since, mtu_advice });
        }
    }

    /// What the last looks have shown of a connection that has ended with this much acknowledged, if it was stuck.
    pub fn evidence(&self, bytes_acked: u64) -> Option<String> {
        let Standstill { lasted, mtu_advice, .. } = self
            .standstill
            .as_ref()
            .filter(|last| last.bytes_acked == bytes_acked && last.lasted >= LAST_ROUND_TRIP)?;
        Some(format!("nothing was acknowledged for {} s{mtu_advice}", lasted.as_secs()))
    }

    /// `written` is the position up to which the stream has been written.
    pub fn judge(&mut self, info: &Info, written: u64, has_input: bool, silence: Duration, now: Instant) -> Verdict {
        let missing = self.missing_keepalives(info, has_input, now);
        if missing >= longest_gap(silence.max(self.peer_silence)) {
            return Verdict::Dead(format!("its host has sent no keepalive for {} s", missing.as_secs()));
        }
        let advice =
            if info.snd_wnd > 0 { info.mtu_advice(written.saturating_sub(info.bytes_acked)) } else { String::new() };
        self.note_standstill(info, &advice, now);
        let retransmitting = info.retransmits > 0 && info.snd_wnd > 0;
        // With a closed window the kernel probes ever more rarely, so only probes that went unanswered count.
        let tries = if retransmitting { info.retransmits } else { info.probes };
        let was_answered =
            |since: Instant| Duration::from_millis(info.last_ack_recv_ms.into()) + CLOCK_SLACK < now - since;
        self.stuck
            .take_if(|stuck| stuck.bytes_acked != info.bytes_acked || (!retransmitting && was_answered(stuck.since)));
        if tries == 0 {
            self.stuck = None;
            return Verdict::Delivering;
        }
        let new = Stuck { since: now, bytes_acked: info.bytes_acked, tries_in_time: None, last_try: None };
        let stuck = self.stuck.get_or_insert(new);
        if now - stuck.since >= silence && tries > *stuck.tries_in_time.get_or_insert(tries) {
            stuck.last_try.get_or_insert(now);
        }
        if tries < STALL_TIMEOUTS {
            return Verdict::Delivering;
        }
        if stuck.last_try.is_some_and(|last| now - last >= LAST_ROUND_TRIP) {
            let seconds = (now - stuck.since).as_secs();
            Verdict::Dead(format!("nothing was acknowledged in {tries} tries and {seconds} s{advice}"))
        } else {
            Verdict::Stalled(format!("nothing was acknowledged in {tries} tries{advice}"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The last verdict, after looks that are each a second, the retransmissions and the window probes so far, and the
    /// seconds since an acknowledgement. The window is closed where there are probes.
    fn verdict(base: Info, looks: &[(u64, u8, u8, u32)]) -> Verdict {
        let (start, mut watch) = (Instant::now(), Watch::default());
        let verdicts = looks.iter().map(|&(second, retransmits, probes, unanswered)| {
            let snd_wnd = if probes > 0 { 0 } else { 9000 };
            let info = Info { retransmits, probes, snd_wnd, last_ack_recv_ms: 1000 * unanswered, ..base };
            watch.judge(&info, 1 << 30, false, Duration::from_secs(30), start + Duration::from_secs(second))
        });
        verdicts.collect::<Vec<_>>().pop().unwrap()
    }

    #[test]
    fn a_closed_window_is_no_stall_and_a_death_takes_a_try_after_the_silence() {
        use Verdict::{Dead, Delivering, Stalled};
        let verdict = |looks| verdict(info(-1, 0), looks);
        assert_eq!(verdict(&[(0, 0, 1, 120), (120, 0, 1, 120), (240, 0, 1, 120)]), Delivering);
        assert!(matches!(verdict(&[(0, 0, 1, 9), (30, 0, 3, 39), (60, 0, 4, 69), (61, 0, 4, 70)]), Dead(_)));
        // The connection had been idle for 9 s when the outage began, and the try at 25 s is the last before 51 s.
        assert!(matches!(verdict(&[(0, 1, 0, 9), (25, 7, 0, 34), (30, 7, 0, 39), (50, 7, 0, 59)]), Stalled(_)));
        // Short packets may still come back while long ones vanish.
        assert!(matches!(verdict(&[(0, 1, 0, 0), (30, 7, 0, 0), (51, 8, 0, 0), (52, 8, 0, 0)]), Dead(_)));
    }

    #[test]
    fn the_mtu_is_blamed_only_if_no_long_segments_have_passed() {
        for (bytes_acked, is_blamed) in [(9_000, true), (800_000, false)] {
            let base =
                Info { bytes_acked, snd_mss: 8948, data_segs_out: 113, unacked: 10, total_retrans: 3, ..info(-1, 0) };
            let Verdict::Stalled(evidence) = verdict(base, &[(0, 3, 0, 1)]) else { panic!() };
            assert_eq!(evidence.contains("MTU black hole"), is_blamed, "{evidence}");
        }
    }

    #[test]
    fn long_segments_that_stand_still_are_evidence_although_the_kernel_counts_no_tries() {
        let (start, mut watch) = (Instant::now(), Watch::default());
        let stuck = Info { bytes_acked: 400, snd_mss: 8948, snd_wnd: 60_000, data_segs_out: 30, ..info(-1, 0) };
        let mut look = |second| {
            watch.judge(&stuck, 1 << 20, false, Duration::from_secs(30), start + Duration::from_secs(second));
            (watch.evidence(400), watch.evidence(401))
        };
        assert_eq!(look(0), (None, None));
        let (Some(evidence), None) = look(3) else { panic!() };
        assert!(evidence.contains("for 3 s") && evidence.contains("MTU black hole"), "{evidence}");
    }

    #[test]
    fn behind_a_closed_window_only_keepalives_that_came_before_are_missed() {
        let (start, silence) = (Instant::now(), Duration::from_secs(30));
        // Each look is its second, the segments so far, the seconds since an acknowledgement, and whether input waits.
        let is_dead = |peer_silence, looks: &[(u64, u32, u32, bool)]| {
            let mut watch = Watch { peer_silence: Duration::from_secs(peer_silence), ..Watch::default() };
            looks.iter().any(|&(second, segs_in, unanswered, has_input)| {
                let info = Info { segs_in, last_ack_recv_ms: 1000 * unanswered, snd_wnd: 0, ..info(-1, 0) };
                watch.judge(&info, 1, has_input, silence, start + Duration::from_secs(second)) != Verdict::Delivering
            })
        };
        let keepalive_then_nothing = [(9, 5, 9, false), (10, 6, 10, false), (49, 6, 49, false)];
        assert!(is_dead(30, &keepalive_then_nothing) && !is_dead(60, &keepalive_then_nothing));
        assert!(!is_dead(30, &[(9, 5, 9, false), (10, 6, 10, false), (3600, 400, 50, false), (3629, 400, 79, false)]));
        // A proxy answers probes, and may send no keepalive.
        assert!(!is_dead(30, &[(9, 5, 9, false), (10, 6, 0, false), (100, 6, 90, false)]));
        // With our own window closed, what came was a probe, and the next may be minutes away.
        assert!(!is_dead(30, &[(9, 5, 9, true), (10, 6, 10, true), (11, 6, 11, false), (100, 6, 100, false)]));
    }
}
