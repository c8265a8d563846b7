//! Requests that stand for accesses: for one, or for a group of them to any peers.

use taglane_request::{Buffer, Flags, Id};
use taglane_transports::Peer;

use super::state::{Group, Rma};
use super::types::AccessNumber;
use crate::engine::requests::Role;
use crate::error::{Error, Result};

impl Rma<'_> {
    /// Makes a request for [`attach`](Self::attach), before there is anything to undo.
    pub fn create_request(&mut self, peer: Peer) -> Result<Id> {
        (self.parts.requests).create(Flags::ACTIVE, peer, Role::Other, Buffer::EMPTY)
    }

    /// Makes two requests that many accesses can be attached to. Each completes when it has been
    /// [sealed](Self::seal_group) and all of its accesses have ended, with the first error of any.
    pub fn create_groups(&mut self) -> Result<[Id; 2]> {
        let rank = self.parts.peers.rank();
        let first = self.create_request(rank)?;
        let second =
            (self.create_request(rank)).inspect_err(|_| self.parts.requests.destroy(first))?;
        for request in [first, second] {
            let (left, error) = (1, None);
            (self.state.groups).insert(request.bits(), Group { left, error });
        }
        Ok([first, second])
    }

    /// Says that nothing more will be attached to a group, and perhaps why it has failed.
    pub fn seal_group(&mut self, request: Id, error: Option<Error>) {
        self.end_request(Some(request), error);
    }

    /// Has a request complete with an access, or at once if that has ended or there is none.
    pub fn attach(&mut self, id: Id, number: Option<AccessNumber>, request: Id) {
        if let Some(group) = self.state.groups.get_mut(&request.bits()) {
            group.left += 1;
        }
        let peer = self.state.channels[id].peer;
        match number.and_then(|number| self.state.of(peer).started(number.0 - 1)) {
            Some(started) => started.request = Some(request),
            None => {
                let error = number.and_then(|_| self.state.channels[id].flow.failure.clone());
                self.end_request(Some(request), error);
            }
        }
    }

    /// Tells a request that its access has ended. Says whether that gave an error to a request that
    /// somebody holds.
    pub(super) fn end_request(&mut self, request: Option<Id>, mut error: Option<Error>) -> bool {
        let Some(request) = request else {
            return false;
        };
        let is_reported = error.is_some() && !self.parts.requests[request].is(Flags::DETACHED);
        if let Some(group) = self.state.groups.get_mut(&request.bits()) {
            (group.left, group.error) = (group.left - 1, group.error.take().or(error));
            if group.left > 0 {
                return is_reported;
            }
            error = (self.state.groups.remove(&request.bits())).and_then(|group| group.error);
        }
        self.parts.requests.end(request, error);
        is_reported
    }
}
