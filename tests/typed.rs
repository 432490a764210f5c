//! Numbers and structs as buffers, in every form of operation, and the byte buffers whose type is inferred.

mod common;

use std::sync::Arc;

use weftline::zerocopy::{FromBytes, Immutable, IntoBytes};
use weftline::{Access, Atomic, Buffer, ErrorKind, Pattern, Posted, Result, Source, Status, Tag, Target};

use self::common::{LARGE, Pair, over_each_transport};

const TAG: Tag = Tag(7);

#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[zerocopy(crate = "weftline::zerocopy")]
#[repr(C)]
struct Particle {
    position: [f32; 2],
    id: u32,
}

fn particles(count: usize) -> Vec<Particle> {
    (0..count as u32).map(|id| Particle { position: [id as f32, -0.5], id }).collect()
}

/// Each way to receive at most `room` particles. It gives the result, and the particles that came.
type Receive = fn(&mut Pair, usize) -> (Result<Status>, Vec<Particle>);

fn borrowed(room: usize, receive: impl FnOnce(Target) -> Result<Status>) -> (Result<Status>, Vec<Particle>) {
    let mut elements = vec![Particle::default(); room];
    let result = receive(Target::typed(&mut elements));
    elements.truncate(result.as_ref().map_or(0, Status::count::<Particle>));
    (result, elements)
}

fn owned(pair: &mut Pair, buffer: Buffer) -> (Result<Status>, Vec<Particle>) {
    let request = pair.worker.recv_owned(TAG, buffer, 0);
    let completion = pair.worker.wait(request).unwrap();
    (completion.result(), completion.into_inner().unwrap())
}

const RECEIVES: [Receive; 7] = [
    |pair, room| borrowed(room, |target| pair.worker.recv(TAG, target)),
    |pair, room| borrowed(room, |target| pair.worker.recv(Pattern::tagged(TAG).source(pair.peer), target)),
    |pair, room| {
        borrowed(room, |target| pair.worker.scope(|scope| scope.recv(TAG, target).and_then(|it| scope.wait(it))))
    },
    |pair, room| {
        // SAFETY: the target is left alone until the completion is here.
        borrowed(room, |target| match unsafe { pair.worker.post_recv(TAG, target, 0) }? {
            Posted::Done(completion) => completion.result(),
            Posted::Pending(request) => pair.worker.wait(request)?.result(),
        })
    },
    |pair, room| owned(pair, Buffer::typed(Vec::<Particle>::with_capacity(room))),
    |pair, room| {
        let (result, mut elements) = owned(pair, Buffer::slice_mut(vec![Particle::default(); room + 1], 1..));
        assert_eq!(elements.remove(0), Particle::default());
        elements.truncate(result.as_ref().map_or(0, Status::count::<Particle>));
        (result, elements)
    },
    |pair, _| match pair.worker.recv_vec(TAG) {
        Ok((elements, status)) => (Ok(status), elements),
        Err(error) => (Err(error), Vec::new()),
    },
];

/// Runs `check` on each way to receive, with the message arriving before the receive is posted and after it.
fn with_each_receive(messages: &[Vec<u8>], check: impl Fn(&[u8], Result<Status>, Vec<Particle>)) {
    over_each_transport(|pair| {
        for (message, receive) in messages.iter().flat_map(|message| RECEIVES.map(|receive| (message, receive))) {
            for is_unexpected in [false, true] {
                let sending = pair.other.send(pair.back, TAG, message.clone());
                while is_unexpected && pair.worker.probe(TAG).unwrap().is_none() {
                    pair.worker.wait_for_activity(None);
                }
                let (result, elements) = receive(pair, message.len() / size_of::<Particle>() + 2);
                check(message, result, elements);
                sending.wait().result().unwrap();
            }
        }
    });
}

#[test]
fn structs_arrive_in_every_form_of_receive() {
    let messages = [0, 1, 300, LARGE / size_of::<Particle>()].map(|count| particles(count).as_bytes().to_vec());
    with_each_receive(&messages, |message, result, elements| {
        assert_eq!(result.unwrap().len, message.len());
        assert!(elements.as_bytes() == message);
    });
}

#[test]
fn a_partial_element_fails_every_form_of_receive() {
    with_each_receive(&[vec![1; 1], vec![1; 13], vec![1; 30_001], vec![1; LARGE + 1]], |message, result, _| {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PartialElement { length: message.len() });
        assert!(error.to_string().contains("12-byte elements"), "{error}");
    });
}

