//! The state of an engine's collective calls. The files beside this one have what is done with it.

use std::collections::{HashMap, VecDeque};

use slab::Slab;
use taglane_request::Id;
use taglane_tag::Context;
use taglane_transports::Peer;

use super::call::Signature;
use super::operation::Collective;
use super::run::Run;
use super::site::{Site, Sites};
use super::transfers::Blocker;
use crate::engine::matching::Members;
use crate::engine::peers::Faults;
use crate::engine::proto::Parts;
use crate::engine::rma::{Rma, RmaState};
use crate::error::{Error, Result};

/// How a front makes a collective call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// It starts now, and the front stays in the library until it has completed.
    Blocking,
    /// It starts now.
    Nonblocking,
    /// It is started like any persistent request.
    Persistent,
}

/// A call that has a request.
#[derive(Debug)]
pub(super) struct Plan {
    pub call: Collective,
    pub context: Context,
    pub signature: Signature,
    pub form: Form,
    pub request: Id,
}

/// This rank's part in the collective calls of one communicator.
#[derive(Debug)]
pub(super) struct Group {
    pub site: Site,
    /// The plans of the calls that have started, oldest first.
    pub queue: VecDeque<usize>,
    /// The run of the first of those, once it has begun, and what that waits for.
    pub run: Option<Box<Run>>,
    pub wait: Option<CollectiveWait>,
    /// How many calls have completed, which is the number of the next, and the last one's signature.
    pub finished: u64,
    pub last: Signature,
    pub health: Health,
    /// The front is in one of the library's own calls, which has waits between its schedules.
    pub in_call: bool,
    /// The front has freed the communicator, whose context closes after the last call.
    pub is_freed: bool,
    /// Which of this rank's windows the communicator belongs to, counting from one.
    pub window: Option<u32>,
}

impl Group {
    /// The number that a call would get if it started now.
    pub fn next_number(&self) -> u64 {
        self.finished + self.queue.len() as u64
    }
}

/// What is known to stand in the way of a communicator's calls.
#[derive(Debug, Default)]
pub(super) struct Health {
    /// The number of the first call that cannot complete, and why.
    pub failure: Option<(u64, Error)>,
    /// The number that the other members were told.
    pub announced: Option<u64>,
    /// A member that is gone, by choice one that did not leave in good order.
    pub departed: Option<Error>,
    /// A member that has died, as this rank or another has seen, once the neighbours have been told.
    pub death: Option<Error>,
    /// How many peers were gone when `departed` was looked for.
    pub gone_checked: usize,
    /// The last member to say that it had finished a call: its rank, the number and the signature.
    pub passed: Option<(Peer, u64, Signature)>,
}

impl Health {
    pub fn failure_of(&self, number: u64) -> Option<&Error> {
        let failure = self.failure.as_ref().filter(|(first, _)| *first <= number);
        failure.map(|(_, error)| error)
    }

    /// Whether nothing is known against any call, when `gone` peers are gone.
    #[inline(always)]
    pub fn is_sound(&self, gone: usize) -> bool {
        self.gone_checked == gone && self.failure.is_none() && self.departed.is_none()
    }
}

/// Why a peer takes no more part in a communicator's calls, although none has failed.
#[derive(Debug)]
pub(super) struct Absence {
    pub error: Error,
    /// It has closed the context's window, so no notification will come from it either.
    pub closed_window: bool,
}

/// A peer has waited for this rank for some time, in the call with this number.
#[derive(Clone, Copy, Debug)]
pub(super) struct Query {
    pub epoch: u16,
    pub number: u64,
    pub signature: Signature,
}

/// What peers have said about contexts, which need not be open here yet.
#[derive(Debug, Default)]
pub(super) struct Notices {
    pub absent: HashMap<(Context, Peer), Absence>,
    /// Failures in a context that this rank had not opened with that peer.
    pub early: HashMap<(Context, Peer), (u64, Error)>,
    /// Those that have had no answer.
    pub queries: HashMap<(Context, Peer), Query>,
}

/// One wait inside a collective call.
#[derive(Debug)]
pub struct CollectiveWait {
    pub(super) context: Context,
    pub(super) rank: u32,
    /// The rank that it waits for. A halo plan names none, and watches its neighbours by itself.
    pub(super) awaited: Option<Blocker>,
    /// That of the call whose schedule it is in, if it is in one.
    pub(super) signature: Signature,
    /// The ranks whose deaths do not concern it.
    pub(super) ignored: Vec<Peer>,
    pub(super) version: Option<u32>,
    /// The ticks at which it began, and at which it learnt of a death.
    pub(super) began: Option<u32>,
    pub(super) death_seen: Option<u32>,
    pub(super) has_queried: bool,
    /// How many members it has connected to only to learn whether they live, unless it may not.
    pub(super) probed: Option<u32>,
}

impl CollectiveWait {
    /// A wait of `rank` of a context for a peer, outside any schedule.
    #[inline]
    pub fn new(context: Context, rank: u32, awaited: Option<Peer>, ignored: Vec<Peer>) -> Self {
        let is_owed = false;
        Self {
            context,
            rank,
            awaited: awaited.map(|peer| Blocker { peer, is_owed }),
            signature: Signature::NONE,
            ignored,
            version: None,
            began: None,
            death_seen: None,
            has_queried: false,
            probed: Some(0),
        }
    }
}

