//! Registering handlers.

use std::fmt;
use std::rc::Rc;

use super::dispatcher::{Handler, Handlers};
use super::endpoint::ActiveMessages;
use super::message::ActiveMessage;
use super::outbox::Outbox;
use crate::{Communicator, Error, Result, Window};

/// [`ActiveMessages`] that are still taking handlers, from [`Communicator::active_messages`].
#[must_use = "no handler runs until it is opened"]
pub struct ActiveBuilder<S> {
    communicator: Communicator,
    state: S,
    /// By number.
    handlers: Vec<Option<Handler<S>>>,
    /// A number that was given twice.
    repeated: Option<u8>,
    window: Option<Rc<Window<u8>>>,
}

impl Communicator {
    /// Begins a set of handlers, which share `state`.
    pub fn active_messages<S: Send + 'static>(&self, state: S) -> ActiveBuilder<S> {
        ActiveBuilder {
            communicator: self.clone(),
            state,
            handlers: Vec::new(),
            repeated: None,
            window: None,
        }
    }
}

impl<S: Send + 'static> ActiveBuilder<S> {
    /// Registers the handler that requests and replies name by `number`.
    ///
    /// It may use the state and its message, and nothing else of this worker. It never leaves this
    /// thread, but must be `Send` so that it cannot hold a communicator, request or window:
    ///
    /// ```compile_fail,E0277
    /// # fn f(world: &taglane::Communicator) {
    /// let inner = world.clone();
    /// world.active_messages(()).handler(0, move |_, _| inner.barrier().unwrap());
    /// # }
    /// ```
    ///
    /// A call that gets round that, as through a thread-local, panics, and a drop takes effect
    /// when the handler has returned. A handler that panics gives both ranks an error.
    pub fn handler(
        mut self,
        number: u8,
        handler: impl FnMut(&mut S, &mut ActiveMessage<'_>) + Send + 'static,
    ) -> Self {
        let index = usize::from(number);
        if self.handlers.len() <= index {
            self.handlers.resize_with(index + 1, || None);
        }
        if self.handlers[index].replace(Box::new(handler)).is_some() {
            self.repeated = Some(number);
        }
        self
    }

    /// The window in which long payloads land. It must have the same members, and stays free for
    /// any other use.
    pub fn window(mut self, window: impl Into<Rc<Window<u8>>>) -> Self {
        self.window = Some(window.into());
        self
    }

    /// Lets the handlers run. Every member must call it, and their handlers may differ.
    pub fn open(self) -> Result<ActiveMessages<S>> {
        // This comes first, so that one member's mistake leaves no other waiting here.
        let own = self.communicator.duplicate()?;
        if let Some(number) = self.repeated {
            let why = format!("handler {number} was registered twice");
            return Err(Error::Invalid(why));
        }
        let fits = |theirs: &Communicator| {
            Rc::ptr_eq(theirs.local(), own.local())
                && theirs.members().iter().eq(own.members().iter())
        };
        if !(self.window.iter()).all(|window| fits(window.communicator())) {
            let why = "the window of active messages must have their communicator's members";
            return Err(Error::Invalid(why.into()));
        }
        let handlers = Handlers::new(self.state, self.handlers);
        ActiveMessages::open(Outbox::new(own, self.window), handlers)
    }
}

impl<S> fmt::Debug for ActiveBuilder<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ActiveBuilder")
            .field("handlers", &self.handlers.iter().flatten().count())
            .field("window", &self.window)
            .finish()
    }
}