#[test]
fn a_partial_element_fails_a_scope_that_did_not_wait_for_it() {
    over_each_transport(|Pair { worker, other, back, .. }| {
        let mut room = [0.0f64; 4];
        let outcome = worker.scope(|scope| {
            scope.recv(TAG, Target::typed(&mut room))?;
            other.send(*back, TAG, vec![0; 12]).wait().result()
        });
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::PartialElement { length: 12 });
    });
}

#[test]
fn owned_buffers_come_back_as_they_were_given() {
    over_each_transport(|Pair { worker, peer, other, .. }| {
        let mut send = |buffer: Buffer, expected: &[u8]| {
            let request = worker.send_owned(*peer, TAG, buffer, 0);
            let completion = worker.wait(request).unwrap();
            let received = other.recv(TAG, Box::<[u8]>::from([0; 64])).wait();
            let len = received.result().unwrap().len;
            assert_eq!(&received.into_inner::<Box<[u8]>>().unwrap()[..len], expected);
            completion
        };
        let sent = particles(2);
        let address = sent.as_ptr();
        let back: Vec<Particle> = send(Buffer::typed(sent), particles(2).as_bytes()).into_inner().unwrap();
        assert_eq!((back.as_ptr(), back.len()), (address, 2));

        let shared: Arc<[u16]> = Arc::new([1, 2, 3, 4]);
        let completion = send(Buffer::slice(shared.clone(), 1..3), [2u16, 3].as_bytes());
        let buffer = completion.into_buffer().unwrap().into_inner::<Vec<u16>>().unwrap_err();
        assert!(Arc::ptr_eq(&buffer.into_inner().unwrap(), &shared));

        assert_eq!(send(Buffer::slice(String::from("hello"), 3..), b"lo").into_inner(), Some(String::from("hello")));
        assert_eq!(send(b"hi".to_vec().into(), b"hi").into_inner(), Some(b"hi".to_vec()));
    });
}

#[test]
fn a_bad_range_or_a_read_only_buffer_fails_and_comes_back() {
    let Pair { worker, peer, .. } = &mut Pair::over("tcp");
    let request = worker.send_owned(*peer, TAG, Buffer::slice(vec![1u32, 2], 1..3), 0);
    let completion = worker.wait(request).unwrap();
    assert_eq!(completion.result().unwrap_err().kind(), ErrorKind::OutOfBounds);
    assert_eq!(completion.into_inner(), Some(vec![1u32, 2]));

    let request = worker.recv_owned(TAG, Buffer::slice(vec![1u32, 2], ..), 0);
    assert_eq!(worker.wait(request).unwrap().result().unwrap_err().kind(), ErrorKind::Argument);
}

#[test]
fn a_dropped_typed_receive_leaves_its_whole_message_for_the_next() {
    over_each_transport(|Pair { worker, peer, other, .. }| {
        let dropped = other.recv(TAG, Buffer::typed(Vec::<u64>::with_capacity(4)));
        worker.send(*peer, weftline::SendOptions::tagged(TAG).synchronous(), b"not whole words").unwrap();
        drop(dropped);
        assert_eq!(other.recv(TAG, Vec::with_capacity(64)).wait().into_vec().unwrap(), b"not whole words");
    });
}

#[test]
fn a_get_fills_a_length_and_refuses_mere_capacity() {
    over_each_transport(|Pair { worker, peer, other, .. }| {
        let memory = other.with(|other| other.context().allocate(64, Access::READ | Access::WRITE)).unwrap();
        let key = worker.context().unpack_key(&memory.pack_key()).unwrap();
        worker.put(*peer, key.at(0), Source::typed(&[0.5f64, 1.5])).unwrap();
        let mut values = vec![0.0f64; 2];
        worker.get(*peer, key.at(0), Target::typed(&mut values)).unwrap();
        assert_eq!(values, [0.5, 1.5]);
        let request = worker.get_owned(*peer, key.at(8), Buffer::typed(vec![0.0f64]), 0);
        assert_eq!(worker.wait(request).unwrap().into_inner(), Some(vec![1.5f64]));

        values.clear();
        let mut bytes = Vec::with_capacity(8);
        let mut results = vec![
            worker.get(*peer, key.at(0), &mut bytes),
            worker.get(*peer, key.at(0), Target::typed(&mut values)),
            worker.scope(|scope| scope.get(*peer, key.at(0), &mut bytes).map(drop)),
        ];
        worker.get(*peer, key.at(0), &mut bytes[..]).unwrap();
        worker.get(*peer, key.at(0), &mut Vec::new()).unwrap();
        for buffer in [bytes.into(), Buffer::typed(values)] {
            let request = worker.get_owned(*peer, key.at(0), buffer, 0);
            results.push(worker.wait(request).unwrap().result().map(drop));
        }
        for error in results.into_iter().map(Result::unwrap_err) {
            assert!(error.kind() == ErrorKind::Argument && error.to_string().contains("capacity"), "{error}");
        }
    });
}

