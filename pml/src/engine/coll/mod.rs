//! Collective calls: schedules that the engine advances like any other request.
//!
//! A communicator runs its calls one at a time, in the order of their starts. A call is worked out
//! as a schedule of copies, reductions and transfers. Between members of one host, those go over a
//! *board* of shared memory in which each word has one writer. Elsewhere, or with no board, they are
//! messages with the library's tag. The schedule depends only on the call and on the members' hosts,
//! so a reduction gives the same bits either way.
//!
//! | File | Has |
//! |---|---|
//! | `call`, `operation`, `reduction` | What a front asks for, and what the members must agree on |
//! | `hosts` | Which members share a host, and the teams that a schedule works among |
//! | `cells`, `board` | The protocol of a board, and its memory |
//! | `schedule` | The steps, and the choice between a board and messages |
//! | `trees`, `reducing`, `moving`, `relay`, `algorithms` | The algorithms |
//! | `cutoffs` | The lengths past which a front does better with its own messages |
//! | `site`, `memory`, `transfers`, `run` | Learning the hosts and making the boards, and carrying a schedule out |
//! | `state`, `calls`, `fast` | The queues of calls, and the fast path of a call that takes one round |
//! | `failure`, `waits` | What lets every member return from a call that cannot complete |

mod algorithms;
mod board;
mod call;
mod calls;
mod cells;
mod cutoffs;
mod failure;
mod fast;
mod hosts;
mod memory;
mod moving;
mod operation;
mod reducing;
mod reduction;
mod relay;
mod run;
mod schedule;
mod site;
mod state;
mod transfers;
mod trees;
mod waits;

pub use call::{ACTIVE_TAG, Call, LIBRARY_TAGS, is_library_tag};
pub use cutoffs::Cutoffs;
pub use failure::has_told_peers;
pub use fast::Patience;
pub use operation::{Collective, Operation};
pub use reduction::{Combine, Number, Operator, Reduction};
pub use state::{Coll, CollectiveWait, Collectives, Form};
