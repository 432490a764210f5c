//! A key-value service on active messages, for clients that come and go.
//!
//!     cargo run --example key_value -- serve 127.0.0.1:7070 &
//!     cargo run --example key_value -- set 127.0.0.1:7070 readme < README.md
//!     cargo run --example key_value -- get 127.0.0.1:7070 readme
//!
//! The server admits only clients that have its key file, `~/.weftline/key`.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use weftline::{HandlerId, Pattern, PeerEvent, SendOptions, Tag, Worker};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The header of either is the key.
const SET: HandlerId = HandlerId(1);
const GET: HandlerId = HandlerId(2);
/// The tags of the answers.
const FINE: Tag = Tag(0);
const REFUSED: Tag = Tag(1);
const LONGEST_VALUE: usize = 1 << 30;

fn serve(mut worker: Worker) -> Result<()> {
    let store = Arc::new(Mutex::new(HashMap::<Vec<u8>, Arc<[u8]>>::new()));
    let readable = store.clone();
    // A reply fails only when its client has gone, which the events report.
    worker.set_handler(GET, move |mut message| {
        let value = readable.lock().expect("no holder panics").get(message.header()).cloned();
        _ = message.reply(if value.is_some() { FINE } else { REFUSED }, value.unwrap_or_default());
    });
    let (begun, sets) = mpsc::channel();
    let mut numbers = 1..;
    worker.set_handler(SET, move |mut message| {
        if let Some(number) = numbers.next().filter(|_| message.payload_len() <= LONGEST_VALUE) {
            _ = begun.send((number, message.header().to_vec()));
            let room = Vec::with_capacity(message.payload_len());
            message.receive_into(room, number);
        } else {
            _ = message.reply(REFUSED, Vec::new());
        }
    });
    let mut keys = HashMap::new();
    loop {
        worker.wait_for_activity(None);
        keys.extend(sets.try_iter());
        while let Some(completion) = worker.next_completion() {
            if let (Some(key), Ok(status), Some(value)) =
                (keys.remove(&completion.context()), completion.result(), completion.into_vec())
            {
                store.lock().expect("no holder panics").insert(key, value.into());
                worker.send_owned(status.peer, FINE, Vec::new(), 0);
            }
        }
        while let Some(event) = worker.next_event() {
            if let PeerEvent::Failed(_, error) = &event {
                eprintln!("{error}");
            }
            if let PeerEvent::Closed(client) | PeerEvent::Failed(client, _) = event {
                worker.endpoint(client)?.forget();
            }
        }
    }
}

fn main() -> Result<()> {
    let secret = weftline::user_key()?;
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (mut worker, mut value) = (weftline::context()?.worker()?, Vec::new());
    let (handler, address, key) = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => {
            println!("{}", worker.listen(address.parse()?, &secret)?);
            return serve(worker);
        }
        ["set", address, key] => (std::io::stdin().read_to_end(&mut value).map(|_| SET)?, address, key),
        ["get", address, key] => (GET, address, key),
        _ => return Err("usage: key_value serve ADDRESS | set ADDRESS KEY < VALUE | get ADDRESS KEY".into()),
    };
    let server = worker.call(address.parse()?, &secret, Duration::from_secs(10))?;
    worker.send(server, SendOptions::active(handler, key.as_bytes()), &value)?;
    let answer = loop {
        match worker.claim(Pattern::any_tag().source(server))? {
            Some(answer) => break answer,
            None => _ = worker.wait_for_activity(None),
        }
    };
    value.resize(answer.status().len, 0);
    if worker.recv(answer, &mut value)?.tag == REFUSED {
        return Err(format!("{key}: no such key, or too long a value").into());
    }
    Ok(std::io::stdout().write_all(&value)?)
}
