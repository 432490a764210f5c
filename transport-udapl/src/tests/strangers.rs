//! Callers that are not what they should be, and ports that are taken.

use std::net::{SocketAddrV4, TcpListener};
use std::sync::Arc;

use weftline::{Address, ErrorKind, PeerEvent, Tag, Worker};
use weftline_core::settings::Settings;
use weftline_core::{Hint, Secret};

use super::{PATIENCE, builder, deliver, finish, on_each_provider, until, worker};
use crate::dat::{Adapter, Buffer, Dto, Library};
use crate::endpoints::{self, Change, Ending, EndpointTable, Id, Owner};
use crate::handshake::{Form, Proofs, Reason};
use crate::memory::Registrar;
use crate::wire::{self, Kind, MESSAGE};
use crate::{WIRE_ID, settings};

pub fn service(worker: &Worker) -> SocketAddrV4 {
    wire::read_hint(worker.address().hints(WIRE_ID).next().unwrap()).unwrap()
}

/// A caller that says whatever a test tells it to.
pub struct Stranger {
    pub endpoints: EndpointTable,
    buffer: Buffer,
    pub registrar: Arc<Registrar>,
}

impl Stranger {
    pub fn new(provider: &str) -> Self {
        let library = Library::load("libdat2.so.2").unwrap();
        let entry = library.registry().unwrap().into_iter().find(|entry| entry.name == format!("{provider}1")).unwrap();
        let adapter = Adapter::open(library, &entry, &|_| true).unwrap();
        let registrar = Arc::new(Registrar::new(adapter).unwrap());
        let endpoints =
            EndpointTable::new(&registrar, &Settings::default().get(&settings::PORTS).unwrap(), PATIENCE).unwrap();
        Self { endpoints, buffer: Buffer::new(&registrar.zone, 2 * MESSAGE, 0).unwrap(), registrar }
    }

    fn next_change(&mut self, called: &mut Worker) -> Change {
        until(|| {
            called.progress();
            self.endpoints.gather();
            self.endpoints.next_change().map(|(_, change)| change)
        })
    }

    fn dial(&mut self, called: &mut Worker, data: &[u8]) -> (Id, Change) {
        let endpoint = self.endpoints.dial(Owner::Link(0), (4, 4), service(called), data).unwrap();
        (endpoint, self.next_change(called))
    }

    /// Dials as the worker at `claimed`, and gives the session's key.
    fn get_in(&mut self, called: &mut Worker, claimed: &Address) -> (Id, Proofs) {
        let proofs = Proofs::of(called.address());
        let hello = proofs.hello(Form::Hello, claimed.id().bits(), 1);
        let (endpoint, Change::Established(welcome)) = self.dial(called, &hello.bytes) else {
            panic!("it is not let in")
        };
        let receive = Dto::Receive(self.buffer.lmr.part(MESSAGE, MESSAGE));
        // SAFETY: nothing looks at that half of the buffer, which outlives the endpoint table.
        (0..4).for_each(|_| unsafe { self.endpoints.post(endpoint, endpoints::Tag::Receive, receive) }.unwrap());
        (endpoint, proofs.welcomed(&hello, &welcome).unwrap())
    }

    fn send(&mut self, endpoint: Id, message: &[u8]) {
        // SAFETY: each send has finished before the next is written, and the buffer outlives the endpoint table.
        unsafe {
            self.buffer.region(0, message.len()).bytes_mut().copy_from_slice(message);
            self.endpoints
                .post(endpoint, endpoints::Tag::Send, Dto::Send(self.buffer.lmr.part(0, message.len())))
                .unwrap();
        }
        until(|| self.endpoints.settle().then_some(()));
    }

    fn say(&mut self, endpoint: Id, kind: Kind, body: &[u8]) {
        self.send(endpoint, &[&[kind as u8, 0], body].concat());
    }
}

/// An address with no hint, so that the called worker does not dial back.
fn somebody() -> Address {
    Address::new(Secret::generate().unwrap(), &[])
}

#[test]
fn unknown_private_data_is_rejected_and_harms_nobody() {
    on_each_provider(|provider| {
        let (mut called, mut friend, mut stranger) =
            (worker(provider, 0, &[]), worker(provider, 1, &[]), Stranger::new(provider));
        let right = Proofs::of(called.address());
        let hello = right.hello(Form::Hello, 1, 1).bytes;
        let changed = |at: usize| [&hello[..at], &[hello[at] + 1], &hello[at + 1..]].concat();
        let (of_another, sessionless) =
            (Proofs::of(&somebody()).hello(Form::Hello, 1, 1), right.hello(Form::RmaHello, 1, 1));
        for data in [
            vec![],
            vec![b'x'; 56],
            hello[..20].to_vec(),
            changed(3),
            changed(4),
            changed(6),
            of_another.bytes,
            sessionless.bytes,
        ] {
            let (_, change) = stranger.dial(&mut called, &data);
            let rejected = |reason: &Vec<u8>| reason.starts_with(&Reason::Unknown.to_bytes());
            assert!(
                matches!(&change, Change::Ended(Ending::Rejected(reason)) if rejected(reason)),
                "{data:?}: {change:?}"
            );
        }
        assert!(called.next_event().is_none());
        deliver(&mut friend, &mut called, 100);
    });
}

