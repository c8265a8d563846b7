//! The model, called through its C interface: what it tears, and what it rejects.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong};
use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};

use model_core::harness::{isolated, wait_until};
use utofu_sys::*;

const WORDS: usize = 512;
const LEN: usize = 8 * WORDS;
const BOTH: c_ulong = FLAG_TCQ_NOTICE | FLAG_LOCAL_MRQ_NOTICE;

/// A VCQ with registered memory. Both are leaked, so the device may use them at any time.
struct End {
    api: Api,
    vcq: VcqHdl,
    id: VcqId,
    memory: &'static [AtomicU64],
    stadd: Stadd,
}

/// Calls the library.
macro_rules! call {
    ($api:expr, $name:ident $arguments:tt) => {
        // SAFETY: tests pass null or live pointers, and register only memory that is never freed.
        unsafe { ($api.$name) $arguments }
    };
}

impl End {
    fn new(flags: c_ulong) -> Self {
        // SAFETY: the library is the model.
        let api = unsafe { Api::load(tofucom::library().as_ref()) }.unwrap();
        let memory: &[_] = Vec::from_iter((0..WORDS).map(|_| AtomicU64::new(0))).leak();
        let (mut vcq, mut id, mut stadd) = (0, 0, 0);
        let base = memory.as_ptr().cast_mut().cast();
        assert_eq!(call!(api, create_vcq(0, 0, &mut vcq)), SUCCESS);
        assert_eq!(call!(api, query_vcq_id(vcq, &mut id)), SUCCESS);
        // SAFETY: `id` is live, and no coordinates ask for the default path.
        let code = unsafe { api.set_vcq_id_path.unwrap()(&mut id, null_mut()) };
        assert_eq!(code, SUCCESS);
        assert_eq!(
            call!(api, reg_mem(vcq, base, LEN, flags, &mut stadd)),
            SUCCESS
        );
        Self {
            api,
            vcq,
            id,
            memory,
            stadd,
        }
    }

    /// Posts a put until the answer is not BUSY.
    fn put(&self, to: VcqId, local: Stadd, remote: Stadd, len: usize, flags: c_ulong) -> c_int {
        let mut code = ERR_BUSY;
        wait_until("room", || {
            code = call!(
                self.api,
                put(self.vcq, to, local, remote, len, 0, flags, null_mut())
            );
            code != ERR_BUSY
        });
        code
    }

    fn tcq(&self) -> c_int {
        first(|| call!(self.api, poll_tcq(self.vcq, 0, &mut null_mut())))
    }

