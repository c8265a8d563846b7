//! What `close` says about sends that never arrived, and sends to a peer that is still connecting.

use taglane::raw::{Buffer, Context, Members, Tag};
use taglane_transports::sim::Fabric;

use crate::support::*;

/// Rank 1 leaves without receiving. Rank 0 runs `send`, and must then find `lost` undelivered.
fn closing_after(net: &str, lost: usize, send: impl Fn(&Worker)) {
    let rank = |worker: Worker| {
        worker.world().barrier().unwrap();
        if worker.world().rank() == 1 {
            return worker.world().probe(0, 1).map(drop).unwrap();
        }
        send(&worker);
        match worker.close() {
            Err(Error::Undelivered { count, rank, .. }) => assert_eq!((count, rank), (lost, 1)),
            closed => assert_eq!((closed, lost), (Ok(()), 0)),
        }
    };
    if let Some(job) = Job::new(2).spawn(Net::named(net), rank) {
        job.finish(&[]);
    }
}

#[test]
fn close_counts_the_sends_whose_failure_nobody_has_seen() {
    let long = |worker: &Worker| isend(worker.world(), 1, LONG, 1, 1);
    let left = |worker: &Worker| poll_until(worker, || worker.gone_ranks() == [1]);
    for net in ["shm", "ucx_tcp", "ofi_tcp"] {
        closing_after(net, 1, |worker| long(worker).detach());
        closing_after(net, 0, |worker| _ = assert_gone(long(worker).wait(), 1));
        closing_after(net, 1, |worker| {
            let _dropped_after_it_failed = long(worker);
            left(worker);
        });
        closing_after(net, 1, |worker| {
            std::mem::forget(long(worker));
            left(worker);
        });
        closing_after(net, 1, |worker| {
            let data = pattern(1, LONG);
            worker.world().send_in(Mode::Buffered, &data, 1, 1).unwrap();
            left(worker);
        });
    }
}

#[test]
#[allow(unsafe_code)]
fn short_sends_can_complete_before_their_peer_has_made_any_call() {
    isolated(|| {
        let (fabric, context, tag) = (Fabric::new(1, 2), Context::new(0), Tag::new(1).unwrap());
        let mut sender = sim_engine(&fabric, Settings::default(), 0, 2);
        let receiver = sim_engine(&fabric, Settings::default(), 1, 2);
        sender.open_context(context, 0, Members::First(2)).unwrap();
        sender.complete_early_sends_locally();
        for mut stamp in 0..100u64 {
            // SAFETY: the send is checked to have completed before `stamp` goes.
            let buffer = unsafe { Buffer::contiguous((&raw mut stamp).cast(), 8) };
            let id = sender.isend(context, 1, tag, buffer, Mode::Standard);
            sender.await_connection(context, 1);
            assert!(sender.outcome(id.unwrap()).is_ok());
        }
        let closing = std::thread::spawn(move || sender.close());
        let receiver = taglane::raw::worker(receiver).unwrap();
        for stamp in 0..100u64 {
            let mut found = [0u64];
            receiver.world().recv(&mut found, 0, 1).unwrap();
            assert_eq!(found, [stamp]);
        }
        poll_until(&receiver, || closing.is_finished());
        closing.join().unwrap().unwrap();
    });
}

#[test]
fn close_counts_a_short_send_whose_arrival_the_network_never_confirms() {
    isolated(|| {
        let (fabric, mut settings) = (Fabric::new(1, 2), Settings::default());
        settings.linger = 10 * BRIEF;
        let open = |rank| taglane::raw::worker(sim_engine(&fabric, settings.clone(), rank, 2));
        let [sender, receiver] = [0, 1].map(|rank| open(rank).unwrap());
        let send = isend(sender.world(), 1, 8, 1, 1);
        while send.test().unwrap().is_none() {
            receiver.progress();
        }
        // Nothing lands at a rank of this fabric unless it polls.
        assert!(matches!(
            sender.close(),
            Err(Error::Undelivered { rank: 1, .. })
        ));
    });
}
