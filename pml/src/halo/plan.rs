//! A plan that is built, and its exchanges.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::rc::Rc;
use std::time::{Duration, Instant};

use taglane_request::Stores;

use super::face::{FIELD_BITS, Face, Round};
use super::field::{Cells, State};
use super::grid::{DIRECTIONS, HaloMethod, Patch};
use crate::engine::diag::report::Awaited;
use crate::remote::{End, spread_failure};
use crate::{Communicator, Error, Result};

pub(crate) const MAX_FIELDS: usize = (1 << FIELD_BITS) - 1;

/// Fills the halos of [`Field`](super::Field)s from the neighbours that a [`Grid`](super::Grid)
/// names.
///
/// ```
/// # let worker = taglane::Worker::from_env()?;
/// # let world = worker.world();
/// # let (west, east) = (0, 0);
/// let grid = taglane::Grid::new(10, [8, 8], [1, 1]).west_east(west, east);
/// let mut builder = world.halo_plan(3, grid)?;
/// let heat = builder.allocate::<f64>()?;
/// let mut plan = builder.build()?;
///
/// heat.cells_mut()?[grid.index(8, 4, 0)] = 1.0;
/// plan.start(..)?;
/// assert_eq!(heat.interior_row(4)?[70], 1.0);
/// plan.finish()?;
/// assert_eq!(heat.cells()?[grid.index(0, 4, 0)], 1.0);
/// # Ok::<(), taglane::Error>(())
/// ```
///
/// A halo changes only between its owner's `start` and `finish`. An exchange that fails ends the
/// plan, so that its neighbours fail too and do not wait. So does dropping it.
pub struct HaloPlan {
    /// They hold puts that name `ends`, and so are closed first.
    pub(super) faces: Vec<Face>,
    /// For each neighbouring rank, a channel for each field.
    pub(super) ends: Vec<End>,
    /// The edges and halos of the sides on which this rank is its own neighbour.
    pub(super) copies: Vec<(Patch, Patch)>,
    pub(super) fields: Vec<Rc<Cells>>,
    /// How many exchanges have started.
    pub(super) serial: u64,
    /// How many of them `build` made, once it has ended.
    pub(super) trials: Option<u64>,
    /// The fields of the one that is under way.
    active: Option<Range<usize>>,
    failure: Option<Error>,
    pub(super) communicator: Communicator,
}

impl HaloPlan {
    pub(super) fn new(communicator: &Communicator, fields: Vec<Rc<Cells>>) -> Self {
        Self {
            faces: Vec::new(),
            ends: Vec::new(),
            copies: Vec::new(),
            fields,
            serial: 0,
            trials: None,
            active: None,
            failure: None,
            communicator: communicator.clone(),
        }
    }

    /// How this rank sends to the neighbour at a step in i and j, such as `[1, 0]` for east. It is
    /// `None` at an open edge, and where the rank is its own neighbour.
    pub fn method(&self, step: [i8; 2]) -> Option<HaloMethod> {
        let face = self
            .faces
            .iter()
            .find(|f| DIRECTIONS[f.direction] == step)?;
        Some(match face.out.direct {
            true => HaloMethod::Direct,
            false => HaloMethod::Packed,
        })
    }

