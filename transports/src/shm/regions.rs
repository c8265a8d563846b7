//! This rank's regions, the keys that name them, and the regions imported from peers.

use std::fs::File;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use slab::Slab;
use taglane_sys::file::punch;

use super::peer_heaps::PeerHeaps;
use super::permit::Permit;
use super::segment::{Header, Layout};
use super::views::{View, Views};
use crate::common::regions::{Imports, check_range};
use crate::common::wire::{push_words, words};
use crate::{Error, Heap, Peer, Protection, Region, Remote, Result};

/// A key is four words: the token, the flags, the start and the length.
pub const KEY_BYTES: usize = 32;

// A registration is nothing but its handle, whose id is one of these. The id of a loan has this
// bit and an index of `loans`, and any other indexes `own`.
const READ_ONLY: u64 = u64::MAX;
const READ_WRITE: u64 = u64::MAX - 1;
const LOAN: u64 = 1 << 62;

// Bits of a key's flags. A key with none names a range of the shared file.
const PRIVATE: u64 = 1;
const WRITABLE: u64 = 2;
const DIRECT: u64 = 4;
/// A buffer in the heap. The bits above the lowest byte are its ticket, if it may be written.
const LENT: u64 = 8;

/// Where an imported region is.
pub enum Backing {
    Mapped(View),
    /// In the peer's heap. Without a ticket it is read-only.
    Lent(View, Option<Permit>),
    /// In the peer's private memory. `direct` is whether the peer allows access to that.
    Private {
        address: u64,
        writable: bool,
        direct: bool,
    },
}

/// A key, decoded. On the wire it is four words: token, flags, start and length.
pub struct Key {
    flags: u64,
    /// An offset in the file, or an address in the process.
    start: u64,
    pub len: usize,
}

impl Key {
    /// Decodes a key of the rank that has `token`.
    pub fn decode(bytes: &[u8], token: u64) -> Result<Self> {
        let Some([owner, flags, start, len]) = words(bytes) else {
            return Err(Error::Invalid(format!(
                "a key has 32 bytes, not {}",
                bytes.len()
            )));
        };
        if owner != token {
            return Err(Error::Invalid(
                "the key belongs to another rank or job".into(),
            ));
        }
        let known = flags == 0 || flags & !(WRITABLE | DIRECT) == PRIVATE || flags & 0xff == LENT;
        let fits = start
            .checked_add(len)
            .is_some_and(|end| end <= isize::MAX as u64);
        if !known || !fits || len == 0 {
            return Err(Error::Invalid("the key is malformed".into()));
        }
        Ok(Self {
            flags,
            start,
            len: len as usize,
        })
    }

    /// Its range of the file and its ticket, if it names a loan.
    pub fn loan(&self) -> Option<(Range<u64>, Option<Permit>)> {
        let ticket = NonZeroU64::new(self.flags >> 8).map(Permit);
        (self.flags & LENT != 0).then(|| (self.start..self.start + self.len as u64, ticket))
    }

    /// Where it is, if it names private memory.
    pub fn private(&self) -> Option<Backing> {
        (self.flags & PRIVATE != 0).then_some(Backing::Private {
            address: self.start,
            writable: self.flags & WRITABLE != 0,
            direct: self.flags & DIRECT != 0,
        })
    }
}

/// Allocates in a rank's file, and gives the offset and what `map` makes of it. If that fails, the
/// memory is given back.
pub fn allocate<M>(
    file: &File,
    header: &Header,
    layout: &Layout,
    len: usize,
    map: impl FnOnce(u64) -> Result<M>,
) -> Result<(u64, M)> {
    let offset = header.allocate(file, layout, len)?;
    let give_back = |_: &Error| punch(file, offset, len.next_multiple_of(layout.page));
    Ok((offset, map(offset).inspect_err(give_back)?))
}

/// A buffer in this rank's heap that a peer may map.
#[derive(Clone, Copy)]
pub struct Loan {
    pub peer: Peer,
    /// It has one if the peer may write.
    pub ticket: Option<Permit>,
    offset: u64,
}

