//! PMI-1 against a stand-in server, which plays all other ranks and can answer wrongly.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;

use taglane::{Error, Worker};
use taglane_sys::descriptor::duplicate;

use crate::launchers::{assert_refused, under};

const DESCRIPTOR: i32 = 200;

type Requests = Arc<Mutex<Vec<String>>>;

/// Runs `body` as a rank of a job. `meddle` may replace a reply, and an empty one hangs up.
fn as_rank(
    (rank, size): (u32, u32),
    meddle: impl Fn(&str) -> Option<String> + Send + 'static,
    body: impl FnOnce(Requests),
) {
    let variables = [
        ("PMI_FD", &*DESCRIPTOR.to_string()),
        ("PMI_RANK", &rank.to_string()),
        ("PMI_SIZE", &size.to_string()),
        ("TAGLANE_TRANSPORTS", "shm"),
    ];
    under(&variables, || {
        let (server, client) = UnixStream::pair().unwrap();
        let client = duplicate(client.into_raw_fd(), DESCRIPTOR).unwrap();
        assert_eq!(client.into_raw_fd(), DESCRIPTOR);
        let requests = Requests::default();
        let log = Arc::clone(&requests);
        thread::spawn(move || serve(&server, rank, &log, meddle));
        body(requests);
    });
}

fn word<'a>(line: &'a str, key: &str) -> &'a str {
    let mut words = line.split(' ');
    words.find_map(|word| word.strip_prefix(key)).unwrap()
}

fn serve(
    mut socket: &UnixStream,
    rank: u32,
    log: &Requests,
    meddle: impl Fn(&str) -> Option<String>,
) {
    let mut store = HashMap::<String, String>::new();
    for request in BufReader::new(socket).lines().map_while(Result::ok) {
        log.lock().unwrap().push(request.clone());
        let reply = match word(&request, "cmd=") {
            "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "get_maxes" => "maxes kvsname_max=256 keylen_max=64 vallen_max=64".into(),
            "get_my_kvsname" => "my_kvsname kvsname=job".into(),
            "get_appnum" => "appnum appnum=0".into(),
            "barrier_in" => "barrier_out".into(),
            "finalize" => "finalize_ack".into(),
            "put" => {
                let value = word(&request, "value=");
                assert!(value.len() < 64);
                store.insert(word(&request, "key=").into(), value.into());
                "put_result rc=0 msg=success".into()
            }
            _ => {
                // The others have this rank's address without its transports: 14 bytes.
                let other = || format!("0000000e{}", &store[&format!("tl-1-{rank}-0")][8..36]);
                let value = store.get(word(&request, "key=")).cloned();
                format!("get_result rc=0 value={}", value.unwrap_or_else(other))
            }
        };
        let reply = meddle(&request).unwrap_or(format!("cmd={reply}\n"));
        if reply.is_empty() || socket.write_all(reply.as_bytes()).is_err() {
            return;
        }
    }
}

