//! The fast path of a call that takes one round among a few members of one host.
//!
//! It takes the steps that the call's schedule has, with no request: at most one post, and a read of
//! some other members'. If it gives up after its post, the schedule finds that made and goes on from there.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ptr;

use taglane_request::Buffer;
use taglane_sys::cache::prefetch_to_write;
use taglane_sys::copy::copy;
use taglane_tag::Context;

use super::board::{Board, Width};
use super::call::{Call, Signature};
use super::cells::{Found, Set};
use super::moving::SHORT_BLOCK;
use super::operation::{Collective, Operation};
use super::reducing::TREE_LIMIT;
use super::reduction::Reduction;
use super::state::Coll;
use super::trees::HOST_RADIX;
use crate::engine::peers::Peers;
use crate::error::{Error, Result};

/// Room for a reduction's data, aligned as in a cell. It is less than a page, which the stack gives
/// without a probe.
#[repr(align(16))]
struct Sum(MaybeUninit<[u8; LONGEST_SUM]>);

const LONGEST_SUM: usize = TREE_LIMIT / 2;

/// How long the fast path waits for a member before it leaves the call to a schedule.
pub trait Patience {
    /// Looks for something that another member will write, until it is there or the time is up.
    fn until<T>(&mut self, peers: &Peers, look: impl FnMut() -> Option<T>) -> Option<T>;
}

/// This member's part in the round. A root is the only one to post, or the only one to read.
#[derive(Clone, Copy)]
struct Round {
    signature: Signature,
    writer: Option<u32>,
    reader: Option<u32>,
    /// What a member posts, and the length of that.
    input: *const u8,
    len: usize,
    /// The start and end of a part of it that no other member reads.
    unread: [usize; 2],
}

/// The posts of a round, for a member that reads them.
struct Posts<'a, P> {
    board: &'a Board,
    width: Width,
    name: (Signature, u64),
    input: *const u8,
    peers: &'a Peers,
    patience: &'a mut P,
}

impl<P: Patience> Posts<'_, P> {
    #[inline(always)]
    fn seats(&self) -> u32 {
        self.board.peers().len() as u32
    }

    /// What a member has posted, unless it is late or in another call. This member's own is its input.
    #[inline(always)]
    fn of(&mut self, seat: u32) -> Option<*const u8> {
        let Board { cells, beat, .. } = self.board;
        if seat == cells.own() {
            return Some(self.input);
        }
        let contents = (self.patience).until(self.peers, || match cells.look(seat, beat + 1) {
            Found::Posted(contents) => Some(contents),
            _ => None,
        })?;
        // SAFETY: the cell is posted.
        unsafe { Board::open(self.width, contents, self.name) }.ok()
    }

    /// Reduces all the posts, in the order that the schedule does.
    ///
    /// # Safety
    /// The posts and `output` must have `len` bytes of whole elements, which fit a [`Sum`].
    #[inline(always)]
    unsafe fn fold(
        &mut self,
        reduction: &Reduction,
        output: *mut u8,
        len: usize,
    ) -> Option<Result<()>> {
        // The output may be the input, so it is written only when nothing can fail any more.
        let mut sum = Sum(MaybeUninit::uninit());
        let (sum, last) = (sum.0.as_mut_ptr().cast(), self.seats() - 1);
        // SAFETY: by the caller's contract.
        unsafe {
            copy(self.of(last)?, sum, len);
            for seat in (0..last).rev() {
                if let Err(error) = reduction.combine(self.of(seat)?, sum, len) {
                    return Some(Err(error));
                }
            }
            copy(sum, output, len);
        }
        Some(Ok(()))
    }
}