    fn mrq(&self) -> c_int {
        first(|| call!(self.api, poll_mrq(self.vcq, 0, &mut MrqNotice::default())))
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

fn first(mut poll: impl FnMut() -> c_int) -> c_int {
    let mut code = ERR_NOT_FOUND;
    wait_until("a notice", || {
        code = poll();
        code != ERR_NOT_FOUND
    });
    code
}

/// Sends a buffer as these puts, and gives the first word that was missing when the last showed.
fn tear(a: &End, b: &End, round: u64, cuts: &[(usize, usize)], flags: c_ulong) -> Option<usize> {
    a.fill(round);
    for &(offset, len) in cuts {
        let (local, remote) = (a.stadd + offset as u64, b.stadd + offset as u64);
        assert_eq!(a.put(b.id, local, remote, len, BOTH | flags), SUCCESS);
    }
    wait_until("the last word", || {
        b.memory[WORDS - 1].load(Ordering::Acquire) == round
    });
    let torn = (b.memory.iter()).position(|word| word.load(Ordering::Relaxed) != round);
    cuts.iter()
        .for_each(|_| assert_eq!((a.tcq(), a.mrq()), (SUCCESS, SUCCESS)));
    assert!(b.holds(round));
    torn
}

#[test]
fn a_payload_tears_without_strong_order_and_with_it_only_in_the_line_of_its_word() {
    for cuts in [&[(0, LEN)][..], &[(0, LEN - 8), (LEN - 8, 8)]] {
        let (a, b, mut round) = (End::new(0), End::new(0), 0);
        let mut next = |flags| {
            round += 1;
            tear(&a, &b, round, cuts, flags)
        };
        let line = |word: usize| ptr::from_ref(&b.memory[word]).addr() / 256;
        let early = |word| line(word) < line(WORDS - 1);
        for _ in 0..10 {
            wait_until("a torn payload", || next(0).is_some_and(early));
        }
        let mut torn = (0..500).filter_map(|_| next(FLAG_STRONG_ORDER));
        assert!(torn.all(|word| cuts.len() == 1 && !early(word)));
        if cuts.len() == 1 {
            wait_until("a torn line", || next(FLAG_STRONG_ORDER).is_some());
        }
    }
}

#[test]
fn a_source_is_read_late() {
    let (a, b) = (End::new(0), End::new(0));
    wait_until("a late read", || {
        a.fill(1);
        assert_eq!(a.put(b.id, a.stadd, b.stadd, LEN, BOTH), SUCCESS);
        a.fill(2);
        assert_eq!((a.tcq(), a.mrq()), (SUCCESS, SUCCESS));
        !b.holds(1)
    });
}

#[test]
fn a_tcq_notice_may_show_after_the_mrqs_and_has_to_be_read() {
    let (a, b) = (End::new(0), End::new(0));
    let send = || {
        assert_eq!(a.put(b.id, a.stadd, b.stadd, LEN, BOTH), SUCCESS);
        assert_eq!(a.mrq(), SUCCESS);
    };
    wait_until("a late TCQ notice", || {
        send();
        call!(a.api, poll_tcq(a.vcq, 0, &mut null_mut())) == ERR_NOT_FOUND
    });
    assert_eq!(call!(a.api, free_vcq(a.vcq)), ERR_BUSY);
    assert_eq!(a.tcq(), SUCCESS);
    assert_eq!(call!(a.api, free_vcq(a.vcq)), SUCCESS);
}

#[test]
fn ids_can_be_reused_and_registrations_merged() {
    let report = isolated(
        tofucom::PREFIX,
        &[("REUSE", "1"), ("MERGE", "1"), ("STALE", "0")],
        || {
            let (a, old) = (End::new(0), End::new(0));
            assert_eq!(call!(a.api, dereg_mem(old.vcq, old.stadd, 0)), SUCCESS);
            assert_eq!(call!(a.api, free_vcq(old.vcq)), SUCCESS);
            let b = End::new(0);
            assert_eq!((b.id, b.stadd >> 8), (old.id, old.stadd >> 8));
            let (base, mut twin) = (b.memory.as_ptr().cast_mut().cast(), 0);
            assert_eq!(call!(b.api, reg_mem(b.vcq, base, 8, 0, &mut twin)), SUCCESS);
            assert_eq!(twin, b.stadd);
            for expected in [SUCCESS, ERR_MRQ_RMT_STADD] {
                assert_eq!(a.put(b.id, a.stadd, b.stadd, LEN, BOTH), SUCCESS);
                assert_eq!((a.tcq(), a.mrq()), (SUCCESS, expected));
                assert_eq!(call!(b.api, dereg_mem(b.vcq, twin, 0)), SUCCESS);
            }
        },
    );
    if let Some(report) = report {
        assert_eq!(report, "registrations=1 queues=2 handles=0 rejected=0");
    }
}

#[test]
fn bad_arguments_are_rejected() {
    let (a, b) = (End::new(0), End::new(0));
    let (api, vcq, none) = (a.api, a.vcq, null_mut());
    let base = a.memory.as_ptr().cast_mut().cast();
    let constant = ptr::from_ref(&[1_u8; 64]).cast_mut().cast();
    let mut pathless = 0;
    assert_eq!(call!(api, query_vcq_id(b.vcq, &mut pathless)), SUCCESS);
    for (code, expected) in [
        (a.put(pathless, a.stadd, b.stadd, 8, 0), ERR_INVALID_PATH),
        (a.put(b.id, a.stadd, b.stadd, 1 << 24, 0), ERR_INVALID_SIZE),
        (a.put(b.id, a.stadd, b.stadd, 8, 1 << 4), ERR_INVALID_FLAGS),
        (a.put(0, a.stadd, b.stadd, 8, 0), ERR_INVALID_VCQ_ID),
        (
            call!(api, put(vcq, b.id, a.stadd, b.stadd, 8, 256, 0, none)),
            ERR_INVALID_EDATA,
        ),
        (
            call!(api, get(vcq, b.id, a.stadd, b.stadd, 1 << 24, 0, 0, none)),
            ERR_INVALID_SIZE,
        ),
        (
            call!(api, put_piggyback(vcq, b.id, base, b.stadd, 33, 0, 0, none)),
            ERR_INVALID_SIZE,
        ),
        (call!(api, create_vcq(6, 0, &mut 0)), ERR_INVALID_TNI_ID),
        (call!(api, create_vcq(0, 64, &mut 0)), ERR_INVALID_FLAGS),
        (
            call!(api, create_vcq(0, 0, null_mut())),
            ERR_INVALID_POINTER,
        ),
        (call!(api, free_vcq(1)), ERR_INVALID_VCQ_HDL),
        (
            call!(api, reg_mem(vcq, base, 0, 0, &mut 0)),
            ERR_INVALID_SIZE,
        ),
        (
            call!(api, reg_mem(vcq, base, 8, 2, &mut 0)),
            ERR_INVALID_FLAGS,
        ),
        (
            call!(api, reg_mem(vcq, none, 8, 0, &mut 0)),
            ERR_INVALID_ADDRESS,
        ),
        (
            call!(api, reg_mem(vcq, constant, 64, 0, &mut 0)),
            ERR_INVALID_ADDRESS,
        ),
        (call!(api, dereg_mem(vcq, b.stadd, 0)), ERR_INVALID_STADD),
    ] {
        assert_eq!(code_name(code), code_name(expected));
    }
}

#[test]
fn bad_memory_fails_in_the_queues_and_nothing_lands() {
    type Case = fn(&End, &End) -> (Stadd, Stadd);
    let freed: Case = |a, b| {
        assert_eq!(call!(b.api, free_vcq(b.vcq)), SUCCESS);
        (a.stadd, b.stadd)
    };
    let deregistered: Case = |a, b| {
        assert_eq!(call!(b.api, dereg_mem(b.vcq, b.stadd, 0)), SUCCESS);
        (a.stadd, b.stadd)
    };
    let cases: [(Case, c_ulong, c_int); 7] = [
        (|_, b| (b.stadd, b.stadd), 0, ERR_TCQ_STADD),
        (|a, b| (a.stadd + 1, b.stadd), 0, ERR_TCQ_LENGTH),
        (|a, _| (a.stadd, a.stadd), 0, ERR_MRQ_RMT_STADD),
        (|a, b| (a.stadd, b.stadd + 1), 0, ERR_MRQ_RMT_LENGTH),
        (
            |a, b| (a.stadd, b.stadd),
            REG_MEM_FLAG_READ_ONLY,
            ERR_MRQ_RMT_MEMORY,
        ),
        (deregistered, 0, ERR_MRQ_RMT_STADD),
        (freed, 0, ERR_MRQ_PEER),
    ];
    isolated(tofucom::PREFIX, &[("STALE", "0")], || {
        for (case, flags, expected) in cases {
            let (a, b) = (End::new(0), End::new(flags));
            a.fill(1);
            let (local, remote) = case(&a, &b);
            assert_eq!(a.put(b.id, local, remote, LEN, FLAG_TCQ_NOTICE), SUCCESS);
            let code = Some(a.tcq()).filter(|&code| code != SUCCESS);
            assert_eq!(
                code_name(code.unwrap_or_else(|| a.mrq())),
                code_name(expected)
            );
            assert!(b.holds(0));
        }
    });
}

#[test]
fn a_put_lands_behind_a_failed_one_and_after_its_target_is_freed() {
    let (a, b) = (End::new(0), End::new(0));
    assert_eq!(call!(b.api, dereg_mem(b.vcq, b.stadd, 0)), SUCCESS);
    assert_eq!(call!(b.api, free_vcq(b.vcq)), SUCCESS);
    a.fill(1);
    for (remote, expected) in [(a.stadd, ERR_MRQ_RMT_STADD), (b.stadd, SUCCESS)] {
        assert_eq!(
            a.put(b.id, a.stadd, remote, LEN, BOTH | FLAG_STRONG_ORDER),
            SUCCESS
        );
        assert_eq!((a.tcq(), a.mrq()), (SUCCESS, expected));
    }
    assert!(b.holds(1));
}

#[test]
fn queues_and_tables_fill_and_the_report_counts_what_is_left() {
    let settings = [
        ("BUSY", "0"),
        ("TOQ", "4"),
        ("MRQ", "2"),
        ("REGISTRATIONS", "1"),
    ];
    let report = isolated(tofucom::PREFIX, &settings, || {
        let (a, b) = (End::new(0), End::new(0));
        let (flags, none) = (FLAG_TCQ_NOTICE | FLAG_REMOTE_MRQ_NOTICE, null_mut());
        let put = |flags| call!(a.api, put(a.vcq, b.id, a.stadd, b.stadd, 8, 0, flags, none));
        let quiet = FLAG_TCQ_NOTICE;
        let codes = [flags, flags, flags, quiet, quiet].map(put);
        assert_eq!(codes, [SUCCESS, SUCCESS, SUCCESS, SUCCESS, ERR_BUSY]);
        assert_eq!((a.tcq(), put(quiet)), (SUCCESS, SUCCESS));
        // The third remote notice did not fit.
        assert_eq!(a.mrq(), ERR_MRQ_OTHER);
        let base = a.memory.as_ptr().cast_mut().cast();
        assert_eq!(call!(a.api, reg_mem(a.vcq, base, 8, 0, &mut 0)), ERR_FULL);
    });
    if let Some(report) = report {
        assert_eq!(report, "registrations=2 queues=2 handles=0 rejected=1");
    }
}
