//! Accesses to any members that complete together.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};

use bytemuck::Pod;
use taglane_request::Id;

use super::atomics::{Atomic, AtomicElement, UntypedAtomic};
use super::memory::Window;
use super::target::{ElementsOf, Target, TargetOf};
use super::transfer::Prepared;
use crate::buffers::foreign::Foreign;
use crate::engine::rma::{AccessNumber, Form, Rma, order};
use crate::{Communicator, Error, Failure, OwnedData, RecvData, Request, Result, SendData};

/// Accesses to any members of a [`Window`], which share one request for their local completion and
/// one for their remote completion. Each starts when it is added. `B` is the type of their buffers.
///
/// ```
/// # let worker = taglane::Worker::from_env()?;
/// # let world = worker.world();
/// use taglane::Target;
///
/// let window = world.allocate_window::<u32>(world.size() as usize)?;
/// let mut group = window.group()?;
/// for rank in 0..world.size() {
///     group.put(vec![7], Target::new(rank, world.rank() as usize))?;
/// }
/// let (local, remote) = group.into_requests();
/// let (buffers, _) = local.finish()?;
/// remote.wait()?;
/// # assert_eq!(buffers.len(), 1);
/// # Ok::<(), taglane::Error>(())
/// ```
///
/// If it is dropped, its accesses run on as detached requests do.
#[must_use = "its requests tell when the accesses have ended"]
pub struct AccessGroup<'w, T: Pod, B: 'static> {
    window: &'w Window<T>,
    /// The local and the remote request, until they are taken.
    requests: Option<[Id; 2]>,
    /// All are initialised. The wrapper keeps a move from claiming memory that the engine uses.
    buffers: Vec<MaybeUninit<B>>,
    targets: BTreeSet<u32>,
}

impl<T: Pod> Window<T> {
    /// Begins a group of accesses. Its remote completion costs one flush for each target, where
    /// each [`iput`](Self::iput) costs one of its own.
    pub fn group<B>(&self) -> Result<AccessGroup<'_, T, B>> {
        let requests = self
            .communicator
            .local()
            .with_rma(|rma| rma.create_groups())?;
        Ok(AccessGroup {
            window: self,
            requests: Some(requests),
            buffers: Vec::new(),
            targets: BTreeSet::new(),
        })
    }
}

impl<T: Pod, B> AccessGroup<'_, T, B> {
    /// Starts the access that `prepare` makes of a buffer, and keeps that buffer.
    fn add<'a>(
        &mut self,
        buffer: B,
        prepare: impl FnOnce(&Window<T>, &mut B) -> Result<Prepared<'a>>,
    ) -> Result<(), Failure<B>> {
        let (window, mut slot) = (self.window, MaybeUninit::new(buffer));
        let [request, _] = self.requests.expect("they are taken only with the group");
        // SAFETY: it was just initialised.
        let started = prepare(window, unsafe { slot.assume_init_mut() }).and_then(|prepared| {
            self.targets.insert(prepared.target.rank);
            let is_put = !prepared.access.is_get && !matches!(prepared.form, Form::Atomic(_));
            if is_put && prepared.is_bounced() && window.has_free_slot() {
                return window.put_copy(prepared);
            }
            let mut engine = window.communicator.local().engine();
            let number = prepared.start(&mut engine)?;
            engine.with_rma(|rma| rma.attach(prepared.channel, number, request));
            Ok(())
        });
        match started {
            Ok(()) => self.buffers.push(slot),
            // SAFETY: it is initialised, and no access has it.
            Err(error) => return Err(Failure::new(error, unsafe { slot.assume_init() })),
        }
        Ok(())
    }

    /// Adds a [put](Window::put). After an error the group is as it was.
    pub fn put(&mut self, data: B, to: impl TargetOf<T>) -> Result<(), Failure<B>>
    where
        B: SendData + OwnedData + ElementsOf<T>,
    {
        self.add(data, |window, data| {
            // SAFETY: the group and then its request own the data, and give nobody access.
            window.prepare(unsafe { data.memory().buffer() }?, data, &to)
        })
    }

    /// Adds a [get](Window::get).
    pub fn get(&mut self, buffer: B, from: impl TargetOf<T>) -> Result<(), Failure<B>>
    where
        B: RecvData + OwnedData + ElementsOf<T>,
    {
        self.add(buffer, |window, buffer| {
            // SAFETY: as in `put`.
            let get = window.prepare(unsafe { buffer.memory_mut().buffer() }?, buffer, &from)?;
            Ok(get.into_get())
        })
    }

    /// Ends the group. The first request gives the buffers back, in order, once all may be reused
    /// and those of gets are full. The second completes once every access has taken effect at its
    /// target. It has the first error of any access.
    pub fn into_requests(mut self) -> (Request<Vec<B>>, Request<()>) {
        self.seal().expect("they are taken only with the group")
    }

    fn seal(&mut self) -> Option<(Request<Vec<B>>, Request<()>)> {
        let ([local, remote], window) = (self.requests.take()?, self.window);
        let mut error = None;
        for member in (self.targets.iter()).map(|&rank| &window.members[rank as usize]) {
            let flushed = window.communicator.local().with_rma(|rma| {
                let number = member.begin_flush(rma, None);
                flush_into(rma, (member.end.channel, number), remote)
            });
            error = error.or(flushed.err());
        }
        order::flush();
        // SAFETY: every slot is initialised.
        unsafe {
            requests_of(
                &window.communicator,
                [local, remote],
                std::mem::take(&mut self.buffers),
                error,
            )
        }
    }
}

