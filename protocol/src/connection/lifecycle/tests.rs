//! Each row is a run of events from `Idle`, with the effect of the last and the state after it.

use super::*;

fn event(word: &str) -> Event {
    let (name, number) = word.split_once(':').map_or((word, 0), |(name, number)| (name, number.parse().unwrap()));
    let (port, ports) = (PortIx::new(number), vec![PortIx::new(0), PortIx::new(1)]);
    let (closed, failed) = (Error::new(ErrorKind::Closed, name), Error::new(ErrorKind::PeerFailed, name));
    match name {
        "use" => Event::Use,
        "connect" => Event::Connect,
        "asked" => Event::PortAsked(port),
        "gave-up" => Event::PortGaveUp { port, has_pending_lanes: false },
        "gave-up-beside-pending" => Event::PortGaveUp { port, has_pending_lanes: true },
        "joined" => Event::LaneJoined,
        "pending-lost" => Event::PendingLaneLost { error: failed, ports },
        "last-lost" => Event::LastLaneLost { error: failed, ports },
        "primary-lost" => Event::PrimaryLost(failed),
        "close" => Event::Close(closed),
        "goodbye" => Event::Goodbye(closed),
        "delivered" => Event::Delivered,
        "tick" => Event::Tick { is_settled: false },
        "settled" => Event::Tick { is_settled: true },
        "abort" => Event::Abort(closed),
        "fail" => Event::Fail { cause: failed, has_unacknowledged_message: false },
        "fail-unacknowledged" => Event::Fail { cause: failed, has_unacknowledged_message: true },
        _ => panic!("no event is named {name}"),
    }
}

fn describe_effect(effect: Effect) -> String {
    match effect {
        Effect::None => "none".into(),
        Effect::Dial { failed } => format!("dial from {}", failed.map_or(0, |port| port.get() + 1)),
        Effect::Opened => "opened".into(),
        Effect::Search(ports) => format!("search on {}", ports.len()),
        Effect::StartClosing { peer_said_goodbye, .. } => format!("say goodbye {}", 1 + u8::from(peer_said_goodbye)),
        Effect::ConfirmGoodbye => "confirm".into(),
        Effect::FailWaiting(error) => format!("fail waiting: {error}"),
        Effect::Watch => "watch".into(),
        Effect::GiveUp(error) => format!("give up: {error}"),
        Effect::End(Ending { error, is_news: true, .. }) => format!("announce end: {error}"),
        Effect::End(Ending { error, .. }) => format!("end: {error}"),
    }
}

fn describe_state(lifecycle: &Lifecycle) -> &'static str {
    match lifecycle.state {
        _ if lifecycle.is_searching() => "searching",
        _ if lifecycle.is_draining() => "draining",
        State::Idle => "idle",
        State::Dialing { .. } => "dialing",
        State::Open(_) => "open",
        State::Closing { error: None, .. } => "closing to reconnect",
        State::Closing { .. } => "closing",
        State::Closed(_) => "closed",
    }
}

/// Each event comes 60 ms after the one before.
fn check(rows: &[(&str, &str, &str)]) {
    for &(events, effect, state) in rows {
        let (mut lifecycle, mut now, mut last) = (Lifecycle::default(), Instant::now(), Effect::None);
        for word in events.split(' ') {
            now += Duration::from_millis(60);
            last = lifecycle.handle(event(word), now);
        }
        assert_eq!((describe_effect(last).as_str(), describe_state(&lifecycle)), (effect, state), "after {events}");
        assert_eq!(lifecycle.error().is_some(), matches!(state, "closing" | "closed"), "after {events}");
    }
}

