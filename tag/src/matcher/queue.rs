//! A plain first-in, first-out queue from which any entry can be withdrawn at once.

use std::collections::TryReserveError;

use super::list::{List, Ticket};

/// Values in the order in which they were added.
#[derive(Debug)]
pub struct Queue<T>(List<(), T>);

impl<T> Queue<T> {
    /// How many values wait.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether no value waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds a value behind all the others.
    #[inline]
    pub fn push(&mut self, value: T) -> Result<Ticket, TryReserveError> {
        self.0.reserve_one()?;
        Ok(Ticket(self.0.push((), value)))
    }

    /// The oldest value.
    #[inline]
    pub fn front(&self) -> Option<&T> {
        self.0.get(self.0.head()?.0).map(|((), value)| value)
    }

    /// Removes the oldest value.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.remove(Ticket(self.0.head()?.0))
    }

    /// Withdraws a value.
    #[inline]
    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        self.0.remove(ticket.0).map(|((), value)| value)
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self(List::new())
    }
}
