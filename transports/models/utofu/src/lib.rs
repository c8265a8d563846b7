//! A software uTofu device, for tests only.
