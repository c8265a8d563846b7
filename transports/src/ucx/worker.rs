//! Owning wrappers for UCP's context, worker, endpoints and requests.
//!
//! Requests are polled, so the only callbacks are for messages and failures, and neither touches
//! the transport's state except through the closure given to [`Worker::progress`].
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_void};
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::slice;

use taglane_sys::float::Untrapped;
use ucx_sys::*;

use super::library::Library;
use super::settings::Setting;
use crate::{Error, Result};

/// The one active-message number in use. The worker is ours alone, so any would do.
const MESSAGE_ID: u32 = 0;

/// What a UCX call gives: a value, or a status below zero.
pub(super) type Status<T = ()> = std::result::Result<T, ucs_status_t>;

pub(super) fn check(status: ucs_status_t) -> Status {
    (status == UCS_OK).then_some(()).ok_or(status)
}

/// What one of UCX's `print_info` functions writes.
fn printed(print: impl FnOnce(*mut FILE)) -> String {
    let (mut text, mut len) = (ptr::null_mut(), 0);
    // SAFETY: closing the stream leaves `len` bytes at `text`, which we copy and then free.
    unsafe {
        let stream = libc::open_memstream(&raw mut text, &raw mut len);
        if stream.is_null() {
            return String::new();
        }
        print(stream.cast());
        libc::fclose(stream);
        let copy = String::from_utf8_lossy(bytes(text.cast(), len)).into_owned();
        libc::free(text.cast());
        copy
    }
}

/// Like `slice::from_raw_parts`, but null gives an empty slice.
pub(super) unsafe fn bytes<'a>(data: *const c_void, len: usize) -> &'a [u8] {
    if data.is_null() {
        return &[];
    }
    // SAFETY: the caller vouches for the range.
    unsafe { slice::from_raw_parts(data.cast(), len) }
}

fn unavailable(library: &Library, action: &str) -> impl Fn(ucs_status_t) -> Error {
    move |status| Error::Unavailable(format!("UCX cannot {action}: {}", library.explain(status)))
}

pub(super) struct Context {
    pub library: &'static Library,
    pub handle: ucp_context_h,
}

impl Context {
    pub fn new(
        library: &'static Library,
        settings: &[Setting],
        ranks: u32,
        has_atomics: bool,
    ) -> Result<Self> {
        let ucp = &library.ucp;
        let atomics = u32::from(has_atomics) * (UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64);
        let params = ucp_params_t {
            field_mask: (UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS).into(),
            features: (UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP | atomics).into(),
            estimated_num_eps: ranks as usize,
            ..Default::default()
        };
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: null chooses the default prefix and no file.
        check(unsafe { ucp.ucp_config_read(ptr::null(), ptr::null(), &mut config) })
            .map_err(unavailable(library, "read its UCX_* settings"))?;
        for setting in settings {
            // A release that lacks the setting refuses it, and works without it.
            if let (Ok(name), Ok(value)) = (
                CString::new(setting.key(library.version)),
                CString::new(&*setting.value),
            ) {
                // SAFETY: the configuration is live, and UCX copies both strings.
                unsafe { ucp.ucp_config_modify(config, name.as_ptr(), value.as_ptr()) };
            }
        }
        // SAFETY: the context keeps no reference to the configuration or the parameters.
        let status = unsafe {
            let status =
                ucp.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &mut handle);
            ucp.ucp_config_release(config);
            status
        };
        check(status).map_err(unavailable(
            library,
            "start (see UCX_TLS and UCX_NET_DEVICES)",
        ))?;
        Ok(Self { library, handle })
    }

    pub fn info(&self) -> String {
        // SAFETY: the context and the stream are live.
        printed(|stream| unsafe { self.library.ucp.ucp_context_print_info(self.handle, stream) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the worker and every mapping hold a reference, so they are gone.
        unsafe { self.library.ucp.ucp_cleanup(self.handle) };
    }
}

type Handler<'a> = &'a mut dyn FnMut(&[u8], &[u8]);

/// What UCX's callbacks may reach.
#[derive(Default)]
struct Callbacks {
    /// Points to a [`Handler`] during [`Worker::progress`].
    handler: Cell<Option<NonNull<c_void>>>,
    faults: RefCell<Vec<(ucp_ep_h, ucs_status_t)>>,
}

unsafe extern "C" fn on_message(
    callbacks: *mut c_void,
    header: *const c_void,
    header_len: usize,
    body: *mut c_void,
    body_len: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the callbacks outlive the worker, a handler that is set is on the stack of
    // `progress`, and UCX lends both ranges for this call unless it flags a rendezvous.
    unsafe {
        let whole = (*param).recv_attr & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) == 0;
        if let Some(handler) = (*callbacks.cast::<Callbacks>())
            .handler
            .get()
            .filter(|_| whole)
        {
            handler.cast::<Handler>().as_mut()(bytes(header, header_len), bytes(body, body_len));
        }
    }
    UCS_OK
}

