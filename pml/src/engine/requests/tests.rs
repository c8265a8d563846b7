#![allow(unsafe_code)]

use taglane_request::{Buffer, Flags};
use taglane_tag::{Context, Envelope, PackedTag, Pattern};

use super::*;
use crate::error::Error;

#[test]
fn a_failed_send_is_undelivered_until_its_outcome_is_asked_for() {
    let (mut requests, tag) = (Requests::default(), PackedTag::default());
    let role = Role::Send(Envelope { tag, epoch: 0 }, Mode::Standard);
    let id = (requests.create(Flags::ACTIVE, 3, role, Buffer::EMPTY)).unwrap();
    assert!(requests.set_cookie(id, 7));
    requests.fail(id, Error::Busy);
    assert_eq!(
        requests.next_completion().map(|ended| ended.cookie),
        Some(7)
    );
    let lost = Error::Undelivered { count: 1, rank: 3 };
    assert_eq!(requests.check_delivered(), Err(lost));
    assert_eq!(requests.outcome(id), Err(Error::Busy));
    assert_eq!(requests.check_delivered(), Ok(()));
}

#[test]
fn a_requeued_receive_copies_its_message_to_its_successor() {
    let (mut requests, tag) = (Requests::default(), PackedTag::default());
    let mut memory = [[0u8; 2]; 2];
    let [first, second] = memory.each_mut().map(|bytes| {
        // SAFETY: both requests end before `memory` is read.
        let buffer = unsafe { Buffer::contiguous(bytes.as_mut_ptr(), 2) };
        let role = Role::Receive(Pattern::exact(tag));
        requests.create(Flags::ACTIVE, 0, role, buffer).unwrap()
    });
    assert!(requests.receive_whole(first, tag, 1, [4u8, 5][..].into()));
    let message = requests.matched(first, Context::new(0)).unwrap();
    assert_eq!(requests.requeue(first, || 9), first);
    requests.note_match(second, message);
    requests.await_requeued(second, first);
    assert_eq!(requests.outcome(second).map(|status| status.len()), Ok(2));
    assert_eq!(
        requests.next_completion().map(|ended| ended.cookie),
        Some(9)
    );
    assert_eq!(memory[1], [4, 5]);
}
