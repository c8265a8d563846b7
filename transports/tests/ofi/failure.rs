//! Peers that die, leave, stay idle or are cut off.

use std::process::Command;
use std::time::{Duration, Instant};

use taglane_transports::{Error, Event, Outcome, Token};

use crate::conformance::strict_library;
use crate::process::{Other, PIECE, PIECES, alone};
use crate::rank::{DATA, LEN, PEER_TIMEOUT, Rank, config, deliver, wait};

/// Posts more to rank 1 than an idle peer can take, and gives the tokens that were accepted.
fn swamp(here: &mut Rank) -> Vec<Token> {
    let outcomes = [
        (10, here.get(1, 1 << 20, 10)),
        (11, here.send(1, 1 << 20, LEN - DATA - (1 << 20), 11)),
        (12, here.send(1, 1 << 20, 100, 12)),
        (13, here.transport.flush(1, 13)),
    ];
    let accepted = |(token, outcome)| (outcome == Ok(Outcome::Pending)).then_some(token);
    let tokens: Vec<_> = outcomes.into_iter().filter_map(accepted).collect();
    assert!(tokens.contains(&10) && tokens.contains(&13), "{tokens:?}");
    tokens
}

fn assert_all_ended(here: &mut Rank, tokens: &[Token]) {
    here.until("its end", |here| here.gone().is_some());
    assert!(matches!(here.gone(), Some(Error::Failed(_))));
    assert!(matches!(here.completed(10), Some(Err(Error::Failed(_)))));
    assert!(matches!(here.completed(13), Some(Err(Error::Failed(_)))));
    (0..100).for_each(|_| here.step());
    assert!(tokens.iter().all(|&token| here.completed(token).is_some()));
    assert_eq!(here.events.len(), tokens.len() + 1, "{:?}", here.events);
    assert!(matches!(here.send(1, 0, 0, 20), Err(Error::Failed(_))));
}

fn a_killed_peer_is_reported_to_a_rank_that_only_waits(provider: &str) {
    let mut here = Rank::new(provider, 0);
    Other::start(provider, 1, &mut here).kill();
    here.until("its end", |here| here.gone().is_some());
    assert!(matches!(
        here.events[..],
        [Event::PeerGone(1, Error::Failed(_))]
    ));
}

fn a_killed_peer_completes_every_token_and_spares_the_others(provider: &str) {
    let mut here = Rank::new(provider, 0);
    let mut victim = Other::start(provider, 1, &mut here);
    let mut survivor = Other::start(provider, 2, &mut here);
    survivor.shake_hands(2, &mut here);
    victim.shake_hands(1, &mut here);
    let tokens = swamp(&mut here);
    victim.kill();
    assert_all_ended(&mut here, &tokens);

    survivor.order("serve");
    let mut len = 1 << 20;
    wait("room", || {
        here.step();
        match here.send(2, 0, len, u64::MAX) {
            // An old shm provider can then carry only short puts, and that must be said.
            Err(error) if provider == "shm" && len > 100 => {
                assert!(error.to_string().contains("stuck on a transfer to rank 1"));
                len = 100;
                false
            }
            outcome => outcome.unwrap() == Outcome::Pending,
        }
    });
    here.until("a put", |here| here.completed(u64::MAX).is_some());
    assert_eq!(here.completed(u64::MAX), Some(&Ok(())));
    survivor.finish();
}

fn an_idle_peer_never_counts_as_failed(provider: &str) {
    let mut here = Rank::new(provider, 0);
    let mut other = Other::start(provider, 1, &mut here);
    other.shake_hands(1, &mut here);
    let tokens = swamp(&mut here);
    let start = Instant::now();
    while start.elapsed() < 2 * PEER_TIMEOUT {
        here.step();
        std::thread::sleep(Duration::from_millis(10));
    }
    other.order("serve");
    let all = |here: &Rank| tokens.iter().all(|&token| here.completed(token).is_some());
    here.until("its answers", all);
    let succeeded = |event: &Event| matches!(event, Event::Completed(_, Ok(())));
    assert!(here.events.iter().all(succeeded), "{:?}", here.events);
    other.kill();
}

fn what_a_peer_sent_before_closing_reaches_a_late_receiver(provider: &str) {
    let mut here = Rank::new(provider, 0);
    let mut other = Other::start(provider, 1, &mut here);
    other.shake_hands(1, &mut here);
    other.order("burst");
    other.finish();
    // Writing to a closed connection is what would lose the unread bytes.
    for token in 100..104 {
        let _ = here.send(1, 0, 0, token);
    }
    here.until("its end", |here| here.gone().is_some());
    assert_eq!(here.gone(), Some(&Error::Left));
    assert_eq!(here.signal(), PIECES as u64);
    assert!(here.data()[..PIECES * PIECE].iter().all(|&byte| byte == 7));
}

fn a_peer_that_closes_before_we_answer_its_first_note_has_left(provider: &str) {
    let mut here = Rank::new(provider, 0);
    let mut other = Other::start(provider, 1, &mut here);
    other.order("ring");
    other.finish();
    here.until("its end", |here| here.gone().is_some());
    assert_eq!(here.gone(), Some(&Error::Left));
}

