//! What the stall report says of lanes, halo plans and windows.

use std::fmt::{self, Write};

use taglane_request::Id;
use taglane_transports::Peer;

use super::bond::{Name, Purpose};
use crate::engine::Engine;
use crate::engine::report::SHOWN;

/// The sides of a halo plan, in the order of its directions.
const SIDES: [&str; 8] = [
    "west",
    "east",
    "south",
    "north",
    "south-west",
    "north-east",
    "south-east",
    "north-west",
];

impl Engine {
    /// The lane, halo plan or window that a name belongs to.
    fn object(&self, name: Name) -> String {
        let (tag, place) = (name.tag(), self.place(name.context()));
        match name.purpose() {
            Purpose::Sending(0) | Purpose::Receiving(0) => format!("a lane with tag {tag}{place}"),
            Purpose::Window => self.context_name(name.context()),
            _ => format!("the halo plan with tag {tag}{place}"),
        }
    }

    /// What a peer has done, or has to do, to make an offer of this name.
    fn opening(&self, name: Name) -> String {
        let object = self.object(name);
        match name.purpose() {
            Purpose::Sending(0) => format!("the sending end of {object}"),
            Purpose::Receiving(0) => format!("the receiving end of {object}"),
            Purpose::Neighbour(side) => {
                let side = SIDES[usize::from(side) % SIDES.len()];
                format!("{object}, with this rank to its {side}")
            }
            _ => object,
        }
    }

    /// Notes a wait for the other end of a bond to open, with what its rank has opened instead.
    #[inline]
    pub(crate) fn note_unpaired(&mut self, id: Id) {
        self.note_wait_with(|engine| {
            let bond = &engine.memories.bonds[id];
            let (peer, link) = (bond.peer, &engine.links[bond.peer as usize]);
            let mut line = format!("rank {peer} to open {}", engine.opening(bond.wanted));
            for early in link.iter().flat_map(|link| &link.remote.early).take(3) {
                line += &format!("; rank {peer} has opened {}", engine.opening(early.name));
            }
            line
        });
    }

    /// Notes a wait of a lane's sender for room, or of its receiver for a message. `count` is the
    /// number of that message, and `depth` the lane's.
    #[inline]
    pub(crate) fn note_slot(&mut self, id: Id, count: u64, depth: usize) {
        self.note_wait_with(|engine| {
            let bond = &engine.memories.bonds[id];
            let (peer, oldest) = (bond.peer, count.saturating_sub(depth as u64));
            let object = engine.object(bond.wanted);
            match bond.wanted.purpose() {
                Purpose::Sending(0) => format!("message {count} of a lane from rank {peer}"),
                Purpose::Receiving(0) => {
                    format!("rank {peer} to release message {oldest} of {object}, which is full")
                }
                _ => format!("rank {peer} to take face {oldest} of {object}"),
            }
        });
    }

    /// Notes a wait for a halo plan's neighbour in an exchange, or with `None` in its building.
    #[inline]
    pub(crate) fn note_neighbour(&mut self, id: Id, exchange: Option<u64>) {
        self.note_wait_with(|engine| {
            let bond = &engine.memories.bonds[id];
            let (peer, plan) = (bond.peer, engine.object(bond.wanted));
            match exchange {
                Some(number) => format!("rank {peer} to take part in exchange {number} of {plan}"),
                None => format!("rank {peer} to finish building {plan}"),
            }
        });
    }

    /// How many accesses have ended. While it grows, the rank has not stalled.
    pub(in crate::engine) fn accesses_retired(&self) -> u64 {
        let links = (self.connected.iter()).filter_map(|&peer| self.links[peer as usize].as_ref());
        links.map(|link| link.remote.retired).sum()
    }

    /// Writes a line for the oldest unfinished access to each of the first few peers.
    pub(in crate::engine) fn write_accesses(&self, text: &mut String) -> fmt::Result {
        let oldest = |&peer: &Peer| {
            let accesses = &self.links[peer as usize].as_ref()?.remote.accesses;
            Some((peer, accesses.front()?, accesses.len()))
        };
        for (peer, entry, count) in self.backlogged.iter().filter_map(oldest).take(SHOWN) {
            let object = self.object(self.memories.bonds[entry.bond].wanted);
            let what = match (entry.access.is_get, entry.access.buffer.len()) {
                (true, len) => format!("a get of {len} bytes"),
                (false, 0) => "a flush or signal".into(),
                (false, len) => format!("a put of {len} bytes"),
            };
            write!(
                text,
                "  waiting for rank {peer} to take {what} for {object}"
            )?;
            match count - 1 {
                0 => writeln!(text)?,
                more => writeln!(text, ", and {more} more")?,
            }
        }
        Ok(())
    }
}