impl Coll<'_> {
    /// Carries out a whole barrier, unless a member is too late. With `None` the
    /// caller must make the same call by the general path, before any other on this context.
    #[inline(always)]
    pub fn try_barrier<P: Patience>(
        &mut self,
        context: Context,
        call: Call,
        patience: &mut P,
    ) -> Option<Result<()>> {
        let round = Round {
            signature: Signature::new(call, 0, None, 0),
            writer: None,
            reader: None,
            input: ptr::null(),
            len: 0,
            unread: [0; 2],
        };
        let meet = |posts: &mut Posts<'_, P>| {
            let mut seats = (0..posts.seats()).rev();
            seats.all(|seat| posts.of(seat).is_some()).then_some(Ok(()))
        };
        // SAFETY: nothing is posted.
        unsafe { self.try_round(context, round, patience, meet) }
    }

    /// The same for an allreduce.
    #[inline(always)]
    pub fn try_allreduce<P: Patience>(
        &mut self,
        context: Context,
        [input, output]: [&Buffer; 2],
        reduction: &Reduction,
        patience: &mut P,
    ) -> Option<Result<()>> {
        let (len, element) = (input.len(), reduction.element());
        if len != output.len() || len > LONGEST_SUM || len.checked_rem(element) != Some(0) {
            return None;
        }
        let (input, output) = (input.as_ptr()?, output.as_ptr()?);
        let round = Round {
            signature: Signature::new(Call::Allreduce, 0, Some(reduction), len as u64),
            writer: None,
            reader: None,
            input,
            len,
            unread: [len; 2],
        };
        // SAFETY: whoever made the buffers vouched for them, and the rest was just checked.
        unsafe {
            self.try_round(context, round, patience, |it| {
                it.fold(reduction, output, len)
            })
        }
    }

    /// The same for a broadcast, reduce, gather, scatter, allgather or alltoall.
    #[inline]
    pub fn try_call<P: Patience>(
        &mut self,
        context: Context,
        call: &mut Collective,
        patience: &mut P,
    ) -> Option<Result<()>> {
        let (writer, reader) = match call.operation {
            Operation::Broadcast(root) | Operation::Scatter(root) => (Some(root), None),
            Operation::Reduce(_, root) | Operation::Gather(root) => (None, Some(root)),
            Operation::Allgather | Operation::Alltoall => (None, None),
            _ => return None,
        };
        let site = &mut self.state.find_mut(context)?.site;
        let (own, size) = (site.rank(), site.common_board()?.peers().len());
        let signature = call.check(own, size as u32).ok()?;
        let (input, output) = (call.input.as_ptr()?, call.output.as_ptr()?);
        // A post has one block for all its readers, or one for each.
        let block = signature.0[1] as usize;
        let (len, offset, unread) = match call.operation {
            Operation::Gather(_) | Operation::Scatter(_) if block > SHORT_BLOCK => return None,
            Operation::Reduce(..) if block > LONGEST_SUM => return None,
            Operation::Scatter(_) | Operation::Alltoall => {
                let offset = own as usize * block;
                (size * block, offset, [offset, offset + block])
            }
            _ => (block, 0, [block; 2]),
        };
        let round = Round {
            signature,
            writer,
            reader,
            input,
            len,
            unread,
        };
        let read = |posts: &mut Posts<'_, P>| {
            let take = |posts: &mut Posts<'_, P>, seat: u32, at: usize| {
                let (from, to) = (
                    posts.of(seat)?.wrapping_add(offset),
                    output.wrapping_add(at),
                );
                // SAFETY: the check has found a block at both places. In place, this member's own
                // is where it belongs.
                (from != to).then(|| unsafe { copy(from, to, block) });
                Some(())
            };
            match (&call.operation, writer) {
                // SAFETY: the check has found whole elements, and their length fits.
                (Operation::Reduce(it, _), _) => return unsafe { posts.fold(it, output, len) },
                (&Operation::Broadcast(root), _) if root == own => {}
                (_, Some(root)) => take(posts, root, 0)?,
                (_, None) => (Set::run(own, posts.seats()).iter(posts.seats()))
                    .try_for_each(|seat| take(posts, seat, seat as usize * block))?,
            }
            Some(Ok(()))
        };
        // SAFETY: the check has found that a member that posts has an input of that length.
        unsafe { self.try_round(context, round, patience, read) }
    }

    /// A reader gives `None` if it has given up. It must then have left the input as a second try
    /// needs it.
    ///
    /// # Safety
    /// The input of a member that posts must be valid.
    #[inline(always)]
    unsafe fn try_round<P: Patience>(
        &mut self,
        context: Context,
        round: Round,
        patience: &mut P,
        read: impl FnOnce(&mut Posts<'_, P>) -> Option<Result<()>>,
    ) -> Option<Result<()>> {
        let (group, parts) = (self.state.find_mut(context)?, &mut *self.parts);
        // Nothing else may be waiting for this rank's help while it spins.
        if parts.peers.has_pending_output() || parts.requests.is_closed() {
            return None;
        }
        let is_sound = group.health.is_sound(parts.peers.faults().count());
        let size = group.site.common_board()?.peers().len() as u32;
        let width = Width::holding(round.len).filter(|_| is_sound && size <= HOST_RADIX)?;
        let board = group.site.board(width)?;
        let (own, beat) = (board.cells.own(), board.beat + 1);
        let (input, name) = (round.input, (round.signature, group.finished));
        let among = |root: Option<u32>| root.map_or(Set::run(0, size), Set::one);

        if round.writer.is_none_or(|root| root == own) && round.reader != Some(own) {
            let contents =
                patience.until(&parts.peers, || board.cells.claim(beat, |_| false).ok())?;
            // SAFETY: the cell is claimed and has room, and the input is valid.
            unsafe {
                let (to, [start, end]) = (Board::sign(width, contents, name), round.unread);
                copy(input, to, start);
                copy(input.wrapping_add(end), to.add(end), round.len - end);
            }
            board.cells.post(beat, among(round.reader));
            if let Err(error) = board.notify(&mut parts.peers, among(round.reader)) {
                return Some(Err(self.fail_at_once(context, error)));
            }
        }
        if round.reader.is_none_or(|root| root == own) {
            let mut posts = Posts {
                board,
                width,
                name,
                input,
                peers: &parts.peers,
                patience,
            };
            if let Err(error) = read(&mut posts)? {
                return Some(Err(self.fail_at_once(context, error)));
            }
            // The others still have copies of the next cell's line, which the next post would wait to
            // take from them. Taken any sooner, it would go back to a member that is ahead and polls it.
            prefetch_to_write(board.cells.start(beat + 1));
            board.cells.release(beat);
            if let Err(error) = board.notify(&mut parts.peers, among(round.writer)) {
                return Some(Err(self.fail_at_once(context, error)));
            }
        }
        if round.writer.is_none() && round.reader.is_none() {
            board.cells.clear(beat - 1);
        }
        board.beat = beat;
        (group.finished, group.last) = (group.finished + 1, round.signature);
        Some(Ok(()))
    }

    #[cold]
    fn fail_at_once(&mut self, context: Context, error: Error) -> Error {
        let number = self.state.group(context).finished;
        self.fail(context, number, error)
    }
}
