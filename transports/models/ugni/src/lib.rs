//! A software uGNI device, for tests only.
