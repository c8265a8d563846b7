//! The memory of boards: who makes it, how much a rank may have, and when it is given back.
//!
//! The first member of a host allocates a board, and the others map it. Releasing it clears it, so
//! its maker keeps it until all the others have left it or are gone.
#![allow(unsafe_code)]

use taglane_sys::cache::PADDING;
use taglane_transports::{Peer, Region};

use super::call::Signature;
use super::cells::{Cells, Layout, Set};
use crate::engine::peers::{Imported, Link, Peers};
use crate::engine::requests::ANY_PEER;
use crate::error::Result;

/// A communicator has a narrow board for short data, and gets a wide one when it has long data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    Narrow,
    Wide,
}

impl Width {
    /// Narrow cells are many, so that a short call finds its cell free without asking its readers.
    /// A wide cell is as long as fits a core's cache beside the buffers; a longer one is no faster.
    #[inline(always)]
    const fn layout(self) -> Layout {
        let (cell, cells) = match self {
            Self::Narrow => (256, 8),
            Self::Wide => (PADDING + (32 << 10), 4),
        };
        let head = PADDING;
        Layout { head, cell, cells }
    }

    /// How far a cell's data lies from the start of its contents. Short data
    /// shares the line of the beat.
    #[inline(always)]
    pub const fn data_offset(self) -> usize {
        match self {
            Self::Narrow => 32 - 8,
            Self::Wide => PADDING - 8,
        }
    }

    /// The most bytes in one post.
    #[inline(always)]
    pub const fn capacity(self) -> usize {
        self.layout().cell - 8 - self.data_offset()
    }

    /// The narrower one that takes a post of `len` bytes.
    #[inline(always)]
    pub fn holding(len: usize) -> Option<Self> {
        ([Self::Narrow, Self::Wide].into_iter()).find(|width| len <= width.capacity())
    }

    /// On how many such boards a rank may sit, which comes to 0.5 MiB and 1 MiB. Further
    /// communicators use messages, which are slower and cost nothing while they are idle.
    const fn most(self) -> usize {
        match self {
            Self::Narrow => 256,
            Self::Wide => 8,
        }
    }
}

#[derive(Debug)]
enum Memory {
    /// With the device that made it.
    Made(Region, usize),
    Mapped(Imported),
}

#[derive(Debug)]
pub struct Board {
    pub cells: Cells,
    /// The last beat of the schedules that have ended.
    pub beat: u64,
    width: Width,
    /// By seat.
    peers: Vec<Peer>,
    memory: Memory,
}

impl Board {
    #[inline(always)]
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    /// As [`Cells::claim`], with ranks in place of seats.
    #[inline(always)]
    pub fn claim(&mut self, beat: u64, is_excused: impl Fn(Peer) -> bool) -> Result<*mut u8, Peer> {
        let peer = |seat: u32| self.peers[seat as usize];
        self.cells
            .claim(beat, |seat| is_excused(peer(seat)))
            .map_err(peer)
    }

    /// Writes a call's signature and number into contents, and gives the place of their data.
    ///
    /// # Safety
    /// They must be of a cell of this width that has been claimed.
    #[inline(always)]
    pub unsafe fn sign(width: Width, contents: *mut u8, call: (Signature, u64)) -> *mut u8 {
        let (Signature([what, len]), number) = call;
        // SAFETY: contents are aligned, and start with room for three words.
        unsafe { contents.cast::<[u64; 3]>().write([what, len, number]) };
        contents.wrapping_add(width.data_offset())
    }

    /// The data of contents of this call. Or else their signature, if they have its number.
    ///
    /// # Safety
    /// They must be of a cell of this width that has been posted.
    #[inline(always)]
    pub unsafe fn open(
        width: Width,
        contents: *const u8,
        (signature, number): (Signature, u64),
    ) -> Result<*const u8, Signature> {
        // SAFETY: as in `sign`.
        match unsafe { contents.cast::<[u64; 3]>().read() } {
            [.., theirs] if theirs != number => Err(Signature::NONE),
            [what, len, _] if [what, len] != signature.0 => Err(Signature([what, len])),
            _ => Ok(contents.wrapping_add(width.data_offset())),
        }
    }

    /// Wakes those of some members that may not be polling, after a store that they may wait for.
    #[inline(always)]
    pub fn notify(&self, peers: &mut Peers, members: Set) -> Result<()> {
        for seat in members.iter(self.peers.len() as u32) {
            let peer = self.peers[seat as usize];
            let is_polling = |link: &mut Link| {
                // The same members notify this rank, and would need its doorbell if it took their
                // rings, which a board leaves still, for idle.
                link.note_use();
                link.is_mapped() && !link.writer().needs_doorbell()
            };
            if seat != self.cells.own() && !peers.find_mut(peer).is_some_and(is_polling) {
                use_doorbell(peers, peer)?;
            }
        }
        Ok(())
    }
}

