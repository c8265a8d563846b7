//! Accesses to a shared window.

use std::sync::Arc;
use std::time::Duration;

use taglane::SharedWindow;
use taglane::raw::{Pending, UntypedAccess};

use super::messages::Ending;
use super::requests;
use super::store::{Request, objects};
use crate::error::{Fault, Result};
use crate::handles::taglane_request;

/// A window, and the handle of its worker.
pub(crate) fn window(id: u64) -> Result<(Arc<SharedWindow<u8>>, u64)> {
    let all = objects();
    let entry = all.windows.entry(id)?;
    Ok((entry.value.clone(), entry.owner))
}

#[inline(never)]
pub(crate) fn access(
    id: u64,
    ending: Ending<'_>,
    make: impl FnOnce(&SharedWindow<u8>) -> Result<Request>,
) -> Result {
    let (window, owner) = window(id)?;
    ending.run(owner, || window.check_may_block(), || make(&window))
}

/// Starts a group of accesses. `listed` is the error of the one that would have come next, if any.
#[inline(never)]
pub(crate) fn group(
    id: u64,
    (accesses, listed): (Vec<UntypedAccess>, Result),
    local: Option<&mut taglane_request>,
    remote: Option<&mut taglane_request>,
) -> Result {
    let (window, owner) = window(id)?;
    // Even with two requests it waits, if one access is refused after others have started.
    window.check_may_block()?;
    let begin = || {
        let mut second = None;
        let first = || {
            let (reusable, visible, added) = window.start_group(accesses);
            if let Err(fault) = added.map_err(Fault::from).and(listed) {
                // The call's own error is the one to report.
                let _ = (reusable.wait(), visible.wait());
                return Err(fault);
            }
            second = Some(Request::Flush(visible));
            Ok(Request::Accesses(reusable))
        };
        match local {
            Some(_) => requests::start(owner, local, first),
            None => first()?.finish(None),
        }?;
        Ok(second.expect("it is made with the first"))
    };
    match remote {
        Some(_) => requests::start(owner, remote, begin),
        None => begin().map(drop),
    }
}

/// Flushes one member, or with `None` all.
#[inline(never)]
pub(crate) fn flush(id: u64, rank: Option<u32>, timeout: Option<Duration>) -> Result {
    let window = window(id)?.0;
    let flushes = match rank {
        Some(rank) => vec![window.iflush(rank)],
        None => Vec::from_iter((0..window.size()).map(|rank| window.iflush(rank))),
    };
    let pending = Vec::from_iter(flushes.iter().map(Pending::from));
    Pending::wait(&pending, pending.len(), timeout)?;
    Ok(flushes
        .iter()
        .try_for_each(|flush| flush.wait().map(drop))?)
}
