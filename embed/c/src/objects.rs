//! Each thread's objects, and the guard that every call from C goes through.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::ffi::{CString, c_int};
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use taglane::raw::Foreign;
use taglane::{
    ActiveMessages, Communicator, Field, HaloPlan, Handle, Lane, Message, Persistent, Request,
    Window, Worker,
};

use crate::error::{Fault, Result, TAGLANE_ERROR_INTERNAL, TAGLANE_OK, invalid};
use crate::table::Table;

/// A worker, and what C has been lent from it.
pub(crate) struct Rank {
    pub worker: Ownership,
    pub world: u64,
    pub report: CString,
    pub transports: OnceCell<CString>,
}

/// Who has a worker.
pub(crate) enum Ownership {
    Owned(Worker),
    /// This is its progress thread, which takes this out of the table before the worker moves.
    Lent(*const Worker),
}

impl Deref for Ownership {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        match self {
            Self::Owned(worker) => worker,
            // SAFETY: see the variant.
            Self::Lent(worker) => unsafe { &**worker },
        }
    }
}

impl Rank {
    /// The worker, for what a progress thread does by itself.
    pub(crate) fn owned(&self) -> Result<&Worker> {
        match &self.worker {
            Ownership::Owned(worker) => Ok(worker),
            Ownership::Lent(_) => Err(invalid!(
                "a progress thread serves its own worker, and taglane_thread_close closes it"
            )),
        }
    }
}

/// What a request handle names.
pub(crate) enum Operation {
    Once(Request<Foreign>),
    Persistent(Persistent<Foreign>),
    Accesses(Request<Vec<Foreign>>),
    Flush(Request<()>),
    Notification(Persistent<()>),
}

pub(crate) struct OpenLane {
    pub lane: Lane<u8>,
    pub slot_len: usize,
}

pub(crate) struct Halo {
    pub plan: HaloPlan,
    pub fields: Vec<Field<u8>>,
}

/// A request that is not null, and its place in the caller's array.
pub(crate) struct Listed<'a>(pub &'a Handle, pub usize);

/// Lists that are kept between calls, so that a warm wait allocates nothing.
pub(crate) struct Scratch {
    pub listed: Vec<Listed<'static>>,
    pub found: Vec<usize>,
}

impl Scratch {
    const fn new() -> Self {
        Self {
            listed: Vec::new(),
            found: Vec::new(),
        }
    }
}

pub(crate) struct Objects {
    pub workers: Table<Rank>,
    pub comms: Table<Communicator>,
    pub requests: Table<Operation>,
    pub messages: Table<Message>,
    pub lanes: Table<OpenLane>,
    pub halos: Table<Halo>,
    /// The state of each counts the handlers that have run.
    pub actives: Table<ActiveMessages<u64>>,
    pub windows: Table<Rc<Window<u8>>>,
    pub scratch: Scratch,
}

thread_local! {
    // It is never dropped. That would run inside `exit`: before the handlers that may still close a
    // worker, after the buffers on the stack have gone, and in a forked child too.
    static OBJECTS: ManuallyDrop<RefCell<Objects>> = const {
        ManuallyDrop::new(RefCell::new(Objects {
            workers: Table::new("worker"),
            comms: Table::new("communicator"),
            requests: Table::new("request"),
            messages: Table::new("message"),
            lanes: Table::new("lane"),
            halos: Table::new("halo plan"),
            actives: Table::new("active messages"),
            windows: Table::new("window"),
            scratch: Scratch::new(),
        }))
    };
}

impl Objects {
    /// Gives handles to a worker and to its world.
    pub(crate) fn add_worker(&mut self, out: &mut u64, worker: Ownership) -> Result {
        let rank = Rank {
            worker,
            world: 0,
            report: CString::default(),
            transports: OnceCell::new(),
        };
        self.workers.add(out, 0, || Ok(rank))?;
        let Rank { worker, world, .. } = self.workers.get_mut(*out)?;
        let added = self.comms.add(world, *out, || Ok(worker.world().clone()));
        added.inspect_err(|_| drop(self.workers.take(out)))
    }

    /// Drops all that was made from a worker that has been taken out.
    pub(crate) fn sweep(&mut self, worker: u64) {
        self.actives.sweep(worker);
        self.requests.sweep(worker);
        self.messages.sweep(worker);
        self.lanes.sweep(worker);
        self.halos.sweep(worker);
        self.windows.sweep(worker);
        self.comms.sweep(worker);
        self.workers.sweep(worker);
        self.scratch = Scratch::new();
    }
}

/// Runs the body of a C function on this thread's objects, and gives its code.
#[inline(always)]
pub(crate) fn call(body: impl FnOnce(&mut Objects) -> Result) -> c_int {
    guard(|| with_objects(body))
}

#[inline(always)]
pub(crate) fn with_objects(body: impl FnOnce(&mut Objects) -> Result) -> Result {
    // A body inside `with` would not be inlined, and the lookup would become an indirect call.
    let objects = OBJECTS.with(|objects| &raw const **objects);
    // SAFETY: it is this thread's, and has no destructor, so it lasts as long as the thread.
    match unsafe { &*objects }.try_borrow_mut() {
        Ok(mut objects) => body(&mut objects),
        Err(_) => Err(invalid!(
            "the library was called from a handler of an active message, a signal handler or a callback"
        )),
    }
}

/// Runs a handler or a callback, in which calls are refused. They would be anyway inside a call, but
/// a progress thread runs these between its tasks too.
pub(crate) fn without_calls<T>(callback: impl FnOnce() -> T) -> T {
    OBJECTS.with(|objects| {
        let _borrowed = objects.try_borrow_mut();
        callback()
    })
}

/// Turns an outcome or a panic into a code.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => TAGLANE_OK,
        Ok(Err(fault)) => fault.0,
        Err(panic) => panicked(panic).0,
    }
}

#[cold]
fn panicked(panic: Box<dyn Any + Send>) -> Fault {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied());
    let text = text.unwrap_or("no cause was given");
    Fault::new(
        TAGLANE_ERROR_INTERNAL,
        &format_args!("a bug in taglane: {text}"),
    )
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;
    use crate::error::{TAGLANE_ERROR_INVALID, taglane_error_message};

    fn message() -> String {
        // SAFETY: the message always ends in a zero.
        let text = unsafe { CStr::from_ptr(taglane_error_message()) };
        text.to_string_lossy().into_owned()
    }

    #[test]
    fn a_panic_becomes_a_code_and_later_calls_work() {
        assert_eq!(call(|_| panic!("slot {}", 7)), TAGLANE_ERROR_INTERNAL);
        assert_eq!(message(), "a bug in taglane: slot 7");
        assert_eq!(call(|_| Ok(())), TAGLANE_OK);
    }

    #[test]
    fn a_call_inside_a_call_is_refused() {
        let code = call(|_| Err(Fault(call(|_| Ok(())))));
        assert_eq!(code, TAGLANE_ERROR_INVALID);
    }

    #[test]
    fn a_long_message_is_cut_short() {
        call(|_| Err(invalid!("{}", "x".repeat(5000))));
        assert_eq!(message(), "x".repeat(2047));
    }
}
