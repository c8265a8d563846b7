//! The first connection to a peer over a network, when the peer is gone or the host is in the way.
#![allow(unsafe_code)]

use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::support::*;
use crate::system::hoard_descriptors;

const PEER_TIMEOUT: Duration = Duration::from_secs(1);

/// Waits, with no call into the library, until another process has made this file.
fn await_file(path: &str) {
    while std::fs::remove_file(path).is_err() {
        thread::sleep(BRIEF);
    }
}

/// A path that all processes of this test agree on.
fn gate(test: u32, rank: u32) -> String {
    let name = thread::current().name().unwrap().to_owned();
    format!("{}/{name}-{test}-{rank}", env!("CARGO_TARGET_TMPDIR"))
}

fn await_release(rank: u32) {
    await_file(&gate(std::os::unix::process::parent_id(), rank));
}

fn release(rank: u32) {
    std::fs::write(gate(std::process::id(), rank), "").unwrap();
}

/// The peer timeout is past the job's deadline, so only a report that does not wait for it counts.
fn a_peer_that_died_or_closed_beforehand_is_reported(net: Net) -> Option<()> {
    let job = Job::new(3).with(|settings| settings.peer_timeout = 600 * PEER_TIMEOUT);
    let mut job = job.spawn(net, |worker| {
        let (world, rank) = (worker.world(), worker.world().rank());
        announce("joined");
        await_release(rank);
        for peer in (1..3).filter(|_| rank == 0) {
            let receive = world.irecv(vec![0u8], peer, 0).map_err(Error::from);
            assert_gone(receive.and_then(|r| r.wait()), peer);
        }
    })?;
    (0..3).for_each(|rank| job.expect(rank, "joined"));
    job.kill(1);
    release(2);
    job.wait(2);
    release(0);
    job.finish(&[1]);
    Some(())
}
between_processes!(a_peer_that_died_or_closed_beforehand_is_reported:
    ucx_tcp ucx_sm ofi_tcp ofi_shm utofu_model ugni_model);

/// Every other rank connects to rank 0, which makes no calls for longer than the peer timeout.
fn connect_to_an_idle_rank(net: Net, ranks: u32) -> Option<()> {
    let job = Job::new(ranks).with(|settings| settings.peer_timeout = PEER_TIMEOUT);
    let job = job.spawn(net, |worker| {
        let world = worker.world();
        if world.rank() == 0 {
            await_release(0);
            return (1..ranks).for_each(|peer| world.send(&[1u8], peer, 0).unwrap());
        }
        let receive = world.irecv(vec![0u8], 0, 0).unwrap();
        assert_eq!(receive.wait_timeout(3 * PEER_TIMEOUT), Err(Error::Timeout));
        announce("waited");
        receive.wait().unwrap();
    })?;
    (1..ranks).for_each(|rank| job.expect(rank, "waited"));
    release(0);
    job.finish(&[]);
    Some(())
}

fn a_peer_that_makes_no_calls_is_not_reported(net: Net) -> Option<()> {
    connect_to_an_idle_rank(net, 2)
}
between_processes!(a_peer_that_makes_no_calls_is_not_reported:
    ucx_tcp ucx_sm ofi_tcp ofi_shm utofu_model ugni_model);

fn more_callers_than_a_listener_queues_do_not_fail_an_idle_peer(net: Net) -> Option<()> {
    let script = "mount -t sysfs sysfs /sys && ip link set lo up &&
        echo 1 > /proc/sys/net/core/somaxconn && exec \"$@\"";
    let words = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c"];
    let host = Isolated {
        wrapper: [&words[..], &[script, "sh"]]
            .concat()
            .into_iter()
            .map(Into::into)
            .collect(),
        ..Isolated::default()
    };
    host.run(|| _ = connect_to_an_idle_rank(net, 5)).map(drop)
}
between_processes!(more_callers_than_a_listener_queues_do_not_fail_an_idle_peer: ucx_tcp ofi_tcp);