fn a_peer_that_is_gone_before_we_connect_is_reported(provider: &str) {
    let card = Rank::new(provider, 1).card();
    let mut here = Rank::new(provider, 0);
    here.connect(1, &card);
    here.transport.notify(1);
    here.until("its end", |here| here.gone().is_some());
    assert!(here.send(1, 0, 0, 1).is_err());
}

fn a_stranger_that_rings_and_closes_does_no_harm(provider: &str) {
    let mut here = Rank::new(provider, 0);
    let (mut other, card) = Other::unknown(provider, 1, &mut here);
    other.order("ring");
    other.finish();
    (0..100).for_each(|_| here.step());
    here.connect(1, &card);
    here.until("its end", |here| here.gone().is_some());
}

macro_rules! on_both_providers {
    ($($test:ident),* $(,)?) => {
        mod tcp { $(#[test] fn $test() { super::$test("tcp") })* }
        mod shm { $(#[test] fn $test() { super::$test("shm") })* }
    };
}

on_both_providers!(
    a_killed_peer_is_reported_to_a_rank_that_only_waits,
    a_killed_peer_completes_every_token_and_spares_the_others,
    an_idle_peer_never_counts_as_failed,
    what_a_peer_sent_before_closing_reaches_a_late_receiver,
    a_peer_that_closes_before_we_answer_its_first_note_has_left,
    a_peer_that_is_gone_before_we_connect_is_reported,
    a_stranger_that_rings_and_closes_does_no_harm,
);

#[test]
fn a_cut_link_ends_both_sides_and_nothing_lands_when_it_returns() {
    let test = "failure::a_cut_link_ends_both_sides_and_nothing_lands_when_it_returns";
    alone(test, &["unshare", "--map-root-user", "--net"], || {
        let link = |state| {
            let status = Command::new("ip")
                .args(["link", "set", "lo", state])
                .status();
            assert!(status.unwrap().success());
        };
        link("up");
        let mut ranks = Rank::pair("tcp");
        deliver(&mut ranks, 8, 1);
        let [mut here, mut there] = ranks;
        here.events.clear();
        there.data()[..8].fill(9);
        link("down");
        let tokens = swamp(&mut here);
        assert_all_ended(&mut here, &tokens);
        there.until("the waiting side", |there| there.gone().is_some());
        assert!(there.gone().unwrap().to_string().contains("127.0.0.1"));

        link("up");
        let start = Instant::now();
        wait("a retransmission", || {
            here.step();
            there.step();
            start.elapsed() > 2 * PEER_TIMEOUT
        });
        assert_eq!((here.data()[0], there.signal()), (0, 1));
    });
}

#[test]
fn a_get_that_the_provider_keeps_fails_only_once_its_buffer_is_free() {
    let test = "failure::a_get_that_the_provider_keeps_fails_only_once_its_buffer_is_free";
    alone(test, &["env", "TAGLANE_TEST_KEEP_READS="], || {
        let library = strict_library(false);
        let [mut here, mut there] = [0, 1].map(|rank| {
            let mut config = config("tcp", rank);
            (config.options).insert("TAGLANE_OFI_LIB".into(), library.clone());
            Rank::with(&config)
        });
        here.connect(1, &there.card());
        drop(there);
        assert_eq!(here.get(1, 8, 10), Ok(Outcome::Pending));
        here.until("its end", |here| here.gone().is_some());
        assert!(matches!(here.completed(10), Some(Err(_))));
        let before = here.data()[0];
        here.step();
        assert_eq!(here.data()[0], before);
    });
}

#[test]
fn a_pair_keeps_one_lifeline_which_tells_either_end_that_the_other_left() {
    let test = "failure::a_pair_keeps_one_lifeline_which_tells_either_end_that_the_other_left";
    alone(test, &[], || {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let connect = |watch: &str| {
            let mut ranks = [0, 1].map(|rank| {
                let mut config = config("tcp", rank);
                config
                    .options
                    .insert("TAGLANE_OFI_WATCH".into(), watch.into());
                Rank::with(&config)
            });
            let before = descriptors();
            Rank::introduce(&mut ranks);
            deliver(&mut ranks, 8, 1);
            (ranks, before)
        };
        let (_unwatched, before) = connect("probe");
        let providers = descriptors() - before;
        for leaver in [0, 1] {
            let (mut ranks, before) = connect("auto");
            wait("one connection with two ends", || {
                ranks.iter_mut().for_each(Rank::step);
                descriptors() == before + providers + 2
            });
            ranks.swap(0, leaver);
            let [leaving, mut staying] = ranks;
            drop(leaving);
            staying.until("its end", |rank| rank.gone().is_some());
            assert_eq!(staying.gone(), Some(&Error::Left));
        }
    });
}

/// Rank 1 gives rank 0 up for a bad signal, and has no route by which to say so.
#[test]
fn a_peer_that_was_given_up_learns_of_it_from_its_lifeline() {
    let [mut sender, mut target] = [0, 1].map(|rank| Rank::new("tcp", rank));
    sender.connect(1, &target.card());
    // SAFETY: nothing is pending on it, and the transport checks the peer's use of it.
    unsafe { target.transport.release(target.region) };
    assert_eq!(sender.send(1, 0, 8, 2), Ok(Outcome::Pending));
    wait("both ends", || {
        sender.step();
        target.step();
        sender.gone().is_some()
    });
    assert!(sender.gone().unwrap().to_string().contains("gave up"));
}
