//! Closing while a peer is held up in the middle of a put to private memory.

use std::cell::RefCell;

use taglane_transports::{Closed, Error, Region};

use crate::support::{Child, End, Line, alone, fork, holds};

const LEN: usize = 50_000;

thread_local! {
    /// What this thread does just before its next kernel write, after the transport's last check.
    static BEFORE_WRITE: RefCell<Option<Box<dyn FnOnce()>>> = const { RefCell::new(None) };
}

/// Takes the place of the C library's function throughout this test program.
#[unsafe(no_mangle)]
unsafe extern "C" fn process_vm_writev(
    pid: libc::pid_t,
    local: *const libc::iovec,
    local_count: libc::c_ulong,
    remote: *const libc::iovec,
    remote_count: libc::c_ulong,
    flags: libc::c_ulong,
) -> isize {
    if let Some(hold_up) = BEFORE_WRITE.take() {
        hold_up();
    }
    let call = libc::SYS_process_vm_writev;
    // SAFETY: the arguments are the caller's.
    unsafe { libc::syscall(call, pid, local, local_count, remote, remote_count, flags) as isize }
}

/// A rank with a region of zeros, and a peer that is held up in a put of ones to it.
fn held_up_put(hold_up: fn(&Line)) -> (End, Region, Child) {
    let child = fork(|line| {
        let mut end = End::connected(1, &line);
        let (source, remote) = (end.register(LEN, 1), end.import(&line.receive()).unwrap());
        BEFORE_WRITE.set(Some(Box::new(move || hold_up(&line))));
        assert_eq!(end.put(source, remote), Err(Error::Left));
    });
    let mut end = End::connected(0, &child.line);
    let target = end.register(LEN, 0);
    child.line.send(&end.key(target));
    (end, target, child)
}

#[test]
fn the_put_of_a_stopped_peer_is_revoked() {
    alone(|| {
        // SAFETY: stopping the process is always sound.
        let (mut end, target, child) = held_up_put(|_| _ = unsafe { libc::raise(libc::SIGSTOP) });
        child.await_stop();
        assert_eq!(end.transport.close(), Closed::Released);
        drop(end);
        child.resume();
        child.succeed();
        assert!(holds(target, 0));
    });
}

#[test]
fn memory_is_in_use_until_a_peer_that_may_be_writing_has_finished_or_died() {
    alone(|| {
        for dies in [false, true] {
            let (mut end, target, mut child) = held_up_put(Line::meet);
            child.line.receive();
            let closed = end.transport.close();
            assert!(matches!(&closed, Closed::InUse(why) if why.contains("rank 1")));
            match dies {
                true => child.kill(),
                false => child.line.send(&[]),
            }
            assert_eq!(child.reap() != 0, dies);
            assert_eq!(end.transport.close(), Closed::Released);
            assert!(holds(target, 0));
        }
    });
}