/// Rank 1 uses up its descriptors, and the first connection reaches it while it makes no calls.
fn a_first_message_needs_no_spare_descriptor(net: Net) -> Option<()> {
    for spare in [0, 1, 2, 5] {
        let job = Job::new(2).spawn(net, |worker| {
            let (world, rank, peer) = pair(&worker);
            if rank == 0 {
                await_release(0);
                let send = world.isend_in(Mode::Synchronous, pattern(1, LONG), peer, 1);
                let send = send.unwrap();
                assert_eq!(send.wait_timeout(10 * BRIEF), Err(Error::Timeout));
                announce("sent");
                send.wait().unwrap();
                return;
            }
            let mut hoard = hoard_descriptors();
            hoard.truncate(hoard.len() - spare);
            announce("full");
            await_release(1);
            expect(world, 1, LONG, peer, 1);
        });
        let Some(job) = job else { continue };
        job.expect(1, "full");
        release(0);
        job.expect(0, "sent");
        release(1);
        job.finish(&[]);
    }
    Some(())
}
between_processes!(a_first_message_needs_no_spare_descriptor: ucx_tcp ucx_sm ofi_tcp ofi_shm);

/// Rank 0 takes back each descriptor that the library frees, until the reserve is spent.
fn with_the_reserve_spent_each_receive_ends(net: Net) -> Option<()> {
    const RANKS: u32 = 9;
    let job = Job::new(RANKS).spawn(net, |worker| {
        let world = worker.world();
        if world.rank() != 0 {
            await_release(world.rank());
            // It ends one way or the other, at the latest when rank 0 closes.
            let _ = world.send_in(Mode::Synchronous, &[1u8], 0, 0);
            return;
        }
        let (mut hoard, mut refused) = (Vec::new(), 0);
        for peer in 1..RANKS {
            hoard.extend(hoard_descriptors());
            announce("full");
            match world.recv(&mut [0u8], peer, 0) {
                Err(Error::Exhausted(why)) if why.contains("open files") => refused += 1,
                other => _ = other.unwrap(),
            }
        }
        assert!((1..RANKS - 1).contains(&refused), "{refused} were refused");
    })?;
    for peer in 1..RANKS {
        job.expect(0, "full");
        release(peer);
    }
    job.finish(&[]);
    Some(())
}
between_processes!(with_the_reserve_spent_each_receive_ends: ucx_tcp ofi_tcp);

/// `Command` uses `posix_spawn`, which runs no fork handler.
fn a_program_that_a_rank_starts_inherits_no_connection(net: Net) -> Option<()> {
    let sockets = || {
        let mut list = Command::new("ls");
        let output = list
            .args(["-l", "/proc/self/fd"])
            .stdin(Stdio::null())
            .output();
        String::from_utf8_lossy(&output.unwrap().stdout)
            .matches("socket:")
            .count()
    };
    let job = Job::new(2).spawn(net, |worker| {
        let (world, before) = (worker.world(), sockets());
        world.barrier().unwrap();
        // A death on libfabric shows on the lifeline, so its other sockets wait for a look at peers.
        while net.transport == "ofi" && sockets() > before {
            let receive = world.irecv(vec![0u8], Any, 0).unwrap();
            assert_eq!(receive.wait_timeout(PEER_TIMEOUT / 5), Err(Error::Timeout));
        }
        assert!(sockets() <= before);
        world.barrier().unwrap();
    })?;
    job.finish(&[]);
    Some(())
}
between_processes!(a_program_that_a_rank_starts_inherits_no_connection: ucx_tcp ofi_tcp);

/// The stand-in for UCX divides by zero as it loads, starts, connects, sends and polls.
#[cfg(all(target_arch = "x86_64", target_env = "gnu"))]
#[test]
fn floating_point_traps_do_not_fire_in_a_vendors_library() {
    const INVALID_DIVISION_OVERFLOW: i32 = 0x1 | 0x4 | 0x8;
    unsafe extern "C" {
        safe fn feenableexcept(traps: i32) -> i32;
        safe fn fegetexcept() -> i32;
        safe fn fetestexcept(flags: i32) -> i32;
    }
    let net = Net::named("ucx_as_rdma");
    let host = Isolated {
        env: net.env(),
        ..Isolated::default()
    };
    host.run(|| {
        // The ranks' threads inherit them.
        feenableexcept(INVALID_DIVISION_OVERFLOW);
        Job::new(2).run_here(net, 0, &|worker| {
            let (world, _, peer) = pair(worker);
            let send = isend(world, 1, LONG, peer, 1);
            expect(world, 1, LONG, peer, 1);
            send.wait().unwrap();
            assert_eq!(fegetexcept(), INVALID_DIVISION_OVERFLOW);
            assert_eq!(fetestexcept(INVALID_DIVISION_OVERFLOW), 0);
        });
    });
}
