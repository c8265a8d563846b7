//! Windows, and notified access to them.

use std::ffi::{c_int, c_void};
use std::rc::Rc;

use taglane::{Error, SharedWindow, Target, Window};

use crate::arguments::{
    TAGLANE_NO_TAG, check_array, duration_of, filter_of, rank_of, required, source_of, storage_of,
};
use crate::error::{Result, invalid};
use crate::handles::{taglane_comm, taglane_request, taglane_window};
use crate::objects::{Operation, call};
use crate::options::{Transfer, taglane_options};
use crate::shared::Request;
use crate::shared::messages::Ending;
use crate::shared::windows as shared;
use crate::table::is_shared;

#[inline(always)]
fn target_of(rank: c_int, offset: usize, tag: c_int, transfer: &Transfer) -> Result<Target> {
    let mut target = Target::new(rank_of(rank)?, offset);
    if tag != TAGLANE_NO_TAG {
        target = target.notify(tag);
    }
    if transfer.is_immediate()? {
        target = target.immediate();
    }
    Ok(target)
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
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let transfer = unsafe { Transfer::new(data, len, "data", options) }?;
        let target = target_of(to, offset, tag, &transfer)?;
        if is_shared(window.id) {
            return shared::access(window.id, Ending::Wait(None), |window| {
                Ok(Request::Transfer(window.iput(transfer.buffer, target)))
            });
        }
        Ok(objects
            .windows
            .get(window.id)?
            .put(&transfer.buffer, target)?)
    })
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
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let mut transfer = unsafe { Transfer::new(buffer, len, "buffer", options) }?;
        let target = target_of(from, offset, tag, &transfer)?;
        if is_shared(window.id) {
            return shared::access(window.id, Ending::Wait(None), |window| {
                Ok(Request::Transfer(window.iget(transfer.buffer, target)))
            });
        }
        Ok(objects
            .windows
            .get(window.id)?
            .get(&mut transfer.buffer, target)?)
    })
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
    let prepare = || {
        // SAFETY: the caller keeps to the header.
        let transfer = unsafe { Transfer::new(data, len, "data", options) }?;
        target_of(to, offset, tag, &transfer).map(|target| (transfer.buffer, target))
    };
    if is_shared(window.id) {
        return start_shared(window, request, |window| {
            prepare().map(|(bytes, target)| Request::Transfer(window.iput(bytes, target)))
        });
    }
    start(window, request, |window| {
        let (bytes, target) = prepare()?;
        Ok(Operation::Once(window.iput(bytes, target)?))
    })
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
        // SAFETY: the caller keeps to the header.
        let transfer = unsafe { Transfer::new(data, len, "data", options) }?;
        let target = target_of(to, offset, tag, &transfer)?;
        objects.requests.reserve(2)?;
        let (reusable, visible) = window.value.iput_split(transfer.buffer, target)?;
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
    let prepare = || {
        // SAFETY: the caller keeps to the header.
        let transfer = unsafe { Transfer::new(buffer, len, "buffer", options) }?;
        target_of(from, offset, tag, &transfer).map(|target| (transfer.buffer, target))
    };
    if is_shared(window.id) {
        return start_shared(window, request, |window| {
            prepare().map(|(bytes, target)| Request::Transfer(window.iget(bytes, target)))
        });
    }
    start(window, request, |window| {
        let (bytes, target) = prepare()?;
        Ok(Operation::Once(window.iget(bytes, target)?))
    })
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
        Ok(Request::Plain(window.notified(
            source_of(from)?,
            filter_of(tag),
            count,
        )))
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
            Ok(Request::Plain(window.iflush(rank_of(rank)?)))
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
