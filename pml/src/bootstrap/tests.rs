//! `Launched` needs processes, so the tests of the `taglane` command cover it.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::*;

/// Runs `body` as each rank of a group, and returns the results in any order.
fn on_threads<T: Send + 'static>(size: u32, body: fn(Threads) -> T) -> Vec<T> {
    let (sender, results) = mpsc::channel();
    for member in Threads::group(size) {
        let sender = sender.clone();
        thread::spawn(move || sender.send(body(member)));
    }
    drop(sender);
    let next = |_| results.recv_timeout(Duration::from_secs(60)).unwrap();
    (0..size).map(next).collect()
}

#[test]
fn a_lone_rank_gathers_its_own_piece() {
    assert_eq!((Alone.rank(), Alone.size()), (0, 1));
    assert_eq!(Alone.all_gather(b"me").unwrap(), [b"me"]);
}

#[test]
fn threads_gather_unequal_pieces_round_after_round() {
    on_threads(4, |mut member| {
        for round in 0..50 {
            let piece = |rank: u32| vec![round; rank as usize];
            let expected: Vec<_> = (0..member.size()).map(piece).collect();
            assert_eq!(member.all_gather(&piece(member.rank())).unwrap(), expected);
        }
    });
}

#[test]
fn a_dropped_member_fails_the_others_and_is_named() {
    let errors = on_threads(3, |mut member| {
        member.all_gather(b"").unwrap();
        (member.rank() != 1).then(|| member.all_gather(b"").unwrap_err().to_string())
    });
    let errors: Vec<_> = errors.into_iter().flatten().collect();
    assert_eq!(errors, ["rank 1 left without joining the job"; 2]);
}

#[test]
fn another_socket_at_the_same_descriptor_is_not_taken() {
    let (other, _peer) = UnixStream::pair().unwrap();
    let name = format!("{}:0:0", other.as_raw_fd());
    for name in [&name, "", "-1", "nonsense"] {
        assert!(socket::inherited(name).unwrap().is_none());
    }
}

#[test]
fn stray_text_is_not_taken_for_a_piece() {
    let (mut rank, hub) = UnixStream::pair().unwrap();
    rank.write_all(b"hello\n").unwrap();
    drop(rank);
    let error = socket::read_piece(&hub).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidData);
}
