//! Shortages of memory and descriptors, and what the transport spends.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use taglane_sys::memory::{Mapping, make_read_only, page_size};
use taglane_transports::{
    Config, Error, Event, LOOPBACK, Outcome, Protection, Readiness, Region, Result,
};

use crate::support::{
    End, alone, alone_under, exit, filter, fork, hoard_descriptors, holds, limit, open, open_with,
    refuse,
};

#[track_caller]
fn assert_exhausted<T>(result: Result<T>, mentions: &str) {
    let error = result.err();
    assert!(
        matches!(&error, Some(Error::Exhausted(why)) if why.contains(mentions)),
        "{error:?}"
    );
}

/// The memory files that this process has open.
fn files() -> Vec<fs::Metadata> {
    let paths = fs::read_dir("/proc/self/fd")
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let ours = paths.filter(|path| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("memfd:taglane"))
    });
    ours.map(|path| fs::metadata(path).unwrap()).collect()
}

#[test]
fn two_jobs_share_a_small_dev_shm_and_one_is_killed() {
    const LEN: usize = 40 << 20;
    let mount = r#"mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@""#;
    alone_under(
        &[
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            mount,
            "sh",
        ],
        || {
            let job = |byte| {
                let child = fork(|line| {
                    let mut end = End::connected(1, &line);
                    let region = end.allocate(LEN, byte);
                    line.send(&end.key(region));
                    line.hang();
                });
                let mut end = End::connected(0, &child.line);
                let remote = end.import(&child.line.receive()).unwrap();
                (child, end, remote)
            };
            let ((victim, mut bereaved, _), (_survivor, mut end, remote)) = (job(1), job(2));
            victim.kill();
            assert!(matches!(bereaved.await_end(), Error::Failed(_)));
            let local = end.register(LEN, 0);
            assert_eq!(end.get(local, remote), Ok(Outcome::Done));
            assert!(holds(local, 2));
            assert_eq!(end.events(), []);
            assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
        },
    );
}

#[test]
fn a_shortage_of_memory_is_an_error_with_the_size_needed() {
    alone(|| {
        let [mut a, _b] = End::pair();
        assert_exhausted(a.transport.allocate(1 << 50), "1125899906842624 bytes");
        assert_exhausted(a.transport.allocate(usize::MAX), "bytes");
        refuse(&[libc::SYS_fallocate], libc::ENOSPC);
        assert_exhausted(a.connect(), "65536 bytes");
        assert_exhausted(a.transport.allocate(1 << 20), "1048576 bytes");
        assert_exhausted(open_with(&Config::new(0, 2)), "bytes");
        assert_eq!(a.events(), []);
    });
}

#[test]
fn the_file_size_limit_is_an_error_and_not_a_signal() {
    alone(|| {
        limit(libc::RLIMIT_FSIZE as i32, 1 << 20);
        assert_exhausted(open_with(&Config::new(0, 64)), "ulimit -f");
        let mut transport = open(0, 2);
        assert_exhausted(transport.allocate(1 << 20), "ulimit -f");
        transport.allocate(4096).unwrap();
    });
}

#[test]
fn a_process_with_no_descriptor_left_connects_imports_and_wakes() {
    alone(|| {
        let [mut a, mut b] = End::pair();
        let region = b.allocate(100, 1);
        let key = b.key(region);
        let _hoard = hoard_descriptors();
        assert_exhausted(open_with(&Config::new(0, 2)), "open files");
        a.connect().and(b.connect()).and(a.import(&key)).unwrap();
        for _ in 0..10 {
            assert_eq!(b.transport.arm(), Readiness::Armed);
            a.transport.notify(1);
            assert!(b.is_woken());
            assert_eq!(b.events(), [Event::Doorbell(0)]);
            assert!(File::open("/dev/null").is_err(), "a spare was left free");
        }
    });
}

#[test]
fn a_shortage_that_takes_the_spare_descriptors_loses_no_peer_and_no_wake_up() {
    alone(|| {
        let [mut a, mut b] = End::pair();
        a.connect().unwrap();
        let region = b.allocate(100, 1);
        let key = b.key(region);
        let hoard = hoard_descriptors();
        let spare = || taglane_sys::reserve::open(|| File::open("/dev/null")).ok();
        let spares: Vec<_> = std::iter::from_fn(spare).collect();
        assert_exhausted(b.connect(), "open files");
        assert_exhausted(a.import(&key), "open files");
        assert_eq!((a.events(), b.events()), (vec![], vec![]));
        assert_eq!(b.transport.arm(), Readiness::Armed);
        a.transport.notify(1);
        assert!(!b.is_woken());
        assert_eq!(a.transport.arm(), Readiness::Unarmed);
        drop((hoard, spares));
        assert_eq!(a.transport.arm(), Readiness::Armed);
        assert!(b.is_woken());
        assert_eq!(b.events(), [Event::Doorbell(0)]);
        b.connect().and(a.import(&key)).unwrap();
    });
}

fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps")
        .unwrap()
        .lines()
        .count()
}

