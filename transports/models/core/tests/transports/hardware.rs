//! What the vendors' libraries and launchers are known to do, as the models copy it.

use model_core::harness::{again, case, wait_until};
use taglane_transports::*;

use crate::rig::*;

/// A trailing word may join only a put that is the whole of its operation.
#[test]
fn utofu_sends_no_word_behind_a_put_that_has_failed() {
    for (len, trailing) in [(1000, false), (2040, true)] {
        // The model ignores the last setting, which tells the cases apart.
        let settings = [
            ("FAIL_AT", "1"),
            ("MAX_PUT", "1024"),
            ("CASE", &len.to_string()),
        ];
        UTOFU.with(&settings, || {
            let [mut a, mut b] = UTOFU.pair(PATIENT);
            let (source, target) = (a.patterned(len + 8), b.net.allocate(len + 8).unwrap());
            let remote = a.net.import(1, &b.key(target)).unwrap();
            let signal = Signal {
                remote,
                offset: len,
                value: word(source, len),
                trailing,
                verified: false,
            };
            let all = Some(transfer((source, 0), (remote, 0), len));
            // SAFETY: both handles are live, and nothing writes to the source.
            a.post(|net| unsafe { net.put_signal(op(1), all, signal) })
                .unwrap();
            a.await_gone();
            assert_eq!((a.failed, word(target, len)), (1, 0));
        });
    }
}

#[test]
fn utofu_never_lets_the_address_of_its_own_memory_be_used_again() {
    const LEN: usize = 8 << 20;
    UTOFU.with(&[], || {
        let [mut a, mut b] = UTOFU.pair(PATIENT);
        let (source, target) = (a.patterned(4096), b.net.allocate(LEN).unwrap());
        let remote = a.net.import(1, &b.key(target)).unwrap();
        // SAFETY: nothing is pending on it. The put below stands for one from a peer that was
        // given up.
        unsafe { b.net.release(target) };
        let heirs = [(); 4].map(|()| Pages::new(LEN).unwrap());
        a.send(1, (source, remote), (8, 4088), (0, 1)).unwrap();
        a.drain();
        assert_eq!(a.failed, 0, "the model revoked the steering tag");
        for heir in &heirs {
            assert_eq!(
                word(
                    Region {
                        base: heir.base(),
                        ..target
                    },
                    0
                ),
                0
            );
        }
    });
}

#[test]
fn utofu_is_in_use_until_peers_that_can_write_to_the_callers_memory_have_stopped() {
    UTOFU.with(&[], || {
        let pages = Pages::new(4096).unwrap();
        let [mut a, mut b] = UTOFU.pair(PATIENT);
        // SAFETY: the pages outlive the transports.
        let lent = unsafe { b.net.register(pages.base(), 4096, Protection::ReadWrite) };
        a.net.import(1, &b.key(lent.unwrap())).unwrap();
        assert!(matches!(b.net.close(), Closed::InUse(why) if why.contains("rank 0")));
        assert_eq!(a.await_gone(), Error::Left);
        assert_eq!(b.net.close(), Closed::Released);
    });
}

#[test]
fn the_rings_of_4000_peers_fit_in_the_smallest_table() {
    for (vendor, limit) in [(UTOFU, "2048"), (UGNI, "60")] {
        vendor.with(&[("REGISTRATIONS", limit), ("TNIS", "0")], || {
            let mut net = vendor.open(&vendor.config(0, 4001)).unwrap();
            for _ in 0..2 * 4000 {
                net.allocate(4096).unwrap();
            }
        });
    }
}

/// Runs the calling test's `body` in a process with these variables.
fn launched(variables: &[(&str, &str)], body: impl FnOnce()) {
    if case().is_some() {
        return body();
    }
    let output = again("launched")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn ugni_takes_slurms_cookies_where_no_pmi_has_run() {
    let variables = [
        ("UGNI_MODEL_COOKIE", "4000000010"),
        ("CRAY_COOKIES", "5,4000000010"),
    ];
    launched(&variables, || {
        let text = UGNI.open(&UGNI.config(0, 2)).unwrap().describe();
        let ptag = 4_000_000_010_u32 % 255 + 1;
        assert!(text.ends_with(&format!("protection tag {ptag}")), "{text}");
    });
}

#[test]
fn ugni_ranks_leave_their_node_registrations_for_each_other() {
    launched(&[("SLURM_STEP_TASKS_PER_NODE", "64(x3),2")], || {
        let pages = Pages::new(4096).unwrap();
        let greedy = |rank| {
            let mut net = UGNI.open(&UGNI.config(rank, 194)).unwrap();
            // SAFETY: the pages outlive the transports.
            let taken =
                |&len: &usize| unsafe { net.register(pages.base(), len, Protection::Read) }.is_ok();
            assert!((1..4096).take_while(taken).count() >= 16);
            net.allocate(4096).unwrap();
            net
        };
        assert_eq!((0..64).map(greedy).collect::<Vec<_>>().len(), 64);
    });
}

#[test]
fn ugni_sends_a_damaged_transaction_again_five_times() {
    for (count, len) in [("1", 8), ("5", 1000), ("5", 200_000), ("6", 1000)] {
        let case = len.to_string();
        let settings = [
            ("FAILURE", "transient"),
            ("FAIL_AT", "1"),
            ("FAIL_COUNT", count),
            ("BUSY", "40"),
            ("CASE", &case),
        ];
        UGNI.with(&settings, || {
            let [mut a, mut b] = UGNI.pair(PATIENT);
            let (source, target) = (a.patterned(8 + len), b.net.allocate(8 + len).unwrap());
            let remote = a.net.import(1, &b.key(target)).unwrap();
            a.send(1, (source, remote), (8, len), (0, 1)).unwrap();
            a.drain();
            assert_eq!(a.failed, usize::from(count == "6"));
            if a.failed == 0 {
                wait_until("the signal", || word(target, 0) == 1);
                assert!(bytes(target, 8, len) == bytes(source, 8, len));
            }
        });
    }
}

#[test]
fn ugni_relaxes_the_order_of_the_callers_memory_and_not_of_signals() {
    let trace = concat!(env!("CARGO_TARGET_TMPDIR"), "/ugni-registrations");
    UGNI.with(&[("TRACE", trace)], || {
        let pages = Pages::new(3 << 20).unwrap();
        let mut net = UGNI.open(&UGNI.config(0, 2)).unwrap();
        std::fs::write(trace, "").unwrap();
        net.allocate(2 << 20).unwrap();
        // SAFETY: the pages outlive the transport.
        unsafe { net.register(pages.base(), 3 << 20, Protection::ReadWrite) }.unwrap();
        let text = std::fs::read_to_string(trace).unwrap();
        assert!(
            text.starts_with(&format!("memory: strict {}\n", 2 << 20)),
            "{text}"
        );
        assert!(
            text.ends_with(&format!("memory: relaxed {}\n", 3 << 20)),
            "{text}"
        );
    });
}
