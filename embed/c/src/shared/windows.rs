//! Accesses to a shared window.

use std::sync::Arc;
use std::time::Duration;

use taglane::SharedWindow;
use taglane::raw::Pending;

use super::messages::Ending;
use super::store::{Request, objects};
use crate::error::Result;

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
