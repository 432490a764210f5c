//! Blocking calls that time out, and sends that are withdrawn. One thread has both workers, so that each makes progress
//! only when the test says so.

#[expect(dead_code, reason = "these tests make all progress themselves")]
mod common;

use std::io::Read;
use std::time::Duration;

use weftline::{
    Access, Atomic, Buffer, CallbackError, Completion, EndpointState, ErrorKind, HandlerId, Pack, Pattern, PeerId,
    Request, Result, SendOptions, StreamId, Tag, Worker,
};

use self::common::{LARGE, TRANSPORTS, worker_over};

const TAG: Tag = Tag(7);
const SHORT: Duration = Duration::from_millis(5);

struct Two {
    sender: Worker,
    to: PeerId,
    receiver: Worker,
    from: PeerId,
}

impl Two {
    fn over(transport: &str) -> Self {
        let (mut sender, mut receiver) = (worker_over(transport), worker_over(transport));
        let (to, from) = (sender.add_peer(receiver.address()), receiver.add_peer(sender.address()));
        let mut two = Self { sender, to, receiver, from };
        two.settle();
        two
    }

    /// Makes progress on both sides until the receiver has all that the sender has sent so far.
    fn settle(&mut self) {
        let send = self.sender.send_owned(self.to, SendOptions::plain().synchronous(), Vec::new(), 0);
        let receive = self.receiver.recv_owned(Pattern::plain(), Vec::new(), 0);
        self.sent(send).result().unwrap();
        self.received(receive).result().unwrap();
    }

    fn sent(&mut self, send: Request) -> Completion {
        complete(&mut self.sender, send, &mut self.receiver)
    }

    fn received(&mut self, receive: Request) -> Completion {
        complete(&mut self.receiver, receive, &mut self.sender)
    }

    /// Checks that the connection works, that `message` is the next with the tag, and that nothing is left over.
    fn check_next_is(&mut self, message: &[u8]) {
        let receive = self.receiver.recv_owned(TAG, Buffer::growing(Vec::<u8>::new(), usize::MAX), 0);
        let completion = self.received(receive);
        completion.result().unwrap();
        assert!(completion.into_vec().unwrap() == message);
        self.check_nothing_is_left();
    }

    fn check_nothing_is_left(&mut self) {
        self.settle();
        assert_eq!(self.receiver.probe(Pattern::any_tag()).unwrap(), None);
        assert!(!self.receiver.endpoint(self.from).unwrap().has_unreceived_messages());
        assert_eq!(self.sender.endpoint(self.to).unwrap().counters().unfinished, 0);
    }

    /// Starts a long message, and has a blocking receive time out after it has matched.
    fn interrupt(&mut self, message: &[u8]) -> Request {
        let send = self.sender.send_owned(self.to, TAG, message.to_vec(), 0);
        self.settle();
        let error = within_short(&mut self.receiver, |worker| worker.recv(TAG, &mut vec![0; message.len()]));
        assert!(!error.is_outcome_unknown() && error.to_string().contains("the next receive"), "{error}");
        send
    }
}

impl Drop for Two {
    fn drop(&mut self) {
        // Neither worker then lingers for the other.
        _ = self.sender.endpoint(self.to).map(|mut endpoint| endpoint.abort());
        _ = self.receiver.endpoint(self.from).map(|mut endpoint| endpoint.abort());
    }
}

fn complete(worker: &mut Worker, request: Request, other: &mut Worker) -> Completion {
    loop {
        other.progress();
        if let Some(completion) = worker.wait_timeout(request, Duration::ZERO).unwrap() {
            return completion;
        }
    }
}

/// The error of a call that must time out.
#[track_caller]
fn within_short<T>(worker: &mut Worker, call: impl FnOnce(&mut Worker) -> Result<T>) -> weftline::Error {
    within(SHORT, worker, call)
}

#[track_caller]
fn within<T>(timeout: Duration, worker: &mut Worker, call: impl FnOnce(&mut Worker) -> Result<T>) -> weftline::Error {
    let error = worker.with_timeout(timeout, call).err().expect("the call has nothing to end it but the deadline");
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    assert_eq!(worker.time_left(), None);
    error
}

