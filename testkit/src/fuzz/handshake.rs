//! The handshake, against a peer who says anything, and may or may not prove it with the secret.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use weftline::Address;
use weftline_core::handshake::{Handshake, Stage};
use weftline_core::{Secret, checksum};

use super::Input;

/// What both sides' proofs and pads derive from.
struct Keys {
    key: [u8; 32],
    nonces: [u8; 32],
}

impl Keys {
    fn hasher(&self, label: &str) -> blake3::Hasher {
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(&self.nonces).update(&[label.len() as u8]).update(label.as_bytes());
        hasher
    }

    fn proven(&self, label: &str, body: &[u8]) -> Vec<u8> {
        [body, self.hasher(label).update(body).finalize().as_bytes()].concat()
    }

    fn sealed(&self, label: &str, plain: &[u8]) -> Vec<u8> {
        let mut pad = vec![0; plain.len()];
        self.hasher(label).finalize_xof().fill(&mut pad);
        pad.iter().zip(plain).map(|(pad, byte)| pad ^ byte).collect()
    }
}

pub fn handshake(bytes: &[u8]) -> bool {
    let (mut input, own) = (Input::new(bytes), Address::new(Secret::from_key(b"fuzz"), &[]));
    let (calling, knows_secret): (bool, bool) = input.any();
    let secret = if knows_secret { own.secret() } else { Secret::from_key(b"another") };
    let mut keys = Keys { key: secret.derive("weftline 1 handshake"), nonces: [0; 32] };
    let mut victim = if calling { Handshake::call(&own).unwrap() } else { Handshake::answer(&own) };
    let (socket, mut peer) = UnixStream::pair().unwrap();
    peer.set_nonblocking(true).unwrap();
    let (mut heard, mut outcome) = (Vec::new(), victim.advance(socket.as_fd()));
    while let Ok(stage) = outcome {
        let _ = peer.read_to_end(&mut heard);
        assert!(
            knows_secret || matches!((stage, heard.len()), (Stage::AwaitingHello, 0) | (Stage::AwaitingWelcome, _))
        );
        let junk = input.bytes(200);
        let hinted = [&own.as_bytes()[..17], junk].concat();
        let summed = [&hinted[..], &checksum(&hinted)].concat();
        let address = input.one_of(&[own.as_bytes(), &summed, junk]);
        let mut message = match stage {
            Stage::Accepted | Stage::Declined => return true,
            _ if !input.is_left() => return false,
            Stage::Proven => {
                victim.proceed(&own, 0);
                Vec::new()
            }
            Stage::AwaitingHello => keys.proven("hello", &[&b"weftlin\x01"[..], &[0; 16]].concat()),
            Stage::AwaitingWelcome => {
                keys.nonces[..16].copy_from_slice(&heard[8..24]);
                let (len, sealed) = (address.len() as u16, keys.sealed("welcome pad", address));
                keys.proven("welcome", &[&len.to_le_bytes()[..], &(!len).to_le_bytes(), &[0; 16], &sealed].concat())
            }
            Stage::AwaitingIntroduction => {
                keys.nonces[16..].copy_from_slice(&heard[4..20]);
                let sealed = keys.sealed("introduction pad", &[&[7; 8][..input.one_of(&[8, 0])], address].concat());
                keys.proven("introduction", &[&(sealed.len() as u16).to_le_bytes()[..], &sealed].concat())
            }
            Stage::AwaitingVerdict => keys.proven("verdict", &input.any::<[u8; 9]>()),
        };
        match input.below(8) {
            5 => message = junk.into(),
            6 => message.iter_mut().zip(junk).for_each(|(byte, flip)| *byte ^= flip),
            7 => message.truncate(junk.len()),
            _ => {}
        }
        peer.write_all(&message).unwrap();
        outcome = victim.advance(socket.as_fd());
    }
    assert!(knows_secret || calling || peer.read(&mut [0]).is_err(), "a stranger was answered");
    false
}
