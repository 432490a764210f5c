//! Deaths, disagreements and timeouts. `Job::run` fails a job in which any rank hangs.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use weftline::{ErrorKind, Result, Worker};
use weftline_collectives::Group;

use crate::job::Job;
use crate::model::Collective::*;
use crate::model::{COLLECTIVES, Collective};
use crate::rounds;
use crate::turns::compute_for;

/// Checks that every rank but the dead one, if there is one, ended with an error of this kind. Gives their messages.
fn expect_errors<R>(results: Vec<Option<Result<R>>>, kind: ErrorKind, dead: Option<usize>) -> Vec<String> {
    let survivors = results.into_iter().enumerate().filter(|&(rank, _)| Some(rank) != dead);
    let message = |(rank, result): (usize, Option<Result<R>>)| {
        let error = result.unwrap().err().unwrap_or_else(|| panic!("rank {rank} got no error"));
        assert_eq!(error.kind(), kind, "{error}");
        error.to_string()
    };
    survivors.map(message).collect()
}

/// The ranks repeat one collective and nothing else, so a rank that only ever sends must learn of the death too.
#[test]
fn when_a_rank_dies_every_other_gets_an_error_on_2_to_33_ranks() {
    for (round, size) in rounds().flat_map(|round| (2..=33).map(move |size| (round, size))) {
        // Any two sizes in a row have all the collectives between them.
        for collective in COLLECTIVES.into_iter().skip((size + round as usize) % 2).step_by(2) {
            let mut job = Job::new(size, ("death", collective, round));
            let (victim, root) = (job.random.usize(..size), job.random.usize(..size));
            let (after, vanishes) = (job.random.usize(..40), job.random.u8(..6) == 0);
            let len = if job.random.bool() { 2 } else { collective.long_len() };
            let results = job.run(move |rank| {
                let mut group = Group::new(&mut rank.worker, &rank.peers)?;
                if rank.number == victim {
                    rank.die_in(after, vanishes);
                }
                (0..100_000).try_for_each(|_| collective.check(&mut group, &mut rank.worker, root, len))
            });
            expect_errors(results, ErrorKind::PeerFailed, Some(victim));
        }
    }
}

#[test]
fn a_death_while_the_group_is_made_reaches_even_a_rank_that_comes_late() {
    for (round, size) in rounds().flat_map(|round| [2, 3, 4, 7, 12, 19].map(|size| (round, size))) {
        let mut job = Job::new(size, ("early death", round));
        let (victim, late, after) = (job.random.usize(..size), job.random.usize(..size), job.random.usize(..6));
        let results = job.run(move |rank| {
            if rank.number == victim {
                rank.die_in(after, false);
            }
            compute_for(Duration::from_secs(if rank.number == late { 5 } else { 0 }));
            let mut group = Group::new(&mut rank.worker, &rank.peers)?;
            (0..100).try_for_each(|_| group.barrier(&mut rank.worker))
        });
        expect_errors(results, ErrorKind::PeerFailed, Some(victim));
    }
}

#[test]
fn a_rank_that_exits_without_its_call_fails_the_others() {
    let results = Job::new(9, "exit").run(|rank| {
        let mut group = Group::new(&mut rank.worker, &rank.peers)?;
        if rank.number == 4 {
            return group.peers().iter().try_for_each(|&peer| rank.worker.endpoint(peer)?.close());
        }
        group.barrier(&mut rank.worker)
    });
    expect_errors(results, ErrorKind::PeerFailed, Some(4));
}

#[test]
fn the_survivors_can_make_a_new_group() {
    let results = Job::new(11, "recovery").run(|rank| {
        let mut group = Group::new(&mut rank.worker, &rank.peers)?;
        if rank.number == 3 {
            rank.die_in(10, false);
        }
        let mut allreduce = || Allreduce.check(&mut group, &mut rank.worker, 0, Allreduce.long_len());
        let error = std::iter::repeat_with(&mut allreduce).find_map(Result::err).unwrap();
        assert!(error.to_string().contains("rank 3 has died or left"), "{error}");
        assert_eq!(allreduce().unwrap_err().kind(), ErrorKind::PeerFailed);

        rank.peers.remove(3);
        let mut survivors = Group::new(&mut rank.worker, &rank.peers)?;
        COLLECTIVES.into_iter().try_for_each(|collective| collective.check(&mut survivors, &mut rank.worker, 5, 3))
    });
    assert_eq!(results.into_iter().flatten().map(Result::unwrap).count(), 10);
}

