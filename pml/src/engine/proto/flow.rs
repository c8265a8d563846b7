//! Flow control, at the receiver. It may slow a program, and never stop it.
//!
//! A sender that is throttled, or whose ring has no room, keeps a short message and offers it as
//! *held*. Such a send would have completed with no match, so the receiver takes the message as
//! soon as its budget allows. If the rank waits and only that budget is in the way, it grows.
//!
//! That is plain when it waits for a peer that it throttles. When it waits for others, it sends them
//! an inquiry, which each passes on to those that it waits for in turn. One that comes back from a
//! throttled peer has gone round a deadlock, and one that reaches a rank that computes stops there.

use std::collections::BTreeSet;
use std::time::Duration;

use taglane_tag::{Context, Ticket};
use taglane_transports::Peer;

use super::fetch::Fetch;
use super::parts::Parts;
use super::rendezvous;
use crate::engine::matching::Body;
use crate::engine::peers::channel::wire::FinStatus;
use crate::engine::peers::{Control, Link};
use crate::engine::requests::ANY_PEER;
use crate::error::Error;

/// The budget grows by half when nothing has moved for this long in a deadlock. Less would end it
/// sooner, and mistake more slow receivers with a receive that is always posted for one.
const PATIENCE: Duration = Duration::from_millis(300);

/// The same with no sign of a deadlock. Inquiries cannot follow a wait on a lane or outside the
/// library, so one may be there all the same, but mostly the awaited rank is only slow.
const PATIENCE_IN_DOUBT: Duration = Duration::from_secs(10);

/// Past this size the times grow with the budget. Where inquiries could have shown a deadlock, the
/// second grows with its cube, so the budget of a receiver that is only slow hardly depends on how slow.
const PATIENT_FROM: usize = 64 << 20;

/// Takes an unexpected message that its sender holds back, or else notes it for later.
pub(super) fn handle_held(parts: &mut Parts, peer: Peer, ticket: Ticket) {
    match parts.matcher.budget_mut().throttles(peer) {
        true => parts.matcher.hold(ticket),
        false => take_held(parts, ticket),
    }
}

/// Ends the handshake of a held message, which keeps its place in the queue.
fn take_held(parts: &mut Parts, ticket: Ticket) {
    let message = parts.matcher.unexpected_mut(ticket);
    let (peer, len, send_handshake) = (message.peer, message.len, message.send_handshake);
    if let Body::Eager(_) = message.body {
        message.send_handshake = 0;
        return rendezvous::send_fin(&mut parts.peers, peer, send_handshake, FinStatus::Delivered);
    }
    // Its length is only what the sender claims. One that no sender would hold waits for a match.
    if len > parts.peers.link(peer).eager_limit() || parts.peers.link(peer).is_closed() {
        return;
    }
    match Fetch::prepare(&mut parts.requests, message) {
        Ok(fetch) => fetch.start(parts),
        Err(_) => parts.peers.give_up(peer, no_memory(peer)),
    }
}

#[cold]
pub(super) fn no_memory(peer: Peer) -> Error {
    Error::Exhausted(format!(
        "no memory is left for the messages of rank {peer} that have not been received"
    ))
}

/// Takes held messages as far as the budget allows, and tells the peers that may go on.
#[inline]
pub fn relieve(parts: &mut Parts) {
    while !parts.matcher.budget().is_over()
        && let Some(ticket) = parts.matcher.next_held()
    {
        take_held(parts, ticket);
    }
    while let Some(peer) = parts.matcher.budget_mut().next_relieved() {
        if parts.peers.link(peer).reader().has_throttled() {
            parts.return_credit(peer);
        }
    }
}

/// Takes in an inquiry, which the next tick passes on unless it is this rank's own.
pub(super) fn handle_waits(parts: &mut Parts, peer: Peer, origin: u64, number: u64) {
    let Some(origin) = parts.peers.named(origin) else {
        return;
    };
    let standstill = &mut parts.standstill;
    if origin == parts.peers.rank() {
        let is_throttled = parts.matcher.budget().throttled().contains(&peer);
        standstill.is_proven |= is_throttled && standstill.inquiries.contains(&number);
    } else {
        let latest = standstill.passing.entry(origin).or_insert((number, true));
        if number > latest.0 {
            *latest = (number, true);
        }
    }
}