#[test]
fn small_regions_share_mappings_and_give_them_back() {
    alone(|| {
        let [mut a, mut b] = End::pair();
        a.connect().unwrap();
        let before = mappings();
        let share = |number: usize| {
            let region = b.allocate(100 + number, number as u8);
            (region, a.import(&b.key(region)).unwrap())
        };
        let shared: Vec<_> = (0..2000).map(share).collect();
        assert!(mappings() < before + 200, "{before}, then {}", mappings());
        for (number, (region, remote)) in shared.into_iter().enumerate() {
            let base = remote.mapped.unwrap().as_ptr();
            assert!(holds(Region { base, ..region }, number as u8));
            // SAFETY: both handles are live, and neither is used again.
            unsafe {
                a.transport.forget(remote);
                b.transport.release(region);
            }
        }
        assert!(mappings() < before + 4, "{before}, then {}", mappings());
    });
}

#[test]
fn allocation_fails_while_the_program_still_has_room_for_mappings() {
    alone(|| {
        let [mut a, mut b] = End::pair();
        let most = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
        let most: usize = most.trim().parse().unwrap();
        // The program's own: pages that differ from their neighbours are a mapping each.
        let (count, page) = (most - most / 8 - mappings() - 100, page_size());
        let pages = Mapping::private(count * page).unwrap();
        for at in (0..count * page).step_by(2 * page) {
            // SAFETY: the pages are this test's, and are never touched.
            unsafe { make_read_only(pages.base().as_ptr().add(at), page) }.unwrap();
        }
        let refusal = (0..200).find_map(|_| a.transport.allocate((2 << 20) + 1).err());
        assert_exhausted::<()>(refusal.map_or(Ok(()), Err), "vm.max_map_count");
        assert!(mappings() < most - most / 10);
        a.connect().and(b.connect()).unwrap();
        drop(pages);
        a.transport.allocate(4 << 20).unwrap();
    });
}

#[test]
fn the_file_is_private_and_sparse_and_release_gives_memory_back() {
    alone(|| {
        let mut transport = open(0, 10_000);
        let backed = || files()[0].blocks() * 512;
        let empty = backed();
        assert_eq!(files()[0].mode() & 0o777, 0o600);
        assert!(empty < files()[0].len() / 100, "{empty}");
        let region = transport.allocate(8 << 20).unwrap();
        assert!(backed() >= 8 << 20);
        // SAFETY: the region is live and was never shared.
        unsafe { transport.release(region) };
        assert!(backed() < empty + (4 << 20));
    });
}

#[test]
fn sixty_four_ranks_wake_each_other_within_few_descriptors() {
    alone(|| {
        limit(libc::RLIMIT_NOFILE as i32, 300);
        let open = |rank| {
            let mut config = Config::new(rank, 64);
            config.inbox_bytes = 4096;
            open_with(&config).unwrap()
        };
        let mut ranks: Vec<_> = (0..64).map(open).collect();
        for target in 0..64 {
            let address = ranks[target].address();
            for source in (0..64).filter(|&source| source != target) {
                ranks[source].connect(target as u32, &address).unwrap();
                assert_eq!(ranks[target].arm(), Readiness::Armed);
                ranks[source].notify(target as u32);
                let fd = ranks[target].descriptor().unwrap();
                let mut bytes = [0_u8; 2];
                // SAFETY: `bytes` is valid for the write.
                assert_eq!(unsafe { libc::read(fd, bytes.as_mut_ptr().cast(), 2) }, 1);
                let mut events = Vec::new();
                ranks[target].progress(&mut events);
                assert_eq!(events, [Event::Doorbell(source as u32)]);
            }
        }
    });
}

#[test]
fn warm_paths_make_no_system_call() {
    let work = |end: &mut End| {
        let (inbox, outbox) = end.inboxes();
        let (mut bytes, mut events) = ([0; 64], Vec::new());
        // SAFETY: `bytes` outlives the registration, and each handle is ended once.
        unsafe {
            let region = end
                .transport
                .register(bytes.as_mut_ptr(), 64, Protection::Read)
                .unwrap();
            let key = end.key(region);
            let remote = end.import(&key).unwrap();
            assert_eq!(end.put(region, outbox), Ok(Outcome::Done));
            assert_eq!(end.get(inbox, outbox), Ok(Outcome::Done));
            end.transport.forget(remote);
            end.transport.release(region);
        }
        end.transport.notify(0);
        end.transport.progress(&mut events);
        assert_eq!(events, [Event::Doorbell(0)]);
    };
    alone(|| {
        let child = fork(|_| {
            let mut ends =
                [open(0, 1), (LOOPBACK.open)(&Config::new(0, 1)).unwrap()].map(|transport| End {
                    address: transport.address(),
                    peer: 0,
                    transport,
                });
            ends.iter_mut().for_each(|end| end.connect().unwrap());
            ends.iter_mut().for_each(work);
            filter(
                &[libc::SYS_exit_group],
                libc::SECCOMP_RET_ALLOW,
                libc::SECCOMP_RET_KILL_PROCESS,
            );
            ends.iter_mut().for_each(work);
            exit(0);
        });
        child.succeed();
    });
}
