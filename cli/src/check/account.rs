//! One rank's account of one peer, as `--verbose` and `--json` print it.

use std::fmt::Write;

use serde_json::{Value, json};
use weftline::{EndpointReport, LaneReport, PathReport, PathState};

use super::trade::Trade;
use crate::output;

pub struct Account {
    /// This rank, and the peer.
    pub ranks: (usize, usize),
    pub trade: Trade,
    /// What each rank was to send.
    pub bytes: usize,
    pub report: EndpointReport,
}

impl Account {
    /// Megabytes a second from the peer.
    pub fn bandwidth(&self) -> f64 {
        self.trade.verified as f64 / 1e6 / self.trade.time.as_secs_f64().max(1e-9)
    }

    /// A lane's part of that.
    fn share(&self, lane: &LaneReport) -> f64 {
        let all: u64 = self.report.lanes.iter().map(|lane| lane.bytes_received).sum();
        self.bandwidth() * lane.bytes_received as f64 / all.max(1) as f64
    }

    pub fn as_text(&self) -> String {
        let (verified, all) = (output::size(self.trade.verified), output::size(self.bytes));
        let outcome = match &self.trade.error {
            None if self.trade.verified == self.bytes => format!("{verified} verified, {:.0} MB/s", self.bandwidth()),
            None => format!("{verified} of {all} verified"),
            Some(_) => format!("FAILED with {verified} of {all} verified"),
        };
        let mut text = format!("rank {} from rank {}: {outcome}\n", self.ranks.0, self.ranks.1);
        for lane in &self.report.lanes {
            let role = if lane.primary && self.report.lanes.len() > 1 { ", and small messages" } else { "" };
            _ = writeln!(text, "  in use    {} {}: {:.0} MB/s{role}", lane.transport, lane.path, self.share(lane));
        }
        self.report.unused.iter().for_each(|path| _ = writeln!(text, "  {:9} {path}", state_name(path)));
        text
    }

    pub fn as_json(&self) -> String {
        let lane = |lane: &LaneReport| {
            json!({
                "transport": lane.transport,
                "path": lane.path,
                "primary": lane.primary,
                "megabytes_per_s": self.share(lane),
                "bytes_sent": lane.bytes_sent,
                "bytes_received": lane.bytes_received,
            })
        };
        let unused = |path: &PathReport| json!({"transport": path.transport, "path": path.path, "state": state_name(path), "reason": path.reason});
        let object = json!({
            "format": output::FORMAT,
            "rank": self.ranks.0,
            "peer": self.ranks.1,
            "ok": self.trade.error.is_none() && self.trade.verified == self.bytes,
            "error": self.trade.error,
            "bytes_verified": self.trade.verified,
            "megabytes_per_s": self.bandwidth(),
            "paths": self.report.lanes.iter().map(lane).collect::<Value>(),
            "unused": self.report.unused.iter().map(unused).collect::<Value>(),
        });
        format!("{object}\n")
    }
}

pub fn state_name(path: &PathReport) -> &'static str {
    match path.state {
        PathState::Trying => "trying",
        PathState::Failed | PathState::Exhausted => "failed",
        _ => "rejected",
    }
}
