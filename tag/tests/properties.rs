//! Properties of packed tags, and the matcher against its model.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use taglane_tag::{
    ANY_SOURCE_MASK, Context, ONE_SOURCE_MASK, ONE_TAG_MASK, PackedTag, Pattern, Rank, Tag, model,
};

fn tags() -> impl Strategy<Value = Tag> {
    let (min, max) = (Tag::MIN_RUNTIME.get(), Tag::MAX.get());
    prop_oneof![min..=max, -2..2, Just(min), Just(max)]
        .prop_map(|tag| Tag::new(tag).or(Tag::runtime(tag)).unwrap())
}

fn fields() -> impl Strategy<Value = (Tag, Rank, Context)> {
    let ranks = prop_oneof![0..=Rank::MAX.get(), 0..2_u32, Just(Rank::MAX.get())];
    let ranks = ranks.prop_map(|rank| Rank::new(rank).unwrap());
    (tags(), ranks, any::<u16>().prop_map(Context::new))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn fields_round_trip((tag, source, context) in fields()) {
        let packed = PackedTag::new(tag, source, context);
        prop_assert_eq!((packed.tag(), packed.source(), packed.context()), (tag, source, context));
    }

    #[test]
    fn words_round_trip(bits: u64) {
        let packed = PackedTag::from_bits(bits);
        prop_assert_eq!(PackedTag::new(packed.tag(), packed.source(), packed.context()).bits(), bits);
    }

    #[test]
    fn each_field_changes_only_its_own_bits(a in fields(), b in fields()) {
        let changed = |t, s, c| PackedTag::new(t, s, c).bits() ^ PackedTag::new(a.0, a.1, a.2).bits();
        prop_assert_eq!(changed(b.0, a.1, a.2) & !0xffff_ff00_0000_0000, 0);
        prop_assert_eq!(changed(a.0, b.1, a.2) & !0x0000_00ff_ffff_0000, 0);
        prop_assert_eq!(changed(a.0, a.1, b.2) & !0x0000_0000_0000_ffff, 0);
    }

    #[test]
    fn the_top_bit_is_the_sign_of_the_tag(bits: u64) {
        let field = (bits >> 40) as i32;
        let signed = if bits >> 63 == 1 { field - (1 << 24) } else { field };
        prop_assert_eq!(PackedTag::from_bits(bits).tag().get(), signed);
    }

    #[test]
    fn values_are_kept_or_refused_and_never_wrapped(n in prop_oneof![any::<i32>(), -(1 << 25)..1 << 25]) {
        prop_assert_eq!(Tag::new(n).ok().map(Tag::get), (0..1 << 23).contains(&n).then_some(n));
        prop_assert_eq!(Tag::runtime(n).ok().map(Tag::get), (-(1 << 23)..0).contains(&n).then_some(n));
        let n = n as u32;
        prop_assert_eq!(Rank::new(n).ok().map(Rank::get), (n < 1 << 24).then_some(n));
    }

    #[test]
    fn masks_agree_with_the_rule_on_fields((tag, source, context) in fields(), any_tag: bool, any_source: bool) {
        let wanted = ((!any_tag).then_some(tag), (!any_source).then_some(source), context);
        let pattern = Pattern::new(wanted.0, wanted.1, wanted.2);
        prop_assert_eq!((pattern.tag(), pattern.source(), pattern.context()), wanted);
        let bits = PackedTag::new(tag, source, context).bits();
        for flip in (0..64).map(|bit| 1 << bit).chain([0]) {
            let message = PackedTag::from_bits(bits ^ flip);
            prop_assert_eq!(pattern.matches(message), model::eligible(pattern, message));
        }
    }

    #[test]
    fn the_matcher_agrees_with_plain_lists(script in prop::collection::vec(any::<u8>(), 0..8000)) {
        model::check(&script);
    }
}

#[test]
fn the_masks_are_those_of_open_mpi() {
    assert_eq!(ANY_SOURCE_MASK, 0x800000000000ffff);
    assert_eq!(ONE_SOURCE_MASK, 0x800000ffffffffff);
    assert_eq!(ONE_TAG_MASK, 0x7fffff0000000000);
}

#[test]
fn an_error_names_the_value_and_the_limit() {
    assert_eq!(Tag::new(8_388_607), Ok(Tag::MAX));
    for (error, value, limit) in [
        (Tag::new(8_388_608).unwrap_err(), "8388608", "8388607"),
        (
            Tag::runtime(-8_388_609).unwrap_err(),
            "-8388609",
            "-8388608",
        ),
        (Rank::new(1 << 24).unwrap_err(), "16777216", "16777215"),
    ] {
        let text = error.to_string();
        assert!(text.contains(value) && text.contains(limit), "{text}");
    }
}
