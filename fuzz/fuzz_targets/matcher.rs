//! The matcher against two plain lists.
#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| taglane_tag::model::check(script));
