//! Stored forms and text: addresses, keys, interface filters and a launcher's replies.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;

use weftline::{Access, Address, Context, ErrorKind, Result};
use weftline_core::memory::Mapping;
use weftline_core::settings::Settings;
use weftline_core::transport::{Domain, Transport};
use weftline_core::{Hint, Secret, checksum};

use super::Input;
use super::frames::Mock;

fn summed(body: &[u8]) -> Vec<u8> {
    [body, &checksum(body)].concat()
}

fn unless_refused<T>(outcome: Result<T>, kinds: &[ErrorKind]) -> Option<T> {
    outcome.inspect_err(|error| assert!(kinds.contains(&error.kind()), "{error:?}")).ok()
}

/// Whole addresses, their text and their names, and then what TCP makes of the hints.
pub fn address(bytes: &[u8]) -> bool {
    let mut name = [&[0x81], bytes].concat();
    name.resize(Address::NAME_LEN - 2, 0);
    let mut input = Input::new(bytes);
    let hint = |at| {
        let (len, mut bytes) = (if at == 0 { 7 } else { input.one_of(&[7, 7, 7, 19, 19, 8]) }, vec![0; 19]);
        bytes.fill_with(|| input.any());
        Hint { transport: 2, bytes: bytes[..len].into() }
    };
    let hints: Vec<_> = (0..bytes.len() / 20).map(hint).collect();
    let outcomes = [
        Address::from_bytes(bytes),
        String::from_utf8_lossy(bytes).parse(),
        Address::from_bytes(&summed(&[&[1], bytes].concat())),
        Address::from_name(summed(&name).first_chunk().unwrap()),
        Ok(Address::new(Secret::from_key(b"fuzz"), &hints)),
    ];
    let mut paths = 0;
    for address in outcomes.into_iter().filter_map(|outcome| unless_refused(outcome, &[ErrorKind::Address])) {
        assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
        assert_eq!(Address::from_name(&address.to_name()).unwrap().id(), address.id());
        paths += weftline_transport_tcp::fuzzing::plan("", "", &address).unwrap();
    }
    paths > 0
}

/// Packed and exported keys, and the part that maps shared memory.
pub fn key(bytes: &[u8]) -> bool {
    static CONTEXT: LazyLock<Context> = LazyLock::new(|| Mock::default().context());
    static SHM: LazyLock<Box<dyn Domain>> =
        LazyLock::new(|| weftline_transport_shm::Shm.open(&Settings::default()).unwrap());
    static WINDOW: LazyLock<Box<dyn Mapping>> =
        LazyLock::new(|| SHM.memory().unwrap().as_shared().unwrap().allocate(64, Access::READ).unwrap());
    let mut input = Input::new(bytes);
    let mut built = vec![1, input.below(17) as u8, input.any(), input.below(3) as u8];
    built.extend(input.any::<[u8; 16]>());
    for _ in 0..built[3] {
        let part = input.bytes(20);
        built.extend([Mock::WIRE_ID, input.any(), part.len() as u8].iter().chain(part));
    }
    let mut accepted = false;
    for key in [bytes.into(), summed(bytes), summed(&built)] {
        accepted |= unless_refused(CONTEXT.unpack_key(&key), &[ErrorKind::Key]).is_some();
        if let Some(imported) = unless_refused(CONTEXT.import(&key), &[ErrorKind::Key, ErrorKind::Unavailable]) {
            assert_eq!(CONTEXT.unpack_key(&imported.pack_key()).unwrap().size(), imported.size());
        }
    }
    // Its first word is left alone, so that it names this process and no other.
    let mut part = WINDOW.key().to_vec();
    part[8..].iter_mut().zip(input.bytes(17)).for_each(|(byte, flip)| *byte ^= flip);
    part.extend(input.bytes(2));
    let (other, access) = (input.any(), input.one_of(&[Access::READ, Access::ALL]));
    let len = input.one_of(&[64, other]);
    if SHM.memory().unwrap().as_shared().unwrap().attach(&part, len, access).is_ok() {
        assert_eq!((&part[..], len, access), (WINDOW.key(), 64, Access::READ));
    }
    accepted
}

/// The include and the exclude list, on either side of the first line break.
pub fn filters(bytes: &[u8]) -> bool {
    let hint = |bytes: &[u8]| Hint { transport: 2, bytes: bytes.into() };
    let peer = Address::new(Secret::from_key(b"fuzz"), &[hint(&[1; 7]), hint(&[0, 0, 0, 10, 0, 0, 2])]);
    let text = String::from_utf8_lossy(bytes);
    let (include, exclude) = text.split_once('\n').unwrap_or(("", &text));
    let outcome = weftline_transport_tcp::fuzzing::plan(include, exclude, &peer);
    unless_refused(outcome, &[ErrorKind::Setting]).is_some_and(|paths| paths > 0)
}

/// A launcher that says these things, whatever it is asked. The first byte lets some of its first replies be right.
pub fn pmi(bytes: &[u8]) -> bool {
    let own = Address::new(Secret::from_key(b"fuzz"), &[]);
    let right = [
        "cmd=response_to_init rc=0\n",
        "cmd=maxes vallen_max=1024\n",
        "cmd=my_kvsname kvsname=job\n",
        "cmd=put_result\ncmd=barrier_out\n",
        &format!("cmd=get_result value={own}\n"),
    ];
    let Some((&count, said)) = bytes[..bytes.len().min(1024)].split_first() else { return false };
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(&[right[..usize::from(count) % 6].concat().as_bytes(), said].concat()).unwrap();
    theirs.shutdown(std::net::Shutdown::Write).unwrap();
    let outcome = weftline_bootstrap::trade_over_pmi(ours, &own);
    unless_refused(outcome, &[ErrorKind::Protocol, ErrorKind::Address]).is_some()
}
