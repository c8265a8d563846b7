//! What the conformance checks cannot show of atomics: which a device has, and how they fail.

use std::ptr::NonNull;
use std::time::Duration;

use model_core::harness::wait_until;
use taglane_transports::*;

use crate::rig::*;

fn offered(vendor: &Vendor, width: Width) -> Vec<AtomicOp> {
    let atomics = vendor
        .open(&vendor.config(0, 2))
        .unwrap()
        .capabilities()
        .atomics;
    AtomicOp::ALL
        .into_iter()
        .filter(|&op| atomics.has(width, op))
        .collect()
}

#[test]
fn each_device_offers_only_the_atomics_that_it_has() {
    use AtomicOp::*;
    let cases: [(_, _, &[AtomicOp]); 4] = [
        (
            UTOFU,
            ("ARMW_OPS", "63"),
            &[Read, Swap, CompareSwap, Add, And, Or, Xor],
        ),
        (UTOFU, ("ARMW_OPS", "17"), &[CompareSwap, And]),
        (UGNI, ("GEMINI", "0"), &AtomicOp::ALL[..9]),
        (UGNI, ("GEMINI", "1"), &[]),
    ];
    for (vendor, setting, wanted) in cases {
        vendor.with(&[setting], || {
            assert_eq!(Width::ALL.map(|width| offered(&vendor, width)), [wanted; 2]);
        });
    }
}

/// Adds 1 to a word of a peer's, which is to fail. Gives what that word then holds.
fn add_in_vain(vendor: &Vendor, timeout: Duration) -> u64 {
    let ([mut a, mut b], mut old) = (vendor.pair(timeout), u64::MAX);
    let counter = b.net.allocate(8).unwrap();
    let atomic = Atomic {
        remote: a.net.import(1, &b.key(counter)).unwrap(),
        offset: 0,
        width: Width::Bits64,
        op: AtomicOp::Add,
        operand: 1,
        compare: 0,
    };
    let result = NonNull::from(&mut old);
    // SAFETY: the handle is live, and `old` is not touched until the atomic has ended.
    a.post(|net| unsafe { net.atomic(op(1), atomic, result) })
        .unwrap();
    wait_until("the failure", || {
        a.net.check_peers();
        a.poll();
        a.pending == 0
    });
    assert_eq!((a.failed, old), (1, u64::MAX));
    word(counter, 0)
}

#[test]
fn ugni_never_sends_an_atomic_twice() {
    UGNI.with(&[("FAILURE", "transient"), ("FAIL_AT", "1")], || {
        assert_eq!(add_in_vain(&UGNI, PATIENT), 1);
    });
}

#[test]
fn an_atomic_that_fails_or_is_never_answered_ends_with_no_value() {
    for vendor in [UTOFU, UGNI] {
        for failure in ["origin", "target", "silence"] {
            vendor.with(&[("FAILURE", failure), ("FAIL_AT", "1")], || {
                assert_eq!(add_in_vain(&vendor, Duration::from_millis(200)), 0);
            });
        }
    }
}
