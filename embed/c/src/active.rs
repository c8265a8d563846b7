//! Active messages.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::rc::Rc;

use taglane::{ActiveMessage, Payload};

use crate::arguments::{const_array, duration_of, rank_of, required};
use crate::error::{Result, invalid};
use crate::handles::{taglane_active, taglane_comm, taglane_window};
use crate::objects::{call, guard, without_calls};

/// The offset of an active message whose payload lands in no window: a short or a medium one.
pub const TAGLANE_NO_OFFSET: i64 = -2147483645;

/// What a handler is given. All of it lasts until the handler returns.
#[repr(C)]
pub struct taglane_active_message {
    /// The rank that sent it.
    pub source: c_int,
    pub arguments: *const u64,
    pub argument_count: usize,
    /// A medium payload is aligned to 8 bytes, and a long one is in the window.
    pub payload: *const c_void,
    pub len: usize,
    /// Where in the window, or `TAGLANE_NO_OFFSET`.
    pub offset: i64,
}

/// A handler must return, and should not block. Of this library it may call only
/// `taglane_active_reply` and the functions that tell of errors: any other gives
/// `TAGLANE_ERROR_INVALID`.
pub type taglane_handler =
    Option<unsafe extern "C" fn(context: *mut c_void, message: *const taglane_active_message)>;

thread_local! {
    /// The `ActiveMessage` of the handler that this thread is in, or null.
    static CURRENT: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

/// The caller's context, and this rank's window or null.
#[derive(Clone, Copy)]
struct Addresses(*mut c_void, *mut u8);

// SAFETY: they are only handed to the caller's handlers, on the worker's thread.
unsafe impl Send for Addresses {}

impl Addresses {
    /// # Safety
    /// The handler must keep to the header.
    unsafe fn run(self, handler: taglane_handler, message: &mut ActiveMessage<'_>) {
        let (payload, len, offset) = match (message.landed(), message.payload()) {
            (None, medium) => (medium.as_ptr(), medium.len(), TAGLANE_NO_OFFSET),
            (Some(at), _) => (
                self.1.wrapping_add(at.start) as _,
                at.len(),
                at.start as i64,
            ),
        };
        let given = taglane_active_message {
            source: message.source() as c_int,
            arguments: message.arguments().as_ptr(),
            argument_count: message.arguments().len(),
            payload: payload.cast(),
            len,
            offset,
        };
        let outer = CURRENT.replace(ptr::from_mut(message).cast());
        if let Some(handler) = handler {
            // SAFETY: by the caller's contract.
            without_calls(|| unsafe { handler(self.0, &given) });
        }
        CURRENT.set(outer);
    }
}

/// A checked handler's number, arguments and payload.
///
/// # Safety
/// As for [`const_array`], for both arrays.
unsafe fn content_of<'a>(
    handler: c_int,
    (arguments, count): (*const u64, usize),
    (payload, len): (*const c_void, usize),
    offset: i64,
) -> Result<(u8, &'a [u64], Payload<'a>)> {
    let number = u8::try_from(handler);
    let number = number.map_err(|_| invalid!("handler {handler} is outside 0..=255"))?;
    // SAFETY: by the caller's contract.
    let (arguments, bytes) = unsafe {
        let arguments = const_array(arguments, count, "arguments")?;
        (arguments, const_array(payload.cast(), len, "payload")?)
    };
    match offset {
        TAGLANE_NO_OFFSET => Ok((number, arguments, Payload::Medium(bytes))),
        0.. => Ok((number, arguments, Payload::Long(bytes, offset as usize))),
        _ => Err(invalid!(
            "an offset of {offset} is negative, and not TAGLANE_NO_OFFSET"
        )),
    }
}

