//! Tagged point-to-point messaging over shared memory and RDMA.