    /// Starts the exchange of a range of fields, by their [numbers](super::Field::number).
    /// Neighbours must give the same range. It moves on during any call into the library.
    ///
    /// None of the fields may be borrowed. If an exchange is under way, that is [`Error::Active`].
    pub fn start(&mut self, fields: impl RangeBounds<usize>) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        if self.active.is_some() {
            return Err(Error::Active);
        }
        let first = match fields.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match fields.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.fields.len(),
        };
        let Some(fields) = self.fields.get(first..end) else {
            let count = self.fields.len();
            return Err(Error::Invalid(format!(
                "fields {first}..{end} are not among the plan's {count}"
            )));
        };
        (fields.iter()).try_for_each(|field| field.check_unborrowed())?;
        self.launch(first..end, None).map_err(|e| self.fail(e))
    }

    /// Starts an exchange with every neighbour, or only a shift in one direction.
    pub(super) fn launch(&mut self, range: Range<usize>, shift: Option<usize>) -> Result<()> {
        self.serial += 1;
        let round = Round::new(&self.fields, self.serial, range.clone());
        self.active = Some(range);
        (round.fields.iter()).for_each(|field| field.state.set(State::Exchanging));
        let takes_part = |direction| shift.is_none_or(|only| only == direction);
        for face in (self.faces.iter_mut()).filter(|face| takes_part(face.direction ^ 1)) {
            face.invite(round)?;
        }
        for face in (self.faces.iter_mut()).filter(|face| takes_part(face.direction)) {
            face.send(round)?;
        }
        // Own copies come before direct puts, which gives the neighbours time to get ready.
        for field in round.fields.iter().filter(|_| shift.is_none()) {
            for (edge, halo) in &self.copies {
                let [edge, halo] = [edge, halo].map(|patch| patch.scaled(field.size));
                // SAFETY: an edge and a halo of the field's grid never overlap. The field is not
                // lent, and no neighbour writes this side.
                unsafe { edge.copy(field.region.base, (field.region.base, halo), Stores::Cached) };
            }
        }
        self.communicator.local().engine().flush_sends();
        Ok(())
    }

    /// Waits until the halos are full and the fields may be written again.
    pub fn finish(&mut self) -> Result<()> {
        self.complete(None)
    }

    /// As [`finish`](Self::finish), or [`Error::Timeout`] with the exchange still under way.
    pub fn finish_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.complete(Some(timeout))
    }

    /// Does what can be done now, and says whether the exchange has finished.
    pub fn test(&mut self) -> Result<bool> {
        match self.complete(Some(Duration::ZERO)) {
            Err(Error::Timeout) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// [`start`](Self::start) and [`finish`](Self::finish).
    pub fn exchange(&mut self, fields: impl RangeBounds<usize>) -> Result<()> {
        self.start(fields)?;
        self.finish()
    }

    pub(super) fn complete(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        match self.drive(timeout) {
            Ok(()) => {
                self.end_exchange(State::Idle);
                Ok(())
            }
            Err(Error::Timeout) => Err(Error::Timeout),
            Err(error) => Err(self.fail(error)),
        }
    }

    fn drive(&mut self, timeout: Option<Duration>) -> Result<()> {
        let Some(range) = self.active.clone() else {
            return Ok(());
        };
        let round = Round::new(&self.fields, self.serial, range);
        let timing = timeout.map(|timeout| (timeout, Instant::now()));
        loop {
            let rest = timing.map(|(timeout, start)| timeout.saturating_sub(start.elapsed()));
            let arrived = self.communicator.local().wait_for(rest, |engine| {
                let mut pending = false;
                for (index, face) in self.faces.iter_mut().enumerate() {
                    match face.poll(engine, round) {
                        Ok(false) if face.out.pending || face.into.pending => {
                            pending = true;
                            let exchange = self.trials.map(|trials| self.serial - trials);
                            engine.note_wait(Awaited::Neighbour(face.control.channel, exchange));
                        }
                        Ok(false) => {}
                        found => return Some(found.map(|_| Some(index))),
                    }
                }
                (!pending).then_some(Ok(None))
            });
            match arrived?? {
                Some(index) => self.faces[index].unpack(round)?,
                None => return Ok(()),
            }
        }
    }

    fn end_exchange(&mut self, state: State) {
        let fields = &self.fields[self.active.take().unwrap_or_default()];
        fields.iter().for_each(|field| field.state.set(state));
    }

    #[cold]
    pub(super) fn fail(&mut self, error: Error) -> Error {
        self.end_exchange(State::Abandoned);
        self.faces.clear();
        self.ends.clear();
        spread_failure(self.communicator.local());
        self.failure.insert(error).clone()
    }

    /// Finishes an exchange that is under way, and waits until the neighbours have been told, for
    /// at most `TAGLANE_LINGER`. The fields stay usable.
    pub fn close(mut self) -> Result<()> {
        self.finish()?;
        let controls = self.faces.drain(..).map(|face| face.control);
        End::close_all(
            self.communicator.local(),
            controls.chain(self.ends.drain(..)),
        )
    }
}

impl Drop for HaloPlan {
    fn drop(&mut self) {
        self.end_exchange(State::Abandoned);
    }
}

impl fmt::Debug for HaloPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HaloPlan")
            .field("fields", &self.fields.len())
            .field("active", &self.active)
            .finish()
    }
}
