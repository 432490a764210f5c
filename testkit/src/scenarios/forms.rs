//! The four forms of an operation, and the layouts of its data.

use std::io::{IoSlice, IoSliceMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread::yield_now;

use weftline::{Buffer, CallbackError, ErrorKind, Pack, Posted, Source, Tag, Target, Unpack, Worker};

use super::{KINDS, LARGE, SIZES, scenarios};
use crate::rank::{Rank, bytes};

scenarios! {
    2: raw_operations_are_done_or_complete_once,
    2: try_send_sends_at_once_or_not_at_all,
    2: any_layout_is_received_into_any_other,
    2: owned_lists_and_shared_bytes_come_back,
    2: owned_callbacks_come_back_as_their_own_type,
    2: a_failing_callback_fails_its_own_operation_alone,
    2: a_panicking_scope_lets_go_of_its_send_buffers,
    2: a_failing_scope_lets_go_of_its_receive_buffers,
    2: a_message_may_exceed_four_gibibytes,
}

fn raw_operations_are_done_or_complete_once(rank: &mut Rank) {
    let sources: Vec<_> = (0..).zip(SIZES).map(|(seed, len)| bytes(seed, len)).collect();
    let mut targets = SIZES.map(|len| vec![0; len]);
    let mut pending = Vec::new();
    for ((context, source), target) in (0..).step_by(2).zip(&sources).zip(&mut targets) {
        // SAFETY: the buffers are left alone until every completion has been taken.
        let (sent, received) = unsafe {
            let source = Source::from_raw_parts(
                if source.is_empty() { std::ptr::null() } else { source.as_ptr() },
                source.len(),
            );
            (
                rank.worker.post_send(rank.peer, Tag(1), source, context),
                rank.worker.post_recv(Tag(1), target, context + 1),
            )
        };
        pending.extend(matches!(sent.unwrap(), Posted::Pending(_)).then_some(context));
        match received.unwrap() {
            Posted::Done(completion) => assert_eq!(completion.result().unwrap().len, source.len()),
            Posted::Pending(_) => pending.push(context + 1),
        }
        rank.worker.progress();
    }
    while !pending.is_empty() {
        let completion = rank.worker.wait_any(None).unwrap();
        assert_eq!(completion.result().unwrap().len, SIZES[completion.context() as usize / 2]);
        pending.swap_remove(pending.iter().position(|&context| context == completion.context()).unwrap());
    }
    assert!(sources == targets && rank.worker.next_completion().is_none());
}

/// The sender computes after its last success, and that message must not be stranded.
fn try_send_sends_at_once_or_not_at_all(rank: &mut Rank) {
    let len = |seed: u64| seed as usize % (Worker::TRY_SEND_LIMIT + 1);
    let count = rank.rounds(20_000) as u64;
    if rank.me == 1 {
        rank.compute_until("refused");
        (0..count).for_each(|seed| _ = rank.expect(Tag(1), seed, len(seed)));
        return rank.signal("received");
    }
    assert!(!rank.worker.try_send(rank.peer, Tag(1), &[1]).unwrap());
    let error = rank.worker.try_send(rank.peer, Tag(1), &[0; Worker::TRY_SEND_LIMIT + 1]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Argument);
    rank.signal("refused");
    for seed in 0..count {
        while !rank.worker.try_send(rank.peer, Tag(1), &bytes(seed, len(seed))).unwrap() {
            rank.worker.progress();
            yield_now();
        }
    }
    // Only a lost rail needs the sender again.
    if rank.is_process() { rank.compute_until("received") } else { rank.progress_until("received") }
}

/// Bytes behind callbacks, which fail from some offset on.
struct Callbacks {
    bytes: Vec<u8>,
    fails_at: usize,
    unpacked: usize,
}

impl Callbacks {
    fn new(bytes: Vec<u8>, fails_at: usize) -> Self {
        Self { bytes, fails_at, unpacked: 0 }
    }

    fn check(&self, end: usize) -> Result<(), CallbackError> {
        match self.fails_at {
            at if end <= at => Ok(()),
            at if at % 2 == 0 => Err("on purpose".into()),
            _ => resume_unwind(Box::new("on purpose")),
        }
    }
}

impl Pack for Callbacks {
    fn packed_len(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<(), CallbackError> {
        out.copy_from_slice(&self.bytes[offset..][..out.len()]);
        self.check(offset + out.len())
    }
}

impl Unpack for Callbacks {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), CallbackError> {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        self.unpacked += bytes.len();
        self.check(offset + bytes.len())
    }
}

/// Cuts `rest` into pieces of very different lengths, some of them empty.
fn pieces(mut rest: &mut [u8], seed: u64) -> Vec<&mut [u8]> {
    let (mut random, mut pieces) = (fastrand::Rng::with_seed(seed), Vec::new());
    while !rest.is_empty() {
        let most = 1 << random.u32(..19);
        pieces.push(rest.split_off_mut(..random.usize(..most).min(rest.len())).unwrap());
    }
    pieces
}

fn any_layout_is_received_into_any_other(rank: &mut Rank) {
    for (seed, len) in (0..).zip([0, 5, 2999, 19_000, 40_000, LARGE].into_iter().flat_map(|len| [len; 9])) {
        let mut data = Callbacks::new(if rank.me == 0 { bytes(seed, len) } else { vec![0; len] }, usize::MAX);
        let worker = &mut rank.worker;
        match (rank.me, [seed % 3, seed / 3 % 3][rank.me]) {
            (0, 0) => worker.send(rank.peer, Tag(1), &data.bytes).unwrap(),
            (0, 1) => {
                let pieces = pieces(&mut data.bytes, seed);
                worker
                    .send(
                        rank.peer,
                        Tag(1),
                        Source::gather(&pieces.iter().map(|piece| IoSlice::new(piece)).collect::<Vec<_>>()),
                    )
                    .unwrap();
            }
            (0, _) => worker.send(rank.peer, Tag(1), Source::packed(&mut data)).unwrap(),
            (_, 0) => assert_eq!(worker.recv(Tag(1), &mut data.bytes).unwrap().len, len),
            (_, 1) => {
                let mut pieces: Vec<_> = pieces(&mut data.bytes, !seed).into_iter().map(IoSliceMut::new).collect();
                assert_eq!(worker.recv(Tag(1), Target::scatter(&mut pieces)).unwrap().len, len);
            }
            _ => assert_eq!(worker.recv(Tag(1), Target::unpacked(&mut data)).unwrap().len, data.unpacked),
        }
        assert!(data.bytes == bytes(seed, len), "case {seed} is wrong");
    }
}

fn owned_lists_and_shared_bytes_come_back(rank: &mut Rank) {
    for len in KINDS {
        let shared: Arc<[u8]> = bytes(1, len).into();
        let sent = rank.worker.send_owned(rank.peer, Tag(1), shared.clone(), 0);
        let refused = rank.worker.recv_owned(Tag(1), shared.clone(), 0);
        let received = rank.worker.recv_owned(Tag(1), Buffer::List(vec![vec![0; 10], vec![], vec![0; len - 10]]), 0);
        let [sent, refused, received] = [sent, refused, received].map(|request| rank.worker.wait(request).unwrap());
        assert_eq!(refused.result().unwrap_err().kind(), ErrorKind::Argument);
        for completion in [sent, refused] {
            assert!(matches!(completion.into_buffer(), Some(Buffer::Shared(back)) if Arc::ptr_eq(&back, &shared)));
        }
        assert!(matches!(received.into_buffer(), Some(Buffer::List(pieces)) if pieces.concat() == *shared));
    }
}

fn owned_callbacks_come_back_as_their_own_type(rank: &mut Rank) {
    for len in KINDS {
        let [packer, unpacker] = [bytes(1, len), vec![0; len]].map(|bytes| Box::new(Callbacks::new(bytes, usize::MAX)));
        let sent = rank.worker.send_owned(rank.peer, Tag(1), Buffer::Pack(packer), 0);
        let received = rank.worker.recv_owned(Tag(1), Buffer::Unpack(unpacker), 0);
        for (request, unpacked) in [(sent, 0), (received, len)] {
            let completion = rank.worker.wait(request).unwrap();
            completion.result().unwrap();
            let mistaken = completion.into_buffer().unwrap().into_callback::<String>().unwrap_err();
            assert_eq!(matches!(mistaken, Buffer::Pack(_)), request == sent);
            let back = mistaken.into_callback::<Callbacks>().unwrap();
            assert!(back.bytes == bytes(1, len) && back.unpacked == unpacked, "{len} bytes came back wrong");
        }
    }
    assert!(matches!(Buffer::Vec(vec![7]).into_callback::<Vec<u8>>(), Err(Buffer::Vec(bytes)) if bytes == [7]));
}

fn a_failing_callback_fails_its_own_operation_alone(rank: &mut Rank) {
    for (len, fails_at) in [(100, 50), (100, 51), (LARGE, 500_000), (LARGE, 500_001)] {
        let mut data = Callbacks::new(bytes(1, len), fails_at);
        let error = if rank.me == 0 {
            rank.worker.send(rank.peer, Tag(1), &data.bytes).unwrap();
            let request = rank.worker.send_owned(rank.peer, Tag(2), Buffer::Pack(Box::new(data)), 0);
            let completion = rank.worker.wait(request).unwrap();
            let error = completion.result().unwrap_err();
            assert!(matches!(completion.into_buffer(), Some(Buffer::Pack(_))));
            error
        } else {
            let error = rank.worker.recv(Tag(1), Target::unpacked(&mut data)).unwrap_err();
            if len == LARGE {
                assert_eq!(rank.worker.recv(Tag(2), &mut data.bytes).unwrap_err().kind(), ErrorKind::Cancelled);
            }
            error
        };
        assert!(error.kind() == ErrorKind::Callback && error.to_string().ends_with("on purpose"), "{error}");
        rank.meet(rank.peer);
    }
}

/// The buffer is overwritten after the panic. The receiver must get the old bytes or an error, never the new.
fn a_panicking_scope_lets_go_of_its_send_buffers(rank: &mut Rank) {
    rank.settle(rank.peer);
    for (round, len) in [LARGE, 30_000, 900_000, rank.briefly(40_000_000)].into_iter().cycle().take(12).enumerate() {
        let mut buffer = bytes(1, len);
        if rank.me == 0 {
            let (peer, worker) = (rank.peer, &mut rank.worker);
            let panicking = || {
                worker.scope(|scope| -> weftline::Result<()> {
                    let pending = scope.send(peer, Tag(round as u64), &buffer)?;
                    scope.is_finished(&pending, std::time::Duration::from_micros(round as u64 / 4 * 1500));
                    resume_unwind(Box::new(()))
                })
            };
            assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
            buffer.fill(0);
            rank.signal(&format!("aborted-{round}"));
            rank.settle(rank.peer);
            continue;
        }
        if round < 4 {
            rank.compute_until(&format!("aborted-{round}"));
        }
        let request = rank.worker.recv_owned(Tag(round as u64), Vec::with_capacity(len), 0);
        rank.settle(rank.peer);
        // A send that had not left at all is simply gone.
        rank.worker.cancel(request);
        let completion = rank.worker.wait(request).unwrap();
        match completion.result() {
            Ok(_) => assert!(round > 0 && completion.into_vec().unwrap() == buffer),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Cancelled),
        }
    }
    rank.meet(rank.peer);
}

