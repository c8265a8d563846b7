//! Keeps a rank's sockets and buffers from the children that it forks.
//!
//! Peers learn of a death when the rank's sockets close, and a child's copies would hold them
//! open. Linux has no close-on-fork flag, so a fork handler puts a dead socket in their place.
//! The same handler gives the child its own copy of the buffers that peers can map.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::File;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use slab::Slab;

use crate::memory::Mapping;
use crate::snapshot::Snapshots;

/// Gives the descriptors that one stands for, at the moment of a fork.
pub type Expand = fn(RawFd) -> Vec<RawFd>;

/// A descriptor and the file that it must still lead to, since its number may be reused.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Identity {
    descriptor: RawFd,
    file: (u64, u64),
}

struct Registry {
    entries: Slab<(Option<Identity>, Expand)>,
    /// What the child of the fork that is under way must give up.
    to_replace: Vec<Identity>,
    snapshots: Snapshots,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    entries: Slab::new(),
    to_replace: Vec::new(),
    snapshots: Snapshots::new(),
});

thread_local! {
    /// The lock, from just before this thread forks until just after.
    static FORKING: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) };
}

/// While it lives, a forked child does not inherit some descriptors.
pub struct Withheld(usize);

impl Withheld {
    /// Withholds one descriptor.
    pub fn one(descriptor: RawFd) -> Self {
        Self::all(descriptor, |descriptor| vec![descriptor])
    }

    /// Withholds those that `expand` finds under a descriptor, at each fork.
    pub fn all(descriptor: RawFd, expand: Expand) -> Self {
        install_handlers();
        Self(registry().entries.insert((identify(descriptor), expand)))
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        registry().entries.remove(self.0);
    }
}

/// While it lives, a forked child has private memory in the place of a shared mapping. Drop it
/// before the mapping.
pub struct PrivateInChild(usize);

impl PrivateInChild {
    /// For a mapping of `file` from `offset` on.
    pub fn new(mapping: &Mapping, file: Arc<File>, offset: u64) -> Self {
        install_handlers();
        Self(registry().snapshots.add(mapping, file, offset))
    }
}

impl Drop for PrivateInChild {
    fn drop(&mut self) {
        registry().snapshots.remove(self.0);
    }
}

fn install_handlers() {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers take no arguments, and libc drops them if this code is unloaded.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
}

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

fn identify(descriptor: RawFd) -> Option<Identity> {
    let file = crate::descriptor::identify(descriptor).ok()?;
    Some(Identity { descriptor, file })
}

fn is_current(identity: Identity) -> bool {
    identify(identity.descriptor) == Some(identity)
}

/// Does all that needs the heap, which the child of a threaded process may not use.
extern "C" fn before() {
    let mut registry = registry();
    let live = |(_, &(identity, expand)): (usize, &(Option<Identity>, Expand))| {
        Some(expand(identity.filter(|&i| is_current(i))?.descriptor))
    };
    let descriptors = registry.entries.iter().filter_map(live).flatten();
    registry.to_replace = descriptors.filter_map(identify).collect();
    registry.snapshots.take();
    // A thread that forks while it exits has no storage left, and its child keeps everything.
    let _ = FORKING.try_with(|held| held.set(Some(registry)));
}

extern "C" fn in_parent() {
    if let Ok(Some(mut registry)) = FORKING.try_with(Cell::take) {
        registry.snapshots.discard();
    }
}

extern "C" fn in_child() {
    let Ok(Some(mut registry)) = FORKING.try_with(Cell::take) else {
        return;
    };
    registry.snapshots.install();
    // From now on the parent's descriptors say nothing about this process's.
    for (_, (identity, _)) in &mut registry.entries {
        *identity = None;
    }
    for &identity in registry.to_replace.iter().filter(|&&i| is_current(i)) {
        // SAFETY: the descriptor is a transport's. The child has one thread, so nothing takes the
        // number meanwhile, and it stays in use for an owner that closes it later.
        unsafe {
            libc::close(identity.descriptor);
            let dead = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
            if dead >= 0 && dead != identity.descriptor {
                libc::dup3(dead, identity.descriptor, libc::O_CLOEXEC);
                libc::close(dead);
            }
        }
    }
}