#[derive(Debug, Default)]
pub struct Collectives {
    /// By context.
    pub(super) groups: Vec<Option<Box<Group>>>,
    /// The contexts whose queues are not empty.
    pub(super) active: Vec<Context>,
    pub(super) plans: Slab<Plan>,
    /// The runs of ended calls, the most recent last.
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    pub(super) spare: Vec<Box<Run>>,
    /// The requests of failed calls, which complete once the others are told, and when they failed.
    pub(super) failing: Vec<(Id, Error, u32)>,
    pub(super) sites: Sites,
    pub(super) notices: Notices,
    pub(super) windows_opened: u32,
    pub(super) ticks: u32,
    /// It changes whenever a wait has reason to look again.
    pub(super) version: u32,
    /// It changes whenever a schedule moves on.
    pub(super) moves: u64,
}

impl Collectives {
    #[inline(always)]
    pub fn over<'a>(&'a mut self, parts: &'a mut Parts, rma: &'a mut RmaState) -> Coll<'a> {
        Coll {
            state: self,
            parts,
            rma,
        }
    }

    pub(super) fn find(&self, context: Context) -> Option<&Group> {
        self.groups.get(usize::from(context.get()))?.as_deref()
    }

    #[inline(always)]
    pub(super) fn find_mut(&mut self, context: Context) -> Option<&mut Group> {
        self.groups
            .get_mut(usize::from(context.get()))?
            .as_deref_mut()
    }

    /// A group that is known to exist.
    #[inline(always)]
    pub(super) fn group(&mut self, context: Context) -> &mut Group {
        group_in(&mut self.groups, context)
    }

    pub(super) fn alert_waits(&mut self) {
        self.version = self.version.wrapping_add(1);
    }

    /// The number of the window that a context belongs to.
    pub fn window(&self, context: Context) -> Option<u32> {
        self.find(context)?.window
    }

    /// Whether any call has started and not ended.
    pub fn is_running(&self) -> bool {
        !self.active.is_empty()
    }

    pub fn moves(&self) -> u64 {
        self.moves
    }

    fn running(&self) -> impl Iterator<Item = (Context, &Group)> {
        (self.active.iter()).filter_map(|&context| Some((context, self.find(context)?)))
    }

    /// For each call that waits: its context, its signature, and the member that it needs.
    pub fn waits(&self) -> impl Iterator<Item = (Context, Signature, Peer)> {
        self.running().filter_map(|(context, group)| {
            let wait = group.wait.as_ref()?;
            Some((context, wait.signature, wait.awaited?.peer))
        })
    }

    /// The contexts that their fronts have freed, and that are still open for their last calls.
    pub fn closing(&self) -> impl Iterator<Item = Context> {
        (self.running()).filter_map(|(context, group)| group.is_freed.then_some(context))
    }

    /// Where the buffers of the calls that have started begin.
    pub fn addresses(&self) -> impl Iterator<Item = usize> {
        let plans = self.running().flat_map(|(_, group)| &group.queue);
        let calls = plans.map(|&plan| &self.plans[plan].call);
        calls.flat_map(|call| [call.input.address(), call.output.address()])
    }
}

#[inline(always)]
pub(super) fn group_in(groups: &mut [Option<Box<Group>>], context: Context) -> &mut Group {
    (groups[usize::from(context.get())].as_deref_mut()).expect("the context has a group")
}

/// The protocol, over its own state and the parts below it.
pub struct Coll<'a> {
    pub(super) state: &'a mut Collectives,
    pub(super) parts: &'a mut Parts,
    pub(super) rma: &'a mut RmaState,
}

impl Coll<'_> {
    #[inline(always)]
    pub(super) fn faults(&self) -> &Faults {
        self.parts.peers.faults()
    }

    pub(super) fn members(&self, context: Context) -> &Members {
        self.parts.matcher.contexts().members(context)
    }

    pub(super) fn epoch(&self, context: Context, peer: Peer) -> u16 {
        self.parts.matcher.contexts().epoch(context, peer)
    }

    pub(super) fn rma(&mut self) -> Rma<'_> {
        self.rma.over(self.parts)
    }

    /// The group of an open context, which is made on first use.
    #[inline]
    pub(super) fn open_group(&mut self, context: Context) -> Result<&mut Group> {
        if self.state.find(context).is_none() {
            self.make_group(context)?;
        }
        Ok(self.state.group(context))
    }

    #[cold]
    fn make_group(&mut self, context: Context) -> Result<()> {
        let contexts = self.parts.matcher.contexts();
        let (members, rank) = (
            contexts.members(context),
            contexts.rank(context).ok_or(Error::Stale)?,
        );
        if members.get(rank) != Some(self.parts.peers.rank()) {
            let why = "a collective call needs a communicator that this rank is a member of";
            return Err(Error::Invalid(why.into()));
        }
        let (state, index) = (&mut *self.state, usize::from(context.get()));
        let early = &mut state.notices.early;
        let told = (!early.is_empty()).then(|| {
            members
                .iter()
                .filter_map(|peer| early.remove(&(context, peer)))
        });
        let failure = told.and_then(|told| told.min_by_key(|(first, _)| *first));
        state
            .groups
            .resize_with(state.groups.len().max(index + 1), || None);
        state.groups[index] = Some(Box::new(Group {
            site: Site::new(&mut state.sites, context, rank, members.size()),
            queue: VecDeque::new(),
            run: None,
            wait: None,
            finished: 0,
            last: Signature::NONE,
            health: Health {
                failure,
                ..Health::default()
            },
            in_call: false,
            is_freed: false,
            window: None,
        }));
        Ok(())
    }
}