unsafe extern "C" fn on_fault(callbacks: *mut c_void, endpoint: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: the callbacks outlive the worker.
    let callbacks = unsafe { &*callbacks.cast::<Callbacks>() };
    callbacks.faults.borrow_mut().push((endpoint, status));
}

pub(super) struct Worker {
    handle: ucp_worker_h,
    callbacks: Rc<Callbacks>,
    pub context: Rc<Context>,
    pub address: Vec<u8>,
    /// The most that every device carries in one piece.
    pub segment: usize,
    pub descriptor: Option<RawFd>,
    /// It is never destroyed, because that could abort the process.
    pub is_leaked: bool,
}

impl Worker {
    pub fn new(context: Rc<Context>) -> Result<Self> {
        let library = context.library;
        let ucp = &library.ucp;
        let params = ucp_worker_params_t {
            field_mask: (UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS).into(),
            // The transport may move between threads.
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            // Requests to a peer that never answers are left to die with the worker.
            flags: UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK.into(),
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live.
        check(unsafe { ucp.ucp_worker_create(context.handle, &params, &mut handle) })
            .map_err(unavailable(library, "create a worker"))?;
        let mut worker = Self {
            handle,
            callbacks: Rc::default(),
            context,
            address: Vec::new(),
            segment: 0,
            descriptor: None,
            is_leaked: false,
        };
        let receiver = ucp_am_handler_param_t {
            field_mask: (UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG)
                .into(),
            id: MESSAGE_ID,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_message),
            arg: worker.callback_argument(),
        };
        let mut attributes = ucp_worker_attr_t {
            field_mask: (UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER)
                .into(),
            ..Default::default()
        };
        // SAFETY: the worker is live, and its address is copied before it is released.
        unsafe {
            check(ucp.ucp_worker_set_am_recv_handler(handle, &receiver))
                .and_then(|()| check(ucp.ucp_worker_query(handle, &mut attributes)))
                .map_err(unavailable(library, "set up a worker"))?;
            worker.address = bytes(attributes.address.cast(), attributes.address_length).to_vec();
            ucp.ucp_worker_release_address(handle, attributes.address);
            let mut fd = -1;
            worker.descriptor = check(ucp.ucp_worker_get_efd(handle, &mut fd))
                .ok()
                .map(|()| fd);
        }
        worker.segment = attributes.max_am_header;
        Ok(worker)
    }

    fn callback_argument(&self) -> *mut c_void {
        Rc::as_ptr(&self.callbacks).cast_mut().cast()
    }

    pub fn info(&self) -> String {
        // SAFETY: the worker and the stream are live.
        printed(|stream| unsafe {
            self.library()
                .ucp
                .ucp_worker_print_info(self.handle, stream)
        })
    }

    pub fn library(&self) -> &'static Library {
        self.context.library
    }

    /// Polls once, passing each message's header and body to `handler`, and says whether anything
    /// happened.
    pub fn progress(&mut self, mut handler: Handler) -> bool {
        self.callbacks
            .handler
            .set(Some(NonNull::from(&mut handler).cast()));
        // SAFETY: the worker is live, and the handler is withdrawn before it goes out of scope.
        let count = unsafe { self.library().ucp.ucp_worker_progress(self.handle) };
        self.callbacks.handler.set(None);
        count != 0
    }

    /// The next endpoint that UCX found broken.
    pub fn take_fault(&self) -> Option<(ucp_ep_h, ucs_status_t)> {
        self.callbacks.faults.borrow_mut().pop()
    }

    pub fn arm(&mut self) -> Status {
        // SAFETY: the worker is live, and its context has the wake-up feature.
        check(unsafe { self.library().ucp.ucp_worker_arm(self.handle) })
    }

    /// Completes when every connection is made and all that was sent has left.
    pub fn flush(&mut self) -> Started {
        let ucp = &self.library().ucp;
        // SAFETY: the worker is live.
        started(ucp, unsafe {
            ucp.ucp_worker_flush_nbx(self.handle, &Default::default())
        })
    }

    /// Starts connecting to a worker, whose address has passed its checksum.
    pub fn connect(&mut self, address: &[u8]) -> Status<Endpoint> {
        let (ucp, _untrapped) = (&self.library().ucp, Untrapped::new());
        let create = |err_mode| {
            let params = ucp_ep_params_t {
                field_mask: (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                    | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                    | UCP_EP_PARAM_FIELD_ERR_HANDLER)
                    .into(),
                address: address.as_ptr().cast(),
                err_mode,
                err_handler: ucp_err_handler_t {
                    cb: Some(on_fault),
                    arg: self.callback_argument(),
                },
                ..Default::default()
            };
            let mut handle = ptr::null_mut();
            // SAFETY: the worker is live, and the address is whole and is read only in this call.
            check(unsafe { ucp.ucp_ep_create(self.handle, &params, &mut handle) })?;
            let reports_faults = err_mode == UCP_ERR_HANDLING_MODE_PEER;
            Ok(Endpoint {
                ucp,
                handle,
                reports_faults,
            })
        };
        match create(UCP_ERR_HANDLING_MODE_PEER) {
            // No device on the path can report failures.
            Err(UCS_ERR_UNREACHABLE) => create(UCP_ERR_HANDLING_MODE_NONE),
            result => result,
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.is_leaked {
            return std::mem::forget((Rc::clone(&self.context), Rc::clone(&self.callbacks)));
        }
        // SAFETY: the provider drops its requests and keys first. Open endpoints go with the worker.
        unsafe { self.library().ucp.ucp_worker_destroy(self.handle) };
    }
}

