//! What the system refuses the transport, and what the transport refuses its peers.

use taglane_transports::{Config, Error, Outcome};

use crate::support::{End, alone, fork, holds, open, open_with, refuse, set_dumpable};

const LEN: usize = 100_000;

/// Changes one of the little-endian words of an address or key.
fn with_word(bytes: &[u8], index: usize, change: impl Fn(u64) -> u64) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let word = &mut bytes.as_chunks_mut().0[index];
    *word = change(u64::from_le_bytes(*word)).to_le_bytes();
    bytes
}

#[test]
fn refused_kernel_copies_are_denied_and_the_bytes_can_be_copied_instead() {
    let both = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];
    let run = |midway: bool, calls: &[libc::c_long], errno| {
        if !midway {
            refuse(calls, errno);
        }
        let [mut a, mut b] = End::pair();
        a.connect().and(b.connect()).unwrap();
        let (theirs, ours) = (b.register(LEN, 1), a.register(LEN, 2));
        let remote = a.import(&b.key(theirs)).unwrap();
        if midway {
            let first = a.register(LEN, 0);
            assert_eq!(a.get(first, remote), Ok(Outcome::Done));
            assert!(holds(first, 1));
            refuse(calls, errno);
        }
        let denied = a.put(ours, remote);
        assert!(
            matches!(&denied, Err(Error::Denied(why)) if why.contains("process_vm")),
            "{denied:?}"
        );
        // It is remembered: where only writes are refused, this read is not even tried.
        assert_eq!(a.get(ours, remote), denied);
        assert!(holds(theirs, 1) && holds(ours, 2));
        assert_eq!(a.events(), []);
        let staging = b.allocate(LEN, 0);
        let remote = a.import(&b.key(staging)).unwrap();
        assert_eq!(a.put(ours, remote), Ok(Outcome::Done));
        assert!(holds(staging, 2));
    };
    alone(|| {
        for midway in [false, true] {
            fork(|_| run(midway, &both, libc::EPERM)).succeed();
            fork(|_| run(midway, &both, libc::ENOSYS)).succeed();
            fork(|_| run(midway, &both[1..], libc::EPERM)).succeed();
        }
    });
}

#[test]
fn a_foreign_token_is_refused() {
    let (mut a, b) = (open(0, 2), open(1, 2));
    let error = a
        .connect(1, &with_word(&b.address(), 1, |token| token ^ 2))
        .unwrap_err();
    assert!(
        matches!(&error, Error::Unreachable(why) if why.contains("another job")),
        "{error:?}"
    );
    a.connect(1, &b.address()).unwrap();
    let mut stranger = End {
        transport: open(1, 2),
        peer: 0,
        address: Vec::new(),
    };
    let region = stranger.allocate(100, 0);
    assert!(matches!(
        a.import(1, &stranger.key(region)),
        Err(Error::Invalid(_))
    ));
    assert!(matches!(
        a.reach(1, &stranger.transport.address()),
        Err(Error::Invalid(_))
    ));
}

#[test]
fn keys_outside_the_file_are_refused() {
    let [mut a, mut b] = End::pair();
    a.connect().unwrap();
    let region = b.allocate(LEN, 1);
    let key = b.key(region);
    let (flags, start, len) = (1, 2, 3);
    let lent = with_word(&key, flags, |_| 8);
    for bad in [
        with_word(&key, flags, |_| 16),
        with_word(&lent, flags, |flags| flags | 1),
        with_word(&lent, len, |len| len + (1 << 16)),
        with_word(&lent, start, |start| start + (1 << 40)),
        with_word(&key, start, |_| 0),
        with_word(&key, start, |start| start + 8),
        with_word(&key, start, |start| start + (1 << 16)),
        with_word(&key, start, |_| u64::MAX << 16),
        with_word(&key, len, |_| 0),
        with_word(&key, len, |len| len + (1 << 16)),
        with_word(&key, len, |_| u64::MAX),
    ] {
        assert!(matches!(a.import(&bad), Err(Error::Invalid(_))), "{bad:?}");
    }
    assert_eq!(a.import(&key).unwrap().len, LEN);
}

#[test]
fn a_key_to_unmapped_memory_is_an_error_even_within_one_process() {
    let [mut a, mut b] = End::pair();
    a.connect().unwrap();
    let (ours, theirs) = (a.register(100, 0), b.register(100, 1));
    let key = b.key(theirs);
    let nowhere = a.import(&with_word(&key, 2, |_| 8)).unwrap();
    assert!(a.get(ours, nowhere).is_err() && a.put(ours, nowhere).is_err());
    let remote = a.import(&key).unwrap();
    assert_eq!(a.get(ours, remote), Ok(Outcome::Done));
    assert!(holds(ours, 1));
}

#[test]
fn a_bad_option_or_layout_is_named() {
    let mut config = Config::new(0, 2);
    config.inbox_bytes *= 2;
    let error = open_with(&config).unwrap().reach(1, &open(1, 2).address());
    assert_eq!(
        error,
        Err(Error::Unreachable("its inbox size differs".into()))
    );
    config
        .options
        .insert("TAGLANE_SHM_CMA".into(), "maybe".into());
    assert!(
        open_with(&config)
            .err()
            .unwrap()
            .to_string()
            .contains("TAGLANE_SHM_CMA must be on or off")
    );
}

#[test]
fn a_peer_that_becomes_undumpable_after_joining_is_a_clear_error_and_not_a_death() {
    let run = |_| {
        // SAFETY: none of these takes a pointer. Root could look into any process.
        assert!(unsafe { libc::geteuid() != 0 || libc::setgid(65534) | libc::setuid(65534) == 0 });
        set_dumpable(true);
        let child = fork(|line| {
            let _end = End::reached(1, &line);
            set_dumpable(false);
            line.meet();
            line.hang();
        });
        let mut end = End::reached(0, &child.line);
        child.line.meet();
        let error = end.connect().unwrap_err();
        assert!(
            matches!(&error, Error::Unreachable(why) if why.contains("not dumpable")),
            "{error:?}"
        );
        assert_eq!(end.events(), []);
        child.kill();
        assert!(matches!(end.await_end(), Error::Failed(_)));
    };
    alone(|| fork(run).succeed());
}
