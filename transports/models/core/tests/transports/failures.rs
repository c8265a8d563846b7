//! Missing libraries, injected errors, and peers that die, stop or leave.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Stdio};
use std::time::Duration;

use model_core::harness::{again, case, wait_until};
use taglane_transports::*;

use crate::rig::*;

#[test]
fn a_missing_library_is_named_with_its_setting() {
    for (vendor, file) in [(UTOFU, "libtofucom.so"), (UGNI, "libugni.so")] {
        // The second loads, but is some other library.
        for path in ["/nonexistent/library.so", "libc.so.6"] {
            let mut config = Config::new(0, 2);
            config.options.insert(vendor.setting.into(), path.into());
            let Err(Error::Unavailable(text)) = vendor.open(&config) else {
                panic!("{path} was taken for {file}");
            };
            assert!(
                text.contains(file) && text.contains(vendor.setting),
                "{text}"
            );
        }
    }
}

#[test]
fn a_device_that_refuses_to_open_says_why() {
    for (vendor, settings, cause) in [
        (UTOFU, ("TNIS", ""), "no TNI"),
        (UTOFU, ("VCQS", "0"), "UTOFU_ERR_FULL"),
        (UTOFU, ("REGISTRATIONS", "0"), "utofu_reg_mem"),
        (UGNI, ("COOKIE", "77"), "PMI_GNI_COOKIE are not set"),
        (UGNI, ("REGISTRATIONS", "0"), "GNI_MemRegister"),
        (UGNI, ("REGISTRATIONS", "1"), "GNI_MemRegister"),
    ] {
        vendor.with(&[settings], || match vendor.open(&vendor.config(0, 2)) {
            Err(Error::Unavailable(text)) => assert!(text.contains(cause), "{text}"),
            _ => panic!("it opened"),
        });
    }
}

