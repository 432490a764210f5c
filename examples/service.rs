//! An async service on tokio, which sorts numbers for clients that come and go.
//!
//!     cargo build --features tokio --example service
//!     target/debug/examples/service serve 127.0.0.1:7070 &
//!     target/debug/examples/service ask 127.0.0.1:7070
//!
//! `ask` may be started first, since it waits for the server. It runs waves of clients, each with a worker of its own,
//! and checks every answer.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::task::JoinSet;
use weftline::{AsyncListener, Buffer, Caller, Context, ErrorKind, Pattern, PeerId, Result, SharedWorker, Tag};

const NUMBERS: Tag = Tag(1);
/// The most numbers that the server takes in one request.
const LONGEST_REQUEST: usize = 1 << 20;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (context, key) = (weftline::context()?, weftline::user_key()?);
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address] if role == "serve" => serve(&context, address.parse()?, &key).await?,
        [role, address] if role == "ask" => ask(&context, address.parse()?, &key).await?,
        _ => return Err("usage: service serve|ask ADDRESS:PORT".into()),
    }
    Ok(())
}

async fn serve(context: &Context, address: SocketAddr, key: &[u8]) -> Result<()> {
    let worker = context.worker()?.into_tokio()?;
    let mut listener = AsyncListener::bind(address, key)?;
    println!("{}", listener.socket_address());
    loop {
        let (worker, caller) = (worker.clone(), listener.next_caller().await);
        tokio::spawn(async move {
            match serve_client(&worker, caller).await {
                Err(error) if error.kind() != ErrorKind::Closed => eprintln!("a client has left badly: {error}"),
                _ => {}
            }
        });
    }
}

async fn serve_client(worker: &SharedWorker, caller: Caller) -> Result<()> {
    let client = worker.accept(caller).await?;
    let ending = sort_requests(worker, client).await;
    worker.forget(client);
    ending
}

/// Answers one client until it closes or fails, which fails the receive that names it.
async fn sort_requests(worker: &SharedWorker, client: PeerId) -> Result<()> {
    loop {
        let buffer = Buffer::growing(Vec::<u64>::new(), LONGEST_REQUEST);
        let request = worker.recv(Pattern::tagged(NUMBERS).source(client), buffer).await;
        request.result()?;
        let mut numbers: Vec<u64> = request.into_inner().expect("the buffer was such a vector");
        numbers.sort_unstable();
        worker.send(client, NUMBERS, Buffer::typed(numbers)).await.result()?;
    }
}

async fn ask(context: &Context, address: SocketAddr, key: &[u8]) -> Result<()> {
    for wave in 0..3 {
        let mut clients = JoinSet::new();
        for number in 8 * wave..8 * (wave + 1) {
            clients.spawn(run_client(context.worker()?.into_tokio()?, number, address, key.to_vec()));
        }
        clients.join_all().await.into_iter().collect::<Result<()>>()?;
    }
    println!("every answer was right");
    Ok(())
}

async fn run_client(worker: SharedWorker, number: u64, address: SocketAddr, key: Vec<u8>) -> Result<()> {
    let server = worker.call_when_up(address, &key, Duration::from_secs(60)).await?;
    for len in [0, 10, 100_000] {
        let sorted: Vec<u64> = (number..number + len).collect();
        let reversed = sorted.iter().rev().copied().collect::<Vec<_>>();
        worker.send(server, NUMBERS, Buffer::typed(reversed)).await.result()?;
        let (answer, _) = worker.recv_vec::<u64>(Pattern::tagged(NUMBERS).source(server)).await?;
        assert!(answer == sorted, "client {number} got a wrong answer to {len} numbers");
    }
    if number % 8 == 7 {
        // This client drops its connection without a goodbye, and the server goes on serving the others.
        worker.forget(server);
        return Ok(());
    }
    worker.close(server).await
}
