//! Active messages: requests that run a handler on their target, which may reply.
//!
//! They need no protocol of their own. Each is one tagged message in a private communicator, and a
//! long one is a notified put besides. Every request is answered once, by a reply or otherwise, and
//! the answers return the credits that bound what any rank must keep.

mod builder;
mod dispatcher;
mod endpoint;
mod message;
mod outbox;
mod wire;

pub use builder::ActiveBuilder;
pub use endpoint::ActiveMessages;
pub use message::ActiveMessage;
pub(crate) use outbox::CREDITS;
pub use wire::Payload;
pub(crate) use wire::{MAX_ARGUMENTS, MAX_MEDIUM};