/// Counts a tick. `probes` are the waits that no queue shows, and `has_slept` says that the rank is
/// in some blocking call.
pub fn tick(
    parts: &mut Parts,
    now: Duration,
    probes: impl Iterator<Item = (Context, Peer)>,
    has_slept: bool,
) {
    parts.matcher.budget_mut().shrink_if_drained();
    let holds_back = parts.matcher.has_held();
    if !holds_back
        && parts
            .standstill
            .passing
            .values()
            .all(|&(_, is_new)| !is_new)
    {
        parts.standstill.since = None;
        return;
    }
    let (awaited, is_direct, has_wildcards) = awaited(parts, probes);
    let is_untraceable = has_slept && (has_wildcards || awaited.is_empty());
    let passing = parts
        .standstill
        .passing
        .iter_mut()
        .filter(|(_, latest)| latest.1);
    let mut inquiries = Vec::from_iter(passing.map(|(&origin, latest)| {
        latest.1 = false;
        (origin, latest.0)
    }));
    let waits = has_slept || is_direct || !awaited.is_empty() || !parts.matcher.posted().is_empty();
    if !(holds_back && waits) {
        parts.standstill.since = None;
    } else if let Some(number) = watch(parts, now, is_direct, is_untraceable) {
        inquiries.push((parts.peers.rank(), number));
    }
    for peer in awaited {
        // One that has no room for these is not reading them, and so would pass none on.
        let link = parts.peers.link(peer);
        if link.backlog().control().is_none() && !link.has_said_goodbye() {
            for &(origin, number) in &inquiries {
                parts
                    .peers
                    .queue_control(peer, Control::Waits(origin, number));
            }
        }
    }
}

/// The connected peers that this rank waits for by name, whether some wait can end only by a peer
/// that it throttles, and whether it has wildcards. Any member could end one, so no inquiry follows it.
fn awaited(
    parts: &Parts,
    probes: impl Iterator<Item = (Context, Peer)>,
) -> (BTreeSet<Peer>, bool, bool) {
    let (throttled, peers) = (parts.matcher.budget().throttled(), &parts.peers);
    let posted = parts.matcher.posted().iter();
    let posted = posted.map(|(pattern, &id)| (pattern.context(), parts.requests[id].peer()));
    let mut awaited = BTreeSet::from_iter(parts.handshakes.iter().map(|(_, peer)| peer));
    let mut wildcards = BTreeSet::new();
    for (context, peer) in posted.chain(probes) {
        match peer {
            ANY_PEER => wildcards.insert(context.get()),
            _ => awaited.insert(peer),
        };
    }
    let mut is_direct = !awaited.is_disjoint(throttled);
    for &context in &wildcards {
        let members = parts
            .matcher
            .contexts()
            .members(Context::new(context))
            .iter();
        let mut alive =
            members.filter(|&peer| peer != peers.rank() && peers.faults().gone(peer).is_none());
        is_direct |= alive.all(|peer| throttled.contains(&peer));
    }
    awaited.retain(|&peer| peer != peers.rank() && peers.find(peer).is_some_and(Link::is_open));
    (awaited, is_direct, !wildcards.is_empty())
}

/// For how long nothing must have moved before a budget grows of which so much is used.
fn patience(used: usize, is_deadlock: bool, is_untraceable: bool) -> Duration {
    let factor = (used as f64 / PATIENT_FROM as f64).clamp(1.0, 1e5);
    match (is_deadlock, is_untraceable) {
        (true, _) => PATIENCE.mul_f64(factor),
        (false, true) => PATIENCE_IN_DOUBT.mul_f64(factor),
        (false, false) => PATIENCE_IN_DOUBT.mul_f64(factor.powi(3)),
    }
}

/// Grows the budget of a rank that waits and holds messages back, if nothing has moved for long
/// enough. Gives the number of an inquiry, if one should be made.
fn watch(parts: &mut Parts, now: Duration, is_direct: bool, is_untraceable: bool) -> Option<u64> {
    let moved = parts.moved();
    let (standstill, budget) = (&mut parts.standstill, parts.matcher.budget_mut());
    if standstill.since.is_none_or(|(before, _)| before != moved) {
        (standstill.since, standstill.is_proven) = (Some((moved, now)), false);
        standstill.inquiries.start = standstill.inquiries.end;
        return None;
    }
    let (used, is_deadlock) = (budget.usage().0, is_direct || standstill.is_proven);
    if now - standstill.since?.1 < patience(used, is_deadlock, is_untraceable) {
        standstill.inquiries.end += u64::from(!is_deadlock);
        return (!is_deadlock).then(|| standstill.inquiries.end - 1);
    }
    standstill.since = None;
    // Memory is overcommitted, so running out would call the out-of-memory killer.
    let more = budget.next_allowance() - used;
    if taglane_sys::memory::available().is_none_or(|free| more < free / 2) {
        budget.grow();
        parts.peers.request_dispatch();
    } else if is_deadlock {
        let alive =
            (budget.throttled().iter()).filter(|&&peer| parts.peers.faults().gone(peer).is_none());
        let &peer = alive.max_by_key(|&&peer| budget.share(peer))?;
        parts.peers.give_up(peer, no_memory(peer));
    }
    None
}

#[test]
fn a_wait_that_no_inquiry_can_follow_gets_a_gibibyte_within_minutes() {
    let sizes = std::iter::successors(Some(PATIENT_FROM), |used| Some(used + used / 2));
    let steps = sizes.take_while(|&used| used < 1 << 30);
    let time = |is_untraceable| {
        steps
            .clone()
            .map(|used| patience(used, false, is_untraceable))
            .sum::<Duration>()
    };
    assert!(time(true) < Duration::from_secs(360) && time(false) > Duration::from_secs(3600));
}
