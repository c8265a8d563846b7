//! The model, called through its C interface: what it tears, and what it rejects.
#![allow(unsafe_code)]

use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use model_core::harness::{isolated, wait_until};
use ugni_sys::*;

const WORDS: usize = 512;
const LEN: u64 = 8 * WORDS as u64;
/// The entries of each queue.
const ENTRIES: u32 = 4;

/// Calls the library.
macro_rules! call {
    ($api:expr, $name:ident $arguments:tt) => {
        // SAFETY: tests pass null or live pointers, and post only memory that is never freed.
        unsafe { ($api.$name) $arguments }
    };
}

#[repr(align(4096))]
struct Page([AtomicU64; WORDS]);

/// A domain with a registered page. Both are leaked, so the device may use them at any time.
struct End {
    api: Api,
    nic: Handle,
    address: u32,
    instance: u32,
    local_cq: Handle,
    remote_cq: Handle,
    ep: Handle,
    memory: &'static [AtomicU64; WORDS],
    base: u64,
    handle: MemHandle,
}

impl End {
    fn new(cookie: u32, flags: u32) -> Self {
        static INSTANCES: AtomicU32 = AtomicU32::new(1);
        // SAFETY: the library is the model.
        let api = unsafe { Api::load(ugni::library().as_ref()) }.unwrap();
        let memory = &Box::leak(Box::new(Page([const { AtomicU64::new(0) }; WORDS]))).0;
        let base = memory.as_ptr().expose_provenance() as u64;
        let (instance, none) = (INSTANCES.fetch_add(1, Ordering::Relaxed), null_mut());
        let [mut cdm, mut nic, mut local_cq, mut remote_cq, mut ep] = [none; 5];
        let (mut address, mut handle) = (0, [0; 2]);
        let codes = [
            call!(api, cdm_create(instance, 1, cookie, 0, &mut cdm)),
            call!(api, cdm_attach(cdm, 0, &mut address, &mut nic)),
            call!(
                api,
                cq_create(nic, ENTRIES, 0, 0, none, none, &mut local_cq)
            ),
            call!(
                api,
                cq_create(nic, ENTRIES, 0, 0, none, none, &mut remote_cq)
            ),
            call!(api, ep_create(nic, local_cq, &mut ep)),
            call!(
                api,
                mem_register(nic, base, LEN, remote_cq, flags, !0, &mut handle)
            ),
        ];
        assert_eq!(codes, [RC_SUCCESS; 6]);
        Self {
            api,
            nic,
            address,
            instance,
            local_cq,
            remote_cq,
            ep,
            memory,
            base,
            handle,
        }
    }

    /// A descriptor from all of this page to all of the other.
    fn to(&self, other: &Self, kind: u32) -> &'static mut PostDescriptor {
        Box::leak(Box::new(PostDescriptor {
            kind,
            cq_mode: CQMODE_GLOBAL_EVENT,
            local_addr: self.base,
            local_mem_hndl: self.handle,
            remote_addr: other.base,
            remote_mem_hndl: other.handle,
            length: LEN,
            ..PostDescriptor::default()
        }))
    }

    fn try_post(&self, descriptor: &mut PostDescriptor) -> Code {
        match descriptor.kind {
            POST_RDMA_PUT | POST_RDMA_GET => call!(self.api, post_rdma(self.ep, descriptor)),
            _ => call!(self.api, post_fma(self.ep, descriptor)),
        }
    }

    fn post(&self, descriptor: &mut PostDescriptor) -> Code {
        other_than(RC_ERROR_RESOURCE, || self.try_post(descriptor))
    }

    fn complete(&self) -> Code {
        let (api, cq, mut entry) = (self.api, self.local_cq, 0);
        other_than(RC_NOT_DONE, || call!(api, cq_get_event(cq, &mut entry)));
        call!(api, get_completed(cq, entry, &mut null_mut()))
    }

    fn fill(&self, value: u64) {
        self.memory
            .iter()
            .for_each(|word| word.store(value, Ordering::Relaxed));
    }

    fn holds(&self, value: u64) -> bool {
        self.memory
            .iter()
            .all(|word| word.load(Ordering::Relaxed) == value)
    }
}

fn other_than(again: Code, mut call: impl FnMut() -> Code) -> Code {
    let mut code = again;
    wait_until("another answer", || {
        code = call();
        code != again
    });
    code
}

fn pair(cookie: u32, flags: u32) -> (End, End) {
    let (a, b) = (End::new(1, 0), End::new(cookie, flags));
    assert_eq!(
        call!(a.api, ep_bind(a.ep, b.address, b.instance)),
        RC_SUCCESS
    );
    (a, b)
}

