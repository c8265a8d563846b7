//! The protocol suite and the scenarios, in one binary because linking is slow.

mod sending;