/// Nothing may write to the buffer after the scope, and the sender must not be left waiting.
fn a_failing_scope_lets_go_of_its_receive_buffers(rank: &mut Rank) {
    for (polls, len) in [900_000, rank.briefly(40_000_000)].into_iter().cycle().take(8).enumerate() {
        if rank.me == 0 {
            rank.worker.send(rank.peer, Tag(1), &vec![7; len]).unwrap();
            rank.meet(rank.peer);
            continue;
        }
        let (mut buffer, mut unmatched) = (vec![0; len], [0]);
        let outcome: Result<(), CallbackError> = rank.worker.scope(|scope| {
            while scope.probe(Tag(1))?.is_none() {
                yield_now();
            }
            scope.recv(Tag(1), &mut buffer)?;
            scope.recv(Tag(2), &mut unmatched)?;
            (0..polls * 2).for_each(|_| _ = scope.progress());
            Err("on purpose".into())
        });
        assert_eq!(outcome.unwrap_err().to_string(), "on purpose");
        buffer.fill(1);
        rank.meet(rank.peer);
        assert!(buffer.iter().all(|&byte| byte == 1));
    }
}

fn a_message_may_exceed_four_gibibytes(rank: &mut Rank) {
    const STEP: usize = 1_000_003;
    let len = rank.volume(4 << 30) + 123_457;
    if super::flow::kibibytes("/proc/meminfo", "MemTotal:") < 3 * (len >> 30 << 20) {
        return crate::skip("a message of 4 GiB needs a machine with 12 GiB");
    }
    let mark = |at: usize| (at / STEP % 255) as u8 + 1;
    let marks = || (0..len).step_by(STEP).chain([len - 1]);
    let mut buffer = vec![0; len];
    if rank.me == 0 {
        marks().for_each(|at| buffer[at] = mark(at));
        return rank.worker.send(rank.peer, Tag(1), &buffer).unwrap();
    }
    assert_eq!(rank.worker.recv(Tag(1), &mut buffer).unwrap().len, len);
    marks().for_each(|at| assert_eq!(std::mem::take(&mut buffer[at]), mark(at), "at {at}"));
    assert!(buffer.chunks(4096).all(|page| *page == [0; 4096][..page.len()]));
}
