//! What a lane's halves need of the rest of the library: a peer that is mapped, awake and alive.

pub type Result<T> = std::result::Result<T, Error>;

pub const MAX_KEY: usize = 1024;

#[derive(Debug)]
pub enum Error {
    Invalid(String),
    Mismatch { rank: u32, what: String },
}

#[derive(Clone, Copy, Debug)]
pub struct Rail {
    pub local: u8,
    pub remote: u8,
}

pub struct Storage<T>(T);

#[derive(Clone, Copy, Default)]
pub struct Local;

impl Local {
    pub fn engine(&self) -> engine::Engine {
        engine::Engine
    }
}

#[derive(Default)]
pub struct Communicator(Local);

impl Communicator {
    pub fn local(&self) -> &Local {
        &self.0
    }
}

pub mod engine {
    use super::{Error, Rail, Result};
    use crate::channel::word::Word;

    pub const WIDEST_LINE: usize = 256;

    #[derive(Clone, Copy)]
    pub struct MemoryRegion {
        pub base: *mut u8,
        pub len: usize,
    }

    impl MemoryRegion {
        pub fn mapped(&self) -> Option<*mut u8> {
            Some(self.base)
        }
    }

    pub enum Purpose {
        Sending(u8),
        Receiving(u8),
    }

    pub struct Offer<'a> {
        pub purpose: Purpose,
        pub parameters: &'a [u64],
        pub data: Option<MemoryRegion>,
        pub words: Option<MemoryRegion>,
    }

    pub struct RemoteEnd {
        pub parameters: [u64; 12],
        pub foreign: bool,
        pub data: MemoryRegion,
        pub words: MemoryRegion,
    }

    #[derive(Clone, Copy, Default)]
    pub struct AccessNumber;

    pub struct Signal {
        pub offset: usize,
        pub value: u64,
        pub trailing: bool,
        pub verified: bool,
    }

    impl Signal {
        pub fn new(offset: usize, value: u64) -> Self {
            Self {
                offset,
                value,
                trailing: false,
                verified: false,
            }
        }
    }

    /// A mapped lane makes none.
    pub struct Access {
        pub signal: Option<Signal>,
        pub rail: Option<Rail>,
    }

    impl Access {
        pub fn put(_: taglane_request::Buffer, _: Option<MemoryRegion>, _: usize) -> Self {
            unreachable!()
        }

        pub fn signal(_: Signal) -> Self {
            unreachable!()
        }
    }

    pub struct Capabilities {
        pub mapped: bool,
        pub line_size: usize,
        pub prefers_verified: bool,
    }

    pub enum Awaited {
        Slot((), u64, usize),
    }

    pub struct Engine;

    impl Engine {
        pub fn connect(&mut self, _: u32) -> Result<Capabilities> {
            Ok(Capabilities {
                mapped: true,
                line_size: 64,
                prefers_verified: false,
            })
        }

        pub fn rma(&mut self) -> &mut Self {
            self
        }

        pub fn with_rma<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
            call(self)
        }

        pub fn check_channel(&mut self, (): ()) -> Result<()> {
            Ok(())
        }

        pub fn reject_remote_end(&mut self, (): (), why: &str) -> Error {
            Error::Invalid(why.into())
        }

        pub fn has_retired(&mut self, _: u32, _: AccessNumber) -> bool {
            true
        }

        pub fn notify_if_idle(&mut self, _: u32) {}

        pub fn traffic(&mut self, _: u32) -> &mut Self {
            self
        }

        pub fn count_slot(&mut self, _: usize) {}

        pub fn note_wait(&mut self, _: Awaited) {}

        pub fn spin_on(&mut self, word: Word<'_>, wanted: impl Fn(u64) -> bool) -> Option<u64> {
            Some(word.read()).filter(|&value| wanted(value))
        }
    }
}

pub mod remote {
    use std::marker::PhantomData;

    use super::engine::{Access, AccessNumber, MemoryRegion, Offer, RemoteEnd};
    use super::{Communicator, Error, Local, Result, Storage};

    pub fn peer_of(_: &Communicator, rank: u32) -> Result<u32> {
        Ok(rank)
    }

    pub struct Block<T> {
        pub region: MemoryRegion,
        element: PhantomData<T>,
    }

    impl<T> Block<T> {
        pub fn allocate(_: &Local, _: [u32; 1], len: usize) -> Result<Self> {
            let base = crate::memory::allocate(len, (0..len).step_by(8));
            let (region, element) = (MemoryRegion { base, len }, PhantomData);
            Ok(Self { region, element })
        }

        pub fn adopt(_: &Local, _: Storage<T>) -> Self {
            unreachable!()
        }

        pub fn elements(&self, offset: usize, count: usize) -> *mut [T] {
            std::ptr::slice_from_raw_parts_mut(self.region.base.wrapping_add(offset).cast(), count)
        }
    }

    pub struct End {
        pub local: Local,
        pub peer: u32,
        pub channel: (),
        /// What this end offered, as the other would get it.
        pub offer: RemoteEnd,
    }

    impl End {
        pub fn access(&self, _: &Access) -> Result<Option<AccessNumber>> {
            unreachable!()
        }

        pub fn reject(&self, why: &str) -> Error {
            Error::Invalid(why.into())
        }

        pub fn open<T>(_: &Communicator, peer: u32, _: T, offer: Offer<'_>) -> Result<Self> {
            let words = offer.words.unwrap();
            let offer = RemoteEnd {
                parameters: std::array::from_fn(|index| *offer.parameters.get(index).unwrap_or(&0)),
                foreign: false,
                data: offer.data.unwrap_or(words),
                words,
            };
            Ok(Self {
                local: Local,
                peer,
                channel: (),
                offer,
            })
        }
    }
}
