//! Checks that every transport must pass.
