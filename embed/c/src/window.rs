//! Windows, and notified access to them.

use std::ffi::{c_int, c_void};
use std::rc::Rc;

use taglane::raw::Foreign;
use taglane::{Error, SharedWindow, Target, Window};

use crate::arguments::{
    TAGLANE_NO_TAG, check_array, duration_of, filter_of, rank_of, required, source_of, storage_of,
};
use crate::error::{Result, invalid};
use crate::handles::{taglane_comm, taglane_request, taglane_window};
use crate::objects::{Operation, call};
use crate::options::{Transfer, is_immediate, taglane_options};
use crate::shared::Request;
use crate::shared::messages::Ending;
use crate::shared::requests::wait_notified;
use crate::shared::windows as shared;
use crate::status::taglane_status;
use crate::table::is_shared;

/// The arguments that all puts and gets have: the local bytes, the member, offset and tag, and the
/// options.
struct Arguments(
    (*const c_void, usize),
    (c_int, usize, c_int),
    *const taglane_options,
);

impl Arguments {
    /// # Safety
    /// The pointers must be as the header says.
    #[inline(always)]
    unsafe fn check(self, name: &str) -> Result<(Foreign, Target)> {
        let Self((start, len), (rank, offset, tag), options) = self;
        // SAFETY: by the caller's contract.
        let transfer = unsafe { Transfer::new(start, len, name, options) }?;
        let mut target = Target::new(rank_of(rank)?, offset);
        if tag != TAGLANE_NO_TAG {
            target = target.notify(tag);
        }
        if is_immediate(transfer.mode)? {
            target = target.immediate();
        }
        Ok((transfer.buffer, target))
    }
}

const PUT: bool = false;
const GET: bool = true;

/// A put or a get, on a window of either kind.
///
/// # Safety
/// The pointers must be as the header says.
#[inline(always)]
unsafe fn transfer<const IS_GET: bool>(
    window: taglane_window,
    arguments: Arguments,
    ending: Ending<'_>,
) -> c_int {
    // SAFETY: by the caller's contract.
    let check = || unsafe { arguments.check(if IS_GET { "buffer" } else { "data" }) };
    match ending {
        _ if is_shared(window.id) => call(|_| {
            shared::access(window.id, ending, |window| {
                let (bytes, target) = check()?;
                Ok(Request::Transfer(match IS_GET {
                    true => window.iget(bytes, target),
                    false => window.iput(bytes, target),
                }))
            })
        }),
        Ending::Wait(_) => call(|objects| {
            let ((mut bytes, target), window) = (check()?, objects.windows.get(window.id)?);
            Ok(match IS_GET {
                true => window.get(&mut bytes, target),
                false => window.put(&bytes, target),
            }?)
        }),
        Ending::Request(request) => start(window, request, |window| {
            let (bytes, target) = check()?;
            Ok(Operation::Once(match IS_GET {
                true => window.iget(bytes, target),
                false => window.iput(bytes, target),
            }?))
        }),
    }
}

#[inline(always)]
fn start(
    window: taglane_window,
    request: Option<&mut taglane_request>,
    make: impl FnOnce(&Window<u8>) -> Result<Operation>,
) -> c_int {
    call(|objects| {
        let (out, window) = (
            required(request, "request")?,
            objects.windows.entry(window.id)?,
        );
        objects
            .requests
            .add(&mut out.id, window.owner, || make(&window.value))
    })
}

fn start_shared(
    window: taglane_window,
    request: Option<&mut taglane_request>,
    make: impl FnOnce(&SharedWindow<u8>) -> Result<Request>,
) -> c_int {
    call(|_| shared::access(window.id, Ending::Request(request), make))
}

/// Opens a window of `len` bytes on this rank. Every member must call it, each with a length of its
/// own. If `memory` is NULL the bytes are the library's and zeroed, which is faster within a host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_window_open(
    comm: taglane_comm,
    memory: *mut c_void,
    len: usize,
    window: Option<&mut taglane_window>,
) -> c_int {
    call(|objects| {
        let (out, comm) = (required(window, "window")?, objects.comms.entry(comm.id)?);
        objects.windows.add(&mut out.id, comm.owner, || {
            // SAFETY: the caller keeps to the header.
            Ok(Rc::new(match unsafe { storage_of(memory, len) } {
                Some(storage) if len <= isize::MAX as usize => comm.value.register_window(storage),
                // A length that no memory has fails here, and so on the other members too.
                _ => comm.value.allocate_window(len),
            }?))
        })
    })
}

/// Opens a window that has no bytes on this rank but those that it attaches. Every member must call
/// this or `taglane_window_open`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_open_dynamic(
    comm: taglane_comm,
    window: Option<&mut taglane_window>,
) -> c_int {
    call(|objects| {
        let (out, comm) = (required(window, "window")?, objects.comms.entry(comm.id)?);
        (objects.windows).add(&mut out.id, comm.owner, || {
            Ok(Rc::new(comm.value.dynamic_window()?))
        })
    })
}

