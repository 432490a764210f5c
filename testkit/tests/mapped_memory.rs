//! Memory that peers map: callbacks never see its bytes change, its key works only with its owner, and a loop of
//! calls on it makes progress.

#![forbid(unsafe_code)]

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use weftline::{
    Access, Address, Atomic, Buffer, CallbackError, Context, ErrorKind, Memory, Pack, PeerId, RemoteKey, Result,
    Source, Tag, Target, Unpack, Worker,
};

/// Far more calls than may pass between two that make progress, times the progress that a connection takes.
const MANY_CALLS: usize = 5_000_000;

fn open(transports: &str) -> Context {
    weftline::builder().set("WEFTLINE_TRANSPORTS", transports).set("WEFTLINE_TCP_IF_INCLUDE", "lo").build().unwrap()
}

/// A worker with a key to its own context's memory.
struct Owner {
    worker: Worker,
    me: PeerId,
    memory: Memory,
    key: RemoteKey,
}

impl Owner {
    fn new(len: usize) -> Self {
        let context = open("shm,tcp");
        let mut worker = context.worker().unwrap();
        let me = worker.add_peer(&worker.address().clone());
        let memory = context.allocate(len, Access::ALL).unwrap();
        let key = context.unpack_key(&memory.pack_key()).unwrap();
        assert!(key.local_pointer().is_some());
        Self { worker, me, memory, key }
    }
}

fn pattern(offset: usize, len: usize) -> Vec<u8> {
    (offset..offset + len).map(|at| (at % 251) as u8).collect()
}

/// Overwrites the memory under each piece that it is given, and then checks that the piece is as it was.
struct Meddler<'a> {
    memory: &'a Memory,
    seen: usize,
}

impl Meddler<'_> {
    fn meddle(&mut self, offset: usize, piece: *const [u8]) -> Result<(), CallbackError> {
        self.seen += piece.len();
        Ok(self.memory.write(offset, &vec![0xFF; piece.len()])?)
    }
}

impl Pack for Meddler<'_> {
    fn packed_len(&self) -> usize {
        self.memory.size()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<(), CallbackError> {
        out.copy_from_slice(&pattern(offset, out.len()));
        self.meddle(offset, out)?;
        assert!(std::hint::black_box(&*out) == pattern(offset, out.len()));
        Ok(())
    }
}

impl Unpack for Meddler<'_> {
    fn capacity(&self) -> usize {
        self.memory.size()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), CallbackError> {
        self.meddle(offset, bytes)?;
        assert!(std::hint::black_box(bytes) == pattern(offset, bytes.len()));
        Ok(())
    }
}

#[test]
fn a_callbacks_slice_does_not_change_with_the_memory() {
    for len in [4, 100_003] {
        let Owner { mut worker, me, memory, key } = Owner::new(len);
        let mut meddler = Meddler { memory: &memory, seen: 0 };
        worker.put(me, key.at(0), Source::packed(&mut meddler)).unwrap();
        worker.get(me, key.at(0), Target::unpacked(&mut meddler)).unwrap();
        assert_eq!(meddler.seen, 2 * len);
    }
}

#[test]
fn a_loop_of_reads_sees_another_threads_write() {
    let memory = open("shm").allocate(8, Access::ALL).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| memory.write(0, &[7; 8]).unwrap());
        let mut seen = [0; 8];
        while seen != [7; 8] {
            memory.read(0, &mut seen).unwrap();
            assert!(seen.iter().all(|byte| [0, 7].contains(byte)));
        }
    });
}

#[test]
fn overlapping_atomics_of_both_sizes_lose_no_update() {
    const ADDS: u64 = 100_000;
    let Owner { mut worker, me, memory, key } = Owner::new(8);
    std::thread::scope(|threads| {
        for half in [0, 4] {
            let word = memory.atomic_u32(half).unwrap();
            threads.spawn(move || (0..ADDS).for_each(|_| _ = word.fetch_add(1, SeqCst)));
        }
        (0..ADDS).for_each(|_| worker.atomic(me, key.at(0), Atomic::add(1u64 << 32 | 1)).unwrap());
    });
    assert_eq!(memory.atomic_u64(0).unwrap().load(SeqCst), (2 * ADDS) << 32 | (2 * ADDS));
}

