//! The messages and bytes that each algorithm puts on the wire, against its formula in `docs/collectives.md`.

use weftline::{Result, Worker};
use weftline_collectives::Group;

use crate::mailboxes::Mailboxes;

struct Case {
    name: &'static str,
    call: fn(&mut Group, &mut Worker) -> Result<()>,
    /// What all ranks send together.
    messages: usize,
    bytes: usize,
    /// The most that any one rank sends.
    most_messages: usize,
    most_bytes: usize,
}

fn check(size: usize, cases: &'static [Case]) {
    let sent = Mailboxes::run(size, move |worker, peers, network| {
        let mut group = Group::new(worker, peers).unwrap();
        let count = |case: &Case| {
            let before = network.sent_by(group.rank());
            (case.call)(&mut group, worker).unwrap();
            let after = network.sent_by(group.rank());
            (after.messages - before.messages, after.bytes - before.bytes)
        };
        cases.iter().map(count).collect::<Vec<_>>()
    });
    for (at, case) in cases.iter().enumerate() {
        let (messages, bytes): (Vec<_>, Vec<_>) = sent.iter().map(|of_rank| of_rank[at]).unzip();
        let total_and_most = |counts: Vec<usize>| (counts.iter().sum::<usize>(), counts.into_iter().max().unwrap());
        assert_eq!(total_and_most(messages), (case.messages, case.most_messages), "the messages of {}", case.name);
        assert_eq!(total_and_most(bytes), (case.bytes, case.most_bytes), "the bytes of {}", case.name);
    }
}

const fn case(
    name: &'static str,
    [messages, most_messages]: [usize; 2],
    [bytes, most_bytes]: [usize; 2],
    call: fn(&mut Group, &mut Worker) -> Result<()>,
) -> Case {
    Case { name, call, messages, bytes, most_messages, most_bytes }
}

#[test]
fn at_1024_ranks_each_algorithm_sends_what_its_formula_says() {
    const N: usize = 1024;
    const LOG: usize = 10;
    /// Long data has a block of this many bytes for each rank.
    const BLOCK: usize = 64;
    /// In the step of an allgather or a reduce-scatter that moves d blocks, the runs of d - 1 ranks wrap round and take
    /// a second message. One rank's run wraps in every step but that of one block.
    const ALLGATHER: [usize; 2] = [N * LOG + (N - 1 - LOG), 2 * LOG - 1];
    /// The blocks that cross all edges of a binomial tree: half of them at each level.
    const TREE_BLOCKS: usize = N / 2 * LOG;
    static CASES: [Case; 13] = [
        case("barrier", [N * LOG, LOG], [0, 0], |group, worker| group.barrier(worker)),
        case("short broadcast", [N - 1, LOG], [N - 1, LOG], |group, worker| group.broadcast(worker, 5, &mut [0u8])),
        case("short reduce", [N - 1, 1], [N - 1, 1], |group, worker| group.reduce(worker, 5, &mut [0], u8::max)),
        case("short allreduce", [N * LOG, LOG], [N * LOG, LOG], |group, worker| {
            group.allreduce(worker, &mut [0], u8::max)
        }),
        case("gather", [N - 1, 1], [TREE_BLOCKS, N / 2], |group, worker| group.gather(worker, 5, &[0u8], &mut [0; N])),
        case("gatherv", [N - 1, 1], [TREE_BLOCKS, N / 2], |group, worker| {
            group.gatherv(worker, 5, &[0u8], &mut [0; N], &[1; N])
        }),
        case("scatter", [N - 1, LOG], [TREE_BLOCKS, N - 1], |group, worker| {
            group.scatter(worker, 5, &[0u8; N], &mut [0])
        }),
        case("scatterv", [N - 1, LOG], [TREE_BLOCKS, N - 1], |group, worker| {
            group.scatterv(worker, 5, &[0u8; N], &mut [0], &[1; N])
        }),
        case("allgather", ALLGATHER, [N * (N - 1), N - 1], |group, worker| {
            group.allgather(worker, &[0u8], &mut [0; N])
        }),
        case("short alltoall", [N * LOG, LOG], [N * N / 2 * LOG, N / 2 * LOG], |group, worker| {
            group.alltoall(worker, &[0u8; N], &mut [0; N])
        }),
        case(
            "long broadcast",
            [N - 1 + ALLGATHER[0], 2 * LOG],
            [(TREE_BLOCKS + N * (N - 1)) * BLOCK, 2 * (N - 1) * BLOCK],
            |group, worker| group.broadcast(worker, 5, &mut vec![0u8; N * BLOCK]),
        ),
        case(
            "long reduce",
            [2 * (N - 1) + ALLGATHER[0], LOG + 3],
            [(TREE_BLOCKS + N * (N - 1)) * BLOCK, (N - 1 + N / 2) * BLOCK],
            |group, worker| group.reduce(worker, 5, &mut vec![0; N * BLOCK], u8::max),
        ),
        case(
            "long allreduce",
            [2 * ALLGATHER[0], 3 * LOG - 1],
            [2 * N * (N - 1) * BLOCK, 2 * (N - 1) * BLOCK],
            |group, worker| group.allreduce(worker, &mut vec![0; N * BLOCK], u8::max),
        ),
    ];
    check(N, &CASES);
}

fn check_pairwise_exchange<const N: usize>() {
    let cases = &const {
        let with_barrier = N - 1 + N.ilog2() as usize;
        let messages = [N * with_barrier, with_barrier];
        [
            case("long alltoall", messages, [N * (N - 1) * 512, (N - 1) * 512], |group, worker| {
                group.alltoall(worker, &vec![0u8; N * 512], &mut vec![0; N * 512])
            }),
            case("alltoallv", messages, [N * (N - 1), N - 1], |group, worker| {
                group.alltoallv(worker, &[0u8; N], &[1; N], &mut [0; N], &[1; N])
            }),
        ]
    };
    check(N, cases);
}

#[test]
fn a_pairwise_exchange_sends_each_block_once() {
    check_pairwise_exchange::<64>();
}

#[test]
#[ignore = "half a million connections take gigabytes, so ci/full runs it"]
fn at_1024_ranks_a_pairwise_exchange_sends_each_block_once() {
    check_pairwise_exchange::<1024>();
}