/// Adds `len` bytes to a dynamic window, and gives the offset by which members reach them. No offset
/// is ever used twice.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_window_attach(
    window: taglane_window,
    memory: *mut c_void,
    len: usize,
    offset: Option<&mut usize>,
) -> c_int {
    call(|objects| {
        let (out, window) = (required(offset, "offset")?, objects.windows.get(window.id)?);
        check_array(memory.cast::<u8>(), len, "memory")?;
        // SAFETY: the caller keeps to the header.
        *out = window.attach(required(unsafe { storage_of(memory, len) }, "memory")?)?;
        Ok(())
    })
}

/// Takes back the bytes that were attached at `offset`. It waits until each rank that has ever
/// accessed them has made a call into the library. Later accesses fail.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_detach(window: taglane_window, offset: usize) -> c_int {
    call(|objects| Ok(objects.windows.get(window.id)?.detach(offset).map(drop)?))
}

/// Gives a member's bytes if they are mapped in this process, and otherwise NULL. The library's own
/// bytes are, on every rank that shares memory with this one.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_memory_of(
    window: taglane_window,
    rank: c_int,
    memory: Option<&mut *mut c_void>,
) -> c_int {
    call(|objects| {
        let start = objects.windows.get(window.id)?.ptr_of(rank_of(rank)?)?;
        *required(memory, "memory")? = start.unwrap_or_default().cast();
        Ok(())
    })
}

/// Gives this rank's bytes. Order your own use of them with peers' by notifications or fences. To
/// poll them for a flag, use `taglane_get` on this rank, which also lands the puts that need it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_memory(
    window: taglane_window,
    memory: Option<&mut *mut c_void>,
) -> c_int {
    call(|objects| {
        *required(memory, "memory")? = objects.windows.get(window.id)?.as_ptr().cast();
        Ok(())
    })
}

/// Gives the number of bytes that a member has.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_len(
    window: taglane_window,
    rank: c_int,
    len: Option<&mut usize>,
) -> c_int {
    call(|objects| {
        *required(len, "len")? = match is_shared(window.id) {
            true => shared::window(window.id)?.0.len_of(rank_of(rank)?),
            false => objects.windows.get(window.id)?.len_of(rank_of(rank)?),
        }?;
        Ok(())
    })
}

/// Writes `len` bytes at `offset` of a member, and returns when `data` may be reused. Unless `tag`
/// is `TAGLANE_NO_TAG`, the member is notified once they are visible. Both may need further calls
/// on this rank; a flush makes sure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_put(
    window: taglane_window,
    data: *const c_void,
    len: usize,
    to: c_int,
    offset: usize,
    tag: c_int,
    options: *const taglane_options,
) -> c_int {
    let arguments = Arguments((data, len), (to, offset, tag), options);
    // SAFETY: the caller keeps to the header.
    unsafe { transfer::<PUT>(window, arguments, Ending::Wait(None)) }
}

/// Reads `len` bytes at `offset` of a member. Unless `tag` is `TAGLANE_NO_TAG`, the member is
/// notified once they have been read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_get(
    window: taglane_window,
    buffer: *mut c_void,
    len: usize,
    from: c_int,
    offset: usize,
    tag: c_int,
    options: *const taglane_options,
) -> c_int {
    let arguments = Arguments((buffer, len), (from, offset, tag), options);
    // SAFETY: the caller keeps to the header.
    unsafe { transfer::<GET>(window, arguments, Ending::Wait(None)) }
}

/// Starts a put, whose request completes when the bytes are visible at the member.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_iput(
    window: taglane_window,
    data: *const c_void,
    len: usize,
    to: c_int,
    offset: usize,
    tag: c_int,
    options: *const taglane_options,
    request: Option<&mut taglane_request>,
) -> c_int {
    let arguments = Arguments((data, len), (to, offset, tag), options);
    // SAFETY: the caller keeps to the header.
    unsafe { transfer::<PUT>(window, arguments, Ending::Request(request)) }
}

/// Starts a put with two requests. `local` completes as soon as `data` may be reused, and `remote`
/// when the bytes are visible at the member.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_iput_split(
    window: taglane_window,
    data: *const c_void,
    len: usize,
    to: c_int,
    offset: usize,
    tag: c_int,
    options: *const taglane_options,
    local: Option<&mut taglane_request>,
    remote: Option<&mut taglane_request>,
) -> c_int {
    call(|objects| {
        let (local, remote) = (required(local, "local")?, required(remote, "remote")?);
        (local.id, remote.id) = (0, 0);
        let window = objects.windows.entry(window.id)?;
        let arguments = Arguments((data, len), (to, offset, tag), options);
        // SAFETY: the caller keeps to the header.
        let (bytes, target) = unsafe { arguments.check("data") }?;
        objects.requests.reserve(2)?;
        let (reusable, visible) = window.value.iput_split(bytes, target)?;
        let requests = &mut objects.requests;
        requests.add(&mut local.id, window.owner, || {
            Ok(Operation::Once(reusable))
        })?;
        requests.add(&mut remote.id, window.owner, || {
            Ok(Operation::Flush(visible))
        })
    })
}

