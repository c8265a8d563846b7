//! A seeded, simulated fabric.