#[cold]
fn use_doorbell(peers: &mut Peers, peer: Peer) -> Result<()> {
    match peers.connect(peer) {
        Ok(()) => peers.notify(peer),
        // Whoever needs a member that is gone finds that out by waiting for it.
        Err(_) if peers.faults().gone(peer).is_some() => {}
        Err(error) => return Err(error),
    }
    Ok(())
}

/// What a rank knows of all its boards.
#[derive(Debug, Default)]
pub struct Boards {
    /// How many it has of each width.
    counts: [usize; 2],
    /// Those that it made and has left, which others may still read.
    left: Vec<Board>,
}

impl Boards {
    /// Makes a board for `members`, of which this rank is the first, and gives its key.
    pub fn make(
        &mut self,
        peers: &mut Peers,
        width: Width,
        members: Vec<Peer>,
    ) -> Option<(Board, Vec<u8>)> {
        self.admit(peers, width, members[1])?;
        let index = peers.link(members[1]).device();
        let (device, mut key) = (peers.device_at(index).transport(), Vec::new());
        let region = device
            .allocate(members.len() * width.layout().seat())
            .ok()?;
        if device.export(region, &mut key).is_err() {
            key.clear();
        }
        Some((
            self.add(
                region.base,
                width,
                (members, 0),
                Memory::Made(region, index),
            ),
            key,
        ))
    }

    /// Maps the board that the first of `members` has made.
    pub fn map(
        &mut self,
        peers: &mut Peers,
        width: Width,
        (members, own): (Vec<Peer>, u32),
        key: &[u8],
    ) -> Option<Board> {
        self.admit(peers, width, members[0])?;
        let device = peers.device(members[0]);
        let imported = device.import(members[0], key, members.len() * width.layout().seat())?;
        let Some(base) = (imported.remote().mapped).filter(|base| base.addr().get() % PADDING == 0)
        else {
            device.unimport(imported);
            return None;
        };
        Some(self.add(
            base.as_ptr(),
            width,
            (members, own),
            Memory::Mapped(imported),
        ))
    }

    /// Whether there is room for another board, on the device of `peer`.
    fn admit(&mut self, peers: &mut Peers, width: Width, peer: Peer) -> Option<()> {
        self.sweep(peers);
        peers.connect(peer).ok()?;
        let has_room = self.counts[width as usize] < width.most();
        (has_room && peers.device(peer).capabilities().mapped).then_some(())
    }

    fn add(
        &mut self,
        base: *mut u8,
        width: Width,
        (peers, own): (Vec<Peer>, u32),
        memory: Memory,
    ) -> Board {
        self.counts[width as usize] += 1;
        Board {
            // SAFETY: the memory is new, aligned and long enough, and lasts until `destroy`.
            cells: unsafe { Cells::new(base, width.layout(), peers.len() as u32, own) },
            beat: 0,
            width,
            peers,
            memory,
        }
    }

    /// Gives up a board that has been in use.
    pub fn leave(&mut self, peers: &mut Peers, board: Board) {
        board.cells.leave();
        match board.memory {
            Memory::Made(..) => self.left.push(board),
            Memory::Mapped(_) => self.destroy(peers, board),
        }
    }

    /// Gives up a board whose contents no other member needs.
    pub fn destroy(&mut self, peers: &mut Peers, board: Board) {
        board.cells.leave();
        self.counts[board.width as usize] -= 1;
        match board.memory {
            // SAFETY: it is live and has no operations. A member's mapping outlasts it.
            Memory::Made(region, device) => unsafe {
                peers.device_at(device).transport().release(region)
            },
            Memory::Mapped(imported) => peers.device(board.peers[0]).unimport(imported),
        }
    }

    /// Has no board wait for a guest that is gone, whose number may soon be another's.
    pub fn forget_guest(&mut self, peers: &mut Peers, guest: Peer) {
        let members = self.left.iter_mut().flat_map(|board| &mut board.peers);
        (members.filter(|peer| **peer == guest)).for_each(|peer| *peer = ANY_PEER);
        self.sweep(peers);
    }

    /// Releases the boards that every member has left.
    pub fn sweep(&mut self, peers: &mut Peers) {
        for index in (0..self.left.len()).rev() {
            let board = &self.left[index];
            let is_away = |(seat, &peer)| {
                board.cells.has_left(seat)
                    || peer == ANY_PEER
                    || peers.faults().gone(peer).is_some()
            };
            if (0..).zip(&board.peers).all(is_away) {
                let board = self.left.swap_remove(index);
                self.destroy(peers, board);
            }
        }
    }
}
