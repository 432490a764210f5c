//! The deterministic simulation. `SEEDS=0..1000000` runs other schedules than the usual; `SEEDS=17` traces one.

use weftline_testkit::simulation::{Tally, run};

/// This many seeds are enough to meet each rare case.
const USUAL_SEEDS: u64 = 10_000;

#[test]
fn every_operation_ends_and_each_message_arrives_once_whole_and_in_order() {
    let seeds = std::env::var("SEEDS").unwrap_or(format!("0..{USUAL_SEEDS}"));
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is a number, or FIRST..END");
    let Some((first, end)) = seeds.split_once("..") else { return println!("{:?}", run(number(&seeds), true)) };
    let (mut total, mut failed) = (Tally::default(), Vec::new());
    for seed in number(first)..number(end) {
        match std::panic::catch_unwind(|| run(seed, false)) {
            Ok(tally) => total += tally,
            Err(_) => {
                eprintln!("SEEDS={seed} replays that");
                failed.push(seed);
                assert!(failed.len() < 10, "seeds {failed:?} fail, and perhaps more");
            }
        }
    }
    println!("{total:?}");
    assert!(failed.is_empty(), "seeds {failed:?} fail");
    // From the millionth on, all schedules are of one kind.
    if number(end).min(1_000_000) < number(first) + USUAL_SEEDS {
        return;
    }
    let cases = [
        ("an unknown outcome", total.unknown),
        ("a failed connection", total.failures),
        ("a failover", total.failovers),
        ("a dial that fails by itself", total.failed_dials),
        ("dials that cross on different transports", total.crossed_dials),
        ("an outage in which two peers see different rails stall", total.crossed_stalls),
        ("a dial that outlasts an outage", total.dials_in_outages),
        ("a device lane that one end loses before the other", total.lone_losses),
        ("a silent socket", total.silences),
        ("an operation amid saturating traffic", total.contests),
        ("a sender that runs out of credit", total.exhaustions),
        ("a sender that leaves messages behind", total.departures),
        ("a sender that is refused for those", total.refusals),
        ("a datagram that is lost", total.lost_datagrams),
        ("a datagram that overtakes another", total.overtaking_datagrams),
        ("a promotion", total.promotions),
        ("a connection that is taken back", total.retirements),
    ];
    for (case, count) in cases {
        assert!(count > 0, "no schedule has {case}");
    }
}

#[test]
fn rare_schedules_pass() {
    let a_rail_falls_silent_before_the_next_opens = [27_776, 72_561];
    let a_live_peer_resets_every_lane = [137_823, 174_949];
    let a_lane_outlives_an_unconfirmed_connection = [31_956, 81_561, 84_380];
    let a_hello_never_finds_room = [222_924];
    let seeds = a_rail_falls_silent_before_the_next_opens.into_iter().chain(a_live_peer_resets_every_lane);
    for seed in seeds.chain(a_lane_outlives_an_unconfirmed_connection).chain(a_hello_never_finds_room) {
        let tally = run(seed, false);
        assert!(tally.succeeded + tally.failed > 0, "seed {seed} no longer does anything");
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    let [first, second] = [(); 2].map(|()| (0..200).map(|seed| run(seed, false)).collect::<Vec<_>>());
    assert_eq!(first, second);
    assert_ne!(first[0].digest, first[1].digest);
}
