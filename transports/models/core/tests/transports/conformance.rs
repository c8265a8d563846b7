//! The contract of every transport, over many seeds and kinds of device.

use taglane_transports::driver;

use crate::rig::{UGNI, UTOFU, Vendor};
use crate::threads::Threads;

type Pairs<'a> = &'a [(&'a str, &'a str)];

/// Each variant is the model's settings and the transport's options. `MODEL_TEST_SEEDS` asks for
/// more seeds than there are variants.
fn conform(vendor: &Vendor, variants: &[(Pairs, Pairs)]) {
    let seeds = std::env::var("MODEL_TEST_SEEDS").map_or(variants.len(), |n| n.parse().unwrap());
    for (seed, (settings, options)) in (1..=seeds).zip(variants.iter().cycle()) {
        let text = seed.to_string();
        vendor.with(&[&[("SEED", &*text)], *settings].concat(), || {
            let ranks = 2 + seed as u32 % 2;
            let mut threads = Threads::new(ranks);
            // With one mailbox, two ranks claim it and three need a second table. With two,
            // three ranks may collide.
            let mailboxes = [Some(1), None, Some(1), Some(2), None][seed % 5];
            threads.config = Vendor {
                mailboxes,
                ..*vendor
            }
            .config(0, ranks);
            let options = options.iter().map(|&(k, v)| (k.into(), v.into()));
            threads.config.options.extend(options);
            // This one only waits, and varies little with the seed.
            (threads.checks).retain(|check| seed == 1 || check.name != "silent-peer");
            let open = driver(vendor.name).unwrap().open;
            let report = threads.run(|_| open);
            assert!(report.passed(), "{report}");
        });
    }
}

#[test]
fn utofu_conforms() {
    let small = [("LINE", "64"), ("MAX_PUT", "5000"), ("PIGGYBACK", "8")];
    conform(
        &UTOFU,
        &[
            (&[], &[]),
            (&[("TNIS", "9"), ("VCQ_FLAGS", "0")], &[]),
            (&[("TNIS", "5,3,40,41,42,43,44,45,46,47")], &[]),
            (&[("UNASKED_NOTICES", "1"), ("PIGGYBACK", "4096")], &[]),
            (&[("REUSE", "1"), ("MERGE", "1")], &[]),
            (&[("TOQ", "3"), ("BUSY", "40")], &[]),
            (&small, &[]),
            (&[], &[("TAGLANE_UTOFU_SIGNAL", "ordered")]),
            (&[], &[("TAGLANE_UTOFU_SIGNAL", "confirmed")]),
            (&[("VCQS", "1")], &[("TAGLANE_UTOFU_RAILS", "2")]),
        ],
    );
}

#[test]
fn ugni_conforms() {
    conform(
        &UGNI,
        &[
            (&[], &[]),
            (&[("BUSY", "0"), ("POSTS", "4096")], &[]),
            (&[("POSTS", "3"), ("BUSY", "40")], &[]),
            (&[("EVENTS", "1")], &[]),
            (&[("EVENTS", "0")], &[]),
            (&[], &[]),
        ],
    );
}
