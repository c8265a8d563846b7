//! Compares the matcher with two plain lists, for property tests and fuzzing.
//!
//! The lists compare fields and never look at a mask, so they check the masks too.

use crate::{Context, PackedTag, Pattern, Posted, Rank, Tag, Ticket, Unexpected};

/// MPI's rule for whether a receive accepts a message.
pub fn eligible(pattern: Pattern, message: PackedTag) -> bool {
    let tag = match pattern.tag() {
        Some(tag) => tag == message.tag(),
        None => message.tag().get() >= 0,
    };
    let source = pattern.source().is_none_or(|s| s == message.source());
    tag && source && pattern.context() == message.context()
}

/// Runs the operations that `script` encodes, four bytes each. Any bytes will do.
///
/// # Panics
///
/// When the matcher and the lists disagree.
pub fn check(script: &[u8]) {
    let mut both = Both::default();
    // Queues that see a single mask take a path of their own, so half of all scripts keep to one.
    let only_mask = script
        .first()
        .map(|byte| byte >> 5)
        .filter(|&mask| mask < 4);
    for (id, &[op, tag, place, extra]) in script.as_chunks().0.iter().enumerate() {
        let message = decode(tag, place);
        let (one_tag, one_source) = match only_mask {
            Some(mask) => (mask & 1 != 0, mask & 2 != 0),
            None => (extra & 0b11 != 0, extra & 0b1100 != 0),
        };
        let pattern = Pattern::new(
            one_tag.then_some(message.tag()),
            one_source.then_some(message.source()),
            message.context(),
        );
        match op % 32 {
            0..=3 => both.post(pattern, id),
            4..=7 => both.arrive(message, id),
            // Pushes without a search let the queues grow deep, and ahead of their indexes.
            8..=14 => both.push_receive(pattern, id),
            15..=21 => both.push_message(message, id),
            22..=24 => both.probe(pattern),
            25..=26 => both.cancel_receive(extra.into()),
            27..=28 => both.cancel_message(extra.into()),
            29..=30 => both.probe(Pattern::exact(message)),
            _ if op == u8::MAX => both.drain(usize::from(extra % 4) + 1),
            _ => both.compare(),
        }
    }
    both.compare();
}

/// Half of the tags come from a set of four, so that equal ones are common.
fn decode(tag: u8, place: u8) -> PackedTag {
    let tag = match i32::from(tag) {
        tag @ 0..128 => Tag(tag % 4),
        tag @ 128..224 => Tag((tag - 128) * 32),
        tag @ 224..248 => Tag(-1 - tag % 2),
        248..252 => Tag::MAX,
        _ => Tag::MIN_RUNTIME,
    };
    let source = [Rank(0), Rank(0), Rank(1), Rank::MAX][usize::from(place % 4)];
    let context = if place < 224 { 0 } else { u16::MAX };
    PackedTag::new(tag, source, Context::new(context))
}

#[derive(Default)]
struct Both {
    posted: Posted<usize>,
    unexpected: Unexpected<usize>,
    receives: Vec<(Pattern, usize, Ticket)>,
    messages: Vec<(PackedTag, usize, Ticket)>,
}

impl Both {
    fn push_receive(&mut self, pattern: Pattern, id: usize) {
        let ticket = self.posted.push(pattern, id);
        self.receives.push((pattern, id, ticket));
    }

    fn push_message(&mut self, tag: PackedTag, id: usize) {
        let ticket = self.unexpected.push(tag, id);
        self.messages.push((tag, id, ticket));
    }

    fn post(&mut self, pattern: Pattern, id: usize) {
        assert_eq!(self.unexpected.take_if(pattern, |_| false), None);
        let oldest = self.messages.iter().position(|m| eligible(pattern, m.0));
        let expected = oldest.map(|at| self.messages.remove(at));
        assert_eq!(self.unexpected.take(pattern), expected.map(|m| (m.0, m.1)));
        if expected.is_none() {
            self.push_receive(pattern, id);
        }
    }

    fn arrive(&mut self, tag: PackedTag, id: usize) {
        let oldest = self.receives.iter().position(|r| eligible(r.0, tag));
        let mut later = self.receives.iter().skip(oldest.map_or(0, |at| at + 1));
        assert!(!later.any(|r| eligible(r.0, tag) && self.posted.surely_leads(r.2)));
        let expected = oldest.map(|at| self.receives.remove(at).1);
        assert!(expected.is_none() || !self.posted.surely_refuses(tag));
        // Every other message tries the head first.
        let mut head = None;
        let taken = self.posted.take_head_if(tag, |&receive| {
            head = Some(receive);
            id.is_multiple_of(2)
        });
        assert_eq!(if taken { head } else { self.posted.take(tag) }, expected);
        if expected.is_none() {
            self.push_message(tag, id);
        }
    }

    fn probe(&mut self, pattern: Pattern) {
        let expected = self.messages.iter().find(|m| eligible(pattern, m.0));
        assert_eq!(self.unexpected.peek(pattern), expected.map(|m| (m.0, &m.1)));
    }

    fn cancel_receive(&mut self, choice: usize) {
        if let Some(at) = choice.checked_rem(self.receives.len()) {
            let (_, id, ticket) = self.receives.remove(at);
            assert_eq!(self.posted.remove(ticket), Some(id));
            assert_eq!(self.posted.remove(ticket), None);
        }
        assert_eq!(self.posted.remove(Ticket::default()), None);
    }

    fn cancel_message(&mut self, choice: usize) {
        if let Some(at) = choice.checked_rem(self.messages.len()) {
            let (_, id, ticket) = self.messages.remove(at);
            assert_eq!(self.unexpected.get_mut(ticket).copied(), Some(id));
            assert_eq!(self.unexpected.remove(ticket), Some(id));
            assert_eq!(self.unexpected.remove(ticket), None);
        }
        assert_eq!(self.unexpected.remove(Ticket::default()), None);
    }

    fn drain(&mut self, divisor: usize) {
        let wanted = |id: &usize| id.is_multiple_of(divisor);
        let receives = self.receives.extract_if(.., |r| wanted(&r.1));
        let expected: Vec<_> = receives.map(|r| r.1).collect();
        assert_eq!(self.posted.drain_where(|_, id| wanted(id)), expected);
        let messages = self.messages.extract_if(.., |m| wanted(&m.1));
        let expected: Vec<_> = messages.map(|m| (m.0, m.1)).collect();
        assert_eq!(self.unexpected.drain_where(|_, id| wanted(id)), expected);
    }

    fn compare(&self) {
        assert_eq!(self.posted.len(), self.receives.len());
        assert_eq!(self.unexpected.len(), self.messages.len());
        let receives = self.receives.iter().map(|r| (r.0, &r.1));
        assert!(self.posted.iter().eq(receives));
        let messages = self.messages.iter().map(|m| (m.0, &m.1));
        assert!(self.unexpected.iter().eq(messages));
        let backwards = self.messages.iter().rev().map(|m| (m.2, &m.1));
        assert!(self.unexpected.newest_first().eq(backwards));
    }
}
