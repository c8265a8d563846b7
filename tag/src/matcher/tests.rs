//! Bounds on the work of a match, counted in visits to entries.

use super::list::STEPS;
use crate::{Context, PackedTag, Pattern, Posted, Rank, Tag, Unexpected};

/// A list would take thousands of steps for each of these matches.
const FLAT: f64 = 8.0;

fn message(tag: u32, source: u32, context: u32) -> PackedTag {
    let (tag, source) = (Tag::new(tag as i32).unwrap(), Rank::new(source).unwrap());
    PackedTag::new(tag, source, Context::new(context.try_into().unwrap()))
}

fn any_source(message: PackedTag) -> Pattern {
    Pattern::new(Some(message.tag()), None, message.context())
}

/// Queues `count` entries on each side, matches them in reverse, and gives the worse side's mean.
fn steps_in_reverse(count: u32, nth: impl Fn(u32) -> (PackedTag, Pattern)) -> f64 {
    let (mut posted, mut unexpected) = (Posted::new(), Unexpected::new());
    for n in 0..count {
        posted.push(nth(n).1, n);
        unexpected.push(nth(n).0, n);
    }
    STEPS.set(0);
    for n in (0..count).rev() {
        assert_eq!(posted.take(nth(n).0), Some(n));
    }
    let posted_steps = STEPS.replace(0);
    for n in (0..count).rev() {
        assert_eq!(unexpected.take(nth(n).1), Some((nth(n).0, n)));
    }
    STEPS.get().max(posted_steps) as f64 / f64::from(count)
}

#[test]
fn receives_matched_in_reverse_cost_the_same_at_any_depth() {
    let nth = |n| {
        let exact = message(n, 0, 0);
        let own_source = message(n, n + 1, 0);
        let own_context = message(n, 0, n / 4 + 1);
        match n % 4 {
            0 => (exact, Pattern::exact(exact)),
            1 => (exact, any_source(exact)),
            2 => (
                own_source,
                Pattern::new(None, Some(own_source.source()), Context::new(0)),
            ),
            _ => (own_context, Pattern::new(None, None, own_context.context())),
        }
    };
    for count in [1_000, 100_000] {
        // The unexpected side files every message under all four masks.
        let steps = steps_in_reverse(count, nth);
        assert!(steps < 2.0 * FLAT, "{steps} steps a match among {count}");
    }
}

#[test]
fn no_stride_collapses_the_table() {
    const COUNT: u32 = 2048;
    let powers = (0..12).map(|shift| 1 << shift);
    for stride in powers.chain([3, 31, 63, 65, 100, 987, 1000, 2584, 4095]) {
        let shapes: [&dyn Fn(u32) -> PackedTag; 5] = [
            &|n| message(n * stride, 0, 0),
            &|n| message(0, n * stride, 0),
            &|n| message(0, 0, n * stride.min(32)),
            &|n| message(n * stride, n * stride, 0),
            &|n| message(n % 32 * stride, n / 32 * stride, 0),
        ];
        for (shape, nth) in shapes.into_iter().enumerate() {
            let steps = steps_in_reverse(COUNT, |n| (nth(n), Pattern::exact(nth(n))));
            assert!(
                steps < FLAT,
                "{steps} steps for shape {shape}, stride {stride}"
            );
        }
    }
}

#[test]
fn matches_in_order_search_nothing() {
    let (mut posted, mut unexpected) = (Posted::new(), Unexpected::new());
    let tag = message(1, 2, 3);
    for n in 0..64 {
        posted.push(any_source(tag), n);
        unexpected.push(tag, n);
    }
    STEPS.set(0);
    for n in 0..64 {
        assert_eq!(posted.take(tag), Some(n));
        assert_eq!(unexpected.take(any_source(tag)), Some((tag, n)));
    }
    assert_eq!(STEPS.get(), 0);
}

#[test]
fn a_backlog_of_one_tag_does_not_slow_another() {
    const COUNT: u32 = 50_000;
    let (stuck, flowing) = (message(1, 0, 0), message(2, 0, 0));
    let (mut posted, mut unexpected) = (Posted::new(), Unexpected::new());
    STEPS.set(0);
    for n in 0..COUNT {
        posted.push(Pattern::exact(stuck), n);
        assert_eq!(posted.take(flowing), None);
        posted.push(any_source(flowing), n);
        assert_eq!(posted.take(flowing), Some(n));

        unexpected.push(stuck, n);
        assert_eq!(unexpected.peek(any_source(flowing)), None);
        unexpected.push(flowing, n);
        assert_eq!(
            unexpected.peek(Pattern::exact(flowing)),
            Some((flowing, &n))
        );
        assert_eq!(unexpected.take(any_source(flowing)), Some((flowing, n)));
    }
    let steps = STEPS.get() as f64 / f64::from(5 * COUNT);
    assert!(steps < FLAT, "{steps} steps a search");
}
