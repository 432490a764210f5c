//! Counts of the cases that schedules reach.

/// What a schedule went through. Sums of these show that the simulation reaches the cases that it is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Operations that succeeded.
    pub succeeded: u64,
    /// Operations that ended with an error.
    pub failed: u64,
    /// Those among them whose outcome is unknown.
    pub unknown: u64,
    /// Connections that failed.
    pub failures: u64,
    /// Connections that ended up with lanes of both transports.
    pub failovers: u64,
    /// Dials that failed for a cause in the dialler's own host.
    pub failed_dials: u64,
    /// Pairs of peers that opened their first lanes to each other on different transports.
    pub crossed_dials: u64,
    /// Pairs of peers that saw different rails stall first, in an outage of all links.
    pub crossed_stalls: u64,
    /// Dials that were going on when an outage of all links ended.
    pub dials_in_outages: u64,
    /// Device lanes whose retries ran out at one end while the other end knew nothing of it.
    pub lone_losses: u64,
    /// Socket lanes that were lost to a long silence.
    pub silences: u64,
    /// Operations that finished amid saturating traffic.
    pub contests: u64,
    /// Bursts of eager sends that ran out of credit.
    pub exhaustions: u64,
    /// Senders that ended a connection with messages unreceived.
    pub departures: u64,
    /// Senders that were refused a new connection for such messages.
    pub refusals: u64,
    /// Datagrams that the network has lost.
    pub lost_datagrams: u64,
    /// Datagrams that have overtaken others.
    pub overtaking_datagrams: u64,
    /// Wires that were laid beside a datagram lane.
    pub promotions: u64,
    /// Lanes that their ports have taken back.
    pub retirements: u64,
    /// Depends on when and how each operation ended.
    pub digest: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.succeeded += other.succeeded;
        self.failed += other.failed;
        self.unknown += other.unknown;
        self.failures += other.failures;
        self.failovers += other.failovers;
        self.failed_dials += other.failed_dials;
        self.crossed_dials += other.crossed_dials;
        self.crossed_stalls += other.crossed_stalls;
        self.dials_in_outages += other.dials_in_outages;
        self.lone_losses += other.lone_losses;
        self.silences += other.silences;
        self.contests += other.contests;
        self.exhaustions += other.exhaustions;
        self.departures += other.departures;
        self.refusals += other.refusals;
        self.lost_datagrams += other.lost_datagrams;
        self.overtaking_datagrams += other.overtaking_datagrams;
        self.promotions += other.promotions;
        self.retirements += other.retirements;
        self.digest ^= other.digest;
    }
}