#[test]
fn a_word_of_memory_acts_as_the_standard_librarys_atomics_do() {
    macro_rules! compare {
        ($word:expr, $model:expr) => {
            let (word, model) = ($word, $model);
            for operand in [5, !0, 12, 0, !6] {
                compare!(word, model, operand: fetch_add, fetch_xor, fetch_or, fetch_sub, fetch_max, fetch_nand);
                compare!(word, model, operand: fetch_min, fetch_and, swap);
                for expected in [3, operand] {
                    let outcome = word.compare_exchange(expected, 9, SeqCst, SeqCst);
                    assert_eq!(outcome, model.compare_exchange(expected, 9, SeqCst, SeqCst));
                }
                word.store(operand ^ 64, std::sync::atomic::Ordering::Release);
                model.store(operand ^ 64, SeqCst);
                assert_eq!(word.load(SeqCst), model.load(SeqCst));
            }
        };
        ($word:ident, $model:ident, $operand:ident: $($method:ident),+) => {
            $(assert_eq!($word.$method($operand, SeqCst), $model.$method($operand, SeqCst), stringify!($method));)+
        };
    }
    let memory = open("shm").allocate(16, Access::ALL).unwrap();
    compare!(memory.atomic_u32(0).unwrap(), std::sync::atomic::AtomicU32::new(0));
    compare!(memory.atomic_u64(8).unwrap(), std::sync::atomic::AtomicU64::new(0));
    assert_eq!(memory.atomic_u32(4).unwrap().load(SeqCst), 0);
}

/// Puts one byte, with progress on both sides.
fn put(initiator: &mut Worker, target: &mut Worker, key: &RemoteKey, byte: u8) -> Result<()> {
    let peer = initiator.add_peer(target.address());
    initiator.put_owned(peer, key.at(0), vec![byte], 0);
    loop {
        if let Some(completion) = initiator.next_completion() {
            return completion.result().map(drop);
        }
        initiator.progress();
        target.progress();
    }
}

#[test]
fn a_key_works_through_each_worker_of_its_context_and_no_other() {
    let (mut owner, mut stranger) = (Owner::new(1), Owner::new(1));
    let mut later = owner.worker.context().worker().unwrap();
    let mut initiator = open("shm").worker().unwrap();
    let key = initiator.context().unpack_key(&owner.memory.pack_key()).unwrap();
    for target in [&mut owner.worker, &mut later] {
        put(&mut initiator, target, &key, 1).unwrap();
        let peer = initiator.add_peer(target.address());
        assert_eq!(initiator.endpoint(peer).unwrap().counters().mapped_accesses, 1);
    }
    // Both before and after the stranger is known to own other memory.
    for _ in 0..2 {
        assert_eq!(put(&mut initiator, &mut stranger.worker, &key, 2).unwrap_err().kind(), ErrorKind::Revoked);
        put(&mut initiator, &mut stranger.worker, &stranger.key, 3).unwrap();
    }
    assert_eq!([owner.memory.into_vec(), stranger.memory.into_vec()], [[1], [3]]);
}

/// The owner is this test again, in a process that never makes progress.
#[test]
fn puts_to_a_killed_owner_fail_though_nothing_else_was_sent_to_it() {
    if std::env::var_os("PLAY_OWNER").is_some() {
        let owner = Owner::new(1);
        let key: String = owner.memory.pack_key().iter().map(|byte| format!(" {byte}")).collect();
        eprintln!("{}{key}", owner.worker.address());
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["puts_to_a_killed_owner", "--nocapture"])
        .env("PLAY_OWNER", "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let card = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let mut words = card.split(' ');
    let mut worker = open("shm").worker().unwrap();
    let peer = worker.add_peer(&words.next().unwrap().parse::<Address>().unwrap());
    let key = worker.context().unpack_key(&words.map(|byte| byte.parse().unwrap()).collect::<Vec<_>>()).unwrap();
    (0..100_000).for_each(|_| worker.put(peer, key.at(0), &[1]).unwrap());
    child.kill().unwrap();
    child.wait().unwrap();
    let error = (0..20 * MANY_CALLS).find_map(|_| worker.put(peer, key.at(0), &[2]).err()).expect("no put failed");
    assert!(matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::Unreachable), "{error}");
}

