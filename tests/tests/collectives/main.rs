//! Collective calls, on every transport and on mixed hosts.

mod endings;
mod forms;
mod hosts;
mod mistakes;
mod model;

#[track_caller]
fn assert_error<T>(outcome: taglane::Result<T>, words: &str) {
    let error = outcome.map(drop).unwrap_err().to_string();
    assert!(error.contains(words), "{error:?} lacks {words:?}");
}

/// A new communicator of the same ranks, whose hosts and boards have been set up.
fn warm_copy(of: &taglane::Communicator) -> taglane::Communicator {
    let copy = of.duplicate().unwrap();
    copy.allreduce(&mut [0u8], taglane::reduce::Sum).unwrap();
    copy
}
