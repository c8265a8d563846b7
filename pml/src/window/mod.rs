//! Windows: memory that every member of a communicator can put to, get from and update.

mod atomics;
mod completion;
mod dynamic;
mod epochs;
pub(crate) mod fronts;
mod group;
mod locks;
mod memory;
mod opening;
mod shared;
mod state;
mod target;
mod transfer;

pub use atomics::{Atomic, AtomicElement};
pub use epochs::{AccessEpoch, ExposureEpoch};
pub use group::AccessGroup;
pub use locks::Lock;
pub use memory::Window;
pub use shared::SharedWindow;
pub use state::AtomicRoute;
pub use target::{ElementsOf, Target, TargetOf, TargetView};
