//! Packed 64-bit tags and the message matcher of taglane.
//!
//! A message carries a [`PackedTag`] and a receive states a [`Pattern`]. [`Posted`] holds the
//! receives that wait for a message and [`Unexpected`] the messages that wait for a receive.
//! Both give the oldest eligible entry, as MPI requires, in amortised constant time.
//!
//! ```
//! use taglane_tag::{Context, PackedTag, Pattern, Posted, Rank, Tag};
//!
//! let (tag, world) = (Tag::new(7)?, Context::new(0));
//! let mut posted = Posted::new();
//! posted.push(Pattern::new(Some(tag), None, world), "tag 7 from anyone");
//! posted.push(Pattern::new(None, None, world), "anything");
//!
//! let message = PackedTag::new(tag, Rank::new(3)?, world);
//! assert_eq!(posted.take(message), Some("tag 7 from anyone"));
//! assert_eq!(posted.take(message), Some("anything"));
//! # Ok::<(), taglane_tag::RangeError>(())
//! ```
//!
//! This crate is a part of `taglane`, which is the crate to depend on.

#![forbid(unsafe_code)]

mod fields;
mod matcher;
#[cfg(feature = "model")]
pub mod model;
mod packed;

pub use fields::{Context, RangeError, Rank, Tag};
pub use matcher::{FEW, Posted, Queue, Requeued, Ticket, Unexpected};
pub use packed::{ANY_SOURCE_MASK, Envelope, ONE_SOURCE_MASK, ONE_TAG_MASK, PackedTag, Pattern};
