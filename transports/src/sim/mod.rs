//! A seeded, simulated fabric: the weakest device that the [`Transport`](crate::Transport)
//! contract allows.
//!
//! Operations wait for their origin's `progress` and then for their target's. They overtake each
//! other, land tail first over several calls, and read their source as late as they may. Posts are
//! refused at random. What a real device would answer with corruption is an error here.
//!
//! Ranks may run on any threads. When one thread drives them all, a seed always gives the same run.
//!
//! ```
//! use taglane_transports::{Config, Event, sim::Fabric};
//!
//! let fabric = Fabric::new(7, 100_000);
//! let mut rank = fabric.open(&Config::new(0, 100_000))?;
//! rank.reach(9, &fabric.address(9))?;
//! rank.connect(9, &fabric.address(9))?;
//! fabric.kill(9);
//! let mut events = Vec::new();
//! while !fabric.is_idle() {
//!     rank.progress(&mut events);
//! }
//! assert!(matches!(events[..], [Event::PeerGone(9, _)]));
//! # Ok::<(), taglane_transports::Error>(())
//! ```

mod endpoint;
mod fabric;
mod network;
mod node;
mod settings;

pub use self::fabric::Fabric;
pub use self::network::Counts;
pub use self::settings::Settings;
