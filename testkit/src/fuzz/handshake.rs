//! The handshake, against a peer who says anything, and may or may not prove it with the secret.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use weftline::Address;
use weftline_core::handshake::{Handshake, Stage, WIRE_VERSION};
use weftline_core::{Seal, Secret, checksum};

use super::Input;

pub fn handshake(bytes: &[u8]) -> bool {
    let (mut input, own) = (Input::new(bytes), Address::new(Secret::from_key(b"fuzz"), &[]));
    let (calling, knows_secret): (bool, bool) = input.any();
    let secret = if knows_secret { own.secret() } else { Secret::from_key(b"another") };
    let (key, mut nonces) = (Seal::<32>::new(secret, "weftline 1 handshake"), [0; 32]);
    let mut nonce = *b"twelve byteswfv?";
    nonce[15] = WIRE_VERSION;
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
            Stage::AwaitingHello => {
                nonces[..16].copy_from_slice(&nonce);
                key.within(&nonces).sign(b"hello", &[&b"weftlin\x01"[..], &nonce].concat())
            }
            Stage::AwaitingWelcome => {
                nonces[..16].copy_from_slice(&heard[8..24]);
                nonces[16..].copy_from_slice(&nonce);
                let (len, sealed) = (address.len() as u16, key.within(&nonces).encipher(b"welcome", address));
                key.within(&nonces)
                    .sign(b"welcome", &[&len.to_le_bytes()[..], &(!len).to_le_bytes(), &nonce, &sealed].concat())
            }
            Stage::AwaitingIntroduction => {
                nonces[16..].copy_from_slice(&heard[4..20]);
                let sealed = key
                    .within(&nonces)
                    .encipher(b"introduction", &[&[7; 8][..input.one_of(&[8, 0])], address].concat());
                key.within(&nonces).sign(b"introduction", &[&(sealed.len() as u16).to_le_bytes()[..], &sealed].concat())
            }
            Stage::AwaitingVerdict => key.within(&nonces).sign(b"verdict", &input.any::<[u8; 9]>()),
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
