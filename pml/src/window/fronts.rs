//! What the C library needs of shared windows besides their public calls: atomics whose type is known
//! only at run time, and groups of accesses.
#![allow(unsafe_code)]

use std::collections::BTreeSet;

use taglane_request::{Buffer, Id};

use super::atomics::UntypedAtomic;
use super::group::flush_into;
use super::shared::{SharedWindow, start};
use super::target::{Target, TargetOf};
use super::transfer::Prepared;
use crate::buffers::data::sealed::SendData;
use crate::buffers::foreign::Foreign;
use crate::engine::Engine;
use crate::engine::rma::{Form, order};
use crate::worker::Load;
use crate::{Layout, Result, SharedRequest};

/// What an access does.
#[derive(Clone, Copy, Debug)]
pub enum AccessKind {
    /// It writes its bytes at the target.
    Put,
    /// It fills them from the target.
    Get,
    /// They are its operands, and if it fetches also its results.
    Atomic(UntypedAtomic),
}

/// An access to a window of bytes.
#[derive(Debug)]
pub struct UntypedAccess {
    /// What it does.
    pub kind: AccessKind,
    /// The local bytes.
    pub data: Foreign,
    /// The member, and the offset in its bytes.
    pub target: Target,
    /// Where the bytes of a put or get lie from that offset on.
    pub layout: Option<Layout<u8>>,
}

/// The local and the remote request of a group, and the error of the access at which it stopped.
type Group = (
    SharedRequest<Vec<UntypedAccess>>,
    SharedRequest<()>,
    Result<()>,
);

#[doc(hidden)]
impl SharedWindow<u8> {
    /// How many members it has.
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// An error on the worker's own thread, which cannot wait.
    pub fn check_may_block(&self) -> Result<()> {
        self.share.may_block()
    }

    fn prepare_untyped<'a>(
        &self,
        engine: &mut Engine,
        (kind, buffer): (AccessKind, Buffer),
        place: &'a impl TargetOf<u8>,
    ) -> Result<Prepared<'a>> {
        let mut prepared = self.prepare::<Foreign>(engine, buffer, place)?;
        match kind {
            AccessKind::Put => {}
            AccessKind::Get => prepared.access.is_get = true,
            AccessKind::Atomic((number, atomic, fetches)) => {
                prepared.access.is_get = fetches;
                prepared.form = Form::Atomic(atomic.on(number, |bits| bits)?);
            }
        }
        Ok(prepared)
    }

    /// As `Window::fetch_and_op_untyped`. It waits even if it does not fetch.
    pub fn fetch_and_op_untyped(&self, op: UntypedAtomic, operand: u64, at: Target) -> Result<u64> {
        self.share.may_block()?;
        let (number, mut value) = (op.0, vec![0u8; op.0.size()]);
        number.write(operand, &mut value);
        let request = SharedRequest::start_bounded(&self.share, value, |engine, value| {
            // SAFETY: the request owns the value, and gives nobody access while it is active.
            let buffer = unsafe { Buffer::contiguous(value.as_mut_ptr(), value.len()) };
            let atomic = self.prepare_untyped(engine, (AccessKind::Atomic(op), buffer), &at)?;
            start(&atomic, engine)
        });
        Ok(number.read(&request.finish()?.0))
    }

    /// Starts an access, and attaches it to a group's local request.
    fn add(&self, engine: &mut Engine, access: &UntypedAccess, local: Id) -> Result<()> {
        // SAFETY: by the contract of `Foreign`. The local request keeps the layout alive.
        let what = (access.kind, unsafe { access.data.memory().buffer() }?);
        let view = (access.layout.as_ref()).map(|layout| layout.at(access.target));
        let prepared = match &view {
            Some(view) => self.prepare_untyped(engine, what, view),
            None => self.prepare_untyped(engine, what, &access.target),
        }?;
        let number = prepared.start(engine)?;
        engine.with_rma(|rma| rma.attach(prepared.channel, number, local));
        Ok(())
    }

    /// As an [`AccessGroup`](crate::AccessGroup) of the accesses before the first that is refused.
    pub fn start_group(&self, accesses: Vec<UntypedAccess>) -> Group {
        let (mut visible, mut added) = (None, Ok(()));
        let local = SharedRequest::start(&self.share, accesses, |engine, accesses| {
            let [local, remote] = engine.with_rma(|rma| rma.create_groups())?;
            let mut ranks = BTreeSet::new();
            added = accesses.iter().try_for_each(|access| {
                self.add(engine, access, local)?;
                ranks.insert(access.target.rank as usize);
                Ok(())
            });
            engine.with_rma(|rma| {
                let mut error = None;
                for channel in ranks.iter().map(|&rank| self.members[rank].channel) {
                    let number = rma.flush_channel(channel, None);
                    error = error.or(flush_into(rma, (channel, number), remote).err());
                }
                rma.seal_group(local, None);
                rma.seal_group(remote, error);
            });
            order::flush();
            let charged = ranks.first().copied().unwrap_or(self.share.rank as usize);
            visible = Some((remote, Load::of_access(self.members[charged].peer, 0)));
            Ok(Some(local))
        });
        let remote = SharedRequest::start_bounded(&self.share, (), |_, ()| Ok(visible));
        (local, remote, added)
    }
}