/// Registers up to 256 handlers, which messages name by their places and which are given `context`.
/// Some may be NULL. Long payloads land in `window`, which may be null. Every member must call it.
///
/// Handlers run on this thread, during any call on the worker that waits, tests or makes progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_active_open(
    comm: taglane_comm,
    handlers: *const taglane_handler,
    count: usize,
    context: *mut c_void,
    window: taglane_window,
    active: Option<&mut taglane_active>,
) -> c_int {
    call(|objects| {
        let (out, comm) = (required(active, "active")?, objects.comms.entry(comm.id)?);
        objects.actives.add(&mut out.id, comm.owner, || {
            if count > 256 {
                return Err(invalid!("{count} handlers are more than 256"));
            }
            // SAFETY: the caller keeps to the header.
            let handlers = unsafe { const_array(handlers, count, "handlers") }?;
            let mut builder = comm.value.active_messages(0u64);
            let mut addresses = Addresses(context, ptr::null_mut());
            if window.id != 0 {
                let window = objects.windows.get(window.id)?;
                (addresses.1, builder) = (window.as_ptr(), builder.window(Rc::clone(window)));
            }
            for (number, &handler) in (0..=255).zip(handlers).filter(|(_, it)| it.is_some()) {
                builder = builder.handler(number, move |runs, message| {
                    *runs += 1;
                    // SAFETY: the caller keeps to the header.
                    unsafe { addresses.run(handler, message) };
                });
            }
            Ok(builder.open()?)
        })
    })
}

/// Has a handler run on rank `to`, with up to 16 arguments. With `TAGLANE_NO_OFFSET` the payload
/// has up to 4,096 bytes, and otherwise it lands at `offset` of that rank's window first.
///
/// It waits while 64 requests to that rank have had no answer. Both arrays may be reused afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_active_request(
    active: taglane_active,
    to: c_int,
    handler: c_int,
    arguments: *const u64,
    argument_count: usize,
    payload: *const c_void,
    len: usize,
    offset: i64,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let (handler, arguments, payload) =
            unsafe { content_of(handler, (arguments, argument_count), (payload, len), offset) }?;
        let active = objects.actives.get(active.id)?;
        Ok(active.request(rank_of(to)?, handler, arguments, payload)?)
    })
}

/// Replies to the request whose handler this is, once at most. It copies both arrays, and never
/// waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_active_reply(
    handler: c_int,
    arguments: *const u64,
    argument_count: usize,
    payload: *const c_void,
    len: usize,
    offset: i64,
) -> c_int {
    guard(|| {
        // SAFETY: it is set only while `Addresses::run` has the message, and does not use it.
        let message = unsafe { CURRENT.get().cast::<ActiveMessage<'_>>().as_mut() };
        let message = message.ok_or_else(|| invalid!("only a handler can reply"))?;
        // SAFETY: the caller keeps to the header.
        let (handler, arguments, payload) =
            unsafe { content_of(handler, (arguments, argument_count), (payload, len), offset) }?;
        Ok(message.reply(handler, arguments, payload)?)
    })
}

/// Waits until one of the handlers has run during this call. Call it in a loop that checks what
/// they have done.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_active_wait(active: taglane_active, timeout_ns: i64) -> c_int {
    call(|objects| {
        let active = objects.actives.get(active.id)?;
        let before = active.with_state(|runs| *runs)?;
        let has_run = |runs: &mut u64| *runs != before;
        Ok(match duration_of(timeout_ns)? {
            None => active.wait_until(has_run),
            Some(timeout) => active.wait_until_timeout(has_run, timeout),
        }?)
    })
}

/// Waits until every request of this rank has been handled, and every reply to those.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_active_flush(active: taglane_active, timeout_ns: i64) -> c_int {
    call(|objects| {
        let active = objects.actives.get(active.id)?;
        Ok(match duration_of(timeout_ns)? {
            None => active.flush(),
            Some(timeout) => active.flush_timeout(timeout),
        }?)
    })
}

/// Runs handlers until every member has called this and no message is left, and frees them. Their
/// window can be closed afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_active_close(active: Option<&mut taglane_active>) -> c_int {
    call(|objects| {
        let active = objects.actives.take(&mut required(active, "active")?.id)?;
        Ok(active.close().map(drop)?)
    })
}
