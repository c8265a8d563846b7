//! PMIx, which Open MPI's `mpirun`, `prterun` and `srun --mpi=pmix` serve. Its library is loaded at
//! run time.

mod client;
mod library;
mod open_mpi;
mod search;

pub(super) use client::{Launcher, connect};
