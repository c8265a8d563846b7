//! The fast path of a barrier or a short allreduce among a few members of one host.
//!
//! It takes the steps that the call's schedule has, with no request: one post, and a read of each
//! other member's. If it gives up after its post, the schedule finds that made and goes on from there.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use taglane_request::Buffer;
use taglane_sys::cache::{prefetch_to_write, spin};
use taglane_sys::copy::copy;
use taglane_tag::Context;

use super::board::{Board, Width};
use super::call::{Call, Signature};
use super::cells::{Found, Set};
use super::reduction::Reduction;
use super::state::Coll;
use super::trees::HOST_RADIX;
use crate::error::{Error, Result};

const CAPACITY: usize = Width::Narrow.capacity();

/// Room for a member's data, aligned as in a cell.
#[repr(align(16))]
struct Data(MaybeUninit<[u8; CAPACITY]>);

impl Data {
    #[inline(always)]
    fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// The input of an allreduce, its output, their length and its operation.
type Operands<'a> = (*const u8, *mut u8, usize, &'a Reduction);

impl Coll<'_> {
    /// Carries out a whole barrier, looking for each member up to `polls` times. With `None` the
    /// caller must make the same call by the general path, before any other on this context.
    #[inline(always)]
    pub fn try_barrier(&mut self, context: Context, call: Call, polls: u32) -> Option<Result<()>> {
        // SAFETY: there are no operands.
        unsafe { self.try_at_once(context, call, None, polls) }
    }

    /// The same for an allreduce.
    #[inline(always)]
    pub fn try_allreduce(
        &mut self,
        context: Context,
        [input, output]: [&Buffer; 2],
        reduction: &Reduction,
        polls: u32,
    ) -> Option<Result<()>> {
        let (len, element) = (input.len(), reduction.element());
        if len != output.len() || len.checked_rem(element) != Some(0) {
            return None;
        }
        let operands = (
            input.as_ptr()?.cast_const(),
            output.as_ptr()?,
            len,
            reduction,
        );
        // SAFETY: whoever made the buffers vouched for them, and the rest was just checked.
        unsafe { self.try_at_once(context, Call::Allreduce, Some(operands), polls) }
    }

    /// # Safety
    /// The operands must be valid, and hold whole elements.
    #[inline(always)]
    unsafe fn try_at_once(
        &mut self,
        context: Context,
        call: Call,
        operands: Option<Operands<'_>>,
        polls: u32,
    ) -> Option<Result<()>> {
        let (state, parts) = (&mut *self.state, &mut *self.parts);
        let len = operands.map_or(0, |(_, _, len, _)| len);
        // Nothing else may be waiting for this rank's help while it spins.
        if len > CAPACITY || parts.peers.has_pending_output() || parts.requests.is_closed() {
            return None;
        }
        let group = state
            .groups
            .get_mut(usize::from(context.get()))?
            .as_deref_mut()?;
        let is_sound = group.health.is_sound(parts.peers.faults().count());
        let board = group.site.common_board().filter(|_| is_sound)?;
        let (size, own, beat) = (
            board.peers().len() as u32,
            board.cells.own(),
            board.beat + 1,
        );
        if size > HOST_RADIX {
            return None;
        }
        let signature = Signature::new(call, 0, operands.map(|it| it.3), len as u64);
        let name = (signature, group.finished);
        let contents = board.cells.claim(beat, |_| false).ok()?;
        // SAFETY: the cell is claimed and has room, and the input is valid.
        unsafe {
            let to = Board::sign(Width::Narrow, contents, name);
            operands.inspect(|&(input, ..)| copy(input, to, len));
        }
        let everyone = Set::run(0, size);
        board.cells.post(beat, everyone);
        if let Err(error) = board.notify(&mut parts.peers, everyone) {
            return Some(Err(self.fail_at_once(context, error)));
        }

        // The output may be the input, so it is written only when nothing can fail any more.
        let mut sum = Data(MaybeUninit::uninit());
        for seat in (0..size).rev() {
            let data = if seat == own {
                operands.map_or(std::ptr::null(), |(input, ..)| input)
            } else {
                let contents = spin(polls, || match board.cells.look(seat, beat) {
                    Found::Posted(contents) => Some(contents),
                    _ => None,
                })?;
                // SAFETY: the cell is posted.
                unsafe { Board::open(Width::Narrow, contents, name) }.ok()?
            };
            // SAFETY: the data has `len` bytes of whole elements, and the sum has room for them.
            let combined = operands.map_or(Ok(()), |(.., reduction)| unsafe {
                if seat + 1 < size {
                    return reduction.combine(data, sum.as_mut_ptr(), len);
                }
                copy(data, sum.as_mut_ptr(), len);
                Ok(())
            });
            if let Err(error) = combined {
                return Some(Err(self.fail_at_once(context, error)));
            }
        }
        // The others still have copies of the next cell's line, which the next post would wait to
        // take from them. Taken any sooner, it would go back to a member that is ahead and polls it.
        prefetch_to_write(board.cells.start(beat + 1));
        // SAFETY: the output is valid.
        operands.inspect(|&(_, output, ..)| unsafe { copy(sum.as_mut_ptr(), output, len) });

        board.cells.release(beat);
        // The post has connected to them all, and nothing else in this can fail.
        let _ = board.notify(&mut parts.peers, everyone);
        board.cells.clear(beat - 1);
        board.beat = beat;
        (group.finished, group.last) = (group.finished + 1, signature);
        Some(Ok(()))
    }

    #[cold]
    fn fail_at_once(&mut self, context: Context, error: Error) -> Error {
        let number = self.state.group(context).finished;
        self.fail(context, number, error)
    }
}