#[test]
fn memory_holds_elements_and_atomics_give_their_type() {
    over_each_transport(|Pair { worker, peer, other, .. }| {
        let (context, values) = (other.with(|other| other.context().clone()), vec![1u32, 2, 3]);
        let address = values.as_ptr();
        let memory = context.register_typed(values, Access::ALL).unwrap();
        let key = worker.context().unpack_key(&memory.pack_key()).unwrap();
        memory.write_typed(8, &[30u32]).unwrap();
        let old = worker.scope(|scope| {
            let pending = scope.fetch_atomic(*peer, key.at(8), Atomic::add(5u32))?;
            scope.wait_atomic(pending)
        });
        let mut last_two = [0u32; 2];
        memory.read_typed(4, &mut last_two).unwrap();
        assert_eq!((old.unwrap(), last_two), (30, [2, 35]));
        let values = memory.into_typed::<u64>().unwrap_err().into_typed::<u32>().unwrap();
        assert_eq!((values.as_ptr(), &values[..]), (address, &[1, 2, 35][..]));

        let mut memory = context.allocate(16, Access::NONE).unwrap();
        memory.typed_mut::<f64>().unwrap()[1] = 0.5;
        assert_eq!(memory.typed_mut::<Particle>().unwrap_err().kind(), ErrorKind::Misaligned);
        assert_eq!(memory.into_typed::<f64>().unwrap(), [0.0, 0.5]);
    });
}

#[test]
fn a_scope_waits_for_whichever_operation_finishes() {
    let Pair { worker, peer, other, back, .. } = &mut Pair::over("tcp");
    let (mut first, mut second, long) = ([0u16], [0u16], vec![0; LARGE]);
    let outcome = worker.scope(|scope| {
        assert_eq!(scope.wait_any(&mut Vec::new()).unwrap_err().kind(), ErrorKind::Argument);
        let mut list = vec![
            scope.send(*peer, TAG, &long)?,
            scope.recv(Tag(1), Target::typed(&mut first))?,
            scope.recv(Tag(2), Target::typed(&mut second))?,
        ];
        for tag in [2, 1] {
            other.send(*back, Tag(tag), Buffer::typed(vec![tag as u16])).wait().result()?;
            let (place, result) = scope.wait_any(&mut list)?;
            assert_eq!((place as u64, result?.tag), (tag, Tag(tag)));
        }
        assert!(scope.withdraw(&list[0]));
        scope.wait_any(&mut list)?.1
    });
    assert_eq!((outcome.unwrap_err().kind(), first, second), (ErrorKind::Cancelled, [1], [2]));
}

#[test]
fn a_receive_into_mere_capacity_says_why_it_is_truncated() {
    let Pair { worker, other, back, .. } = &mut Pair::over("tcp");
    let _sending = other.send(*back, TAG, vec![1; 5]);
    let error = worker.recv(TAG, &mut Vec::with_capacity(64)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Truncated { length: 5 });
    assert!(error.to_string().contains("a borrowed Vec offers its length"), "{error}");
}

#[test]
fn integer_literals_are_still_bytes() {
    let Pair { worker, .. } = &mut Pair::over("tcp");
    let me = worker.add_peer(&worker.address().clone());
    worker.send(me, TAG, &[]).unwrap();
    worker.send(me, TAG, &[1, 2, 3]).unwrap();
    worker.send_owned(me, TAG, vec![4; 2], 0);
    let mut room = [0; 64];
    assert_eq!(worker.recv(TAG, &mut []).unwrap().len, 0);
    assert_eq!(worker.recv(TAG, &mut [0; 64]).unwrap().len, 3);
    assert_eq!(worker.recv(TAG, &mut room[..]).unwrap().len, 2);
    assert_eq!(size_of_val(&room), 64);
}
