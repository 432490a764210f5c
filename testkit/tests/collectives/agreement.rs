//! Results when nothing fails.

use std::time::{Duration, Instant};

use weftline::{Pattern, SendOptions, Tag};
use weftline_collectives::Group;

use crate::job::Job;
use crate::model::{COLLECTIVES, Collective};
use crate::rounds;
use crate::turns::compute_for;

#[test]
fn every_collective_agrees_with_the_model_on_1_to_33_ranks() {
    for (round, size) in rounds().flat_map(|round| (1..=33).map(move |size| (round, size))) {
        Job::new(size, ("agreement", round)).run_to_success(move |rank| {
            let mut group = Group::new(&mut rank.worker, &rank.peers)?;
            assert_eq!((group.rank(), group.size()), (rank.number, size));
            let mut same_everywhere = fastrand::Rng::with_seed(round << 8 | size as u64);
            for collective in COLLECTIVES {
                for len in [0, same_everywhere.usize(1..8), collective.long_len()] {
                    collective.check(&mut group, &mut rank.worker, same_everywhere.usize(..size), len)?;
                }
            }
            Ok(())
        });
    }
}

#[test]
fn every_rank_can_be_the_root() {
    for size in [2, 3, 6, 7] {
        Job::new(size, "roots").run_to_success(move |rank| {
            let mut group = Group::new(&mut rank.worker, &rank.peers)?;
            for collective in COLLECTIVES.into_iter().filter(|collective| collective.has_root()) {
                for (root, len) in (0..size).flat_map(|root| [(root, 1), (root, collective.long_len())]) {
                    collective.check(&mut group, &mut rank.worker, root, len)?;
                }
            }
            Ok(())
        });
    }
}

#[test]
fn reductions_of_several_segments_agree_with_the_model() {
    for size in [1, 2, 3, 5] {
        Job::new(size, "segments").run_to_success(move |rank| {
            let mut group = Group::new(&mut rank.worker, &rank.peers)?;
            Collective::Allreduce.check(&mut group, &mut rank.worker, 0, size * 50_001)?;
            Collective::Reduce.check(&mut group, &mut rank.worker, size - 1, size * 50_001)
        });
    }
}

#[test]
fn no_rank_leaves_a_barrier_before_the_last_has_entered() {
    for size in [2, 3, 8, 13] {
        let times = Job::new(size, "barrier").run_to_success(move |rank| {
            let mut group = Group::new(&mut rank.worker, &rank.peers)?;
            let mut times = Vec::new();
            for late in 0..size {
                compute_for(Duration::from_millis(if rank.number == late { 50 } else { 0 }));
                let entered = Instant::now();
                group.barrier(&mut rank.worker)?;
                times.push((entered, Instant::now()));
            }
            Ok(times)
        });
        for late in 0..size {
            assert!(times.iter().all(|of_rank| of_rank[late].1 >= times[late][late].0));
        }
    }
}

#[test]
fn a_floating_point_sum_has_the_same_bits_at_every_rank_and_in_every_run() {
    for (size, len) in [2, 3, 7, 12].into_iter().flat_map(|size| [(size, 67), (size, 9_001)]) {
        // Sums of such different magnitudes depend on their order, and so does the payload of a sum of NaNs.
        let input = move |rank: usize| {
            let mut random = fastrand::Rng::with_seed(rank as u64);
            let value = |at| match at % 8 {
                0 => f64::from_bits(f64::NAN.to_bits() + 1 + rank as u64),
                _ => (random.f64() - 0.5) * 10f64.powi(random.i32(-4..4)),
            };
            (0..len).map(value).collect::<Vec<_>>()
        };
        let sums = ["first run", "second run"].into_iter().flat_map(|run| {
            Job::new(size, (run, len)).run_to_success(move |rank| {
                let mut data = input(rank.number);
                Group::new(&mut rank.worker, &rank.peers)?.allreduce(&mut rank.worker, &mut data, |a, b| a + b)?;
                Ok(data.into_iter().map(f64::to_bits).collect::<Vec<_>>())
            })
        });
        let sums: Vec<_> = sums.collect();
        assert!(sums.iter().all(|sum| *sum == sums[0]));
        let plain: f64 = (0..size).map(|rank| input(rank)[1]).sum();
        assert!((f64::from_bits(sums[0][1]) - plain).abs() < 1e-9);
    }
}

#[test]
fn collectives_and_a_programs_own_messages_never_match_each_other() {
    Job::new(5, "wildcards").run_to_success(|rank| {
        let (worker, next) = (&mut rank.worker, rank.peers[(rank.number + 1) % 5]);
        let spaces = [(Pattern::any_tag(), Tag(u64::MAX).into()), (Pattern::plain().mask(0), SendOptions::plain())];
        let receives = spaces.map(|(wildcard, _)| worker.recv_owned(wildcard, vec![0; 8], 0));
        let mut group = Group::new(worker, &rank.peers)?;
        let mut all_collectives = |worker: &mut _| {
            COLLECTIVES.into_iter().try_for_each(|collective| collective.check(&mut group, worker, 1, 3))
        };
        all_collectives(worker)?;
        assert!(worker.next_completion().is_none(), "a wildcard took a collective's message");

        // The second message of each space waits unreceived while the collectives run.
        all_collectives(worker)?;
        for (_, options) in spaces.into_iter().chain(spaces) {
            worker.send(next, options, b"own")?;
        }
        all_collectives(worker)?;
        for (receive, (wildcard, _)) in receives.into_iter().zip(spaces) {
            assert_eq!(worker.wait(receive)?.into_vec().unwrap(), b"own");
            assert_eq!(worker.recv_vec::<u8>(wildcard)?.0, b"own");
        }
        Ok(())
    });
}

#[test]
fn a_list_of_members_must_have_this_worker_exactly_once() {
    Job::new(2, "members").run_to_success(|rank| {
        let (own, other) = (rank.peers[rank.number], rank.peers[1 - rank.number]);
        for (members, complaint) in
            [(&[][..], "not in the list"), (&[other], "not in the list"), (&[own, own], "twice")]
        {
            assert!(Group::new(&mut rank.worker, members).unwrap_err().to_string().contains(complaint));
        }
        Ok(())
    });
}