#[test]
fn ugni_takes_the_launchers_credentials() {
    if case().is_some() {
        let net = UGNI.open(&UGNI.config(0, 2)).unwrap();
        return assert!(net.describe().ends_with("protection tag 12"));
    }
    let mut child = again("launched");
    child.envs([
        ("UGNI_MODEL_COOKIE", "4000000000"),
        ("PMI_GNI_PTAG", "11:12"),
        ("PMI_GNI_COOKIE", "5:4000000000"),
        ("PMI_GNI_DEV_ID", "0"),
    ]);
    let output = child.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// One command of a stream of signalled puts fails.
fn survive_an_error(vendor: &Vendor, silent: bool, len: usize) {
    const MESSAGES: usize = 12;
    let timeout = if silent {
        Duration::from_secs(1)
    } else {
        PATIENT
    };
    let [mut a, mut b] = vendor.pair(timeout);
    let size = MESSAGES * (len + 8);
    let (source, target) = (a.patterned(size), b.net.allocate(size).unwrap());
    let remote = a.net.import(1, &b.key(target)).unwrap();
    let place = |message| ((message * len, len), (MESSAGES * len + 8 * message, 1));
    for (range, signal) in (0..MESSAGES).map(place) {
        a.send(1, (source, remote), range, signal).ok();
    }
    let flushed = a.post(|net| net.flush(1, 0));
    assert!(matches!(a.await_gone(), Error::Failed(_)));
    assert!(flushed.is_err() || a.failed >= 2, "the flush hid the error");
    assert!(a.failed > 0, "no operation had the error");
    // The other end only waits, and has to find out too.
    assert!(matches!(b.await_cut(&mut a, vendor), Error::Failed(_)));
    let landed = (0..MESSAGES)
        .map(place)
        .filter(|(_, at)| word(target, at.0) == 1);
    let landed: Vec<_> = landed.collect();
    assert!(landed.len() < MESSAGES);
    for ((offset, len), _) in landed {
        assert!(bytes(target, offset, len) == bytes(source, offset, len));
    }
}

#[test]
fn an_injected_error_fails_its_operation_and_both_ends() {
    for vendor in EVERY_KIND {
        for failure in ["origin", "target"] {
            for (at, len) in [
                ("1", 16),
                ("2", 1000),
                ("7", 1000),
                ("3", 200_000),
                ("9", 200_000),
            ] {
                let settings = [("FAILURE", failure), ("FAIL_AT", at), ("SEED", at)];
                vendor.with(&settings, || survive_an_error(&vendor, false, len));
            }
        }
    }
}

#[test]
fn a_command_that_is_never_answered_times_out() {
    for vendor in EVERY_KIND {
        let settings = [("FAILURE", "silence"), ("FAIL_AT", "3")];
        vendor.with(&settings, || survive_an_error(&vendor, true, 1000));
    }
}

const LEN: usize = 1 << 20;

/// A second process with a region, which makes no calls until its input closes.
struct Victim(Child);

impl Victim {
    fn serve(vendor: &Vendor) {
        let mut rank = Rank::new(vendor.open(&vendor.config(1, 2)).unwrap());
        let region = rank.patterned(LEN);
        println!("\nhere {:?} {:?}", rank.net.address(), rank.key(region));
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
    }

    fn start(vendor: &Vendor, peer_timeout: Duration) -> (Self, Rank, Remote) {
        let mut command = again(&vendor.label());
        // Its node has fewer TNIs than ours.
        command.env("UTOFU_MODEL_TNIS", "1,3,4,5");
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut victim = Self(piped.spawn().unwrap());
        let mut lines = BufReader::new(victim.0.stdout.as_mut().unwrap()).lines();
        let line = lines.find_map(|line| Some(line.unwrap().strip_prefix("here ")?.to_owned()));
        let line = line.unwrap();
        let (address, key) = line.split_once("] [").unwrap();
        let parse = |list: &str| -> Vec<u8> {
            let numbers = list.trim_matches(['[', ']']).split(", ");
            numbers.map(|n| n.parse().unwrap()).collect()
        };
        let mut config = vendor.config(0, 2);
        config.peer_timeout = peer_timeout;
        let mut rank = Rank::new(vendor.open(&config).unwrap());
        rank.net.connect(1, &parse(address)).unwrap();
        let remote = rank.net.import(1, &parse(key)).unwrap();
        (victim, rank, remote)
    }

    /// Stops the whole process, and so its NIC.
    fn freeze(&self) {
        let pid = self.0.id() as libc::pid_t;
        // SAFETY: the process is our child, and has not been reaped.
        unsafe {
            assert_eq!(libc::kill(pid, libc::SIGSTOP), 0);
            assert_eq!(libc::waitpid(pid, &mut 0, libc::WUNTRACED), pid);
        }
    }

    fn thaw(&self) {
        // SAFETY: the process is our child, and has not been reaped.
        unsafe { libc::kill(self.0.id() as libc::pid_t, libc::SIGCONT) };
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn with_victims(peer_timeout: Duration, test: fn(Victim, Rank, (Region, Remote))) {
    for vendor in EVERY_KIND {
        match case() {
            Some(name) if name == vendor.label() => Victim::serve(&vendor),
            Some(_) => {}
            None => {
                let (victim, mut rank, remote) = Victim::start(&vendor, peer_timeout);
                let local = rank.net.allocate(LEN).unwrap();
                let all = transfer((local, 0), (remote, 0), LEN);
                // SAFETY: both handles are live, and nothing else uses the new region.
                rank.post(|net| unsafe { net.get(op(1), all) }).unwrap();
                rank.drain();
                assert_eq!(bytes(local, LEN - 1, 1), [((LEN - 1) % 251) as u8 + 1]);
                test(victim, rank, (local, remote));
            }
        }
    }
}

#[test]
fn a_rank_that_only_waits_hears_of_a_death() {
    with_victims(PATIENT, |victim, mut rank, _| {
        drop(victim);
        assert!(matches!(rank.await_gone(), Error::Failed(_)));
    });
}

#[test]
fn a_death_ends_every_pending_operation() {
    with_victims(PATIENT, |victim, mut rank, regions| {
        victim.freeze();
        for _ in 0..4 {
            rank.send(1, regions, (8, LEN - 8), (0, 1)).unwrap();
        }
        rank.post(|net| net.flush(1, 0)).unwrap();
        drop(victim);
        assert!(matches!(rank.await_gone(), Error::Failed(_)));
        assert_eq!(rank.failed, 5);
        assert!(rank.send(1, regions, (8, 8), (0, 1)).is_err());
    });
}

#[test]
fn a_silent_node_is_given_up_after_the_timeout() {
    with_victims(Duration::from_millis(300), |victim, mut rank, regions| {
        victim.freeze();
        rank.send(1, regions, (8, LEN - 8), (0, 1)).unwrap();
        assert!(rank.await_gone().to_string().contains("did not answer"));
        assert_eq!(rank.failed, 1);
    });
}

/// It takes steps, since a transport counts only so much of the time between two checks.
fn watch_for(rank: &mut Rank, time: Duration) {
    for _ in 0..20 {
        std::thread::sleep(time / 20);
        rank.net.check_peers();
        rank.poll();
    }
}

#[test]
fn a_get_from_a_silent_node_keeps_its_buffer_until_it_is_answered() {
    with_victims(Duration::from_millis(50), |victim, mut rank, regions| {
        victim.freeze();
        let some = transfer((regions.0, 0), (regions.1, 0), 64);
        // SAFETY: both handles are live, and nothing else uses the range.
        rank.post(|net| unsafe { net.get(op(1), some) }).unwrap();
        watch_for(&mut rank, Duration::from_millis(400));
        assert_eq!((rank.pending, &rank.gone), (1, &None));
        victim.thaw();
        assert!(rank.await_gone().to_string().contains("did not answer"));
    });
}

#[test]
fn a_live_peer_that_can_write_to_the_callers_memory_is_reported_once_it_has_stopped() {
    for vendor in EVERY_KIND {
        vendor.with(&[("FAIL_AT", "1")], || {
            let [mut a, mut b] = vendor.pair(PATIENT);
            let buffer = vec![0; 64].leak();
            // SAFETY: the buffer is never freed.
            let lent = unsafe {
                a.net
                    .register(buffer.as_mut_ptr(), 64, Protection::ReadWrite)
            };
            a.key(lent.unwrap());
            // This is the command that fails.
            a.net.notify(1);
            watch_for(&mut a, Duration::from_millis(300));
            assert_eq!(a.gone, None);
            assert!(b.await_cut(&mut a, &vendor).to_string().contains("gave up"));
            a.await_gone();
        });
    }
}

#[test]
fn a_peer_that_closes_has_left_after_its_last_words() {
    for vendor in EVERY_KIND {
        vendor.with(&[], || {
            let [mut a, mut b] = vendor.pair(PATIENT);
            a.net.greet(1, b"hello").unwrap();
            a.net.notify(1);
            drop(a);
            assert_eq!(b.await_gone(), Error::Left);
            assert_eq!(b.greetings[&0], b"hello");
            assert_eq!(b.doorbells, [0]);
        });
    }
}

/// Rank 1 closes without having heard of rank 0, and a new rank 1 gets its VCQ ids and stadds.
fn replace_a_peer(vendor: &Vendor) -> [Rank; 2] {
    let open = |rank| Rank::new(vendor.open(&vendor.config(rank, 2)).unwrap());
    let (mut a, old) = (open(0), open(1));
    a.net.connect(1, &old.net.address()).unwrap();
    drop(old);
    [a, open(1)]
}

#[test]
fn mail_for_a_closed_rank_means_nothing_to_the_heir_of_its_queues() {
    for vendor in [UTOFU, UTOFU.starting_with(1)] {
        vendor.with(&[("REUSE", "1")], || {
            let [mut a, mut heir] = replace_a_peer(&vendor);
            a.net.greet(1, b"stale").unwrap();
            drop(a);
            heir.net.check_peers();
            heir.poll();
            assert_eq!((heir.greetings.len(), &heir.gone), (0, &None));
            let mut a = Rank::new(vendor.open(&vendor.config(0, 2)).unwrap());
            a.net.connect(1, &heir.net.address()).unwrap();
            a.net.greet(1, b"fresh").unwrap();
            wait_until("the greeting", || {
                a.poll();
                heir.poll();
                !heir.greetings.is_empty()
            });
            assert_eq!(heir.greetings[&0], b"fresh");
        });
    }
}

#[test]
fn the_heir_of_a_ranks_queues_does_not_keep_it_looking_alive() {
    for vendor in [UTOFU, UTOFU.starting_with(1)] {
        vendor.with(&[("REUSE", "1")], || {
            let [mut a, _heir] = replace_a_peer(&vendor);
            assert!(a.await_gone().to_string().contains("has closed"));
        });
    }
}

#[test]
fn a_rank_that_has_not_polled_writes_nothing_to_a_peer_that_left() {
    for vendor in [UTOFU, UTOFU.starting_with(1)] {
        vendor.with(&[("REUSE", "1"), ("BUSY", "0")], || {
            let [mut a, mut b] = vendor.pair(PATIENT);
            let (source, target) = (a.patterned(64), b.net.allocate(64).unwrap());
            let remote = a.net.import(1, &b.key(target)).unwrap();
            drop(b);
            let mut heir = vendor.open(&vendor.config(1, 2)).unwrap();
            let bystander = heir.allocate(64).unwrap();
            let sent = a.send(1, (source, remote), (8, 56), (0, 1));
            assert_eq!((sent, a.await_gone()), (Err(Error::Left), Error::Left));
            assert_eq!(bytes(bystander, 0, 64), [0; 64]);
        });
    }
}
