//! Requests that any thread may wait for, cancel or free.

use taglane::raw::Pending;
use taglane::{Error, Status};

use super::store::{Request, Slot, objects};
use crate::arguments::{duration_of, required};
use crate::error::{Result, invalid};
use crate::handles::taglane_request;
use crate::status::{report, taglane_status};
use crate::table::is_shared;

macro_rules! either {
    ($request:expr, $it:ident => $body:expr) => {
        match $request {
            Request::Transfer($it) => $body,
            Request::Accesses($it) => $body,
            Request::Flush($it) | Request::Notification($it) => $body,
        }
    };
}

impl Request {
    /// Waits for a request that has no handle.
    pub(crate) fn finish(self, status: Option<&mut taglane_status>) -> Result {
        Ok(report(either!(self, it => it.wait()), status)?)
    }
}

/// Whether the first request that is not null is shared.
#[inline(always)]
pub(crate) fn are_shared(requests: &[taglane_request]) -> bool {
    let first = requests.iter().find(|request| request.id != 0);
    first.is_some_and(|request| is_shared(request.id))
}

/// Gives a handle to the request that `make` starts, unless that is refused at once.
pub(crate) fn start(
    owner: u64,
    request: Option<&mut taglane_request>,
    make: impl FnOnce() -> Result<Request>,
) -> Result {
    let (out, slot) = (&mut required(request, "request")?.id, Slot::default());
    objects().requests.add(out, owner, || Ok(slot.clone()))?;
    let started = make().and_then(|request| {
        either!(&request, it => it.started())?;
        Ok(request)
    });
    let request = started.inspect_err(|_| _ = objects().requests.take(out))?;
    slot.get_or_init(|| request);
    Ok(())
}

fn find(id: u64) -> Result<Slot> {
    Ok(objects().requests.get(id)?.clone())
}

/// Only a guessed handle can name a request that is still starting.
fn request_in(slot: &Slot) -> Result<&Request> {
    Ok(slot.get().ok_or(Error::Stale)?)
}

pub(crate) fn cancel(id: u64) -> Result {
    either!(request_in(&find(id)?)?, it => it.cancel());
    Ok(())
}

pub(crate) fn free(id: &mut u64) -> Result {
    let slot = objects().requests.take(id)?;
    either!(request_in(&slot)?, it => it.count_as_reported());
    Ok(())
}

/// Waits until `enough` of the requests that are not null have ended, or all if there are fewer.
/// Gives the places of those that have.
fn ended(requests: &[taglane_request], enough: usize, timeout_ns: i64) -> Result<Vec<usize>> {
    let places = Vec::from_iter((0..requests.len()).filter(|&at| requests[at].id != 0));
    let slots = places.iter().map(|&at| find(requests[at].id));
    let slots = slots.collect::<Result<Vec<_>>>()?;
    let pending =
        (slots.iter()).map(|slot| Ok(either!(request_in(slot)?, it => Pending::from(it))));
    let pending = pending.collect::<Result<Vec<_>>>()?;
    let found = Pending::wait(&pending, enough.min(places.len()), duration_of(timeout_ns)?)?;
    Ok(found.into_iter().map(|at| places[at]).collect())
}

/// Reports and frees the ended or null requests at some places, and gives the first error.
fn reap(
    requests: &mut [taglane_request],
    places: impl IntoIterator<Item = usize>,
    statuses: &mut [taglane_status],
) -> Result {
    let (mut statuses, mut first) = (statuses.iter_mut(), Ok(()));
    for at in places {
        let mut outcome = Ok(Status::EMPTY);
        if requests[at].id != 0 {
            let slot = objects().requests.take(&mut requests[at].id)?;
            outcome = either!(request_in(&slot)?, it => it.wait());
        }
        first = first.and(report(outcome, statuses.next()));
    }
    Ok(first?)
}

#[inline(never)]
pub(crate) fn wait_all(
    requests: &mut [taglane_request],
    timeout_ns: i64,
    statuses: &mut [taglane_status],
) -> Result {
    ended(requests, usize::MAX, timeout_ns)?;
    reap(requests, 0..requests.len(), statuses)
}

/// Reports as many of the requests that have ended as `indices` has room for, and counts them.
#[inline(never)]
pub(crate) fn wait_some(
    requests: &mut [taglane_request],
    timeout_ns: i64,
    (indices, completed): (&mut [usize], &mut usize),
    statuses: &mut [taglane_status],
) -> Result {
    let mut places = ended(requests, 1, timeout_ns)?;
    places.truncate(indices.len());
    *completed = places.len();
    indices[..places.len()].copy_from_slice(&places);
    reap(requests, places, statuses)
}

/// Waits for a request for notifications, and gives the offset of the last one's access.
pub(crate) fn wait_notified(
    request: &mut taglane_request,
    timeout_ns: i64,
    status: Option<&mut taglane_status>,
) -> Result<usize> {
    let slot = find(request.id)?;
    let Request::Notification(notification) = request_in(&slot)? else {
        return Err(invalid!("the request is not one for notifications"));
    };
    let statuses = status.map(std::slice::from_mut).unwrap_or_default();
    wait_all(std::slice::from_mut(request), timeout_ns, statuses)?;
    Ok(notification.wait()?.offset())
}
