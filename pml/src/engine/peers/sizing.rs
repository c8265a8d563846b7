//! Which ring a mapped link writes to: its quiet home, or one sized for its traffic.
//!
//! The sender alone decides, within one budget for the rank, and the receiver follows its `Switch`
//! packets. So no change needs an answer, and none waits for a receiver that is computing.
#![allow(unsafe_code)]

use taglane_request::Bytes;
use taglane_sys::clock;
use taglane_transports::Peer;

use super::channel::wire::{Violation, take_words};
use super::channel::{Geometry, Reach, Ring};
use super::laps::Laps;
use super::table::Peers;

/// The data of all the rings that a rank writes to. A larger budget would give more of its busy
/// peers the fastest ring, and costs a node this much for each rank.
const BUDGET: usize = 4 << 20;

/// A ring of twice a large private cache is the fastest: its sender writes lines that the reader
/// has already let go of, which is twice as fast as taking them back.
const FASTEST: usize = 2 << 20;

/// The smallest ring with all the slots that a stream of short messages can use.
const ALL_SLOTS: usize = 128 << 10;

/// While the budget is held by rings that cannot shrink, an eighth more is given out in rings of at
/// most this size. Larger ones would be faster, for fewer pairs.
const LEAST_SHARE: usize = 64 << 10;

/// Short packets that must leave at once may take a rank's rings up to this. Past it they wait for
/// a later call. Only a sender that starts that much without waiting comes near it.
const OVERFLOW: usize = 64 << 20;

/// A ring that has carried nothing for this many ticks is given back, and so is an overflow of that
/// age. Making either again costs about a thousandth of that time.
const IDLE_TICKS: u8 = 10;

// Making room.
impl Peers {
    /// Whether a packet of `len` bytes can be written now, after reading credits, putting the open
    /// batch or moving to a larger ring. `to_come` is what its message has yet to write in all.
    #[inline]
    pub fn make_room(&mut self, peer: Peer, len: usize, to_come: usize, reach: Reach) -> bool {
        self.link(peer).writer().has_room(len, Reach::Window)
            || self.find_room(peer, len, to_come, reach)
    }

    #[inline(never)]
    fn find_room(&mut self, peer: Peer, len: usize, to_come: usize, reach: Reach) -> bool {
        let has_room = |peers: &mut Self, reach| peers.link(peer).writer().has_room(len, reach);
        let lacks_slots = self.link(peer).writer().room(Reach::Window).0 == 0;
        if self.count_lap(peer) || !has_room(self, Reach::Window) {
            self.promote(peer, to_come, if lacks_slots { ALL_SLOTS } else { FASTEST });
        }
        has_room(self, reach)
            || self.put_batch(peer) && has_room(self, reach)
            || reach == Reach::Reserve && self.overflow(peer, len) && has_room(self, reach)
    }

    /// Whether a whole eager message can be written within the window now, in one packet or in
    /// pieces, after reading credits or moving to a larger ring.
    pub fn make_room_for_message(&mut self, peer: Peer, len: usize) -> bool {
        if len > self.link(peer).writer().geometry().max_payload() {
            self.promote(peer, len, 0);
        }
        if len <= self.link(peer).whole_limit() {
            return self.make_room(peer, len, len, Reach::Window);
        }
        let fits = |peers: &mut Self| {
            let link = peers.link(peer);
            let (piece, (slots, bytes)) = (link.piece_size(len), link.writer().room(Reach::Window));
            // Each packet is padded, and one may have to skip the end of the ring.
            let packets = 1 + len.div_ceil(piece);
            slots >= packets && bytes >= len + 128 * packets + piece.min(len)
        };
        fits(self) || {
            if self.count_lap(peer) || !fits(self) {
                self.promote(peer, len, FASTEST);
            }
            fits(self)
        }
    }

    /// Reads the credits of a link whose window has run out. Says whether that happens often.
    fn count_lap(&mut self, peer: Peer) -> bool {
        self.read_credits(peer);
        let (data, position) = (self.data_of(peer), self.link(peer).writer().position());
        (self.link(peer).rings()).is_some_and(|rings| rings.laps.count(data, position, clock::now))
    }

    /// Takes in the credits that a peer has given.
    pub fn read_credits(&mut self, peer: Peer) {
        if let Err(Violation(why)) = self.link(peer).read_credits() {
            self.reject(peer, why);
        }
    }
}

