//! The handles that C holds. Each is a number in a struct of its own, so that C checks its type.

/// One rank of a job.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_worker {
    pub id: u64,
}

/// A group of ranks whose messages match only each other's receives.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_comm {
    pub id: u64,
}

/// An operation that is under way, or a persistent one that can be started.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_request {
    pub id: u64,
}

/// A message that a matched probe has taken, so that no other receive can.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_message {
    pub id: u64,
}

/// Copies of messages on their way to one rank, with a bound on their bytes.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_outbox {
    pub id: u64,
}

/// A ring of slots that are filled and read in place, with no matching and no copy.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_lane {
    pub id: u64,
}

/// A plan that fills the halos of fields from the neighbouring ranks.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_halo {
    pub id: u64,
}

/// Handlers that the members of a communicator can run on each other.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_active {
    pub id: u64,
}

/// Memory on each member of a communicator, which all can put to and get from.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_window {
    pub id: u64,
}

/// A worker on a thread of its own. Any thread may use this handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_thread {
    pub id: u64,
}
