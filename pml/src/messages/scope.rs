//! Nonblocking sends and receives on borrowed buffers.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::marker::PhantomData;

use taglane_request::Id;

use crate::engine::Engine;
use crate::messages::handle::{Seen, has_handle};
use crate::{
    Communicator, Error, Handle, Mode, RecvData, RecvTag, Result, SendData, SendTag, Source,
};

/// How long a panic waits for peers to end a scope's requests. Longer would spare more programs
/// that catch the panic a copy, and keep every job that ends by it waiting.
const PANIC_PATIENCE: std::time::Duration = std::time::Duration::from_secs(1);

/// Starts requests on borrowed buffers. See [`Communicator::scope`].
///
/// A buffer stays borrowed until the scope ends, whatever becomes of its request:
///
/// ```compile_fail,E0506
/// # fn f(world: &taglane::Communicator) -> taglane::Result<()> {
/// let mut data = [0u8; 64];
/// world.scope(|scope| {
///     std::mem::forget(scope.irecv(&mut data, 1, 0)?);
///     data[0] = 1;
///     Ok(())
/// })
/// # }
/// ```
///
/// And it must outlive the scope:
///
/// ```compile_fail,E0597
/// # fn f(world: &taglane::Communicator) -> taglane::Result<()> {
/// world.scope(|scope| {
///     let data = [0u8; 64];
///     scope.isend(&data, 1, 0)?;
///     Ok(())
/// })
/// # }
/// ```
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    communicator: &'env Communicator,
    requests: RefCell<Vec<Id>>,
    /// Invariant, so that neither lifetime can shrink to admit a buffer that dies too soon.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// A request in a [`Scope`]. It dereferences to its [`Handle`], and need not be kept.
pub struct Scoped<'scope>(Handle, PhantomData<&'scope ()>);

has_handle!([] Scoped<'_>, 0);

impl Drop for Scoped<'_> {
    #[inline]
    fn drop(&mut self) {
        // The caller has seen its outcome, so the scope must not report it again.
        if let (true, Some(id)) = (self.seen.get().contains(Seen::OUTCOME), self.id) {
            self.communicator.local().engine().free(id);
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a send.
    #[inline]
    pub fn isend(
        &'scope self,
        data: &'scope (impl SendData + ?Sized),
        to: u32,
        tag: impl SendTag,
    ) -> Result<Scoped<'scope>> {
        self.isend_in(Mode::Standard, data, to, tag)
    }

    /// As [`isend`](Self::isend), in a chosen mode.
    #[inline]
    pub fn isend_in(
        &'scope self,
        mode: Mode,
        data: &'scope (impl SendData + ?Sized),
        to: u32,
        tag: impl SendTag,
    ) -> Result<Scoped<'scope>> {
        // SAFETY: `data` is borrowed for the scope, which outlasts its requests.
        let (buffer, tag) = (unsafe { data.memory().buffer() }?, tag.tag()?);
        let (local, context) = (self.communicator.local(), self.communicator.context());
        let id = local.engine().send(context, to, tag, &buffer, mode)?;
        Ok(self.adopt(id))
    }

    /// Starts a receive.
    #[inline]
    pub fn irecv(
        &'scope self,
        buffer: &'scope mut (impl RecvData + ?Sized),
        from: impl Source,
        tag: impl RecvTag,
    ) -> Result<Scoped<'scope>> {
        // SAFETY: `buffer` is borrowed for the scope, which outlasts its requests.
        let (buffer, tag) = (unsafe { buffer.memory_mut().buffer() }?, tag.filter()?);
        let (local, context) = (self.communicator.local(), self.communicator.context());
        let id = local.engine().irecv(context, from.source(), tag, buffer)?;
        Ok(self.adopt(Some(id)))
    }

    #[inline(always)]
    fn adopt(&self, id: Option<Id>) -> Scoped<'scope> {
        if let Some(id) = id {
            self.requests.borrow_mut().push(id);
        }
        Scoped(Handle::new(self.communicator, id), PhantomData)
    }
}

/// Ends a scope's requests, also when a panic unwinds. The caller of `scope` cannot reach it.
struct Ending<'a> {
    communicator: &'a Communicator,
    requests: &'a RefCell<Vec<Id>>,
}

impl Ending<'_> {
    /// Waits for every request and frees it. Gives the first error.
    #[inline]
    fn drain(&self) -> Result<()> {
        let mut requests = self.requests.take();
        let (mut done, mut first_error) = (0, None);
        let check = |engine: &mut Engine| {
            for &id in &requests[done..] {
                match engine.outcome(id) {
                    Err(Error::Active) => return None,
                    Ok(_) | Err(Error::Stale) => {}
                    Err(error) => _ = first_error.get_or_insert(error),
                }
                engine.free(id);
                done += 1;
            }
            Some(())
        };
        let local = self.communicator.local();
        local.wait_for(None, check)?;
        requests.clear();
        local.spare_lists.borrow_mut().push(requests);
        first_error.map_or(Ok(()), Err)
    }

    /// Takes the buffers back from the requests whose peers do not answer soon.
    fn stop_waiting_for_peers(&self) {
        let (local, mut requests) = (self.communicator.local(), self.requests.take());
        let mut active = requests.iter().peekable();
        let _ = local.wait_for(Some(PANIC_PATIENCE), |engine| {
            while active.next_if(|&&id| !engine.is_active(id)).is_some() {}
            active.peek().is_none().then_some(())
        });
        let mut engine = local.engine();
        requests.retain(|&id| !(engine.is_active(id) && engine.release_buffer(id)));
        self.requests.replace(requests);
    }
}

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        if self.requests.borrow().capacity() == 0 {
            return;
        }
        // Latest first, so that no message skips a receive that is about to be withdrawn.
        for &id in self.requests.borrow().iter().rev() {
            // One that was reported and freed is stale, which is as good as ended.
            let _ = self.communicator.local().engine().cancel(id);
        }
        if std::thread::panicking() {
            self.stop_waiting_for_peers();
        }
        // The scope has an error or a panic of its own to report.
        let _ = self.drain();
    }
}

impl Communicator {
    /// Runs `body`, which may start sends and receives on buffers that it borrows.
    ///
    /// If it returns `Ok`, the scope waits for all of them, and gives the first error that no test
    /// or wait has reported. If it returns `Err` or panics, those that have not matched are
    /// withdrawn, and the rest are waited for. A panic waits for a peer for only a second.
    ///
    /// ```
    /// # let worker = taglane::Worker::from_env()?;
    /// # let world = worker.world();
    /// let mut row = [0, 1, 2, 3, 0];
    /// let (halo, inner) = row.split_at_mut(1);
    /// world.scope(|scope| {
    ///     scope.irecv(halo, 0, 9)?;
    ///     scope.isend(&inner[2..3], 0, 9)?;
    ///     Ok(())
    /// })?;
    /// assert_eq!(row, [3, 1, 2, 3, 0]);
    /// # Ok::<(), taglane::Error>(())
    /// ```
    #[inline]
    pub fn scope<'env, T>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let list = self.local().spare_lists.borrow_mut().pop();
        let scope = Scope {
            communicator: self,
            requests: RefCell::new(list.unwrap_or_default()),
            lifetimes: PhantomData,
        };
        let ending = Ending {
            communicator: self,
            requests: &scope.requests,
        };
        let value = body(&scope)?;
        ending.drain().map(|()| value)
    }
}