pub struct Regions {
    rank: Peer,
    file: Arc<File>,
    layout: Layout,
    /// Allocations, with their offsets.
    own: Slab<(u64, View)>,
    pub imports: Imports<Backing>,
    views: Views,
    pub heap: Arc<Heap>,
    pub loans: Slab<Loan>,
    last_ticket: u64,
    pub peer_heaps: PeerHeaps,
}

impl Regions {
    pub fn new(rank: Peer, file: Arc<File>, layout: Layout) -> Self {
        let reserve = move |file: &File, len| Header::reserve(file, &layout, len).ok();
        Self {
            rank,
            heap: Heap::new(Arc::clone(&file), Box::new(reserve)),
            file,
            layout,
            own: Slab::new(),
            imports: Imports::default(),
            views: Views::default(),
            loans: Slab::new(),
            last_ticket: 0,
            peer_heaps: PeerHeaps::default(),
        }
    }

    /// Maps the range of a peer's file that a key names.
    pub fn map(&mut self, peer: Peer, key: &Key, file: &File) -> Result<Backing> {
        self.layout.check_allocation(file, key.start, key.len)?;
        let view = self.views.map(peer, file, key.start, key.len);
        view.map(Backing::Mapped)
    }

    pub fn allocate(&mut self, header: &Header, len: usize) -> Result<Region> {
        if len == 0 {
            return Err(Error::Invalid("a region cannot be empty".into()));
        }
        let map = |offset| self.views.map(self.rank, &self.file, offset, len);
        let (offset, view) = allocate(&self.file, header, &self.layout, len, map)?;
        let base = view.base().as_ptr();
        let id = self.own.insert((offset, view)) as u64;
        Ok(Region { id, base, len })
    }

    pub fn register(base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        check_range(base, len)?;
        let id = if access == Protection::Read {
            READ_ONLY
        } else {
            READ_WRITE
        };
        Ok(Region { id, base, len })
    }

    pub fn lend(
        &mut self,
        (header, peer): (&Header, Peer),
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Option<Region> {
        let offset = self.heap.offset(base, len)?;
        let ticket = match access {
            Protection::Read => None,
            Protection::ReadWrite => Some(Permit::issue(header.permits(), &mut self.last_ticket)?),
        };
        let loan = Loan {
            peer,
            ticket,
            offset,
        };
        let id = LOAN | self.loans.insert(loan) as u64;
        Some(Region { id, base, len })
    }

    /// The loan that a region is, if it is one.
    pub fn loan(&self, region: Region) -> Option<Loan> {
        self.loans.get((region.id ^ LOAN) as usize).copied()
    }

    pub fn is_writable(&self, region: Region) -> bool {
        region.id != READ_ONLY && self.loan(region).is_none_or(|loan| loan.ticket.is_some())
    }

    /// Ends a region. Its memory is given back only if `is_owner`, which a forked child is not.
    pub fn release(&mut self, region: Region, is_owner: impl FnOnce() -> bool) {
        self.loans.try_remove((region.id ^ LOAN) as usize);
        if let Some((offset, _view)) = self.own.try_remove(region.id as usize)
            && is_owner()
        {
            punch(
                &self.file,
                offset,
                region.len.next_multiple_of(self.layout.page),
            );
        }
    }

    pub fn export(
        &self,
        region: Region,
        token: u64,
        direct: bool,
        key: &mut Vec<u8>,
    ) -> Result<()> {
        let private = if direct { PRIVATE | DIRECT } else { PRIVATE };
        let (flags, start) = match (region.id, self.own.get(region.id as usize)) {
            (READ_ONLY, _) => (private, region.base as u64),
            (READ_WRITE, _) => (private | WRITABLE, region.base as u64),
            (_, Some(&(offset, _))) => (0, offset),
            (_, None) => {
                let released = || Error::Invalid("the region has been released".into());
                let Loan { ticket, offset, .. } = self.loan(region).ok_or_else(released)?;
                (LENT | ticket.map_or(0, |it| it.0.get() << 8), offset)
            }
        };
        push_words(&[token, flags, start, region.len as u64], key);
        Ok(())
    }

    pub fn import(&mut self, peer: Peer, backing: Backing, len: usize) -> Remote {
        let mapped = match &backing {
            Backing::Mapped(view) | Backing::Lent(view, _) => Some(view.base()),
            Backing::Private { .. } => None,
        };
        self.imports.import(peer, len, mapped, backing)
    }
}
