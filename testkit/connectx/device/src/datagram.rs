//! Unreliable datagrams: the sender succeeds whether or not anybody receives.

use crate::completion::{Kind, Syndrome};
use crate::describe::MTU;
use crate::fabric::{Fabric, Owner};
use crate::keys::LOCAL_READ;
use crate::memory::{self, Span};
use crate::receive::Message;
use crate::send::Halt;
use crate::transitions::State;
use crate::wqe::{self, Control, Destination, Global, Segments};

const TOP_BIT: u32 = 1 << 31;

/// The 40 bytes before each datagram in its receive buffer.
fn routing_header(source: Owner, route: Option<&Global>, length: u64) -> Vec<u8> {
    const NEXT_HEADER: u8 = 0x1b;
    /// The transport headers and the checksum.
    const OVERHEAD: u16 = 24;
    // Without a GRH these bytes are undefined, so they are made useless.
    let Some(route) = route else { return vec![0xa5; 40] };
    let first = 6 << 28 | u32::from(route.class) << 20 | route.flow.get() & 0xf_ffff;
    let length = (length as u16).next_multiple_of(4) + OVERHEAD;
    [&first.to_be_bytes()[..], &length.to_be_bytes(), &[NEXT_HEADER, route.hops], &source.gid(), &route.gid].concat()
}

impl Fabric {
    pub fn run_datagram(&mut self, id: u32, control: Control, mut segments: Segments) -> Result<(), Halt> {
        let (kind, immediate) = match control.head.opcode {
            wqe::SEND => (Kind::Send, 0),
            wqe::SEND_IMMEDIATE => (Kind::SendWithImmediate, control.immediate.get()),
            _ => return Err(Halt::Malformed),
        };
        let to: Destination = segments.take().ok_or(Halt::Malformed)?;
        let route = (to.qp.get() & TOP_BIT != 0).then(|| segments.take::<Global>().ok_or(Halt::Malformed));
        let route = route.transpose()?.filter(|route| route.flow.get() & 1 << 30 != 0);
        let mut data = self.local_spans(id, segments, LOCAL_READ)?;
        if memory::total(&data) > MTU {
            return Err(Halt::Failed(Syndrome::LocalLength));
        }

        let source = self.qps.owner(id);
        let header = routing_header(source, route.as_ref(), memory::total(&data));
        data.insert(0, Span::of(&header));
        let message = Message {
            kind,
            data: &data,
            length: memory::total(&data),
            immediate,
            solicited: control.solicited(),
            source_lid: self.lid(source),
            source_qp: id,
            service_level: to.rate_and_level,
            global: route.is_some(),
        };
        let qkey = if to.qkey.get() & TOP_BIT == 0 { to.qkey.get() } else { self.qps[id].attributes.qkey };
        let peer = to.qp.get() & 0xff_ffff;
        let listening = self.qps.get(peer).is_some_and(|(owner, qp)| {
            let addressed = to.lid == self.lid(owner) && route.as_ref().is_none_or(|route| route.gid == owner.gid());
            let ready = matches!(qp.state, State::ReadyToReceive | State::ReadyToSend) && owner.process.is_alive();
            addressed && ready && self.joins([id, peer]) && !qp.reliable && qp.attributes.qkey == qkey
        });
        if !listening || self.deliver(peer, &message).is_err() {
            self.counters().dropped_datagrams += 1;
        }
        Ok(())
    }
}
