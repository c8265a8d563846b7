//! A plan that is built, and its exchanges.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use taglane_request::Stores;

use super::face::{FIELD_BITS, Face, Round};
use super::field::{Cells, State};
use super::selection::Strip;
use super::subdomain::HaloMethod;
use super::sum::Sum;
use crate::direction::Direction;
use crate::engine::Engine;
use crate::engine::diag::report::Awaited;
use crate::remote::{End, spread_failure};
use crate::{Communicator, Error, Result};

pub(crate) const MAX_FIELDS: usize = (1 << FIELD_BITS) - 1;

/// Fills the halos of [`Field`](super::Field)s from the neighbours that its
/// [shape](super::HaloShape) names.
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
    /// They hold puts that name `ends`, and so are closed first. A mesh's are in order of rank.
    pub(super) faces: Vec<Face>,
    /// For each neighbouring rank, a channel for each field.
    pub(super) ends: Vec<End>,
    /// From edges to halos, where this rank is its own neighbour.
    pub(super) copies: Vec<Strip>,
    pub(super) fields: Vec<Rc<Cells>>,
    /// How many exchanges have started.
    pub(super) serial: u64,
    /// How many of them `build` made, once it has ended.
    pub(super) trials: Option<u64>,
    /// The fields of the one that is under way.
    active: Option<Range<usize>>,
    /// What the last one added, if it was a sum.
    sum: Option<Sum>,
    is_mesh: bool,
    failure: Option<Error>,
    pub(super) communicator: Communicator,
}

impl HaloPlan {
    pub(super) fn new(communicator: &Communicator, fields: Vec<Rc<Cells>>, is_mesh: bool) -> Self {
        Self {
            faces: Vec::new(),
            ends: Vec::new(),
            copies: Vec::new(),
            fields,
            serial: 0,
            trials: None,
            active: None,
            sum: None,
            is_mesh,
            failure: None,
            communicator: communicator.clone(),
        }
    }

    /// How this rank sends to the neighbour at a step along each split axis, such as `[1, 0]` for
    /// east. It is `None` at an open edge, where the rank is its own neighbour, and in a mesh.
    pub fn method<const N: usize>(&self, step: [i8; N]) -> Option<HaloMethod> {
        let direction = Direction::of(&step)?;
        let face = self.faces.iter().find(|f| f.direction == direction)?;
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
        let range = self.check_start(fields)?;
        self.launch(range, None).map_err(|e| self.fail(e))
    }

    /// Starts the reverse exchange of a [`Mesh`](super::Mesh), which adds each ghost to the cell
    /// that it stands for. The ghosts keep their values, and [`finish`](Self::finish) ends it.
    ///
    /// Each cell is taken for an array of `N`, a float or an integer. Integers wrap. A cell gets
    /// its own rank's ghosts first and then those of the others in order of rank, so every run
    /// gives the same bits.
    pub fn start_sum<N: Pod>(&mut self, fields: impl RangeBounds<usize>) -> Result<()> {
        let (range, sum) = self.check_sum::<N>(fields)?;
        self.launch(range, Some(sum)).map_err(|e| self.fail(e))
    }

    /// Waits for what [`start_async`](Self::start_async) awaits, for the C library.
    #[doc(hidden)]
    pub fn wait_for_slots(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.check_start(0..0)?;
        let start = Instant::now();
        for face in self.faces.iter_mut().filter(|face| !face.out.direct) {
            let lane = face.out.lane()?;
            let slot = match timeout {
                None => lane.acquire(),
                Some(timeout) => lane.acquire_timeout(timeout.saturating_sub(start.elapsed())),
            };
            match slot {
                Ok(_) => {}
                Err(Error::Timeout) => return Err(Error::Timeout),
                Err(error) => return Err(self.fail(error)),
            }
        }
        Ok(())
    }

    /// As [`check_start`](Self::check_start), for a sum.
    fn check_sum<N: Pod>(&self, fields: impl RangeBounds<usize>) -> Result<(Range<usize>, Sum)> {
        let range = self.check_start(fields)?;
        if !self.is_mesh {
            return Err(Error::Invalid("only the plan of a mesh can sum".into()));
        }
        let sum = Sum::of::<N>(&self.fields[range.clone()], range.start)?;
        Ok((range, sum))
    }

    /// The numbers of some fields, if an exchange of them can start.
    fn check_start(&self, fields: impl RangeBounds<usize>) -> Result<Range<usize>> {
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
        Ok(first..end)
    }

    /// Counts an exchange, and takes its fields from their user.
    fn begin(&mut self, range: Range<usize>, sum: Option<Sum>) {
        let state = sum.map_or(State::Exchanging, |_| State::Summing);
        (self.fields[range.clone()].iter()).for_each(|field| field.state.set(state));
        (self.serial, self.active, self.sum) = (self.serial + 1, Some(range), sum);
    }