/// Puts the value `round`, which no earlier round had, waits for the last word, and says whether
/// that showed before the others. With a sync flag, the flag is the last word.
fn tears((a, b): &(End, End), kind: u32, round: &mut u64) -> bool {
    *round += 1;
    a.fill(*round);
    let descriptor = a.to(b, kind);
    if kind == POST_FMA_PUT_W_SYNCFLAG {
        descriptor.length = LEN - 8;
        (descriptor.sync_flag_addr, descriptor.sync_flag_value) = (b.base + LEN - 8, *round);
    }
    assert_eq!(a.post(descriptor), RC_SUCCESS);
    wait_until("the last word", || {
        b.memory[WORDS - 1].load(Ordering::Acquire) == *round
    });
    let torn = !b.holds(*round);
    assert_eq!(a.complete(), RC_SUCCESS);
    assert!(b.holds(*round));
    torn
}

#[test]
fn polling_the_last_word_sees_a_torn_payload_and_polling_a_sync_flag_never() {
    let (ends, mut round) = (pair(1, MEM_STRICT_PI_ORDERING), 0);
    for kind in [POST_FMA_PUT, POST_RDMA_PUT].repeat(5) {
        wait_until("a torn payload", || tears(&ends, kind, &mut round));
    }
    assert!(!(0..500).any(|_| tears(&ends, POST_FMA_PUT_W_SYNCFLAG, &mut round)));
}

#[test]
fn in_relaxed_memory_a_sync_flag_may_pass_its_bytes() {
    let (ends, mut round) = (pair(1, MEM_RELAXED_PI_ORDERING), 0);
    wait_until("an early flag", || {
        tears(&ends, POST_FMA_PUT_W_SYNCFLAG, &mut round)
    });
}

#[test]
fn a_remote_event_may_show_before_its_bytes() {
    let ((a, b), mut round) = (pair(1, 0), 0);
    wait_until("an early event", || {
        round += 1;
        a.fill(round);
        let descriptor = a.to(&b, POST_FMA_PUT);
        descriptor.cq_mode |= CQMODE_REMOTE_EVENT;
        assert_eq!(a.post(descriptor), RC_SUCCESS);
        other_than(RC_NOT_DONE, || {
            call!(b.api, cq_get_event(b.remote_cq, &mut 0))
        });
        let early = !b.holds(round);
        assert_eq!(a.complete(), RC_SUCCESS);
        early
    });
}

type Change = fn(&mut PostDescriptor);

#[test]
fn bad_descriptors_are_rejected() {
    let (a, b) = pair(1, 0);
    let cases: [(u32, Change, Code); 15] = [
        (POST_FMA_GET, |d| d.length = 6, RC_ALIGNMENT_ERROR),
        (POST_FMA_GET, |d| d.local_addr += 2, RC_ALIGNMENT_ERROR),
        (POST_RDMA_GET, |d| d.remote_addr += 1, RC_ALIGNMENT_ERROR),
        (
            POST_FMA_PUT_W_SYNCFLAG,
            |d| d.sync_flag_addr = 4,
            RC_ALIGNMENT_ERROR,
        ),
        (POST_FMA_GET, |d| d.length = 0, RC_INVALID_PARAM),
        (POST_FMA_PUT, |d| d.length = 1 << 32, RC_INVALID_PARAM),
        (POST_FMA_PUT, |d| d.kind = 99, RC_INVALID_PARAM),
        (
            POST_FMA_PUT,
            |d| d.cq_mode = CQMODE_LOCAL_EVENT,
            RC_INVALID_PARAM,
        ),
        (POST_FMA_PUT, |d| d.cq_mode = 64, RC_INVALID_PARAM),
        (POST_FMA_PUT, |d| d.dlvr_mode = 1 << 12, RC_INVALID_PARAM),
        (
            POST_RDMA_PUT,
            |d| d.cq_mode |= CQMODE_LOCAL_EVENT,
            RC_INVALID_PARAM,
        ),
        (
            POST_RDMA_PUT,
            |d| d.rdma_mode = RDMAMODE_FENCE,
            RC_INVALID_PARAM,
        ),
        (
            POST_RDMA_PUT,
            |d| d.local_mem_hndl = [0; 2],
            RC_INVALID_PARAM,
        ),
        (POST_RDMA_PUT, |d| d.local_addr += 8, RC_INVALID_PARAM),
        (
            POST_FMA_GET,
            |d| d.local_mem_hndl = d.remote_mem_hndl,
            RC_INVALID_PARAM,
        ),
    ];
    for (number, (kind, change, expected)) in cases.into_iter().enumerate() {
        let descriptor = a.to(&b, kind);
        change(descriptor);
        assert_eq!(a.post(descriptor), expected, "case {number}");
    }
    assert_eq!(
        b.post(b.to(&a, POST_FMA_PUT)),
        RC_INVALID_PARAM,
        "an unbound endpoint"
    );
}

