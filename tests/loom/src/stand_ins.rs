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
pub struct Shared;

impl Shared {
    pub fn engine(&self) -> engine::Engine {
        engine::Engine
    }
}

#[derive(Default)]
pub struct Communicator(Shared);

impl Communicator {
    pub fn shared(&self) -> &Shared {
        &self.0
    }
}

pub mod engine {
    use super::{Error, Rail, Result};
    use crate::engine::word::Word;

    pub const WIDEST_LINE: usize = 256;

    #[derive(Clone, Copy)]
    pub struct Area {
        pub base: *mut u8,
        pub len: usize,
    }

    impl Area {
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
        pub terms: &'a [u64],
        pub data: Option<Area>,
        pub words: Option<Area>,
    }

    pub struct Partner {
        pub terms: [u64; 12],
        pub foreign: bool,
        pub data: Area,
        pub words: Area,
    }

    #[derive(Clone, Copy, Default)]
    pub struct Ticket;

    pub struct Mark {
        pub offset: usize,
        pub value: u64,
        pub trailing: bool,
    }

    impl Mark {
        pub fn new(offset: usize, value: u64) -> Self {
            Self {
                offset,
                value,
                trailing: false,
            }
        }
    }

    /// A mapped lane makes none.
    pub struct Access {
        pub mark: Option<Mark>,
        pub rail: Option<Rail>,
    }

    impl Access {
        pub fn put(_: taglane_request::Buffer, _: Option<Area>, _: usize) -> Self {
            unreachable!()
        }

        pub fn signal(_: Mark) -> Self {
            unreachable!()
        }
    }

    pub struct Capabilities {
        pub mapped: bool,
        pub line_size: usize,
    }

    pub struct Engine;

    impl Engine {
        pub fn capabilities_for(&self, _: u32) -> Capabilities {
            Capabilities {
                mapped: true,
                line_size: 64,
            }
        }

        pub fn connect(&mut self, _: u32) -> Result<()> {
            Ok(())
        }

        pub fn check_bond(&mut self, (): ()) -> Result<()> {
            Ok(())
        }

        pub fn reject_partner(&mut self, (): (), why: &str) -> Error {
            Error::Invalid(why.into())
        }

        pub fn access(&mut self, (): (), _: &Access) -> Result<Option<Ticket>> {
            unreachable!()
        }

        pub fn has_retired(&mut self, _: u32, _: Ticket) -> bool {
            true
        }

        pub fn nudge(&mut self, _: u32) {}

        pub fn traffic(&mut self, _: u32) -> &mut Self {
            self
        }

        pub fn count_slot(&mut self, _: usize) {}

        pub fn note_slot(&mut self, (): (), _: u64, _: usize) {}

        pub fn spin_on(&mut self, word: Word<'_>, wanted: impl Fn(u64) -> bool) -> Option<u64> {
            Some(word.read()).filter(|&value| wanted(value))
        }
    }
}

pub mod storage {
    use std::marker::PhantomData;

    use super::engine::{Area, Offer, Partner};
    use super::{Communicator, Result, Shared, Storage};

    pub fn peer_of(_: &Communicator, rank: u32) -> Result<u32> {
        Ok(rank)
    }

    pub struct Block<T> {
        pub area: Area,
        element: PhantomData<T>,
    }

    impl<T> Block<T> {
        pub fn allocate(_: &Shared, _: [u32; 1], len: usize) -> Result<Self> {
            let base = crate::memory::allocate(len, (0..len).step_by(8));
            let (area, element) = (Area { base, len }, PhantomData);
            Ok(Self { area, element })
        }

        pub fn adopt(_: &Shared, _: Storage<T>) -> Self {
            unreachable!()
        }

        pub fn elements(&self, offset: usize, count: usize) -> *mut [T] {
            std::ptr::slice_from_raw_parts_mut(self.area.base.wrapping_add(offset).cast(), count)
        }
    }

    pub struct End {
        pub shared: Shared,
        pub peer: u32,
        pub bond: (),
        /// What this end offered, as the other would get it.
        pub offer: Partner,
    }

    impl End {
        pub fn open<T>(_: &Communicator, peer: u32, _: T, offer: Offer<'_>) -> Result<Self> {
            let words = offer.words.unwrap();
            let offer = Partner {
                terms: std::array::from_fn(|index| *offer.terms.get(index).unwrap_or(&0)),
                foreign: false,
                data: offer.data.unwrap_or(words),
                words,
            };
            Ok(Self {
                shared: Shared,
                peer,
                bond: (),
                offer,
            })
        }
    }
}
