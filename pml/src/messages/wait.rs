//! Testing and waiting for several requests of one worker.
//!
//! The calls for any and for some report each completion once: a request that has been reported
//! by any test or wait is passed over until it is started again.

use std::rc::Rc;
use std::time::Duration;

use crate::engine::Engine;
use crate::messages::handle::Seen;
use crate::worker::Local;
use crate::{Error, Handle, Result};

/// The worker of some requests, if there are any.
#[inline]
pub(crate) fn worker_of(requests: &[impl AsRef<Handle>]) -> Result<Option<&Local>> {
    let mut workers = requests
        .iter()
        .map(|request| request.as_ref().communicator.local());
    let first = workers.next();
    match first.is_none_or(|first| workers.all(|other| Rc::ptr_eq(first, other))) {
        true => Ok(first.map(|local| &**local)),
        false => Err(Error::Invalid(
            "the requests belong to different workers".into(),
        )),
    }
}

/// Checks for all, carrying on from the first request that was active last time.
#[inline]
fn all<R: AsRef<Handle>>(requests: &[R]) -> impl FnMut(&mut Engine) -> Option<Result<()>> {
    let mut done = 0;
    move |engine| {
        let rest = requests[done..].iter();
        done += rest
            .take_while(|request| !request.as_ref().is_active_in(engine))
            .count();
        (done == requests.len()).then(|| {
            let mut outcome = Ok(());
            for request in requests {
                if let Err(error) = request.as_ref().report(engine) {
                    outcome = outcome.and(Err(error));
                }
            }
            outcome
        })
    }
}

/// Reports up to `most` new completions. Says whether there was one, or nothing is left to await.
fn some(
    requests: &[impl AsRef<Handle>],
    engine: &Engine,
    most: usize,
    mut found: impl FnMut(usize),
) -> bool {
    let (mut count, mut active) = (0, false);
    for (index, request) in requests.iter().map(AsRef::as_ref).enumerate() {
        if request.is_active_in(engine) {
            active = true;
        } else if !(request.seen.get()).intersects(Seen::OUTCOME | Seen::UNSTARTED) {
            request.see(Seen::OUTCOME);
            found(index);
            count += 1;
            if count == most {
                break;
            }
        }
    }
    count > 0 || !active
}

fn wait_for_some(
    requests: &[impl AsRef<Handle>],
    timeout: Option<Duration>,
    most: usize,
    mut found: impl FnMut(usize),
) -> Result<()> {
    let check = |engine: &mut Engine| some(requests, engine, most, &mut found).then_some(());
    worker_of(requests)?.map_or(Ok(()), |local| local.wait_for(timeout, check))
}

fn test_for_some(
    requests: &[impl AsRef<Handle>],
    most: usize,
    found: impl FnMut(usize),
) -> Result<()> {
    if let Some(local) = worker_of(requests)? {
        local.poll(|engine| some(requests, engine, most, found));
    }
    Ok(())
}

/// Waits until every request has completed, then gives the first error among them, if any. Each
/// request's own [`wait`](Handle::wait) then gives its status at once.
#[inline]
pub fn wait_all(requests: &[impl AsRef<Handle>]) -> Result<()> {
    worker_of(requests)?.map_or(Ok(()), |local| local.wait_for(None, all(requests))?)
}

/// As [`wait_all`], or [`Error::Timeout`].
pub fn wait_all_timeout(requests: &[impl AsRef<Handle>], timeout: Duration) -> Result<()> {
    worker_of(requests)?.map_or(Ok(()), |local| {
        local.wait_for(Some(timeout), all(requests))?
    })
}

/// Makes progress once, and says whether every request has completed. If so, it gives the first
/// error among them instead, if any.
pub fn test_all(requests: &[impl AsRef<Handle>]) -> Result<bool> {
    let Some(local) = worker_of(requests)? else {
        return Ok(true);
    };
    Ok(local.poll(all(requests)).transpose()?.is_some())
}

/// Waits for a completion that has not been reported, and gives its request's index. That
/// request's [`wait`](Handle::wait) gives its status or error. `None` means that none is to come.
pub fn wait_any(requests: &[impl AsRef<Handle>]) -> Result<Option<usize>> {
    let mut first = None;
    wait_for_some(requests, None, 1, |index| first = Some(index)).map(|()| first)
}

/// As [`wait_any`], or [`Error::Timeout`].
pub fn wait_any_timeout(
    requests: &[impl AsRef<Handle>],
    timeout: Duration,
) -> Result<Option<usize>> {
    let mut first = None;
    wait_for_some(requests, Some(timeout), 1, |index| first = Some(index)).map(|()| first)
}

/// Makes progress once, and gives the index of a completion that has not been reported, if any.
pub fn test_any(requests: &[impl AsRef<Handle>]) -> Result<Option<usize>> {
    let mut first = None;
    test_for_some(requests, 1, |index| first = Some(index)).map(|()| first)
}

/// As [`wait_any`], but fills `indices` with every such completion. It is left empty if none is
/// to come.
pub fn wait_some(requests: &[impl AsRef<Handle>], indices: &mut Vec<usize>) -> Result<()> {
    indices.clear();
    wait_for_some(requests, None, usize::MAX, |index| indices.push(index))
}

/// As [`wait_some`], or [`Error::Timeout`].
pub fn wait_some_timeout(
    requests: &[impl AsRef<Handle>],
    indices: &mut Vec<usize>,
    timeout: Duration,
) -> Result<()> {
    indices.clear();
    wait_for_some(requests, Some(timeout), usize::MAX, |index| {
        indices.push(index)
    })
}

/// As [`test_any`], but fills `indices` with every such completion.
pub fn test_some(requests: &[impl AsRef<Handle>], indices: &mut Vec<usize>) -> Result<()> {
    indices.clear();
    test_for_some(requests, usize::MAX, |index| indices.push(index))
}
