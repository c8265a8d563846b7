//! What a rank has sent and received, and how deep its queues have been.

use std::fmt::Write;

/// Messages and bytes over one transport. Bytes are those of payloads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Messages sent by the eager protocol.
    pub eager_messages: u64,
    /// Their bytes.
    pub eager_bytes: u64,
    /// Messages that have begun to arrive, by either protocol.
    pub received_messages: u64,
    /// Their bytes.
    pub received_bytes: u64,
    /// Messages sent by the rendezvous protocol.
    pub rendezvous_messages: u64,
    /// Their bytes.
    pub rendezvous_bytes: u64,
    /// Slots published in lanes.
    pub lane_messages: u64,
    /// Their bytes.
    pub lane_bytes: u64,
    /// Faces and corners sent by halo plans, with those that building a plan times.
    pub halo_faces: u64,
    /// Their bytes.
    pub halo_bytes: u64,
    /// Puts to windows, and atomics that fetch nothing. A notification counts as a message besides.
    pub puts: u64,
    /// Their bytes.
    pub put_bytes: u64,
    /// Gets from windows, and atomics that fetch.
    pub gets: u64,
    /// Their bytes.
    pub get_bytes: u64,
}

#[inline(always)]
fn count(messages: &mut u64, bytes: &mut u64, len: usize) {
    *messages = messages.wrapping_add(1);
    *bytes = bytes.wrapping_add(len as u64);
}

impl Traffic {
    #[inline(always)]
    pub(crate) fn count_eager(&mut self, len: usize) {
        count(&mut self.eager_messages, &mut self.eager_bytes, len);
    }

    pub(crate) fn count_rendezvous(&mut self, len: usize) {
        count(
            &mut self.rendezvous_messages,
            &mut self.rendezvous_bytes,
            len,
        );
    }

    /// Gives how many messages have been received in all.
    #[inline(always)]
    pub(crate) fn count_received(&mut self, messages: u64, bytes: usize) -> u64 {
        self.received_messages = self.received_messages.wrapping_add(messages);
        self.received_bytes = self.received_bytes.wrapping_add(bytes as u64);
        self.received_messages
    }

    #[inline(always)]
    pub(crate) fn count_slot(&mut self, len: usize) {
        count(&mut self.lane_messages, &mut self.lane_bytes, len);
    }

    pub(crate) fn count_face(&mut self, len: usize) {
        count(&mut self.halo_faces, &mut self.halo_bytes, len);
    }

    #[inline(always)]
    pub(crate) fn count_access(&mut self, is_get: bool, len: usize) {
        match is_get {
            true => count(&mut self.gets, &mut self.get_bytes, len),
            false => count(&mut self.puts, &mut self.put_bytes, len),
        }
    }

    pub(crate) fn sent_messages(&self) -> u64 {
        (self.eager_messages).wrapping_add(self.rendezvous_messages)
    }

    fn fields(&mut self) -> [(&'static str, &mut u64); 14] {
        [
            ("eager_messages", &mut self.eager_messages),
            ("eager_bytes", &mut self.eager_bytes),
            ("rendezvous_messages", &mut self.rendezvous_messages),
            ("rendezvous_bytes", &mut self.rendezvous_bytes),
            ("received_messages", &mut self.received_messages),
            ("received_bytes", &mut self.received_bytes),
            ("lane_messages", &mut self.lane_messages),
            ("lane_bytes", &mut self.lane_bytes),
            ("halo_faces", &mut self.halo_faces),
            ("halo_bytes", &mut self.halo_bytes),
            ("puts", &mut self.puts),
            ("put_bytes", &mut self.put_bytes),
            ("gets", &mut self.gets),
            ("get_bytes", &mut self.get_bytes),
        ]
    }

    pub(crate) fn add(&mut self, mut other: Self) {
        for ((_, sum), (_, part)) in self.fields().into_iter().zip(other.fields()) {
            *sum = sum.wrapping_add(*part);
        }
    }
}

/// A worker's counters at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The traffic of each open transport, by name.
    pub transports: Vec<(&'static str, Traffic)>,
    /// How many peers have been connected.
    pub connections: usize,
    /// How many rings are being polled. It is for this project's tests.
    #[doc(hidden)]
    pub polled_rings: usize,
    /// How many receives wait for a message.
    pub posted: usize,
    /// The most that ever did.
    pub posted_peak: usize,
    /// How many messages wait for a receive.
    pub unexpected: usize,
    /// The most that ever did.
    pub unexpected_peak: usize,
    /// The bytes that they are charged against the budget.
    pub unexpected_bytes: usize,
    /// The most that they ever were.
    pub unexpected_bytes_peak: usize,
}

impl Counters {
    /// The traffic of all transports together.
    pub fn total(&self) -> Traffic {
        let mut total = Traffic::default();
        self.transports
            .iter()
            .for_each(|(_, traffic)| total.add(*traffic));
        total
    }

    /// The lines that `TAGLANE_STATS` prints: one per transport that was used, then the peaks.
    pub(crate) fn report(&self, rank: u32) -> String {
        let mut text = String::new();
        for (name, mut traffic) in self.transports.iter().copied() {
            if traffic != Traffic::default() {
                let fields = traffic
                    .fields()
                    .map(|(field, value)| format!("{field}={value}"));
                let _ = writeln!(
                    text,
                    "taglane stats: rank={rank} transport={name} {}",
                    fields.join(" ")
                );
            }
        }
        let _ = writeln!(
            text,
            "taglane stats: rank={rank} connections={} posted_peak={} unexpected_peak={} unexpected_bytes_peak={}",
            self.connections, self.posted_peak, self.unexpected_peak, self.unexpected_bytes_peak
        );
        text
    }
}