/// Has one rank call `odd` and the others `usual`, and checks that all get an error of the kind `Argument`.
fn disagree(job: Job, odd_rank: usize, usual: Call, odd: Call) -> Vec<String> {
    let results = job.run(move |rank| {
        let mut group = Group::new(&mut rank.worker, &rank.peers)?;
        let Call(collective, root, len) = if rank.number == odd_rank { odd } else { usual };
        collective.check(&mut group, &mut rank.worker, root, len)?;
        // With a root, a rank may have all that it needs before anyone notices. No other collective may succeed.
        assert!(collective.has_root(), "{collective:?} succeeded at rank {}", rank.number);
        group.barrier(&mut rank.worker)
    });
    expect_errors(results, ErrorKind::Argument, None)
}

/// A collective, its root and its length.
#[derive(Clone, Copy, Debug)]
struct Call(Collective, usize, usize);

#[test]
fn sizes_that_disagree_are_an_error_even_if_they_choose_different_algorithms() {
    for (round, size) in rounds().flat_map(|round| [2, 4, 7].map(|size| (round, size))) {
        for collective in COLLECTIVES.into_iter().filter(|collective| !matches!(collective, Barrier | Split)) {
            let long = collective.long_len();
            for (usual, odd) in [(2, 3), (1, 0), (2, long), (long, 2), (long, long + 1)] {
                let mut job = Job::new(size, ("sizes", collective, usual, odd, round));
                let (odd_rank, root) = (job.random.usize(..size), job.random.usize(..size));
                disagree(job, odd_rank, Call(collective, root, usual), Call(collective, root, odd));
            }
        }
    }
}

/// The short reduce has left before the long one sends to it, and no barrier follows to keep it in the group.
#[test]
fn a_long_reduce_does_not_wait_for_a_rank_that_has_finished_a_short_one() {
    let results = Job::new(4, "reduce").run(|rank| {
        let mut group = Group::new(&mut rank.worker, &rank.peers)?;
        Reduce.check(&mut group, &mut rank.worker, 0, if rank.number == 3 { Reduce.long_len() } else { 1 })
    });
    assert!(matches!((&results[0], &results[3]), (Some(Err(_)), Some(Err(_)))), "{results:?}");
}

#[test]
fn the_error_says_what_the_ranks_disagree_on() {
    let cases = [
        (Call(Allreduce, 0, 2), Call(Allreduce, 0, 3), "rank 0 gave 24 bytes, and this rank gave 36"),
        (Call(Allreduce, 0, 0), Call(Barrier, 0, 0), "called allreduce"),
        (Call(Broadcast, 0, 9_999), Call(Broadcast, 1, 9_999), "gave the root"),
        (Call(Broadcast, 0, 0), Call(Broadcast, 1, 0), "wrong root or order"),
        (Call(Alltoallv, 0, 1), Call(Alltoallv, 0, 2), "sent 48 bytes in place of 24"),
        (Call(Gatherv, 1, 1), Call(Gatherv, 1, 2), "gave other counts"),
    ];
    for (usual, odd, words) in cases {
        let messages = disagree(Job::new(2, words), 1, usual, odd);
        assert!(messages.iter().any(|message| message.contains(words)), "{messages:?}");
    }
}

