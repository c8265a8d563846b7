//! Choosing between direct puts and packing, for each face, by timing both.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use super::face::{pack, packed_len, unpack};
use super::plan::HaloPlan;
use crate::Result;
use crate::direction::Direction;
use crate::engine::diag::report::Awaited;

/// Each method keeps the best of this many trials, so that one interruption decides nothing.
const TRIALS: usize = 3;

/// A trial has more shifts than a lane has slots, so that a sender feels its receiver's cost too.
const SHIFTS: usize = 3;

impl HaloPlan {
    /// Agrees on every face's method with its neighbour. The sender chooses.
    pub(super) fn agree_on_methods(&mut self, timeout: Option<Duration>) -> Result<()> {
        // Even a choice that was given is sent: no rank may finish while a neighbour still meets.
        for face in &mut self.faces {
            let (direct, lane) = (face.out.direct, face.out.lane()?);
            lane.acquire()?[0] = direct.into();
            lane.publish(1)?;
        }
        for face in &mut self.faces {
            let (control, lane) = (face.control.channel, face.into.lane()?);
            self.communicator.local().wait_for(timeout, |engine| {
                engine.note_wait(Awaited::Neighbour(control, None));
                lane.has_news(engine).then_some(())
            })?;
            let direct = lane.receive()? == [1];
            lane.release()?;
            face.into.direct = direct;
        }
        for face in &mut self.faces {
            let lane = face.out.lane()?;
            let local = self.communicator.local();
            local.wait_for(timeout, |engine| lane.is_drained(engine).then_some(()))?;
            for way in [&mut face.out, &mut face.into] {
                way.lane.take_if(|_| way.direct);
            }
            if !face.out.direct {
                face.puts = Vec::new();
            }
        }
        self.trials = Some(self.serial);
        Ok(())
    }

    /// Times shifts of all fields in one direction, which all ranks do together.
    pub(super) fn measure(
        &mut self,
        direction: Direction,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let faces = || self.faces.iter();
        let out = faces().position(|f| f.direction == direction && f.out.is_timed);
        let into = faces().position(|f| f.direction == direction.opposite() && f.into.is_timed);
        if out.or(into).is_none() {
            // Ranks that have such a face count these, and all must number their exchanges alike.
            self.serial += (2 * TRIALS * SHIFTS) as u64;
            return Ok(());
        }
        let halo = into.map(|into| self.faces[into].halo.clone());
        let halo = halo.as_ref();
        let mut saved = vec![0; halo.map_or(0, |halo| packed_len(&self.fields, halo.len()))];
        let mut scratch = saved.clone();
        let read_halo = |plan: &Self, to: &mut [u8]| {
            // SAFETY: no field is lent while the plan is built, and no shift is under way.
            halo.map(|halo| unsafe { pack(&plan.fields, halo, to, None) })
        };
        read_halo(self, &mut saved);
        let mut best = [Duration::MAX; 2];
        for direct in (0..2 * TRIALS).map(|trial| trial % 2 == 1) {
            if let Some(out) = out {
                self.faces[out].out.direct = direct;
            }
            if let Some(into) = into {
                self.faces[into].into.direct = direct;
            }
            let start = Instant::now();
            for _ in 0..SHIFTS {
                self.shift(out, into)?;
                self.complete(timeout)?;
                // A direct put leaves part of its cost to whoever first reads the halo.
                read_halo(self, std::hint::black_box(&mut scratch));
            }
            let time = &mut best[usize::from(direct)];
            *time = start.elapsed().min(*time);
        }
        if let Some(out) = out {
            self.faces[out].out.direct = best[1] < best[0];
        }
        if let Some(halo) = halo {
            // SAFETY: as in `read_halo`.
            unsafe { unpack(&saved, &self.fields, halo, None) };
        }
        Ok(())
    }
}