    fn launch(&mut self, range: Range<usize>, sum: Option<Sum>) -> Result<()> {
        self.begin(range.clone(), sum);
        let round = Round::new(&self.fields, self.serial, range, sum);
        (self.faces.iter_mut()).try_for_each(|face| face.invite(round))?;
        (self.faces.iter_mut()).try_for_each(|face| face.send(round))?;
        // Own copies come before direct puts, which gives the neighbours time to get ready.
        for field in round.fields {
            let (base, size) = (field.region.base, field.size);
            // SAFETY: an edge and a halo of the field's shape never overlap. The field is not lent,
            // and no neighbour writes these cells.
            unsafe {
                match sum {
                    None => (self.copies.iter())
                        .for_each(|strip| strip.copy(base, base, size, Stores::Cached)),
                    Some(sum) => (sum.add_own)(&self.copies, field),
                }
            }
        }
        self.communicator.local().engine().flush_sends();
        Ok(())
    }

    /// Starts a trial of all fields, which sends through one face and receives through another.
    pub(super) fn shift(&mut self, out: Option<usize>, into: Option<usize>) -> Result<()> {
        self.begin(0..self.fields.len(), None);
        let round = Round::new(&self.fields, self.serial, 0..self.fields.len(), None);
        into.map_or(Ok(()), |face| self.faces[face].invite(round))?;
        out.map_or(Ok(()), |face| self.faces[face].send(round))?;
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
        let round = Round::new(&self.fields, self.serial, range, self.sum);
        let exchange = self.trials.map(|trials| self.serial - trials);
        let timing = timeout.map(|timeout| (timeout, Instant::now()));
        loop {
            let rest = timing.map(|(timeout, start)| timeout.saturating_sub(start.elapsed()));
            let check = |engine: &mut Engine| poll_faces(&mut self.faces, engine, round, exchange);
            let arrived = self.communicator.local().wait_for(rest, check);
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

/// The waits of an exchange, as futures.
impl HaloPlan {
    /// As [`start`](Self::start), which on a network may have to wait for a neighbour to give back
    /// the slot of an earlier exchange. If the future is dropped, no exchange has started.
    pub async fn start_async(&mut self, fields: impl RangeBounds<usize>) -> Result<()> {
        let range = self.check_start(fields)?;
        self.await_slots().await?;
        self.start(range)
    }

    /// As [`start_sum`](Self::start_sum), in the manner of [`start_async`](Self::start_async).
    pub async fn start_sum_async<N: Pod>(&mut self, fields: impl RangeBounds<usize>) -> Result<()> {
        let (range, _) = self.check_sum::<N>(fields)?;
        self.await_slots().await?;
        self.start_sum::<N>(range)
    }

    async fn await_slots(&mut self) -> Result<()> {
        for face in self.faces.iter_mut().filter(|face| !face.out.direct) {
            // The start meets the same error, and ends the plan.
            if face.out.lane()?.acquire_async().await.is_err() {
                break;
            }
        }
        Ok(())
    }

    /// As [`finish`](Self::finish). If the future is dropped, the exchange is still under way.
    pub async fn finish_async(&mut self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        match self.drive_async().await {
            Ok(()) => self.finish(),
            Err(error) => Err(self.fail(error)),
        }
    }

    /// [`start_async`](Self::start_async) and [`finish_async`](Self::finish_async).
    pub async fn exchange_async(&mut self, fields: impl RangeBounds<usize>) -> Result<()> {
        self.start_async(fields).await?;
        self.finish_async().await
    }

    async fn drive_async(&mut self) -> Result<()> {
        let Some(range) = self.active.clone() else {
            return Ok(());
        };
        let round = Round::new(&self.fields, self.serial, range, self.sum);
        let exchange = self.trials.map(|trials| self.serial - trials);
        loop {
            let check = |engine: &mut Engine| poll_faces(&mut self.faces, engine, round, exchange);
            match self.communicator.until(check).await? {
                Some(index) => self.faces[index].unpack(round)?,
                None => return Ok(()),
            }
        }
    }
}

/// Gives the index of a face that waits to be unpacked, or no index once the exchange has ended.
#[inline(always)]
fn poll_faces(
    faces: &mut [Face],
    engine: &mut Engine,
    round: Round<'_>,
    exchange: Option<u64>,
) -> Option<Result<Option<usize>>> {
    let (mut pending, mut is_in_turn) = (false, true);
    for (index, face) in faces.iter_mut().enumerate() {
        // A sum takes its faces in order, whatever the order in which they arrive.
        let may_unpack = is_in_turn || round.sum.is_none();
        is_in_turn &= !face.into.pending;
        match face.poll(engine, round) {
            Ok(true) if !may_unpack => {}
            Ok(false) if face.out.pending || face.into.pending => {
                pending = true;
                engine.note_wait(Awaited::Neighbour(face.control.channel, exchange));
            }
            Ok(false) => {}
            found => return Some(found.map(|_| Some(index))),
        }
    }
    (!pending).then_some(Ok(None))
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