#[test]
fn one_ranks_wrong_argument_fails_every_rank() {
    type Mistake = fn(&mut Group, &mut Worker) -> Result<()>;
    let mistakes: [(Mistake, &str); 9] = [
        (|group, worker| group.broadcast(worker, 3, &mut [0]), "the root is 3, and the group has only 3 ranks"),
        (|group, worker| group.gather(worker, 1, &[0], &mut [0; 2]), "`all` has 2 elements, and must have 3"),
        (|group, worker| group.scatter(worker, 1, &[0; 4], &mut [0]), "`all` has 4 elements, and must have 3"),
        (|group, worker| group.gatherv(worker, 0, &[0], &mut [], &[1, 1]), "there are 2 counts for 3 ranks"),
        (
            |group, worker| group.scatterv(worker, 0, &[], &mut [0], &[1, 2, 1]),
            "`mine` has 1 elements, and must have 2",
        ),
        (|group, worker| group.allgatherv(worker, &[0], &mut [0], &[usize::MAX, 1, 1]), "the counts add up to more"),
        (|group, worker| group.alltoall(worker, &[0; 4], &mut [0; 4]), "which 3 ranks cannot share"),
        (|group, worker| group.alltoall(worker, &[0; 3], &mut [0; 6]), "`incoming` has 6 elements, and must have 3"),
        (|group, worker| group.alltoallv(worker, &[0], &[0, 1, 0], &mut [], &[0; 3]), "for itself differ"),
    ];
    for (at, (mistake, words)) in mistakes.into_iter().enumerate() {
        let results = Job::new(3, ("mistake", at)).run(move |rank| {
            let mut group = Group::new(&mut rank.worker, &rank.peers)?;
            if rank.number == 1 {
                return mistake(&mut group, &mut rank.worker);
            }
            compute_for(Duration::from_millis(100));
            group.barrier(&mut rank.worker)
        });
        let messages = expect_errors(results, ErrorKind::Argument, None);
        assert!(messages[1].contains(words) && messages[0].contains("rank 1 gave a wrong argument"), "{messages:?}");
    }
}

#[test]
fn one_ranks_timeout_ends_the_call_at_every_rank() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    for (collective, len) in [(Barrier, 0), (Allreduce, Allreduce.long_len()), (Alltoallv, 1), (Split, 0)] {
        let results = Job::new(12, ("timeout", collective)).run(move |rank| {
            let mut group = Group::new(&mut rank.worker, &rank.peers)?;
            group.barrier(&mut rank.worker)?;
            compute_for(if rank.number == 7 { 10 * TIMEOUT } else { Duration::ZERO });
            let (start, mut call) = (Instant::now(), |worker: &mut _| collective.check(&mut group, worker, 0, len));
            let outcome =
                if rank.number == 2 { rank.worker.with_timeout(TIMEOUT, call) } else { call(&mut rank.worker) };
            assert!(start.elapsed() < 3 * TIMEOUT && (rank.number != 2 || start.elapsed() >= TIMEOUT));
            outcome
        });
        expect_errors(results, ErrorKind::TimedOut, None);
    }
}

#[test]
fn a_revoked_group_finishes_its_earlier_calls_and_leaves_its_twin_alone() {
    Job::new(10, "revoke").run_to_success(|rank| {
        let worker = &mut rank.worker;
        let (mut group, mut twin) = (Group::new(worker, &rank.peers)?, Group::new(worker, &rank.peers)?);
        // The root has revoked the group long before the others take its broadcast.
        compute_for(Duration::from_millis(if rank.number == 0 { 0 } else { 500 }));
        Broadcast.check(&mut group, worker, 0, 1)?;
        if rank.number == 0 {
            group.revoke(worker);
        }
        assert_eq!(group.barrier(worker).unwrap_err().kind(), ErrorKind::Cancelled);
        Allreduce.check(&mut twin, worker, 0, 1)
    });
}

#[test]
fn a_reduction_that_panics_revokes_the_group() {
    let results = Job::new(4, "panic").run(|rank| {
        let (mut group, panics) = (Group::new(&mut rank.worker, &rank.peers)?, rank.number == 2);
        let combine = |a: u8, b| if panics { resume_unwind(Box::new(())) } else { a | b };
        let outcome = catch_unwind(AssertUnwindSafe(|| group.allreduce_value(&mut rank.worker, 1, combine)));
        assert_eq!(outcome.is_err(), panics);
        if panics {
            return Err(weftline::Error::new(ErrorKind::Cancelled, "the reduction panicked"));
        }
        group.barrier(&mut rank.worker)
    });
    expect_errors(results, ErrorKind::Cancelled, None);
}
