//! Which receive takes which message: the contexts, the queues, and the budget for messages that
//! wait. It moves no data between ranks, and completes no request.

mod budget;
mod contexts;
mod matcher;
#[cfg(test)]
mod tests;

pub use budget::{INLINE, Payload};
pub use contexts::{Contexts, FORGERY, Members};
pub use matcher::{Body, Matcher, Message};