#[test]
fn bad_calls_are_rejected() {
    let a = End::new(1, 0);
    let (api, nic, none, mut made) = (a.api, a.nic, null_mut(), null_mut());
    let register = |base, len, cq, flags| {
        call!(
            api,
            mem_register(nic, base, len, cq, flags, !0, &mut [0; 2])
        )
    };
    let constant = ptr::from_ref(&[1_u8; 64]).addr() as u64;
    assert_eq!(
        call!(api, cdm_create(a.instance, 1, 1, 0, &mut made)),
        RC_SUCCESS
    );
    for (code, expected) in [
        (
            call!(api, cdm_attach(made, 0, &mut 0, &mut null_mut())),
            RC_INVALID_STATE,
        ),
        (
            call!(api, cdm_create(1 << 24, 1, 1, 0, &mut made)),
            RC_INVALID_PARAM,
        ),
        (
            call!(api, ep_create(nic, a.remote_cq, &mut made)),
            RC_INVALID_PARAM,
        ),
        (call!(api, cq_destroy(a.local_cq)), RC_ERROR_RESOURCE),
        (call!(api, cq_get_event(a.ep, &mut 0)), RC_INVALID_PARAM),
        (
            call!(api, mem_deregister(nic, &mut [1, 2])),
            RC_INVALID_PARAM,
        ),
        (register(a.base, 0, none, 0), RC_INVALID_PARAM),
        (register(a.base, 8, none, 1 << 30), RC_INVALID_PARAM),
        (register(a.base, 8, a.local_cq, 0), RC_INVALID_PARAM),
        (register(constant, 64, none, 0), RC_PERMISSION_ERROR),
    ] {
        assert_eq!(code_name(code), code_name(expected));
    }
}

#[test]
fn bad_remote_memory_fails_the_transaction_and_nothing_lands() {
    let cases: [(u32, u32, u32, Change); 5] = [
        (1, 0, POST_FMA_PUT, |d| d.remote_addr += 8),
        (1, 0, POST_RDMA_PUT, |d| {
            d.remote_mem_hndl = d.local_mem_hndl
        }),
        (1, 0, POST_FMA_PUT_W_SYNCFLAG, |d| {
            d.sync_flag_addr = d.local_addr
        }),
        (1, MEM_READ_ONLY, POST_FMA_PUT, |_| {}),
        (2, 0, POST_FMA_PUT, |_| {}),
    ];
    for (cookie, flags, kind, change) in cases {
        let (a, b) = pair(cookie, flags);
        a.fill(1);
        let descriptor = a.to(&b, kind);
        change(descriptor);
        assert_eq!(
            (a.post(descriptor), a.complete()),
            (RC_SUCCESS, RC_TRANSACTION_ERROR)
        );
        assert!(b.holds(0));
    }
}

#[test]
fn a_descriptor_in_flight_must_be_left_alone() {
    let (a, b) = pair(1, 0);
    let descriptor = a.to(&b, POST_FMA_PUT);
    assert_eq!(a.post(descriptor), RC_SUCCESS);
    assert_eq!(a.post(descriptor), RC_INVALID_PARAM);
    assert_eq!(call!(a.api, ep_unbind(a.ep)), RC_NOT_DONE);
    // SAFETY: the descriptor is live. The write is volatile because only the model reads it.
    unsafe { ptr::write_volatile(descriptor, PostDescriptor::default()) };
    assert_eq!(a.complete(), RC_DESCRIPTOR_ERROR);
}

#[test]
fn queues_and_tables_fill_and_the_report_counts_what_is_left() {
    let report = isolated(
        ugni::PREFIX,
        &[("BUSY", "0"), ("REGISTRATIONS", "2")],
        || {
            let (a, b) = pair(1, 0);
            let post = || {
                let descriptor = a.to(&b, POST_FMA_PUT);
                descriptor.cq_mode |= CQMODE_REMOTE_EVENT;
                a.try_post(descriptor)
            };
            for _ in 0..2 {
                (0..ENTRIES).for_each(|_| assert_eq!(post(), RC_SUCCESS));
                assert_eq!(post(), RC_ERROR_RESOURCE);
                (0..ENTRIES).for_each(|_| assert_eq!(a.complete(), RC_SUCCESS));
            }
            // Half of the remote events did not fit.
            let events = [(); 5].map(|()| call!(b.api, cq_get_event(b.remote_cq, &mut 0)));
            assert_eq!(
                events,
                [
                    RC_ERROR_RESOURCE,
                    RC_SUCCESS,
                    RC_SUCCESS,
                    RC_SUCCESS,
                    RC_NOT_DONE
                ]
            );
            let code = call!(
                a.api,
                mem_register(a.nic, a.base, 8, null_mut(), 0, !0, &mut [0; 2])
            );
            assert_eq!(code, RC_ERROR_RESOURCE);
        },
    );
    if let Some(report) = report {
        assert_eq!(report, "registrations=2 queues=4 handles=4 rejected=0");
    }
}
