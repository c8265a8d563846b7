//! The place among a worker's services that a set of handlers holds while it is open.

use std::rc::{Rc, Weak};

use super::local::{Cookie, Local, Service};

/// Its service is served whenever its cookie is queued, from [`fill`](Self::fill) until the drop.
pub(crate) struct ServiceSlot {
    local: Rc<Local>,
    number: usize,
}

impl ServiceSlot {
    pub fn new(local: &Rc<Local>) -> Self {
        Self {
            number: local.services.borrow_mut().insert(None),
            local: Rc::clone(local),
        }
    }

    pub fn cookie(&self) -> u64 {
        Cookie::Service.with(self.number as u64)
    }

    pub fn fill(&self, service: Weak<dyn Service>) {
        self.local.services.borrow_mut()[self.number] = Some(service);
    }
}

impl Drop for ServiceSlot {
    fn drop(&mut self) {
        self.local.services.borrow_mut().remove(self.number);
    }
}
