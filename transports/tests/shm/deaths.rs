//! Peers that are killed, leave, fork or run another program.

use std::os::unix::process::CommandExt;
use std::{fs, mem, ptr, thread};

use taglane_transports::{Error, Event, Outcome, Readiness};

use crate::support::{End, alone, eventually, fill, fork, holds};

fn assert_died(error: &Error) {
    assert!(
        matches!(error, Error::Failed(why) if why.contains("has died")),
        "{error:?}"
    );
}

/// A process's shared mappings and open files.
fn holdings(pid: &str) -> Vec<String> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let shared = maps.lines().filter(|line| line.contains(" rw-s "));
    let mapped = shared.map(|line| line[line.find('/').unwrap()..].to_string());
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let open = links.filter_map(|entry| fs::read_link(entry.unwrap().path()).ok());
    mapped
        .chain(open.map(|path| path.display().to_string()))
        .collect()
}

#[test]
fn a_killed_peer_is_reported_and_what_it_wrote_stays() {
    alone(|| {
        for (connect, reap) in [(true, true), (true, false), (false, true), (false, false)] {
            let mut child = fork(|line| {
                let mut end = End::reached(1, &line);
                end.connect().unwrap();
                let (_, outbox) = end.inboxes();
                fill(outbox.mapped.unwrap().as_ptr(), outbox.len, 7);
                end.transport.notify(0);
                line.meet();
                line.hang();
            });
            let mut end = End::reached(0, &child.line);
            child.line.meet();
            if connect {
                end.connect().unwrap();
            }
            assert_eq!(end.events(), [Event::Doorbell(1)]);
            assert_eq!(end.transport.arm(), Readiness::Armed);
            child.kill();
            if reap {
                child.reap();
            }
            assert_died(&end.await_end());
            assert!(end.is_woken());
            if !connect {
                end.connect().unwrap();
            }
            let (inbox, outbox) = end.inboxes();
            assert!(holds(inbox, 7));
            assert_died(&end.put(inbox, outbox).unwrap_err());
        }
    });
}

#[test]
fn transfers_with_a_dead_peer_fail_before_any_check() {
    alone(|| {
        let mut child = fork(|line| {
            let mut end = End::connected(1, &line);
            let region = end.register(100, 1);
            line.send(&end.key(region));
            line.hang();
        });
        let mut end = End::connected(0, &child.line);
        let (local, remote) = (
            end.register(100, 2),
            end.import(&child.line.receive()).unwrap(),
        );
        child.kill();
        child.reap();
        assert_died(&end.put(local, remote).unwrap_err());
        assert_died(&end.get(local, remote).unwrap_err());
        assert_died(&end.await_end());
    });
}

#[test]
fn a_peer_that_left_is_noticed_at_once_even_if_never_connected() {
    alone(|| {
        let child = fork(|line| {
            let _end = End::reached(1, &line);
            line.meet();
        });
        let mut end = End::reached(0, &child.line);
        assert_eq!(end.transport.arm(), Readiness::Armed);
        child.line.meet();
        child.succeed();
        assert!(end.is_woken());
        let mut events = Vec::new();
        end.transport.progress(&mut events);
        assert_eq!(events, [Event::PeerGone(1, Error::Left)]);
    });
}

#[test]
fn a_peer_that_runs_another_program_has_failed() {
    alone(|| {
        let child = fork(|line| {
            let _end = End::connected(1, &line);
            panic!("{}", std::process::Command::new("sleep").arg("60").exec());
        });
        let error = End::connected(0, &child.line).await_end();
        assert!(error.to_string().contains("another program"), "{error:?}");
    });
}

