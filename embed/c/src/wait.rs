//! Waiting for one, any, some or all of a worker's requests.

use std::ffi::c_int;
use std::mem;

use taglane::{Error, Handle};

use crate::arguments::{array, duration_of, required};
use crate::error::{Fault, Result};
use crate::handles::taglane_request;
use crate::objects::{Listed, Operation, Scratch, call};
use crate::request::different_workers;
use crate::shared::requests as shared;
use crate::status::{report, taglane_status};
use crate::table::{Table, is_shared};

impl AsRef<Handle> for Listed<'_> {
    #[inline(always)]
    fn as_ref(&self) -> &Handle {
        self.0
    }
}

/// Goes through the requests that are not null, checking that they are live and of one worker.
#[inline(always)]
fn visit<'a>(
    table: &'a Table<Operation>,
    requests: &[taglane_request],
    mut each: impl FnMut(Listed<'a>),
) -> Result {
    let mut owner = None;
    for (index, request) in requests.iter().enumerate().filter(|(_, r)| r.id != 0) {
        let entry = table.entry(request.id)?;
        if *owner.get_or_insert(entry.owner) != entry.owner {
            return Err(different_workers());
        }
        each(Listed(entry.value.handle(), index));
    }
    Ok(())
}

impl Scratch {
    /// Gives `wait` the requests that are not null, and a list for the indices that it finds.
    #[inline(always)]
    fn with_listed<T>(
        &mut self,
        table: &Table<Operation>,
        requests: &[taglane_request],
        wait: impl FnOnce(&[Listed<'_>], &mut Vec<usize>) -> Result<T>,
    ) -> Result<T> {
        let mut listed = mem::take(&mut self.listed);
        let room = listed.try_reserve(requests.len());
        room.map_err(|cause| Error::Exhausted(cause.to_string()))?;
        visit(table, requests, |request| listed.push(request))?;
        let outcome = wait(&listed, &mut self.found);
        // Collecting in place keeps the allocation and ends the borrows.
        listed.clear();
        self.listed = listed.into_iter().map(|_| unreachable!()).collect();
        outcome
    }
}

/// Completions that are being reported, and the first error among them.
struct Harvest<'a> {
    table: &'a mut Table<Operation>,
    /// The caller's, or none.
    statuses: std::slice::IterMut<'a, taglane_status>,
    failure: Option<Error>,
}

impl<'a> Harvest<'a> {
    fn new(table: &'a mut Table<Operation>, statuses: &'a mut [taglane_status]) -> Self {
        Self {
            table,
            statuses: statuses.iter_mut(),
            failure: None,
        }
    }

    /// Waits for a request that is not null, reports it, and frees it unless it is persistent.
    #[inline(always)]
    fn reap(&mut self, request: &mut taglane_request) -> Result {
        let mut outcome = Ok(taglane::Status::EMPTY);
        if request.id != 0 {
            let operation = self.table.get(request.id)?;
            outcome = operation.handle().wait();
            if !operation.is_persistent() {
                self.table.take(&mut request.id)?.detach();
            }
        }
        if let Err(error) = report(outcome, self.statuses.next()) {
            self.failure.get_or_insert(error);
        }
        Ok(())
    }

    fn end(self) -> Result {
        self.failure.map_or(Ok(()), |error| Err(Fault::from(error)))
    }
}

/// # Safety
/// As for [`array`].
unsafe fn statuses_of<'a>(
    start: *mut taglane_status,
    count: usize,
) -> Result<&'a mut [taglane_status]> {
    // SAFETY: by the caller's contract.
    unsafe { array(start, if start.is_null() { 0 } else { count }, "statuses") }
}

/// Waits until a request has completed, and returns its error, if any. Unless it is persistent,
/// it is then freed and its handle made null. After a timeout it is still active.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_wait(
    request: Option<&mut taglane_request>,
    timeout_ns: i64,
    status: Option<&mut taglane_status>,
) -> c_int {
    call(|objects| {
        let request = required(request, "request")?;
        if is_shared(request.id) {
            let statuses = status.map(std::slice::from_mut).unwrap_or_default();
            return shared::wait_all(std::slice::from_mut(request), timeout_ns, statuses);
        }
        let id = &mut request.id;
        let operation = objects.requests.get(*id)?;
        let outcome = match duration_of(timeout_ns)? {
            None => operation.handle().wait(),
            Some(timeout) if timeout.is_zero() => operation
                .handle()
                .test()
                .transpose()
                .unwrap_or(Err(Error::Timeout)),
            Some(timeout) => operation.handle().wait_timeout(timeout),
        };
        if !operation.is_persistent() && !matches!(outcome, Err(Error::Timeout)) {
            objects.requests.take(id)?.detach();
        }
        Ok(report(outcome, status)?)
    })
}

