//! The harness of the suites that run on every transport.
//!
//! ```no_run
//! use taglane::Worker;
//! use taglane_tests::{Job, on_every_transport};
//!
//! fn all_meet(worker: &Worker) {
//!     worker.world().barrier().unwrap();
//! }
//!
//! // The tests `all_meet::shm`, `all_meet::sim`, `all_meet::ucx_tcp` and so on.
//! on_every_transport!(Job::new(3) => all_meet);
//! ```
//!
//! | Variable | Effect |
//! |---|---|
//! | `TAGLANE_TEST_SEEDS` | How many seeds the seeded tests try, or a range such as `17..18` |
//! | `TAGLANE_TEST_PATIENCE` | A factor for every deadline, such as `0.1` or `20` |
//! | `TAGLANE_UCX_LIB`, `TAGLANE_OFI_LIB` | The libraries to test against |
//!
//! Cargo starts every test through `scripts/test-env.sh`, which removes all other settings.
//!
//! `utofu_model` and `ugni_model` run on software devices, never on hardware. `ucx_as_rdma` takes
//! the route of an RDMA device over TCP, where UCX aborts if a peer dies with puts in flight.

mod child;
mod job;
mod net;
mod pattern;
mod processes;
mod simulation;
mod sleeper;
#[path = "../../transports/tests/ucx/stand_in.rs"]
mod stand_in;

pub use child::{Isolated, isolated};
pub use job::{Job, fabric, meet, meet_polling, net, poll_until, sim_engine};
pub use net::{Net, seeds};
pub use pattern::{assert_pattern, pattern};
pub use processes::{Processes, announce, idle, pause, wait_to_be_killed};
pub use simulation::{simulate, simulate_frozen, simulate_script, unattended};
pub use sleeper::Sleeper;

/// Makes a module of tests, one per transport between ranks, of each `fn(&Worker)` that is named.
/// `job => name = closure` does the same for a closure.
#[macro_export]
macro_rules! on_every_transport {
    ($job:expr => $($name:ident $(= $body:expr)?),+ $(,)?) => {
        $crate::on_transports!([
            shm shm_no_cma sim ucx_tcp ucx_as_rdma ucx_sm ucx_sm_put ofi_tcp ofi_shm
            utofu_model ugni_model
        ] $job => $($name $(= $body)?),+);
    };
}

/// As [`on_every_transport`], on those listed first: `on_transports!([shm sim] job => name)`.
/// `loopback` is the transport of a job of one rank.
#[macro_export]
macro_rules! on_transports {
    (@module $nets:tt $job:expr, $name:ident) => {
        $crate::on_transports!(@module $nets $job, $name, super::$name);
    };
    (@module [$($net:ident)+] $job:expr, $name:ident, $body:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;
            $(#[test]
            fn $net() {
                $job.run($crate::Net::named(stringify!($net)), $body);
            })+
        }
    };
    ($nets:tt $job:expr => $($name:ident $(= $body:expr)?),+ $(,)?) => {
        $($crate::on_transports!(@module $nets $job, $name $(, $body)?);)+
    };
}

/// Makes a module of tests, one for each transport that is listed, of each `fn(Net)` that is named.
/// With no list they are `shm`, `ucx_tcp` and `ofi_tcp`. Such a function starts processes of
/// its own, as a rule with [`Job::spawn`].
#[macro_export]
macro_rules! between_processes {
    ($name:ident: $($net:ident)+) => {
        mod $name {
            $(#[test]
            fn $net() {
                super::$name($crate::Net::named(stringify!($net)));
            })+
        }
    };
    ($($name:ident)+) => {
        $($crate::between_processes!($name: shm ucx_tcp ofi_tcp);)+
    };
}
