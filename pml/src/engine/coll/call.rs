//! The names of collective calls, and what the members of one must agree on.

use std::fmt;

use taglane_tag::Tag;
use taglane_transports::Peer;

use super::reduction::Reduction;
use crate::error::Error;

/// The lowest tags are the library's own. Collective calls use the very lowest.
pub const LIBRARY_TAGS: i32 = 1024;

/// The highest of them is that of active messages.
pub const ACTIVE_TAG: i32 = Tag::MIN_RUNTIME.get() + LIBRARY_TAGS - 1;

pub fn is_library_tag(tag: i32) -> bool {
    tag < Tag::MIN_RUNTIME.get() + LIBRARY_TAGS
}

macro_rules! calls {
    ($($call:ident $name:literal,)+) => {
        /// A collective call, as the user knows it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Call {
            $($call,)+
        }

        const CALLS: &[(Call, &str)] = &[$((Call::$call, $name),)+];
    };
}

// Those from `Broadcast` on move the user's data. The library makes the others out of those.
calls! {
    Barrier "a barrier",
    Duplicate "a duplicate",
    Split "a split",
    OpenWindow "a window's opening",
    Fence "a fence",
    CloseWindow "a window's close",
    Mesh "a mesh's making",
    Broadcast "a broadcast",
    Reduce "a reduce",
    Allreduce "an allreduce",
    Scan "a scan",
    ExclusiveScan "an exclusive scan",
    Gather "a gather",
    Gatherv "a gatherv",
    Scatter "a scatter",
    Scatterv "a scatterv",
    Allgather "an allgather",
    Allgatherv "an allgatherv",
    Alltoall "an alltoall",
    Alltoallv "an alltoallv",
}

impl Call {
    /// The user's word for a call, given its number or the first word of one of its messages.
    pub fn name(word: u64) -> &'static str {
        let known = CALLS.get(usize::from(word as u8));
        known.map_or("a collective call", |&(_, name)| name)
    }

    pub(super) fn moves_data(self) -> bool {
        self as u8 >= Self::Broadcast as u8
    }

    fn has_root(self) -> bool {
        use Call::{Broadcast, Gather, Gatherv, Reduce, Scatter, Scatterv};
        matches!(
            self,
            Broadcast | Reduce | Gather | Gatherv | Scatter | Scatterv
        )
    }

    /// Whether no member can finish it before every member has begun it.
    pub(super) fn synchronises(self) -> bool {
        !self.has_root()
            && !matches!(
                self,
                Self::Scan | Self::ExclusiveScan | Self::Alltoallv | Self::Mesh
            )
    }
}

/// How far apart the ranks are that meet in each round of a call among `size` ranks.
pub(super) fn distances(size: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(1), |distance| Some(2 * distance)).take_while(move |&d| d < size)
}

/// What every member must give a call alike. It travels with all of the call's data.
///
/// ```text
/// first word    63      32 31    8 7    0      second word: a length in bytes, or a digest of the
///               |reduction| root  | call |     counts, or zero where not all members know them
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Signature(pub [u64; 2]);

impl Signature {
    /// That of a call that is not known.
    pub const NONE: Self = Self([u64::MAX; 2]);

    #[inline(always)]
    pub fn new(call: Call, root: u32, reduction: Option<&Reduction>, len: u64) -> Self {
        let reduction = reduction.map_or(0, Reduction::code);
        Self([
            call as u64 | u64::from(root) << 8 | u64::from(reduction) << 32,
            len,
        ])
    }

    fn call(self) -> Option<Call> {
        CALLS
            .get(usize::from(self.0[0] as u8))
            .map(|&(call, _)| call)
    }

    pub fn name(self) -> &'static str {
        Call::name(self.0[0])
    }

    pub fn synchronises(self) -> bool {
        self.call().is_none_or(Call::synchronises)
    }

    fn root(self) -> u32 {
        self.0[0] as u32 >> 8
    }

    fn reduction(self) -> u32 {
        (self.0[0] >> 32) as u32
    }

    /// The arguments of a user's call, in brackets after a space.
    pub fn arguments(self) -> String {
        let Some(call) = self.call().filter(|call| call.moves_data()) else {
            return String::new();
        };
        use Call::{Allgatherv, Alltoallv, Gatherv, Scatterv};
        let has_length = !matches!(call, Gatherv | Scatterv | Allgatherv | Alltoallv);
        let arguments = [
            call.has_root().then(|| format!("root {}", self.root())),
            has_length.then(|| format!("{} bytes", self.0[1])),
            (self.reduction() != 0).then(|| Reduction::describe(self.reduction())),
        ];
        match Vec::from_iter(arguments.into_iter().flatten()).join(", ") {
            nothing if nothing.is_empty() => nothing,
            arguments => format!(" ({arguments})"),
        }
    }

    /// The error for rank `own`, which is in this call, when `rank` is in another.
    #[cold]
    pub fn disagreement(self, own: Peer, rank: Peer, theirs: Self) -> Error {
        let rule = match self.call() {
            call if call != theirs.call() => "make their collective calls in the same order",
            _ if self.root() != theirs.root() => "give the same root",
            _ if self.reduction() != theirs.reduction() => "give the same operation and type",
            Some(Call::Allgatherv) => "give the same counts",
            _ => "give the same length",
        };
        let what = format!(
            "rank {rank} is in {theirs} and rank {own} in {self}, but all members must {rule}"
        );
        Error::Mismatch { rank, what }
    }

    /// The same when `rank` has gone past this call without doing what `own` waits for.
    #[cold]
    pub fn passed_by(self, own: Peer, rank: Peer, theirs: Self) -> Error {
        if theirs != self && theirs != Self::NONE {
            return self.disagreement(own, rank, theirs);
        }
        let what = format!(
            "rank {own} waits in {self} for rank {rank}, which has finished that call with another \
             operation, root or count"
        );
        Error::Mismatch { rank, what }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name(), self.arguments())
    }
}
