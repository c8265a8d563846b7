//! PMI-1, which MPICH's and Intel's hydra, and `srun --mpi=pmi2`, serve on an inherited socket.

mod client;
mod connection;
mod relay;

pub(super) use client::connect;
