//! The suites that run on every transport.
