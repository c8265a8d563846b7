//! The model: what was sent, what became of it, and what MPI's rules allow.

use taglane::{Error, Mode, Result, Status};

use crate::{assert_pattern, pattern};

/// Every message starts with its number, in this many bytes.
pub const MIN_LEN: usize = 4;

/// A receive, and its number in the order of posting.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    number: usize,
    rank: u32,
    from: Option<u32>,
    tag: Option<i32>,
}

impl Wanted {
    fn accepts(&self, message: &Message) -> bool {
        self.rank == message.to
            && self.from.is_none_or(|from| from == message.from)
            && self.tag.is_none_or(|tag| tag == message.tag)
    }
}

#[derive(Debug)]
pub struct Message {
    from: u32,
    to: u32,
    tag: i32,
    len: usize,
    mode: Mode,
    /// How its send ended, if it has.
    sent: Option<Result<Status>>,
    taken_by: Option<Wanted>,
    is_cancelling: bool,
}

impl Message {
    fn is_withdrawn(&self) -> bool {
        matches!(self.sent, Some(Ok(status)) if status.is_cancelled())
    }
}

#[derive(Default)]
pub struct Ledger {
    messages: Vec<Message>,
    posted: usize,
    dead: Vec<u32>,
    /// The receives that failed because a rank died. Each may have used up one of its messages.
    failed: Vec<Wanted>,
}

impl Ledger {
    /// Records a send, and gives its number and payload.
    pub fn send(
        &mut self,
        from: u32,
        to: u32,
        tag: i32,
        len: usize,
        mode: Mode,
    ) -> (usize, Vec<u8>) {
        let id = self.messages.len();
        self.messages.push(Message {
            from,
            to,
            tag,
            len,
            mode,
            sent: None,
            taken_by: None,
            is_cancelling: false,
        });
        let number = (id as u32).to_le_bytes();
        (
            id,
            [&number, &pattern(id as u64, len - MIN_LEN)[..]].concat(),
        )
    }

    pub fn post(&mut self, rank: u32, from: Option<u32>, tag: Option<i32>) -> Wanted {
        self.posted += 1;
        let number = self.posted;
        Wanted {
            number,
            rank,
            from,
            tag,
        }
    }

    pub fn message(&self, id: usize) -> &Message {
        &self.messages[id]
    }

    pub fn dead(&self) -> &[u32] {
        &self.dead
    }

    pub fn died(&mut self, rank: u32) {
        self.dead.push(rank);
    }

    /// The only failure that may happen is the death of a rank that has died.
    pub fn excuse(&self, error: &Error) {
        let named = matches!(error, Error::PeerGone { rank, .. } if self.dead.contains(rank));
        assert!(named, "{error}, but the dead are {:?}", self.dead);
    }

    pub fn sent(&mut self, id: usize, outcome: Result<Status>) {
        if let Err(error) = &outcome {
            self.excuse(error);
            assert!(self.dead.contains(&self.messages[id].to), "{error}");
        }
        let message = &mut self.messages[id];
        message.sent = Some(outcome);
        assert!(
            !message.is_withdrawn() || message.taken_by.is_none(),
            "{message:?}"
        );
    }

    pub fn received(&mut self, wanted: Wanted, outcome: Result<Status>, buffer: &[u8]) {
        let status = match outcome {
            Ok(status) if status.is_cancelled() => {
                return assert!(buffer[..MIN_LEN].iter().all(|&byte| byte == 0));
            }
            Ok(status) | Err(Error::Truncated { status, .. }) => status,
            Err(error) => {
                assert!(wanted.from.is_none_or(|from| self.dead.contains(&from)));
                self.failed.push(wanted);
                return self.excuse(&error);
            }
        };
        assert_eq!(outcome.is_err(), status.len() > buffer.len());
        let held = &buffer[..status.len().min(buffer.len())];
        let (number, body) = held.split_first_chunk().unwrap();
        let id = u32::from_le_bytes(*number);
        assert_pattern(body, id.into());
        let message = &mut self.messages[id as usize];
        let seen = (status.source(), status.tag(), status.len());
        assert_eq!(seen, (message.from, message.tag, message.len));
        let free = message.taken_by.is_none() && !message.is_withdrawn();
        assert!(
            free && wanted.accepts(message),
            "{wanted:?} got {message:?}"
        );
        message.taken_by = Some(wanted);
    }

    /// A message that must still be delivered. A dead rank's must be if its send had completed,
    /// unless that only meant that it was copied.
    pub fn owed(&self) -> Option<&Message> {
        self.messages.iter().find(|message| {
            let complete = matches!(message.sent, Some(Ok(_))) && message.mode != Mode::Buffered;
            let excused = self.dead.contains(&message.from) && !complete;
            let settled = message.taken_by.is_some() || message.is_withdrawn();
            !(settled || excused || self.dead.contains(&message.to))
        })
    }

    pub fn cancelled(&mut self, id: usize) {
        self.messages[id].is_cancelling = true;
    }

    pub fn is_cancelling(&self, id: usize) -> bool {
        self.messages[id].is_cancelling
    }

    /// A message from a rank to another that has not been received, nor asked back.
    pub fn owed_by(&self, rank: u32) -> Option<&Message> {
        let is_owed = |m: &&Message| m.taken_by.is_none() && !m.is_cancelling;
        (self.messages.iter().filter(is_owed)).find(|m| m.from == rank && m.to != rank)
    }

    /// No receive took a message while an earlier one from that rank would have done.
    pub fn check_order(&self) {
        for (index, later) in self.messages.iter().enumerate() {
            let Some(receive) = later.taken_by else {
                continue;
            };
            let rivals = self.messages[..index].iter();
            for earlier in rivals.filter(|m| m.from == later.from && receive.accepts(m)) {
                let lost = |failed: &Wanted| failed.accepts(earlier);
                let in_order = match earlier.taken_by {
                    Some(other) => other.number < receive.number,
                    None => {
                        earlier.is_withdrawn()
                            || self.dead.contains(&earlier.to)
                            || self.dead.contains(&earlier.from)
                                && (earlier.sent.is_none() || self.failed.iter().any(lost))
                    }
                };
                assert!(in_order, "{later:?} overtook {earlier:?}");
            }
        }
    }
}
