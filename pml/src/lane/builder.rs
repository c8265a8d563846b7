//! Describing a lane and opening it.

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;
use taglane_tag::Tag;

use super::Lane;
use super::receiver::Receiver;
use super::sender::Sender;
use super::slots::{MAX_DEPTH, MAX_SLOT, Parameters};
use crate::remote::{bytes_of, peer_of};
use crate::{Communicator, Error, NULL_RANK, Result, SendTag, Storage};

/// The description of a [`Lane`], from [`Communicator::lane`].
#[derive(Debug)]
#[must_use = "a lane does nothing until it is opened"]
pub struct LaneBuilder<T> {
    communicator: Communicator,
    tag: Result<Tag>,
    /// Keeps a halo plan's lanes apart from the user's and from each other.
    number: u8,
    len: usize,
    depth: usize,
    sending: Half<T>,
    receiving: Half<T>,
}

#[derive(Debug)]
struct Half<T> {
    rank: u32,
    rail: Option<u8>,
    storage: Option<Storage<T>>,
}

impl<T> Half<T> {
    const ABSENT: Self = Self {
        rank: NULL_RANK,
        rail: None,
        storage: None,
    };
}

impl Communicator {
    /// Describes a lane whose slots hold `len` elements. Its tag names it to its other end, and
    /// never meets those of messages.
    pub fn lane<T: Pod>(&self, tag: impl SendTag, len: usize) -> LaneBuilder<T> {
        self.numbered_lane(tag.tag(), 0, len)
    }

    pub(crate) fn numbered_lane<T>(
        &self,
        tag: Result<Tag>,
        number: u8,
        len: usize,
    ) -> LaneBuilder<T> {
        LaneBuilder {
            communicator: self.clone(),
            tag,
            number,
            len,
            depth: 2,
            sending: Half::ABSENT,
            receiving: Half::ABSENT,
        }
    }
}

impl<T: Pod> LaneBuilder<T> {
    /// Sends to `rank`. With [`NULL_RANK`], the default, the lane does not send.
    pub fn to(mut self, rank: u32) -> Self {
        self.sending.rank = rank;
        self
    }

    /// Receives from `rank`. With [`NULL_RANK`], the default, the lane does not receive.
    pub fn from(mut self, rank: u32) -> Self {
        self.receiving.rank = rank;
        self
    }

    /// How many messages may be published and not released: from 1 to 4,096, and 2 by default.
    pub fn depth(mut self, depth: usize) -> Self {
        self.depth = depth;
        self
    }

    /// The NIC that sends. A number past the last NIC wraps round.
    pub fn send_rail(mut self, rail: u8) -> Self {
        self.sending.rail = Some(rail);
        self
    }

    /// The NIC that receives. A number past the last NIC wraps round.
    pub fn receive_rail(mut self, rail: u8) -> Self {
        self.receiving.rail = Some(rail);
        self
    }

    /// Sends from the caller's memory, which holds `depth` slots end to end.
    pub fn send_storage(mut self, storage: impl Into<Storage<T>>) -> Self {
        self.sending.storage = Some(storage.into());
        self
    }

    /// Receives into the caller's memory, which holds `depth` slots end to end.
    pub fn receive_storage(mut self, storage: impl Into<Storage<T>>) -> Self {
        self.receiving.storage = Some(storage.into());
        self
    }

    fn check(&self) -> Result<usize> {
        let (capacity, depth) = (bytes_of::<T>(self.len)?, self.depth);
        let invalid = |why| Err(Error::Invalid(why));
        if !(1..=MAX_DEPTH).contains(&depth) {
            return invalid(format!("a depth of {depth} is outside 1..={MAX_DEPTH}"));
        }
        if capacity > MAX_SLOT {
            return invalid(format!("a slot of {capacity} bytes is not under 16 GiB"));
        }
        for half in [&self.sending, &self.receiving] {
            if half.rank != NULL_RANK {
                peer_of(&self.communicator, half.rank)?;
            }
            match half.storage.as_ref().map(Storage::len) {
                Some(_) if half.rank == NULL_RANK => {
                    return invalid("a lane has storage for a direction with no rank".into());
                }
                Some(len) if len < self.len * depth => {
                    let slot = self.len;
                    return invalid(format!(
                        "{len} elements do not hold {depth} slots of {slot}"
                    ));
                }
                _ => {}
            }
        }
        Ok(capacity)
    }

    /// Opens the lane without waiting for its other ends, so ranks may open theirs in any order.
    /// Between two ranks, the nth sender with a tag meets the nth receiver with it. The first use
    /// of a direction waits for that, as does [`Lane::connect`].
    pub fn open(self) -> Result<Lane<T>> {
        static LANES: AtomicU64 = AtomicU64::new(0);
        let (capacity, tag) = (self.check()?, self.tag?);
        let identity = LANES.fetch_add(1, Ordering::Relaxed);
        let parameters = |rail| Parameters {
            capacity,
            depth: self.depth,
            rail,
            identity,
            stride: 0,
            word_stride: 0,
            stamp_line: 0,
        };
        let (communicator, number) = (&self.communicator, self.number);
        let (to, from) = (self.sending, self.receiving);
        let sender = (to.rank != NULL_RANK).then(|| {
            Sender::open(
                communicator,
                (to.rank, tag, number),
                parameters(to.rail),
                to.storage,
            )
        });
        let sender = sender.transpose()?;
        let receiver = (from.rank != NULL_RANK).then(|| {
            let name = (from.rank, tag, number);
            Receiver::open(communicator, name, parameters(from.rail), from.storage)
        });
        Ok(Lane {
            sender,
            receiver: receiver.transpose()?,
            piggybacks: false,
            communicator: self.communicator,
        })
    }
}
