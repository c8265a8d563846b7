//! Registered buffers through which short transfers are copied, so that they register nothing.
#![allow(unsafe_code)]

use std::rc::Rc;

use super::memory::Mapping;
use super::worker::Context;
use crate::common::messaging::Direction;

/// The longest transfer that is copied. That takes a microsecond or two, and UCX reckons a
/// registration at 16.
pub(super) const LONGEST: usize = 16 << 10;

/// How many buffers there are. More would pin more memory; with all in use, UCX is left to copy or
/// register by itself.
const BUFFERS: usize = 64;

/// A buffer that a transfer holds.
pub(super) struct Bounce {
    pub buffer: *mut u8,
    /// Where a get's bytes belong, and how many there are.
    target: Option<(*mut u8, usize)>,
}

#[derive(Default)]
pub(super) struct Bounces {
    /// It is made at the first use.
    mapping: Option<Mapping>,
    free: Vec<*mut u8>,
}

impl Bounces {
    /// Takes a buffer for a range, if that is short and one is free, and fills it for a put.
    ///
    /// # Safety
    /// The range must be valid for the direction until the result is [finished](Self::finish).
    pub unsafe fn take(
        &mut self,
        context: &Rc<Context>,
        direction: Direction,
        (start, len): (*mut u8, usize),
    ) -> Option<(Bounce, &Mapping)> {
        if len > LONGEST {
            return None;
        }
        if self.mapping.is_none() {
            let (base, mapping) = Mapping::allocate(context, BUFFERS * LONGEST).ok()?;
            self.free = (0..BUFFERS)
                .map(|index| base.wrapping_add(index * LONGEST))
                .collect();
            self.mapping = Some(mapping);
        }
        let buffer = self.free.pop()?;
        if direction == Direction::Put {
            // SAFETY: the buffer is free and that long, and the caller vouches for the range.
            unsafe { buffer.copy_from_nonoverlapping(start, len) };
        }
        let target = (direction == Direction::Get).then_some((start, len));
        Some((Bounce { buffer, target }, self.mapping.as_ref()?))
    }

    /// Takes back the buffer of a transfer that has ended, and delivers what a get has fetched.
    pub fn finish(&mut self, bounce: Bounce, succeeded: bool) {
        if let Some((target, len)) = bounce.target.filter(|_| succeeded) {
            // SAFETY: the get has filled the buffer, and whoever took it vouched for the range.
            unsafe { target.copy_from_nonoverlapping(bounce.buffer, len) };
        }
        self.free.push(bounce.buffer);
    }
}