#[test]
fn a_peer_whose_first_thread_has_exited_is_alive() {
    alone(|| {
        let child = fork(|line| {
            thread::spawn(move || {
                line.receive();
                let _end = End::reached(1, &line);
                line.hang();
            });
            // SAFETY: this ends the calling thread only, and the other borrows nothing from it.
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
        let stat = format!("/proc/{}/stat", child.pid);
        eventually("a zombie", || {
            fs::read_to_string(&stat).unwrap().find(") Z ")
        });
        child.line.send(b"open");
        let mut end = End::reached(0, &child.line);
        end.connect().unwrap();
        assert_eq!(end.events(), []);
        child.kill();
        assert_died(&end.await_end());
    });
}

#[test]
fn nothing_is_left_after_sigkill() {
    alone(|| {
        let mut child = fork(|line| {
            let mut end = End::connected(1, &line);
            let region = end.allocate(1 << 20, 1);
            line.send(&end.key(region));
            line.hang();
        });
        let before = holdings("self");
        let mut end = End::connected(0, &child.line);
        end.import(&child.line.receive()).unwrap();
        let mut made = holdings(&child.pid.to_string());
        made.retain(|name| !before.contains(name) && !name.starts_with("socket:"));
        let kinds = ["/memfd:taglane (deleted)", "pipe:", "anon_inode:"];
        let is_nameless = |name: &String| kinds.iter().any(|kind| name.starts_with(kind));
        assert!(!made.is_empty() && made.iter().all(is_nameless), "{made:?}");
        child.kill();
        child.reap();
        end.await_end();
        drop(end);
        assert_eq!(holdings("self"), before);
    });
}

#[test]
fn a_forked_child_does_not_keep_a_dead_rank_alive() {
    alone(|| {
        let mut child = fork(|line| {
            let _end = End::connected(1, &line);
            // It holds every descriptor and mapping of the rank, and answers in its place.
            let _heir = fork(|_| {
                line.meet();
                line.meet();
            });
            thread::sleep(std::time::Duration::from_secs(60));
        });
        let mut end = End::connected(0, &child.line);
        child.line.meet();
        child.kill();
        child.reap();
        assert_died(&end.await_end());
        child.line.meet();
    });
}

#[test]
fn a_fork_in_mid_transfer_leaves_the_parent_and_its_handlers_alone() {
    extern "C" fn handler(_: i32) {}
    let handlers = || {
        [
            libc::SIGSEGV,
            libc::SIGBUS,
            libc::SIGPIPE,
            libc::SIGXFSZ,
            libc::SIGCHLD,
        ]
        .map(|signal| {
            // SAFETY: zeros are a valid `sigaction`, and the call only fills it in.
            unsafe {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(signal, ptr::null(), &mut action);
                action.sa_sigaction
            }
        })
    };
    alone(|| {
        // SAFETY: the handler does nothing, and nothing here faults.
        unsafe { libc::signal(libc::SIGSEGV, handler as *const () as usize) };
        let before = handlers();
        let [mut a, mut b] = End::pair();
        a.connect().and(b.connect()).unwrap();
        let (shared, private) = (a.allocate(1 << 16, 1), a.register(1 << 16, 2));
        let remotes = [shared, private].map(|region| b.import(&a.key(region)).unwrap());
        let mut a = Some(a);
        let child = fork(|_| {
            let mut a = a.take().unwrap();
            // SAFETY: the child's copy of the region is live, and it does not use it again.
            unsafe { a.transport.release(shared) };
        });
        child.succeed();
        assert_eq!(b.events(), []);
        let local = b.register(1 << 16, 0);
        for (remote, byte) in remotes.into_iter().zip([1, 2]) {
            assert_eq!(b.get(local, remote), Ok(Outcome::Done));
            assert!(holds(local, byte));
        }
        drop(a);
        assert_eq!(b.await_end(), Error::Left);
        assert_eq!(handlers(), before);
    });
}

#[test]
fn no_write_lands_after_its_target_has_closed() {
    const LEN: usize = 8 << 20;
    for _ in 0..5 {
        let [mut a, mut b] = End::pair();
        a.connect().and(b.connect()).unwrap();
        let (target, source) = (a.register(LEN, 0), b.register(LEN, 1));
        let remote = b.import(&a.key(target)).unwrap();
        let writer = thread::spawn(move || while b.put(source, remote).is_ok() {});
        eventually("a write", || {
            // SAFETY: the byte is in leaked memory, which only the kernel writes.
            (unsafe { target.base.read_volatile() } == 1).then_some(())
        });
        drop(a);
        // The end is where a write that is under way has yet to come.
        let tail = taglane_transports::Region {
            base: target.base.wrapping_add(LEN - 64),
            len: 64,
            ..target
        };
        fill(tail.base, tail.len, 2);
        eventually("the writer to fail", || writer.is_finished().then_some(()));
        assert!(holds(tail, 2));
    }
}