/// The ranks whose pieces have been asked for.
fn fetched(requests: &Requests) -> Vec<u32> {
    let requests = requests.lock().unwrap();
    let gets = requests.iter().filter(|line| line.starts_with("cmd=get "));
    let ranks = gets.map(|line| word(line, "key=").split('-').nth(2).unwrap());
    let mut ranks: Vec<u32> = ranks.map(|rank| rank.parse().unwrap()).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

fn assert_unreachable(worker: &Worker, peer: u32) {
    let error = worker.world().send(&[0u8], peer, 0).unwrap_err();
    assert!(matches!(error, Error::Unreachable { .. }), "{error}");
}

#[test]
fn an_address_is_fetched_when_it_is_first_needed() {
    let refuse_9 = |request: &str| {
        (request.contains("tl-2-9-")).then(|| "cmd=get_result rc=-1 msg=not_found\n".into())
    };
    as_rank((7, 100_000), refuse_9, |requests| {
        let worker = Worker::from_env().unwrap();
        assert_eq!((worker.world().rank(), worker.world().size()), (7, 100_000));
        assert_eq!(fetched(&requests), [0, 7, 50_007]);
        let error = worker.world().send(&[0u8], 9, 0).unwrap_err().to_string();
        assert!(error.contains("address of rank 9") && error.contains("not_found"));
        assert_unreachable(&worker, 8);
        assert_eq!(fetched(&requests), [0, 7, 8, 9, 50_007]);
    });
}

#[test]
fn rank_0_finds_any_rank_that_failed_and_the_others_hear_it() {
    let why = "failed: rank 90 could not start: no luck";
    let digits: String = why.bytes().map(|byte| format!("{byte:02x}")).collect();
    let reply = format!("cmd=get_result value={:08x}{digits}\n", why.len());
    for (rank, key) in [(0, "tl-1-90-0"), (7, "tl-2-0-0")] {
        let reply = reply.clone();
        let meddle = move |request: &str| request.contains(key).then(|| reply.clone());
        as_rank((rank, 100), meddle, |requests| {
            assert_refused(&why["failed: ".len()..]);
            let requests = requests.lock().unwrap();
            let has_told = requests.iter().any(|line| line.contains(&digits[..48]));
            assert_eq!(has_told, rank == 0);
        });
    }
}

#[test]
fn a_malformed_reply_is_an_error_that_shows_it() {
    let endless = "x".repeat(100_000);
    let (init, maxes, name) = ("cmd=init", "cmd=get_maxes", "cmd=get_my_kvsname");
    let (theirs, own) = ("key=tl-1-0-0", "get kvsname=job key=tl-1-1-0");
    for (request, reply, words) in [
        (init, "", "closed its connection at `init`"),
        (init, "hello\n", "answered `init` with \"hello\""),
        (init, "\n", "answered `init` with \"\""),
        (init, &endless, "its reply has no end"),
        (init, "cmd=response_to_init rc=-1\n", "refused `init`"),
        (
            init,
            "cmd=response_to_init pmi_version=2\n",
            "`pmi_version`",
        ),
        (maxes, "cmd=maxes\ncmd=maxes\n", "more than one line"),
        (
            maxes,
            "cmd=maxes keylen_max=8 vallen_max=99\n",
            "`keylen_max`",
        ),
        (
            maxes,
            "cmd=maxes keylen_max=64 vallen_max=1\n",
            "`vallen_max`",
        ),
        (
            maxes,
            "cmd=maxes keylen_max=64 vallen_max=-9\n",
            "`vallen_max`",
        ),
        (name, "cmd=my_kvsname kvsname=\n", "`kvsname`"),
        ("cmd=put", "cmd=put_result rc=1 msg=full\n", "msg=full"),
        (
            "cmd=barrier_in",
            "",
            "closed its connection at `barrier_in`",
        ),
        (theirs, "cmd=get_result rc=0\n", "no usable `value`"),
        (
            theirs,
            "cmd=get_result value=00000001é\n",
            "no usable `value`",
        ),
        (
            theirs,
            "cmd=get_result value=00000001a\n",
            "no usable `value`",
        ),
        (
            theirs,
            "cmd=get_result value=ffffffff\n",
            "no usable `value`",
        ),
        (
            theirs,
            "cmd=get_result value=00000001abcd\n",
            "no usable `value`",
        ),
        (
            theirs,
            "cmd=get_result value=00000002ab\n",
            "no usable `value`",
        ),
        (
            theirs,
            "cmd=get_result value=00000001ab\n",
            "rank 0 is malformed",
        ),
        (own, "cmd=get_result value=00000001ab\n", "another process"),
    ] {
        let reply = reply.to_owned();
        let meddle = move |line: &str| line.contains(request).then(|| reply.clone());
        as_rank((1, 2), meddle, |_| assert_refused(words));
    }
}

#[test]
fn mpi_shares_the_socket_and_neither_starts_nor_ends_it() {
    as_rank(
        (1, 1000),
        |_| None,
        |requests| {
            let worker = Worker::from_env().unwrap();
            let socket = UnixStream::from(duplicate(DESCRIPTOR, 3).unwrap());
            let mpi = thread::spawn(move || {
                let mut replies = BufReader::new(&socket).lines();
                let mut ask = |request: &str, reply: &str| {
                    (&socket)
                        .write_all(format!("cmd={request}\n").as_bytes())
                        .unwrap();
                    let line = replies.next().unwrap().unwrap();
                    assert!(line.ends_with(reply), "{line}");
                };
                ask("init pmi_version=2 pmi_subversion=0", "rc=-1");
                ask("init pmi_version=1 pmi_subversion=1", "rc=0");
                (0..300).for_each(|_| ask("get_appnum", "appnum=0"));
                ask("finalize", "finalize_ack rc=0");
            });
            (2..300).for_each(|peer| assert_unreachable(&worker, peer));
            mpi.join().unwrap();
            assert_unreachable(&worker, 999);
            let requests = requests.lock().unwrap();
            let count = |start| requests.iter().filter(|it| it.starts_with(start)).count();
            assert_eq!(["cmd=init", "cmd=finalize"].map(count), [1, 0]);
        },
    );
}
