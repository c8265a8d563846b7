use taglane_tag::{Context, Envelope, PackedTag, Pattern, Rank, Tag};

use super::contexts::Contexts;
use super::*;

const WORLD: Context = Context::new(0);

fn tag() -> PackedTag {
    PackedTag::new(Tag::new(7).unwrap(), Rank::new(1).unwrap(), WORLD)
}

/// A matcher that holds three RTS messages from peer 1, with the handshakes 1, 2 and 3.
fn with_three_messages() -> Matcher {
    let mut matcher = Matcher::new(1 << 20, 2);
    for send_handshake in 1..=3 {
        let body = Body::Rts(matcher.budget_mut().begin(1, 0).unwrap(), false);
        let (peer, len, order, serial) = (1, 100, matcher.next_order(), Default::default());
        matcher.push(
            tag(),
            Message {
                peer,
                len,
                send_handshake,
                body,
                order,
                serial,
            },
        );
    }
    matcher
}

#[test]
fn a_requeued_message_keeps_its_place_and_can_still_be_cancelled() {
    let (mut matcher, pattern) = (with_three_messages(), Pattern::exact(tag()));
    let [first, second] = [(); 2].map(|()| matcher.take(pattern).unwrap().1);
    assert!(matcher.requeue(tag(), second).is_none() && matcher.requeue(tag(), first).is_none());
    assert_eq!(
        matcher.take_cancelled(1, 2).map(|message| message.order),
        Some(2)
    );
    let left = std::iter::from_fn(|| Some(matcher.take(pattern)?.1.send_handshake));
    assert_eq!(left.collect::<Vec<_>>(), [1, 3]);
    assert!(matcher.take_cancelled(1, 3).is_none());
}

#[test]
fn a_message_of_a_freed_communicator_is_outdated_in_the_next() {
    let (mut contexts, old) = (
        Contexts::default(),
        Envelope {
            tag: tag(),
            epoch: 0,
        },
    );
    contexts.open(WORLD, 0, Members::First(2)).unwrap();
    assert!(contexts.is_current(1, old) && contexts.is_forged(0, tag()));
    contexts.close(WORLD);
    contexts.open(WORLD, 0, Members::First(2)).unwrap();
    assert!(contexts.has_freed(WORLD, 1, old.epoch) && !contexts.is_current(1, old));
}
