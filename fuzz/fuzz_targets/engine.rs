//! Whole jobs on the simulated fabric, against a model of what must be delivered.
#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| taglane_tests::simulate_script(script));