#[test]
fn a_caller_that_only_claims_a_name_gets_no_lane() {
    on_each_provider(|provider| {
        let (mut called, mut victim, mut stranger) =
            (worker(provider, 0, &[]), worker(provider, 1, &[]), Stranger::new(provider));
        for skips_introduction in [false, true] {
            let (endpoint, session) = stranger.get_in(&mut called, victim.address());
            match skips_introduction {
                false => stranger.say(endpoint, Kind::Introduction, &session.seal(&somebody())),
                true => stranger.say(endpoint, Kind::Ready, &stranger.registrar.flush_key().to_bytes()),
            }
            assert!(matches!(stranger.next_change(&mut called), Change::Ended(_)));
        }
        assert!(called.next_event().is_none());
        deliver(&mut victim, &mut called, 100);
    });
}

#[test]
fn a_malformed_message_fails_its_sender_alone() {
    let frames = Kind::Frames as u8;
    let cases: [(&[u8], &str); 6] = [
        (&[frames], "a message with no head"),
        (&[9, 0], "a message of kind 9"),
        (&[frames, 200], "more credits than it had taken"),
        (&[frames, 0, 9, 0, 1], "a frame that is longer than its message"),
        (&[Kind::Credit as u8, 0, 0], "kind 2 out of turn"),
        (&[Kind::Introduction as u8, 0], "kind 3 out of turn"),
    ];
    on_each_provider(|provider| {
        let (mut called, mut friend, mut stranger) =
            (worker(provider, 0, &[]), worker(provider, 1, &[]), Stranger::new(provider));
        deliver(&mut friend, &mut called, 100);
        for (message, expected) in cases {
            let own = somebody();
            let (endpoint, session) = stranger.get_in(&mut called, &own);
            stranger.say(endpoint, Kind::Introduction, &session.seal(&own));
            stranger.say(endpoint, Kind::Ready, &stranger.registrar.flush_key().to_bytes());
            let peer = called.add_peer(&own);
            until(|| {
                called.progress();
                called.next_event().filter(|event| matches!(event, PeerEvent::Arrived(arrived) if *arrived == peer))
            });
            stranger.send(endpoint, message);
            assert!(matches!(stranger.next_change(&mut called), Change::Ended(_)));
            let Some(PeerEvent::Failed(failed, error)) = called.next_event() else {
                panic!("{expected} is let through")
            };
            assert!(
                failed == peer && error.kind() == ErrorKind::Protocol && error.to_string().contains(expected),
                "{error}"
            );
        }
        deliver(&mut called, &mut friend, 100);
    });
}

#[test]
fn an_address_that_leads_elsewhere_is_unreachable_with_the_reason() {
    on_each_provider(|provider| {
        let (mut caller, mut other) = (worker(provider, 0, &[]), worker(provider, 1, &[]));
        let vacant = SocketAddrV4::new(*service(&other).ip(), service(&other).port() | 1);
        let cases = [
            (wire::write_hint(service(&other)), "what listens there is not this peer"),
            (wire::write_hint(vacant), "the call was refused (DAT_CONNECTION_EVENT_NON_PEER_REJECTED)"),
            (vec![7; 7], "hint has version 7"),
        ];
        for (bytes, expected) in cases {
            let peer =
                caller.add_peer(&Address::new(Secret::generate().unwrap(), &[Hint { transport: WIRE_ID, bytes }]));
            let request = caller.send_owned(peer, Tag(1), vec![0], 0);
            let error = finish(&mut caller, request, &mut other).result().unwrap_err();
            assert!(error.kind() == ErrorKind::Unreachable && error.to_string().contains(expected), "{error}");
        }
        deliver(&mut caller, &mut other, 100);
    });
}

#[test]
fn a_service_port_in_use_leads_to_another() {
    on_each_provider(|provider| {
        // Another context's workers hold all ports but one, which a start at random would rarely hit.
        let on =
            |ports: &str| builder(&format!("{provider}0")).set("WEFTLINE_UDAPL_PORTS", ports).build().unwrap().worker();
        let mut holders: Vec<_> = (10002..10016).step_by(2).map(|port| on(&port.to_string()).unwrap()).collect();
        let foreign = (provider == "scm").then(|| TcpListener::bind((*service(&holders[0]).ip(), 11000)).unwrap());
        let range = if foreign.is_some() { "10000-10016" } else { "10002-10016" };
        let mut last = on(range).unwrap();
        assert_eq!(service(&last).port(), 10016);
        deliver(&mut holders[0], &mut last, 100);
        let error = on(range).unwrap_err().to_string();
        assert!(error.contains(&format!("WEFTLINE_UDAPL_PORTS={range} allows is in use")), "{error}");
    });
}