/// As `taglane_wait` for different requests of one worker, of which null ones are passed over. It
/// returns the first error among them. After a timeout, none has been freed or reported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_wait_all(
    requests: *mut taglane_request,
    count: usize,
    timeout_ns: i64,
    statuses: *mut taglane_status,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let (requests, statuses) = unsafe {
            (
                array(requests, count, "requests")?,
                statuses_of(statuses, count)?,
            )
        };
        if shared::are_shared(requests) {
            return shared::wait_all(requests, timeout_ns, statuses);
        }
        match duration_of(timeout_ns)? {
            // Reaping waits for each in turn.
            None => visit(&objects.requests, requests, |_| {})?,
            Some(timeout) => {
                let wait = |listed: &[Listed<'_>], _: &mut _| {
                    // Any other error is a request's own, and is reported below.
                    match taglane::wait_all_timeout(listed, timeout) {
                        Err(Error::Timeout) => Err(Error::Timeout.into()),
                        _ => Ok(()),
                    }
                };
                (objects.scratch).with_listed(&objects.requests, requests, wait)?;
            }
        }
        let mut harvest = Harvest::new(&mut objects.requests, statuses);
        requests
            .iter_mut()
            .try_for_each(|request| harvest.reap(request))?;
        harvest.end()
    })
}

/// As `taglane_wait` for whichever request completes first. Null ones are passed over, as are
/// persistent ones that have been reported since they started. If none completed, or none is left
/// to wait for, `index` is `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_wait_any(
    requests: *mut taglane_request,
    count: usize,
    timeout_ns: i64,
    index: Option<&mut usize>,
    status: Option<&mut taglane_status>,
) -> c_int {
    call(|objects| {
        let index = required(index, "index")?;
        *index = count;
        // SAFETY: the caller keeps to the header.
        let requests = unsafe { array(requests, count, "requests") }?;
        if shared::are_shared(requests) {
            let found = (std::slice::from_mut(index), &mut 0);
            let statuses = status.map(std::slice::from_mut).unwrap_or_default();
            return shared::wait_some(requests, timeout_ns, found, statuses);
        }
        let found = objects
            .scratch
            .with_listed(&objects.requests, requests, |listed, _| {
                let found = match duration_of(timeout_ns)? {
                    None => taglane::wait_any(listed),
                    Some(timeout) => taglane::wait_any_timeout(listed, timeout),
                };
                Ok(found?.map(|found| listed[found].1))
            })?;
        *index = found.unwrap_or(count);
        let statuses = status.map(std::slice::from_mut).unwrap_or_default();
        let mut harvest = Harvest::new(&mut objects.requests, statuses);
        harvest.reap(
            requests
                .get_mut(*index)
                .unwrap_or(&mut taglane_request { id: 0 }),
        )?;
        harvest.end()
    })
}

/// As `taglane_wait_any`, but reports every request that has completed, and returns the first
/// error among them. `indices` and `statuses` have room for `count`, and get `completed` entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_wait_some(
    requests: *mut taglane_request,
    count: usize,
    timeout_ns: i64,
    completed: Option<&mut usize>,
    indices: *mut usize,
    statuses: *mut taglane_status,
) -> c_int {
    call(|objects| {
        let completed = required(completed, "completed")?;
        *completed = 0;
        // SAFETY: the caller keeps to the header.
        let (requests, indices, statuses) = unsafe {
            (
                array(requests, count, "requests")?,
                array(indices, count, "indices")?,
                statuses_of(statuses, count)?,
            )
        };
        if shared::are_shared(requests) {
            return shared::wait_some(requests, timeout_ns, (indices, completed), statuses);
        }
        *completed =
            objects
                .scratch
                .with_listed(&objects.requests, requests, |listed, found| {
                    match duration_of(timeout_ns)? {
                        None => taglane::wait_some(listed, found),
                        Some(timeout) => taglane::wait_some_timeout(listed, found, timeout),
                    }?;
                    for (index, &found) in indices.iter_mut().zip(&*found) {
                        *index = listed[found].1;
                    }
                    Ok(found.len())
                })?;
        let mut harvest = Harvest::new(&mut objects.requests, statuses);
        for &index in &indices[..*completed] {
            harvest.reap(&mut requests[index])?;
        }
        harvest.end()
    })
}
