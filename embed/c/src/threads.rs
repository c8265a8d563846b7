//! Sharing a worker between threads, and opening one on a thread of its own.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

use taglane::{Error, ProgressThread, Worker};

use crate::arguments::required;
use crate::bootstrap::{join, taglane_worker_options};
use crate::error::{Fault, Record, Result, TAGLANE_ERROR_ACTIVE, TAGLANE_OK};
use crate::handles::{taglane_comm, taglane_thread, taglane_window, taglane_worker};
use crate::objects::{Ownership, call, guard, with_objects};
use crate::progress::{Ending, Thread, end, threads};
use crate::{options, shared};

/// What `taglane_thread_run` runs. It returns `TAGLANE_OK`, or an error code that is passed on.
pub type taglane_task =
    Option<unsafe extern "C" fn(context: *mut c_void, worker: taglane_worker) -> c_int>;

/// Pointers of the caller's, which it has agreed to have used on the progress thread.
struct Carried<T>(T);

// SAFETY: the caller waits while the other thread has them.
unsafe impl<T> Send for Carried<T> {}

impl<T> Carried<T> {
    /// A closure that only named the field would capture that, and not be `Send`.
    fn into_inner(self) -> T {
        self.0
    }
}

/// Runs `body` on the progress thread, and makes its error this thread's last.
fn run<T: Send + 'static>(
    progress: &ProgressThread,
    body: impl FnOnce(&Worker) -> Result<T> + Send + 'static,
) -> Result<T> {
    (progress.run(|worker| Ok(body(worker).map_err(Record::of)))?).map_err(Record::restore)
}

/// As `taglane_worker_open`, on a new thread that keeps the worker's transfers moving, and sleeps
/// when there are none. That thread blocks all signals, and is the one that calls `all_gather`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_thread_open(
    options: *const taglane_worker_options,
    thread: Option<&mut taglane_thread>,
) -> c_int {
    guard(|| {
        let out = &mut required(thread, "thread")?.id;
        *out = 0;
        // SAFETY: the caller keeps to the header.
        let options = Carried(unsafe { options::read(options) }?);
        let (ending, refusal) = (Arc::new(Ending::default()), Arc::new(OnceLock::new()));
        let (told, refused) = (Arc::clone(&ending), Arc::clone(&refusal));
        let open = move || {
            taglane::raw::Foreign::expect();
            // SAFETY: the caller keeps to the header, and waits until this has returned.
            let joined = unsafe { join(options.into_inner()) };
            joined.map_err(|fault| {
                refused.get_or_init(|| Record::of(fault));
                Error::Closed
            })
        };
        let progress = ProgressThread::spawn_with(open, move |worker| end(worker, &told)).map_err(
            |error| {
                refusal
                    .get()
                    .cloned()
                    .map_or_else(|| error.into(), Record::restore)
            },
        )?;
        crate::exit::prepare();

        let told = Arc::clone(&ending);
        let worker = run(&progress, move |worker| {
            let mut id = 0;
            with_objects(|objects| objects.add_worker(&mut id, Ownership::Lent(worker)))?;
            Ok(*told.worker.get_or_init(|| id))
        })?;
        let (mut world, shared) = (taglane_comm { id: 0 }, progress.world().clone());
        (shared::objects().comms).add(&mut world.id, worker, || Ok(shared))?;
        let thread = Arc::new(Thread {
            progress,
            ending,
            worker: taglane_worker { id: worker },
            world,
            opener: (std::process::id(), std::thread::current().id()),
        });
        // Should it find no room, it is closed after the table's lock.
        let added = threads().add(out, 0, || Ok(Arc::clone(&thread)));
        drop(thread);
        added
    })
}

/// Gives the shared communicator of all ranks. It is the same each time.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_thread_world(
    thread: taglane_thread,
    world: Option<&mut taglane_comm>,
) -> c_int {
    call(|_| {
        *required(world, "world")? = threads().get(thread.id)?.world;
        Ok(())
    })
}

/// Runs `task` on the progress thread, waits for it, and returns its code with that thread's last
/// message. Tasks run one at a time. One may make any call on its `worker` but close it, and the
/// handles that it makes last for later tasks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_thread_run(
    thread: taglane_thread,
    task: taglane_task,
    context: *mut c_void,
) -> c_int {
    call(|_| {
        let (task, context) = (required(task, "task")?, Carried(context));
        let thread = Arc::clone(threads().get(thread.id)?);
        let worker = thread.worker;
        run(&thread.progress, move |_| {
            // SAFETY: the caller keeps to the header.
            match unsafe { task(context.into_inner(), worker) } {
                TAGLANE_OK => Ok(()),
                code => Err(Fault(code)),
            }
        })
    })
}

/// As `taglane_worker_close`, from any thread, and ends the progress thread. What other threads are
/// waiting for fails with `TAGLANE_ERROR_STALE`. While a task runs it is `TAGLANE_ERROR_ACTIVE`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_thread_close(thread: Option<&mut taglane_thread>) -> c_int {
    call(|_| {
        let (id, mut all) = (&mut required(thread, "thread")?.id, threads());
        if Arc::strong_count(all.get(*id)?) > 1 {
            let why = "the progress thread is running a task";
            return Err(Fault::new(TAGLANE_ERROR_ACTIVE, &why));
        }
        let thread = Arc::into_inner(all.take(id)?);
        drop(all);
        Ok(thread.map_or(Ok(()), |thread| thread.progress.close())?)
    })
}

/// Gives a handle to the same communicator that any thread may use, until `taglane_comm_free` frees
/// that handle or the worker is closed. From now on every call on the worker takes a lock.
///
/// It takes all sends, receives, probes and collective calls that are not persistent, and their
/// requests and messages are shared too. A thread that waits makes progress for all. The worker's own
/// thread may start and test such calls, but one that would block it is `TAGLANE_ERROR_INVALID`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_share(
    comm: taglane_comm,
    shared: Option<&mut taglane_comm>,
) -> c_int {
    call(|objects| {
        let (out, comm) = (required(shared, "shared")?, objects.comms.entry(comm.id)?);
        out.id = 0;
        let shared = comm.value.share()?;
        let mut all = shared::objects();
        all.comms
            .add(&mut out.id, comm.owner, || Ok(shared.clone()))
    })
}

/// Gives a handle to the same window that any thread may use, for puts, gets, flushes,
/// `taglane_fetch_and_op`, `taglane_window_access` and `taglane_notified`. Those need no epoch, and
/// cannot reach attached bytes. `taglane_window_close` frees only that handle, and must do so before
/// it closes the window.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_share(
    window: taglane_window,
    shared: Option<&mut taglane_window>,
) -> c_int {
    call(|objects| {
        let out = required(shared, "shared")?;
        out.id = 0;
        let window = objects.windows.entry(window.id)?;
        let shared = Arc::new(window.value.clone().share_held()?);
        let mut all = shared::objects();
        (all.windows).add(&mut out.id, window.owner, || Ok(shared.clone()))
    })
}

/// Makes progress for other threads, and sleeps when there is none to make, until they have freed
/// every handle that was shared from this worker, and every request of those.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_worker_serve(worker: taglane_worker) -> c_int {
    call(|objects| {
        objects.workers.get(worker.id)?.owned()?.serve();
        Ok(())
    })
}
