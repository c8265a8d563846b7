//! A send or a receive, whose buffer may have gaps.

use std::ops::Deref;

use taglane::{Failure, Handle, Layout, Request, Result, View};

/// A buffer with gaps has a run of this many bytes at the start of each stride.
const RUN: usize = 97;
const STRIDE: usize = 100;
const GAP: u8 = 0xee;

/// The same bytes with gaps between them.
pub fn with_gaps(data: &[u8]) -> View<Vec<u8>> {
    let (mut field, mut runs) = (Vec::new(), Vec::new());
    for run in data.chunks(RUN) {
        field.resize(runs.len() * STRIDE, GAP);
        runs.push(field.len()..field.len() + run.len());
        field.extend_from_slice(run);
    }
    Layout::gathered(runs).unwrap().of(field)
}

pub enum Pending {
    Plain(Request<Vec<u8>>),
    Face(Request<View<Vec<u8>>>),
}

impl From<Request<Vec<u8>>> for Pending {
    fn from(request: Request<Vec<u8>>) -> Self {
        Self::Plain(request)
    }
}

impl From<Request<View<Vec<u8>>>> for Pending {
    fn from(request: Request<View<Vec<u8>>>) -> Self {
        Self::Face(request)
    }
}

impl Deref for Pending {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        match self {
            Self::Plain(request) => request,
            Self::Face(request) => request,
        }
    }
}

impl Pending {
    pub fn new<B>(started: Result<impl Into<Self>, Failure<B>>) -> Result<Self> {
        started.map(Into::into).map_err(|failure| failure.error)
    }

    /// Gives the bytes of one that has completed, and checks that its gaps are as they were.
    pub fn finish(self) -> Vec<u8> {
        fn buffer<B>(request: Request<B>) -> B {
            request.finish().map_or_else(|f| f.buffer, |ok| ok.0)
        }
        let (mut field, run, stride) = match self {
            Self::Plain(request) => (buffer(request), usize::MAX, usize::MAX),
            Self::Face(request) => (buffer(request).into_inner(), RUN, STRIDE),
        };
        let mut bytes = Vec::new();
        for stride in field.chunks(stride) {
            let (run, gap) = stride.split_at(run.min(stride.len()));
            assert!(gap.iter().all(|&byte| byte == GAP));
            bytes.extend_from_slice(run);
        }
        // A device that read the buffer late would now deliver these zeros.
        field.fill(0);
        bytes
    }
}
