//! A job whose ranks are threads of one process.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::Bootstrap;

/// One rank of a job within this process. Send each to its own thread.
///
/// Once a member is dropped, by a panic too, the others get an error where they would have
/// waited for it.
///
/// ```
/// use taglane::bootstrap::{Bootstrap, Threads};
///
/// std::thread::scope(|scope| {
///     for mut member in Threads::group(2) {
///         scope.spawn(move || {
///             let mine = [member.rank() as u8];
///             assert_eq!(member.all_gather(&mine).unwrap(), [[0], [1]]);
///         });
///     }
/// });
/// ```
#[derive(Debug)]
pub struct Threads {
    rank: u32,
    size: u32,
    group: Arc<Group>,
}

#[derive(Debug, Default)]
struct Group {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    round: u64,
    /// The pieces given so far in this round, with their ranks.
    given: Vec<(u32, Vec<u8>)>,
    /// The outcome of the last round. The next cannot end before every member has read it.
    gathered: Vec<Vec<u8>>,
    /// The first member to be dropped.
    left: Option<u32>,
}

impl Threads {
    /// The members of a new job of `size` ranks, in rank order.
    pub fn group(size: u32) -> Vec<Self> {
        let group = Arc::<Group>::default();
        let member = |rank| Self {
            rank,
            size,
            group: Arc::clone(&group),
        };
        (0..size).map(member).collect()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        let state = self.group.state.lock();
        state.unwrap_or_else(PoisonError::into_inner)
    }
}

impl Bootstrap for Threads {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut state = self.lock();
        let round = state.round;
        if state.left.is_none() {
            state.given.push((self.rank, mine.to_vec()));
            if state.given.len() == self.size as usize {
                state.given.sort_unstable_by_key(|&(rank, _)| rank);
                state.gathered = state.given.drain(..).map(|(_, piece)| piece).collect();
                state.round += 1;
                self.group.changed.notify_all();
            }
        }
        let waiting = |state: &mut State| state.round == round && state.left.is_none();
        let state = self.group.changed.wait_while(state, waiting);
        let state = state.unwrap_or_else(PoisonError::into_inner);
        match state.left {
            Some(rank) if state.round == round => Err(io::Error::new(
                io::ErrorKind::ConnectionAborted,
                format!("rank {rank} left without joining the job"),
            )),
            _ => Ok(state.gathered.clone()),
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.lock().left.get_or_insert(self.rank);
        self.group.changed.notify_all();
    }
}