#[test]
fn dialling_tries_each_port_in_turn() {
    check(&[
        ("use", "dial from 0", "dialing"),
        ("use use", "none", "dialing"),
        ("use asked:0 gave-up:0", "dial from 1", "dialing"),
        ("use asked:1 gave-up:0", "none", "dialing"),
        ("use gave-up:0", "none", "dialing"),
        ("use asked:0 joined", "opened", "open"),
        ("joined", "opened", "open"),
        ("use asked:0 joined gave-up:0", "none", "open"),
        ("use fail", "announce end: fail", "closed"),
        ("use fail use", "none", "closed"),
        ("use fail connect", "dial from 0", "dialing"),
        ("use fail joined", "opened", "open"),
        ("use close", "announce end: close", "closed"),
    ]);
}

#[test]
fn a_lane_that_closes_before_its_hello_is_dialled_again_three_times() {
    check(&[
        ("pending-lost", "none", "idle"),
        ("use asked:1 pending-lost", "dial from 0", "dialing"),
        ("use asked:0 pending-lost gave-up:0", "none", "dialing"),
        ("use pending-lost pending-lost pending-lost", "dial from 0", "dialing"),
        ("use pending-lost pending-lost pending-lost pending-lost", "give up: pending-lost", "dialing"),
        ("use pending-lost pending-lost pending-lost joined last-lost pending-lost", "search on 2", "searching"),
        ("joined last-lost pending-lost pending-lost pending-lost joined pending-lost", "search on 2", "searching"),
    ]);
}

#[test]
fn a_search_ends_with_a_lane_or_when_every_port_has_given_up() {
    let nothing_found = "give up: last-lost; no other path to it was found";
    check(&[
        ("joined last-lost", "search on 2", "searching"),
        ("joined last-lost asked:0 asked:1 gave-up:0", "none", "searching"),
        ("joined last-lost asked:0 asked:1 gave-up:0 gave-up:1", nothing_found, "searching"),
        ("joined last-lost gave-up:0 asked:0 asked:1 gave-up:1", "none", "searching"),
        ("joined last-lost asked:0 asked:1 gave-up:0 gave-up-beside-pending:1", "none", "searching"),
        ("joined last-lost pending-lost asked:0 asked:1 gave-up:0 gave-up:1", nothing_found, "searching"),
        ("joined last-lost asked:0 joined", "none", "open"),
        ("joined close last-lost joined", "none", "closing"),
    ]);
}

#[test]
fn the_other_lanes_are_read_for_a_while_after_the_primary_is_lost_for_good() {
    check(&[
        ("joined primary-lost", "watch", "draining"),
        ("joined primary-lost joined", "none", "draining"),
        ("joined primary-lost tick", "watch", "draining"),
        ("joined primary-lost tick tick", "give up: primary-lost", "draining"),
    ]);
}

#[test]
fn closing_takes_two_goodbyes_and_settled_lanes() {
    check(&[
        ("joined close", "say goodbye 1", "closing"),
        ("joined goodbye", "say goodbye 2", "closing"),
        ("joined close close", "none", "closing"),
        ("joined close goodbye", "confirm", "closing"),
        ("joined close goodbye settled", "none", "closing"),
        ("joined close goodbye goodbye tick", "watch", "closing"),
        ("joined close goodbye goodbye settled", "end: close", "closed"),
        ("joined goodbye goodbye goodbye settled", "end: goodbye", "closed"),
        ("joined close connect", "none", "closing to reconnect"),
        ("joined close connect goodbye goodbye settled", "end: the connection was closed", "dialing"),
        ("joined goodbye connect close", "fail waiting: close", "closing"),
        ("joined close connect abort", "end: abort", "closed"),
    ]);
}

#[test]
fn a_failure_during_a_close_is_announced_only_if_finished_sends_may_be_lost() {
    check(&[
        ("joined fail", "announce end: fail", "closed"),
        ("joined fail fail", "none", "closed"),
        ("joined abort", "announce end: abort", "closed"),
        ("joined close fail", "announce end: fail", "closed"),
        ("joined close delivered fail", "end: close", "closed"),
        ("joined goodbye fail", "end: goodbye", "closed"),
        ("joined goodbye fail-unacknowledged", "announce end: fail-unacknowledged", "closed"),
        ("joined goodbye goodbye fail-unacknowledged", "end: goodbye", "closed"),
    ]);
}
