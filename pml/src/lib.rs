//! Tagged point-to-point messaging over shared memory and RDMA.

pub mod bootstrap;
mod settings;

pub use settings::{Setting, Settings, SettingsError};