/// Starts a get, whose request completes when `buffer` is full.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_iget(
    window: taglane_window,
    buffer: *mut c_void,
    len: usize,
    from: c_int,
    offset: usize,
    tag: c_int,
    options: *const taglane_options,
    request: Option<&mut taglane_request>,
) -> c_int {
    let arguments = Arguments((buffer, len), (from, offset, tag), options);
    // SAFETY: the caller keeps to the header.
    unsafe { transfer::<GET>(window, arguments, Ending::Request(request)) }
}

/// Makes a persistent request that completes after `count` notifications, with the status of the
/// last, whose `len` is that of its access. `from` and `tag` may be `TAGLANE_ANY`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_notification_init(
    window: taglane_window,
    from: c_int,
    tag: c_int,
    count: u32,
    request: Option<&mut taglane_request>,
) -> c_int {
    start(window, request, |window| {
        let request = window.notification(source_of(from)?, filter_of(tag), count)?;
        Ok(Operation::Notification(request))
    })
}

/// Starts a request that completes after `count` notifications of a shared window, which has no
/// persistent ones.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_notified(
    window: taglane_window,
    from: c_int,
    tag: c_int,
    count: u32,
    request: Option<&mut taglane_request>,
) -> c_int {
    start_shared(window, request, |window| {
        Ok(Request::Notification(window.notified(
            source_of(from)?,
            filter_of(tag),
            count,
        )))
    })
}

/// As `taglane_wait` for a request of `taglane_notified`, and gives the offset of the access that it
/// was last told of.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_wait_notified(
    request: Option<&mut taglane_request>,
    timeout_ns: i64,
    offset: Option<&mut usize>,
    status: Option<&mut taglane_status>,
) -> c_int {
    call(|_| {
        let out = required(offset, "offset")?;
        *out = wait_notified(required(request, "request")?, timeout_ns, status)?;
        Ok(())
    })
}

/// Gives the offset of the access that a completed notification request was last told of.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_notification_offset(
    request: taglane_request,
    offset: Option<&mut usize>,
) -> c_int {
    call(|objects| {
        let Operation::Notification(request) = objects.requests.get(request.id)? else {
            return Err(invalid!("the request is not one for notifications"));
        };
        if request.is_active() {
            return Err(Error::Active.into());
        }
        *required(offset, "offset")? = request.wait()?.offset();
        Ok(())
    })
}

/// Waits until the earlier puts and gets to a member have ended, and their notifications are on
/// their way. With `TAGLANE_ANY` it does so for every member.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_flush(
    window: taglane_window,
    rank: c_int,
    timeout_ns: i64,
) -> c_int {
    call(|objects| {
        if is_shared(window.id) {
            return shared::flush(window.id, source_of(rank)?, duration_of(timeout_ns)?);
        }
        let window = objects.windows.get(window.id)?;
        Ok(match (source_of(rank)?, duration_of(timeout_ns)?) {
            (Some(rank), None) => window.flush(rank),
            (Some(rank), Some(timeout)) => window.iflush(rank)?.wait_timeout(timeout).map(drop),
            (None, None) => window.flush_all(),
            (None, Some(timeout)) => window.flush_all_timeout(timeout),
        }?)
    })
}

/// Starts a flush to one member.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_iflush(
    window: taglane_window,
    rank: c_int,
    request: Option<&mut taglane_request>,
) -> c_int {
    if is_shared(window.id) {
        return start_shared(window, request, |window| {
            Ok(Request::Flush(window.iflush(rank_of(rank)?)))
        });
    }
    start(window, request, |window| {
        Ok(Operation::Flush(window.iflush(rank_of(rank)?)?))
    })
}

/// Flushes, and waits until every member has. Afterwards all see all earlier puts, and accesses need
/// no epoch unless one is open.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_fence(window: taglane_window) -> c_int {
    call(|objects| Ok(objects.windows.get(window.id)?.fence()?))
}

/// Ends this rank's locks and access epoch, fences, and frees the window. Every member must call it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_window_close(window: Option<&mut taglane_window>) -> c_int {
    call(|objects| {
        let handle = required(window, "window")?;
        if is_shared(handle.id) {
            let window = crate::shared::objects().windows.take(&mut handle.id);
            return window.map(drop);
        }
        let window = objects.windows.entry(handle.id)?;
        if Rc::strong_count(&window.value) > 1 {
            // The worker lets go of a shared handle that has been freed in its next call.
            objects.workers.get(window.owner)?.worker.progress();
        }
        if Rc::strong_count(&window.value) > 1 {
            return Err(invalid!(
                "close the window's active messages first, and its shared handles"
            ));
        }
        let window = Rc::into_inner(objects.windows.take(&mut handle.id)?);
        window.map(Window::close).transpose()?;
        Ok(())
    })
}