fn numbered(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

#[test]
fn a_receive_that_times_out_takes_no_later_message() {
    for transport in TRANSPORTS {
        let two = &mut Two::over(transport);
        within_short(&mut two.receiver, |worker| worker.recv(TAG, &mut [0; 8]));
        within_short(&mut two.receiver, |worker| worker.recv_vec::<u8>(TAG));
        within_short(&mut two.receiver, |worker| worker.scope(|scope| scope.recv(TAG, &mut []).map(drop)));
        within_short(&mut two.receiver, |worker| {
            worker.scope(|scope| {
                let mut list = vec![scope.recv(TAG, &mut [])?];
                scope.wait_any(&mut list).map(drop)
            })
        });
        let read = two.receiver.with_timeout(SHORT, |worker| worker.stream(two.from, StreamId(0)).read(&mut [0]));
        assert_eq!(read.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
        two.sender.send_owned(two.to, TAG, b"late".to_vec(), 0);
        two.check_next_is(b"late");
    }
}

#[test]
fn a_message_that_was_arriving_at_the_deadline_keeps_its_place() {
    let two = &mut Two::over("tcp");
    let message = numbered(8 * LARGE);
    two.interrupt(&message);
    two.sender.send_owned(two.to, TAG, b"second".to_vec(), 0);
    assert_eq!(two.receiver.probe(TAG).unwrap().unwrap().len, message.len());
    // Each try takes the message further, by what the sender could write meanwhile.
    let received = loop {
        match two.receiver.with_timeout(Duration::ZERO, |worker| worker.recv_vec::<u8>(TAG)) {
            Ok((received, _)) => break received,
            Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut),
        }
        two.sender.progress();
    };
    assert!(received == message);
    two.check_next_is(b"second");
}

#[test]
fn the_bytes_that_came_before_the_deadline_are_kept() {
    let two = &mut Two::over("tcp");
    let (message, stalls) = (numbered(LARGE), std::sync::mpsc::channel());
    let packer = Box::new(Stalling { message: message.clone(), stall: Some(stalls.1) });
    let send = two.sender.send_owned(two.to, TAG, Buffer::Pack(packer), 0);
    two.settle();
    let mut buffer = vec![0; LARGE];
    std::thread::scope(|threads| {
        let sending = threads.spawn(|| two.sender.wait(send).unwrap().result());
        within(Duration::from_millis(500), &mut two.receiver, |worker| worker.recv(TAG, &mut buffer));
        drop(stalls.0);
        assert!(two.receiver.recv_vec::<u8>(TAG).unwrap().0 == message);
        sending.join().unwrap().unwrap();
    });
}

/// Stalls its worker in the middle of the message, until the other end of the channel is dropped.
struct Stalling {
    message: Vec<u8>,
    stall: Option<std::sync::mpsc::Receiver<()>>,
}

impl Pack for Stalling {
    fn packed_len(&self) -> usize {
        self.message.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<(), CallbackError> {
        if let Some(stall) = self.stall.take_if(|_| offset > LARGE / 2) {
            _ = stall.recv();
        }
        out.copy_from_slice(&self.message[offset..][..out.len()]);
        Ok(())
    }
}

#[test]
fn an_interrupted_message_can_be_whole_before_its_next_receive() {
    let two = &mut Two::over("tcp");
    let message = numbered(LARGE);
    let send = two.interrupt(&message);
    two.sent(send).result().unwrap();
    two.settle();
    let mut short = [0; 300];
    assert_eq!(two.receiver.recv(TAG, &mut short).unwrap_err().kind(), ErrorKind::Truncated { length: LARGE });
    assert_eq!(short, message[..300]);
    two.check_nothing_is_left();
}

#[test]
fn an_interrupted_message_ends_as_any_other_does() {
    let two = &mut Two::over("tcp");
    let message = numbered(LARGE);

    let send = two.interrupt(&message);
    let claim = two.receiver.claim(TAG).unwrap().unwrap();
    two.receiver.discard(claim);
    two.sent(send).result().unwrap();
    two.check_nothing_is_left();

    for is_followed in [false, true] {
        let send = two.interrupt(&message);
        let receive = is_followed.then(|| two.receiver.recv_owned(TAG, Vec::with_capacity(LARGE), 0));
        assert!(two.sender.withdraw(send));
        two.settle();
        two.settle();
        let receive = receive.unwrap_or_else(|| two.receiver.recv_owned(TAG, Vec::with_capacity(LARGE), 0));
        assert_eq!(two.received(receive).result().unwrap_err().kind(), ErrorKind::Cancelled);
        two.check_nothing_is_left();
    }

    two.interrupt(&message);
    two.receiver.endpoint(two.from).unwrap().forget();
    assert_eq!(two.receiver.probe(TAG).unwrap(), None);
}

#[test]
fn a_claimed_message_whose_receive_times_out_goes_to_a_waiting_receive() {
    let two = &mut Two::over("tcp");
    let message = numbered(LARGE);
    two.sender.send_owned(two.to, TAG, message.clone(), 0);
    two.settle();
    let claim = two.receiver.claim(TAG).unwrap().unwrap();
    let waiting = two.receiver.recv_owned(TAG, Vec::with_capacity(LARGE), 0);
    within_short(&mut two.receiver, |worker| worker.recv(claim, &mut vec![0; LARGE]));
    assert!(two.received(waiting).into_vec().unwrap() == message);
    two.check_nothing_is_left();
}

#[test]
fn a_send_that_times_out_leaves_no_message_and_an_open_connection() {
    for transport in TRANSPORTS {
        let two = &mut Two::over(transport);
        let long = within_short(&mut two.sender, |worker| worker.send(two.to, TAG, &vec![1; LARGE]));
        let synchronous = SendOptions::tagged(TAG).synchronous();
        let short = within_short(&mut two.sender, |worker| worker.send(two.to, synchronous, b"first"));
        assert!(long.is_outcome_unknown() && short.is_outcome_unknown());
        two.sender.send_owned(two.to, TAG, b"second".to_vec(), 0);
        two.settle();
        two.check_next_is(b"second");
    }
}

#[test]
fn withdrawing_a_send_leaves_those_around_it() {
    for transport in TRANSPORTS {
        let two = &mut Two::over(transport);
        let sends = [0, 1, 2].map(|byte| two.sender.send_owned(two.to, TAG, vec![byte; LARGE], 0));
        two.settle();
        assert!(two.sender.withdraw(sends[1]) && !two.sender.withdraw(sends[1]));
        let completion = two.sender.wait_timeout(sends[1], Duration::ZERO).unwrap().unwrap();
        assert_eq!(completion.result().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(completion.into_vec().unwrap().len(), LARGE);
        two.settle();
        let first = two.receiver.recv_owned(TAG, Vec::with_capacity(LARGE), 0);
        assert!(!two.receiver.withdraw(first));
        assert!(two.received(first).into_vec().unwrap() == vec![0; LARGE]);
        two.check_next_is(&vec![2; LARGE]);
    }
}

#[test]
fn a_receive_that_has_taken_a_withdrawn_message_is_cancelled() {
    for transport in TRANSPORTS {
        let two = &mut Two::over(transport);
        let send = two.sender.send_owned(two.to, TAG, vec![1; LARGE], 0);
        two.settle();
        let claim = two.receiver.claim(TAG).unwrap().unwrap();
        assert!(two.sender.withdraw(send));
        // Its place in the table of requests is used again.
        drop(two.sent(send));
        two.sender.send_owned(two.to, TAG, vec![2; LARGE], 0);
        let receive = two.receiver.recv_owned(claim, Vec::with_capacity(LARGE), 0);
        assert_eq!(two.received(receive).result().unwrap_err().kind(), ErrorKind::Cancelled);
        two.check_next_is(&vec![2; LARGE]);
    }
}

#[test]
fn a_send_can_be_withdrawn_in_the_middle_of_its_bytes() {
    let two = &mut Two::over("tcp");
    let send = two.sender.send_owned(two.to, TAG, vec![1; 32 * LARGE], 0);
    two.settle();
    let receive = two.receiver.recv_owned(TAG, Vec::with_capacity(32 * LARGE), 0);
    two.sender.wait_for_activity(None);
    assert!(two.sender.withdraw(send));
    drop(two.sent(send));
    assert_eq!(two.received(receive).result().unwrap_err().kind(), ErrorKind::Cancelled);
    two.check_nothing_is_left();
}

#[test]
fn a_long_reply_survives_the_abort_of_its_receive() {
    let two = &mut Two::over("tcp");
    two.sender.set_handler(HandlerId(1), |mut message| message.reply(TAG, vec![1; 32 * LARGE]).unwrap());
    two.receiver.send(two.from, SendOptions::active(HandlerId(1), b""), &[]).unwrap();
    while two.receiver.probe(TAG).unwrap().is_none() {
        two.sender.progress();
    }
    let mut buffer = vec![0; 32 * LARGE];
    let aborted: Result<()> = two.receiver.scope(|scope| {
        scope.recv(TAG, &mut buffer)?;
        // The socket fills, and the lane is left with a part of the reply's own buffer.
        while two.sender.wait_for_activity(Some(10 * SHORT)) {}
        Err(weftline::Error::new(ErrorKind::Cancelled, "on purpose"))
    });
    aborted.unwrap_err();
    two.check_nothing_is_left();
}

#[test]
fn one_sided_calls_time_out_and_later_ones_work() {
    let two = &mut Two::over("tcp");
    let memory = two.receiver.context().register(vec![0; 64], Access::ALL).unwrap();
    let (key, to) = (two.sender.context().unpack_key(&memory.pack_key()).unwrap(), two.to);
    assert!(within_short(&mut two.sender, |worker| worker.put(to, key.at(8), b"put")).is_outcome_unknown());
    assert!(!within_short(&mut two.sender, |worker| worker.get(to, key.at(8), &mut [0; 3])).is_outcome_unknown());
    within_short(&mut two.sender, |worker| worker.fetch_atomic(to, key.at(0), Atomic::add(1u64)));

    let added = two.sender.post_atomic(to, key.at(0), Atomic::add(2u64), 0);
    within_short(&mut two.sender, Worker::flush);
    within_short(&mut two.sender, |worker| worker.endpoint(to)?.flush());
    within_short(&mut two.sender, |worker| worker.wait(added));
    two.sender.with_timeout(SHORT, Worker::fence);
    let completion = two.sent(added);
    assert_eq!(completion.old_value::<u64>().unwrap(), 1);
    assert_eq!(completion.old_value::<u32>().unwrap_err().kind(), ErrorKind::Argument);
    two.check_nothing_is_left();
}

#[test]
fn connecting_and_closing_time_out() {
    for transport in TRANSPORTS {
        let (mut worker, mut busy) = (worker_over(transport), worker_over(transport));
        let address = busy.listen("127.0.0.1:0".parse().unwrap(), b"key").unwrap();
        within_short(&mut worker, |worker| worker.call(address, b"key", Duration::MAX));
        let peer = worker.add_peer(busy.address());
        within_short(&mut worker, |worker| worker.endpoint(peer)?.connect());
        assert!(!within_short(&mut worker, |worker| worker.send(peer, TAG, b"never left")).is_outcome_unknown());
        assert!(matches!(worker.endpoint(peer).unwrap().state(), EndpointState::Connecting));
        worker.endpoint(peer).unwrap().abort();

        let two = &mut Two::over(transport);
        two.sender.send_owned(two.to, TAG, vec![0; LARGE], 0);
        let error = within_short(&mut two.sender, |worker| worker.endpoint(two.to)?.close());
        assert!(error.to_string().contains("at the deadline"), "{error}");
    }
}

#[test]
fn the_earlier_deadline_holds_and_a_panic_removes_it() {
    let (mut worker, hour) = (worker_over("tcp"), Duration::from_secs(3600));
    worker.with_timeout(hour, |worker| {
        assert!(worker.with_timeout(Duration::MAX, |worker| worker.time_left()).unwrap() <= hour);
        assert_eq!(worker.with_timeout(Duration::ZERO, |worker| worker.time_left()), Some(Duration::ZERO));
        assert!(worker.time_left().unwrap() > hour / 2);
    });
    let panicking = std::panic::AssertUnwindSafe(|| worker.with_timeout(hour, |_| panic!("on purpose")));
    assert!(std::panic::catch_unwind(panicking).is_err());
    assert_eq!(worker.time_left(), None);
}

#[test]
fn a_detached_send_arrives_and_leaves_no_completion() {
    let two = &mut Two::over("tcp");
    let buffer: std::sync::Arc<[u8]> = numbered(LARGE).into();
    let sends = [0, 1].map(|_| two.sender.send_owned(two.to, TAG, buffer.clone(), 0));
    assert!(two.sender.withdraw(sends[1]) && two.sender.detach(sends[1]) && two.sender.detach(sends[0]));
    let receive = two.receiver.recv_owned(Tag(8), Vec::new(), 0);
    assert!(!two.receiver.detach(receive));
    two.settle();
    two.check_next_is(&buffer);
    assert_eq!((two.sender.completions().count(), std::sync::Arc::strong_count(&buffer)), (0, 1));
}