// Choosing a link's ring.
impl Peers {
    fn data_of(&mut self, peer: Peer) -> usize {
        self.link(peer).writer().geometry().data_bytes()
    }

    /// Moves a link to a ring that suits messages of `len` bytes, or that is four times as large
    /// up to `ceiling`, as far as the budget allows. Larger rings of other links make way.
    fn promote(&mut self, peer: Peer, len: usize, ceiling: usize) {
        let (now, link) = (self.data_of(peer), self.link(peer));
        let suited = len.saturating_add(16).min(FASTEST / 4).next_power_of_two() * 4;
        let mut wanted = suited.max((4 * now).min(ceiling)).max(Geometry::LEAST_DATA);
        if wanted <= now
            || !link.writer().is_open()
            || link.rings().is_none_or(|rings| rings.refused)
        {
            return;
        }
        let mut is_tight = false;
        while wanted > now && wanted >= Geometry::LEAST_DATA {
            let (used, largest) = self.survey(peer);
            let larger = largest.filter(|&(data, _)| data > wanted);
            // Rings whose readers are away cannot make way, and must not keep this pair at home.
            let allowed = BUDGET
                + if larger.is_none() && wanted <= LEAST_SHARE {
                    BUDGET / 8
                } else {
                    0
                };
            is_tight |= used + wanted > BUDGET;
            if used + wanted <= allowed {
                is_tight |= !self.switch(peer, Some(Geometry::new(wanted)), true);
                break;
            }
            if !larger
                .is_some_and(|(data, other)| self.shrink(other, Some(Geometry::new(data / 2))))
            {
                wanted /= 2;
            }
        }
        if let Some(rings) = self.link(peer).rings() {
            rings.refused = is_tight;
        }
    }

    /// What the other links have been granted in all, and the largest grant that could shrink now.
    fn survey(&mut self, except: Peer) -> (usize, Option<(usize, Peer)>) {
        let (mut used, mut largest) = (0, None);
        for index in 0..self.promoted.len() {
            let other = self.promoted[index];
            let rings = self.link(other).rings().filter(|_| other != except);
            let grant = (rings.map_or(0, |rings| rings.granted), other);
            used += grant.0;
            if other != except && Some(grant) > largest && self.can_shrink(other) {
                largest = Some(grant);
            }
        }
        (used, largest)
    }

    /// That needs a reader that has come to the present ring, so that a receiver that is away is not
    /// left with a chain of them.
    fn can_shrink(&mut self, peer: Peer) -> bool {
        self.read_credits(peer);
        let link = self.link(peer);
        link.writer().has_reader() && !link.has_backlog() && !link.has_said_goodbye()
    }

    /// Moves a link to a smaller ring, or with `None` home, if that can be done.
    fn shrink(&mut self, peer: Peer, to: Option<Geometry>) -> bool {
        self.can_shrink(peer) && self.switch(peer, to, true)
    }

    /// Moves a link whose reserve is used up to a ring with more of what it lacks.
    fn overflow(&mut self, peer: Peer, len: usize) -> bool {
        if self.link(peer).rings().is_none() {
            return false;
        }
        let writer = self.link(peer).writer();
        let (now, lacks_slots) = (writer.geometry(), writer.room(Reach::Reserve).0 == 0);
        let [more_slots, more_data] = if lacks_slots { [4, 1] } else { [1, 2] };
        let slots = (more_slots * now.slots()).clamp(64, Geometry::MOST_SLOTS);
        let data = (more_data * now.data_bytes()).max(4 * (len + 16).next_power_of_two());
        let data = data.clamp(Geometry::LEAST_DATA, Geometry::MOST_DATA);
        let mut used = 0;
        for index in 0..self.promoted.len() {
            let link = self.link(self.promoted[index]);
            let is_behind = !link.writer().has_reader();
            used += link.writer().geometry().inbox_bytes();
            used += link
                .rings()
                .filter(|_| is_behind)
                .map_or(0, |rings| rings.behind);
        }
        let to = Geometry::exact(slots, data).filter(|to| used + to.inbox_bytes() <= OVERFLOW);
        to.is_some() && self.switch(peer, to, false)
    }