/// A peer on TCP frees a lock, which only the owner's worker can carry out. The owner does nothing but `spin`.
fn assert_serves_while_spinning<T>(prepare: fn(Worker) -> T, spin: fn(&mut T, PeerId, &RemoteKey)) {
    let Owner { worker, me, memory, key } = Owner::new(16);
    let lock = memory.atomic_u64(8).unwrap();
    lock.store(1, SeqCst);
    let mut holder = open("tcp").worker().unwrap();
    let (peer, far_key) = (holder.add_peer(worker.address()), holder.context().unpack_key(&memory.pack_key()).unwrap());
    holder.post_atomic(peer, far_key.at(8), Atomic::swap(0u64), 0);
    let mut spinner = prepare(worker);
    let freed = (0..MANY_CALLS / 100).any(|_| {
        (0..100).for_each(|_| spin(&mut spinner, me, &key));
        holder.progress();
        lock.load(SeqCst) == 0
    });
    assert!(freed, "the owner never served the holder");
    std::thread::scope(|threads| {
        threads.spawn(|| drop(holder));
        drop(spinner);
    });
}

#[test]
fn a_loop_of_any_one_sided_call_serves_peers() {
    let spins: [fn(&mut Worker, PeerId, &RemoteKey); 11] = [
        |worker, me, key| _ = worker.fetch_atomic(me, key.at(0), Atomic::compare_swap(1u64, 2)).unwrap(),
        |worker, me, key| worker.atomic(me, key.at(0), Atomic::add(1u64)).unwrap(),
        |worker, me, key| worker.put(me, key.at(0), &[0]).unwrap(),
        |worker, me, key| worker.get(me, key.at(0), &mut [0]).unwrap(),
        |worker, me, key| worker.scope(|scope| scope.get(me, key.at(0), &mut []).map(drop)).unwrap(),
        |worker, me, key| {
            let request = worker.post_atomic(me, key.at(0), Atomic::add(1u64), 0);
            worker.wait(request).unwrap().result().unwrap();
        },
        |worker, me, key| {
            worker.get_owned(me, key.at(0), vec![0], 0);
            worker.wait_any(None).unwrap().result().unwrap();
        },
        |worker, _, _| worker.flush().unwrap(),
        |worker, _, _| worker.fence(),
        |worker, me, _| worker.endpoint(me).unwrap().flush().unwrap(),
        |worker, me, _| worker.endpoint(me).unwrap().fence(),
    ];
    for spin in spins {
        assert_serves_while_spinning(|worker| worker, spin);
    }
    assert_serves_while_spinning(
        |worker| worker.into_shared().unwrap(),
        |shared, me, key| _ = shared.atomic(me, key.at(0), Atomic::add(1u64)).wait().result().unwrap(),
    );
}

/// A receiver maps the allocation that a large message lies in, and must not keep its pages once it is freed.
#[test]
fn a_receiver_unmaps_a_senders_memory_once_it_is_freed() {
    const LEN: usize = 777 << 12;
    let mappings = || {
        let size_of = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
        };
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let sizes = maps.lines().filter(|line| line.contains("/memfd:weftline-")).filter_map(size_of);
        sizes.filter(|size| (LEN..LEN + (128 << 10)).contains(size)).count()
    };
    let (mut sender, mut receiver) = (open("shm").worker().unwrap(), open("shm").worker().unwrap());
    let to = sender.add_peer(receiver.address());
    let memory = std::sync::Arc::new(sender.context().allocate(LEN, Access::ALL).unwrap());
    sender.send_owned(to, Tag(1), Buffer::Memory(memory.clone(), 0..LEN), 0);
    receiver.recv_owned(Tag(1), vec![0; LEN], 0);
    let mut unfinished = 2;
    while unfinished > 0 {
        for worker in [&mut sender, &mut receiver] {
            worker.progress();
            unfinished -= worker.next_completion().map_or(0, |completion| completion.result().unwrap().len / LEN);
        }
    }
    assert_eq!(mappings(), 2);
    drop(memory);
    let start = Instant::now();
    while mappings() > 0 {
        assert!(start.elapsed().as_secs() < 120, "the freed memory is still mapped");
        receiver.wait_for_activity(Some(Duration::from_millis(20)));
    }
}