/// Has a group's remote request wait for a flush that was just begun on a channel.
pub(super) fn flush_into(
    rma: &mut Rma<'_>,
    (channel, number): (Id, Result<Option<AccessNumber>>),
    remote: Id,
) -> Result<()> {
    let number = number?;
    rma.attach(channel, number, remote);
    number.map_or_else(|| rma.check_flow(channel), |_| Ok(()))
}

/// Seals the two requests of a group, and gives them its buffers.
///
/// # Safety
/// Every slot must be initialised.
unsafe fn requests_of<B>(
    communicator: &Communicator,
    [local, remote]: [Id; 2],
    slots: Vec<MaybeUninit<B>>,
    error: Option<Error>,
) -> Option<(Request<Vec<B>>, Request<()>)> {
    communicator.local().with_rma(|rma| {
        rma.seal_group(local, None);
        rma.seal_group(remote, error);
    });
    let mut slots = ManuallyDrop::new(slots);
    // SAFETY: the two types have one layout, and the caller vouches for the slots.
    let buffers =
        unsafe { Vec::from_raw_parts(slots.as_mut_ptr().cast(), slots.len(), slots.capacity()) };
    let local = Request::new(communicator, buffers, |_| Ok(Some(local)));
    let remote = Request::new(communicator, (), |_| Ok(Some(remote)));
    local.ok().zip(remote.ok())
}

fn detach<B>(requests: Option<(Request<Vec<B>>, Request<()>)>) {
    if let Some((local, remote)) = requests {
        local.detach();
        remote.detach();
    }
}

impl<T: AtomicElement, B> AccessGroup<'_, T, B> {
    /// Adds an [accumulate](Window::accumulate).
    pub fn accumulate(&mut self, op: Atomic<T>, operands: B, at: Target) -> Result<(), Failure<B>>
    where
        B: SendData + OwnedData + ElementsOf<T>,
    {
        self.add(operands, |window, operands| {
            // SAFETY: as in `put`.
            let buffer = unsafe { operands.memory().buffer() }?;
            window.prepare_atomic(op.update()?, (buffer, operands), &at)
        })
    }

    /// Adds a [get-accumulate](Window::get_accumulate).
    pub fn get_accumulate(&mut self, op: Atomic<T>, values: B, at: Target) -> Result<(), Failure<B>>
    where
        B: RecvData + OwnedData + ElementsOf<T>,
    {
        self.add(values, |window, values| {
            // SAFETY: as in `put`.
            let buffer = unsafe { values.memory_mut().buffer() }?;
            Ok((window.prepare_atomic(op.update()?, (buffer, values), &at)?).into_get())
        })
    }
}

impl AccessGroup<'_, u8, Foreign> {
    /// Adds either of those, for the C library.
    #[doc(hidden)]
    pub fn accumulate_untyped(
        &mut self,
        op: UntypedAtomic,
        values: Foreign,
        at: Target,
    ) -> Result<()> {
        Ok(self.add(values, |window, values| {
            window.prepare_untyped(op, values, &at)
        })?)
    }
}

impl<T: Pod, B> Drop for AccessGroup<'_, T, B> {
    fn drop(&mut self) {
        let local = self.window.communicator.local();
        if !local.is_in_engine() {
            return detach(self.seal());
        }
        if let Some(requests) = self.requests.take() {
            let (communicator, slots) = (
                self.window.communicator.clone(),
                std::mem::take(&mut self.buffers),
            );
            local.defer(move |_| {
                // SAFETY: every slot is initialised.
                detach(unsafe { requests_of(&communicator, requests, slots, None) })
            });
        }
    }
}

impl<T: Pod, B> fmt::Debug for AccessGroup<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AccessGroup")
            .field("accesses", &self.buffers.len())
            .field("targets", &self.targets)
            .finish()
    }
}