/// The outcome of starting an operation: `None` if it is already complete.
pub(super) type Started = Status<Option<Request>>;

/// Sorts out the three meanings of a `ucs_status_ptr_t`.
fn started(ucp: &'static Ucp, result: ucs_status_ptr_t) -> Started {
    let code = result as isize;
    if (isize::from(UCS_ERR_LAST)..0).contains(&code) {
        return Err(code as ucs_status_t);
    }
    Ok(NonNull::new(result).map(|handle| Request { ucp, handle }))
}

/// Describes a buffer, so that UCX neither asks a GPU's driver about it nor registers it again.
pub(super) fn host_memory(registration: ucp_mem_h) -> ucp_request_param_t {
    let known = u32::from(!registration.is_null()) * UCP_OP_ATTR_FIELD_MEMH;
    ucp_request_param_t {
        op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE | known,
        memory_type: UCS_MEMORY_TYPE_HOST,
        memh: registration,
        ..Default::default()
    }
}

/// A connection. It must not outlive its worker.
pub(super) struct Endpoint {
    pub ucp: &'static Ucp,
    pub handle: ucp_ep_h,
    /// Only such an endpoint can be closed at once, with its requests cancelled.
    pub reports_faults: bool,
}

impl Endpoint {
    pub fn info(&self) -> String {
        // SAFETY: the endpoint and the stream are live.
        printed(|stream| unsafe { self.ucp.ucp_ep_print_info(self.handle, stream) })
    }

    pub fn started(&self, result: ucs_status_ptr_t) -> Started {
        started(self.ucp, result)
    }

    /// Sends a message without a rendezvous. With `prefer_copy`, UCX copies a body that it can,
    /// so that the send ends at once and needs no registration.
    ///
    /// # Safety
    /// The header and the body must stay as they are until the request ends.
    pub unsafe fn send(&self, header: &[u8], body: &[u8], prefer_copy: bool) -> Started {
        let mut param = host_memory(ptr::null_mut());
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        param.op_attr_mask |= u32::from(prefer_copy) * UCP_OP_ATTR_FLAG_FAST_CMPL;
        param.flags = UCP_AM_SEND_FLAG_EAGER;
        let (ep, head, data) = (self.handle, header.as_ptr().cast(), body.as_ptr().cast());
        // SAFETY: the endpoint is live, and the caller vouches for both ranges.
        self.started(unsafe {
            (self.ucp).ucp_am_send_nbx(ep, MESSAGE_ID, head, header.len(), data, body.len(), &param)
        })
    }

    /// Completes when earlier puts are visible at the peer.
    pub fn flush(&self) -> Started {
        // SAFETY: the endpoint is live.
        self.started(unsafe { self.ucp.ucp_ep_flush_nbx(self.handle, &Default::default()) })
    }

    /// Cancels what is pending and closes, without waiting for the peer.
    pub fn close(self) -> Option<Request> {
        // UCX can force only an endpoint that reports failures. Others go with the worker.
        if !self.reports_faults {
            return None;
        }
        let param = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint is live, and this consumes our only handle to it.
        let result = unsafe { self.ucp.ucp_ep_close_nbx(self.handle, &param) };
        self.started(result).ok().flatten()
    }
}

/// An operation in progress. Dropping it does not stop it. It must not outlive its worker.
pub(super) struct Request {
    ucp: &'static Ucp,
    handle: NonNull<c_void>,
}

impl Request {
    /// How it ended, if it has.
    pub fn result(&self) -> Option<Status> {
        // SAFETY: the request has not been freed.
        let status = unsafe { self.ucp.ucp_request_check_status(self.handle.as_ptr()) };
        (status != UCS_INPROGRESS).then(|| check(status))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // SAFETY: this is the only handle. UCX frees an unfinished request when it ends.
        unsafe { self.ucp.ucp_request_free(self.handle.as_ptr()) };
    }
}
