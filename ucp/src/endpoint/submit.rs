//! Starting an operation on an endpoint: now, or when its call is over.

use weftline::Posted;

use super::Endpoint;
use super::table::{Link, Route};
use crate::abi::*;
use crate::datatype::Data;
use crate::request::{Kind, Request, Requests};
use crate::status::{Result, Status};
use crate::worker::{Locked, State};

/// How weftline has taken an operation. An error is logged where it becomes a status.
pub type Started = weftline::Result<Posted<()>>;

type Start = dyn FnOnce(&mut State, Route, u64) -> Started;

/// An operation that waits for its endpoint's call.
pub struct Waiting {
    pub request: Request,
    pub precedes_fence: bool,
    start: Box<Start>,
}

impl Waiting {
    pub fn start(self, state: &mut State, route: Route, requests: &Requests) {
        let started = (self.start)(state, route, self.request.as_context());
        if let Some(outcome) = state.outcome(started) {
            requests.finish(self.request, outcome);
        }
        if self.precedes_fence {
            state.inner.post_fence();
        }
    }
}

impl State {
    /// The outcome of an operation that is over already.
    #[inline(always)]
    pub fn outcome(&mut self, started: Started) -> Option<Status> {
        match started {
            Ok(Posted::Done(())) => Some(Status::OK),
            Ok(Posted::Pending(_)) => {
                // weftline may hold an operation back until its next poll, and UCP's callers promise none.
                self.inner.progress();
                None
            }
            Err(error) => Some(self.failures.report(&error)),
        }
    }
}

/// A caller's buffer for as long as its operation has not completed.
pub enum Lent {
    Contiguous(Data),
    /// The request holds it, since weftline may point into it.
    Held(*mut Data),
}

impl Lent {
    #[inline(always)]
    pub fn new(request: Request, data: Data) -> Self {
        if matches!(data, Data::Contiguous { .. }) { Self::Contiguous(data) } else { Self::Held(request.hold(data)) }
    }

    #[inline(always)]
    pub fn get(&mut self) -> &mut Data {
        match self {
            Self::Contiguous(data) => data,
            // SAFETY: a `Lent` is used only until its request has finished.
            Self::Held(data) => unsafe { &mut **data },
        }
    }
}

impl Locked<'_> {
    /// The request for an operation that may not complete within its call.
    #[inline(always)]
    pub fn begin_send(&self, param: Param, kind: Kind) -> Result<Request> {
        if param.mask() & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL != 0 {
            return Err(Status::NO_RESOURCE);
        }
        self.requests().begin(self.worker, param, kind)
    }

    /// Runs `start` with the endpoint's route and the request's context, and gives what UCP's call returns.
    #[inline(always)]
    pub fn submit(
        &self,
        endpoint: &Endpoint,
        (request, param): (Request, Param),
        start: impl FnOnce(&mut State, Route, u64) -> Started + 'static,
    ) -> StatusPointer {
        self.answer(request, param, self.start_on(endpoint, request, start))
    }

    /// As `submit`, but gives the outcome, if the operation is over already.
    #[inline(always)]
    pub fn start_on(
        &self,
        endpoint: &Endpoint,
        request: Request,
        start: impl FnOnce(&mut State, Route, u64) -> Started + 'static,
    ) -> Option<Status> {
        let outcome = self.with(|state| {
            state.pace.has_sent = true;
            let record = state.endpoints.get(endpoint)?;
            match (&mut record.link, record.route) {
                (Link::Calling { waiting, .. }, _) => {
                    waiting.push(Waiting { request, precedes_fence: false, start: Box::new(start) });
                    Ok(None)
                }
                (Link::Failed(status, error), _) => {
                    state.failures.report(error);
                    Err(*status)
                }
                (Link::Open, route) => {
                    let started = start(state, route.ok_or(Status::NOT_CONNECTED)?, request.as_context());
                    Ok(state.outcome(started))
                }
            }
        });
        outcome.unwrap_or_else(Some)
    }

    /// What the call for a send returns. Its caller fills the request in afterwards, so no callback runs before then.
    #[inline(always)]
    pub fn answer(&self, request: Request, param: Param, outcome: Option<Status>) -> StatusPointer {
        match outcome {
            None => {}
            Some(Status::OK) if param.mask() & UCP_OP_ATTR_FLAG_NO_IMM_CMPL != 0 => {
                self.requests().finish(request, Status::OK)
            }
            Some(outcome) => return self.requests().withdraw(request, outcome),
        }
        request.as_pointer()
    }

    /// Runs `attempt` if the endpoint is open and the caller lets the operation complete at once. Returns whether it
    /// did.
    #[inline(always)]
    pub fn try_at_once(
        &self,
        endpoint: &Endpoint,
        param: Param,
        attempt: impl FnOnce(&mut weftline::Worker, Route) -> weftline::Result<bool>,
    ) -> Result<bool> {
        self.with(|state| {
            let record = state.endpoints.get(endpoint)?;
            match (&record.link, record.route) {
                (Link::Open, Some(route)) if param.mask() & UCP_OP_ATTR_FLAG_NO_IMM_CMPL == 0 => {
                    attempt(&mut state.inner, route).map_err(|error| state.failures.report(&error))
                }
                _ => Ok(false),
            }
        })
    }
}
