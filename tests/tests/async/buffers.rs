//! What a task can send, and how far it can run ahead of its receiver.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use taglane::{Error, OwnedData, Owner, SendData, Settings, SharedCommunicator};
use taglane_tests::{isolated, pattern};

use crate::support::{Bell, LONG, block_on, poll_with, progress_threads};

/// Sends `data` from a request that moves while it is active, and gives what arrives.
fn arrival(
    from: &SharedCommunicator,
    to: &SharedCommunicator,
    data: impl SendData + OwnedData + Send,
) -> Vec<u8> {
    let send = Box::new(from.isend_in(taglane::Mode::Synchronous, data, 1, 1));
    let (bytes, _) = to.recv_vec(0, 1, LONG).unwrap();
    send.finish().unwrap();
    bytes
}

#[test]
fn shared_and_single_values_are_buffers() {
    isolated(|| {
        let [zero, one] = progress_threads(&Settings::default());
        let (from, to, long) = (zero.world(), one.world(), pattern(3, LONG));
        assert_eq!(
            arrival(from, to, Bytes::from(long.clone()).slice(5..)),
            long[5..]
        );
        assert_eq!(arrival(from, to, BytesMut::from(&long[..])), long);
        assert_eq!(arrival(from, to, Arc::<[u8]>::from(&long[..])), long);
        assert_eq!(arrival(from, to, Arc::new(long.clone())), long);
        assert_eq!(arrival(from, to, Arc::<str>::from("text")), b"text");
        assert_eq!(arrival(from, to, Box::new(7u64)), 7u64.to_ne_bytes());
        assert_eq!(arrival(from, to, Owner::new([9u8; 5000])), [9; 5000]);

        (0..4).for_each(|_| drop(from.isend(Box::new(2.5f64), 1, 2)));
        assert_eq!(*to.recv(Box::new(0f64), 0, 2).unwrap().0, 2.5);
        assert_eq!(
            to.recv(BytesMut::zeroed(8), 0, 2).unwrap().0[..],
            2.5f64.to_ne_bytes()
        );
        let (owner, _) = to.recv(Owner::<_, f64>::new([0f64]), 0, 2).unwrap();
        assert_eq!(owner.into_inner(), [2.5]);
        let borrowed = one.run(|worker| {
            let mut value = 0f64;
            worker.world().recv(&mut value, 0, 2)?;
            worker.world().send(&(2.0 * value), 0, 2)
        });
        borrowed.unwrap();
        assert_eq!(from.recv_vec::<f64>(1, 2, 8).unwrap().0, [5.0]);
    });
}

#[test]
fn an_outbox_holds_no_more_than_its_capacity() {
    isolated(|| {
        let [zero, one] = progress_threads(&Settings::default());
        let (mut outbox, data) = (zero.world().outbox(1, 3 * LONG), Arc::new(vec![1u8; LONG]));
        for _ in 0..3 {
            block_on(outbox.send(data.clone(), 1)).unwrap();
        }
        for _ in 0..10 {
            let mut send = Box::pin(outbox.send(data.clone(), 1));
            assert!((0..3).all(|_| poll_with(&mut send, Bell::new()).is_pending()));
            assert_eq!(Arc::strong_count(&data), 5);
            one.world().recv_vec::<u8>(0, 1, LONG).unwrap();
            block_on(send).unwrap();
        }
        one.close().unwrap();
        for _ in 0..3 {
            let error = block_on(outbox.flush()).unwrap_err();
            assert!(matches!(error, Error::PeerGone { rank: 1, .. }));
        }
        block_on(outbox.flush()).unwrap();
        assert_eq!(Arc::strong_count(&data), 1);
    });
}

#[test]
fn dropped_sends_slow_their_thread_and_never_stop_it() {
    const COUNT: usize = 300;
    isolated(|| {
        let [zero, one] = progress_threads(&Settings::default());
        let (data, started) = (Arc::new(vec![1u8; 1 << 20]), AtomicUsize::new(0));
        thread::scope(|threads| {
            threads.spawn(|| {
                for _ in 0..COUNT {
                    drop(zero.world().isend(data.clone(), 1, 1));
                    started.fetch_add(1, SeqCst);
                }
            });
            // Nothing is received until the allowance of 64 MiB has had to grow.
            while started.load(SeqCst) <= 70 {
                thread::sleep(Duration::from_millis(1));
            }
            for _ in 0..COUNT {
                let held = Arc::strong_count(&data);
                assert!(held < 150, "{held} sends are held");
                let message = one.world().mprobe(0, 1).unwrap();
                message.irecv(vec![0u8; 1 << 20]).finish().unwrap();
            }
        });
        zero.close().unwrap();
    });
}