    /// Moves a link's writer to a new ring, or with `None` home. A ring that `opens` counts in the
    /// budget, and any other is an overflow. False if that cannot be done.
    fn switch(&mut self, peer: Peer, to: Option<Geometry>, opens: bool) -> bool {
        if !self.link(peer).writer().is_open() {
            return false;
        }
        let made = to.map(|to| self.device(peer).transport().share(peer, to.inbox_bytes()));
        let Ok(made) = made.transpose() else {
            return false;
        };
        let ring = (to.zip(made.as_ref()))
            .map(|(to, (name, memory))| (*name, Ring::new(to, memory.base().as_ptr())));
        let link = self.links.of(peer);
        let (left, had_reader) = (link.writer().geometry(), link.writer().has_reader());
        // SAFETY: the writer is open, and its batches are published before any general call. The new
        // ring is kept below, and only `shrink` chooses home.
        unsafe { link.writer().switch(ring, opens) };
        link.update_limits();
        let rings = link.rings().expect("only such a link is moved");
        rings.behind = left.inbox_bytes() + if had_reader { 0 } else { rings.behind };
        rings.note_left(left.slots());
        (rings.laps, rings.overflowed) = (Laps::default(), u8::from(!opens));
        rings.idle.limit(0);
        if opens {
            rings.granted = to.map_or(0, Geometry::data_bytes);
        }
        match (
            std::mem::replace(&mut rings.outbound, made.map(|made| made.1)),
            to,
        ) {
            (None, Some(_)) => self.promoted.push(peer),
            (Some(_), None) => self.promoted.retain(|&other| other != peer),
            _ => {}
        }
        self.notify(peer);
        true
    }

    /// Counts a tick of a link. It gives back the rings that the link no longer needs.
    pub fn review_rings(&mut self, peer: Peer) {
        let link = self.links.of(peer);
        let (position, is_closed) = (link.writer().position(), link.is_closed());
        let Some(rings) = link.rings() else { return };
        let ticks = rings.idle.look(position);
        (rings.laps, rings.refused) = (Laps::default(), false);
        rings.overflowed = rings.overflowed.saturating_add(rings.overflowed.min(1));
        if is_closed {
            let inbound = rings.inbound.take();
            // The writer of a closed link is back at home.
            if rings.outbound.take().is_some() {
                self.promoted.retain(|&other| other != peer);
            }
            if let Some(inbound) = inbound {
                // SAFETY: home lasts as long as the transport.
                unsafe { link.reader().switch(None) };
                inbound.discard();
            }
        } else if rings.outbound.is_some() && ticks >= IDLE_TICKS {
            self.shrink(peer, None);
        } else if rings.overflowed > IDLE_TICKS {
            let to = (rings.granted != 0).then(|| Geometry::new(rings.granted));
            self.shrink(peer, to);
        }
    }

    /// Follows a peer to its next ring, and frees the one that it has left.
    #[cold]
    pub fn handle_switch(
        &mut self,
        peer: Peer,
        name: u64,
        mut payload: Bytes<'_>,
    ) -> Result<(), Violation> {
        let [slots, data] = take_words(&mut payload)?;
        let (geometry, may_move) = (
            Geometry::exact(slots as usize, data as usize),
            self.link(peer).rings().is_some(),
        );
        let opened = match (name, geometry) {
            (0, _) if may_move => None,
            (_, Some(geometry)) if may_move => {
                let device = self.device(peer);
                match device
                    .transport()
                    .attach(peer, name, geometry.inbox_bytes())
                {
                    Ok(memory) => Some((geometry, memory)),
                    Err(cause) => {
                        let error = device.error(peer, cause);
                        self.give_up(peer, error);
                        return Ok(());
                    }
                }
            }
            _ => return Err(Violation("it moved to a ring that cannot exist")),
        };
        let ring = (opened.as_ref())
            .map(|(geometry, memory)| Ring::new(*geometry, memory.base().as_ptr()));
        let link = self.link(peer);
        // SAFETY: the new ring is kept below, and no packet of the old one is still in use.
        unsafe { link.reader().switch(ring) };
        let rings = link.rings().expect("it may move");
        if let Some(left) = std::mem::replace(&mut rings.inbound, opened.map(|opened| opened.1)) {
            left.discard();
        }
        self.polled.switches += 1;
        self.start_polling(peer);
        Ok(())
    }
}
