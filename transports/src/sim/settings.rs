//! What kind of device a fabric is, and how badly it behaves.

use fastrand::Rng;

use crate::{AtomicOp, Atomics, Bulk, Capabilities, Medium};

/// A fabric's capabilities and faults. Chances are in percent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// What ranks report when they open. `mapped` is ignored: the fabric never is. With any
    /// `unattended_limit` but zero, which is what is drawn, nothing waits for its origin's calls.
    /// `unattended_gets` is never drawn, and suits only a job in which no rank is killed. It
    /// holds for atomics too.
    pub capabilities: Capabilities,
    /// The most calls of `progress` that an operation sits out before each of its steps.
    pub max_delay: u8,
    /// The chance that a transfer lands in pieces over several calls, mostly tail first.
    pub tear_chance: u8,
    /// The chance that a post gets `Retry` although there is room.
    pub refuse_chance: u8,
    /// The chance that a short put completes before it lands.
    pub buffer_chance: u8,
    /// The chance that a put also causes a doorbell.
    pub spurious_chance: u8,
    /// How many operations from one rank to another may be on their way; at least 1 is.
    pub queue_depth: u16,
    /// How many registrations a rank may hold before `register` is `Exhausted`.
    pub registration_limit: usize,
    /// How many allocated bytes a rank may hold before `allocate` is `Exhausted`.
    pub allocation_limit: usize,
    /// Whether transfers with a peer's registered memory are `Denied`, when posted or on completion.
    pub deny_registered: bool,
    /// Whether a rank hears of the end of a peer that it has reached but not connected to.
    /// It is never drawn, as a network has no way to know.
    pub watch_unconnected: bool,
    /// Whether the device can wake a sleeper.
    pub wakes: bool,
    /// How many more calls of `close` say that memory is still in use. It is never drawn.
    pub unfinished_closes: usize,
}

impl Settings {
    /// Turns every fault off and leaves the capabilities alone.
    pub fn calm(&mut self) {
        *self = Self {
            capabilities: self.capabilities,
            max_delay: 0,
            tear_chance: 0,
            refuse_chance: 0,
            buffer_chance: 0,
            spurious_chance: 0,
            queue_depth: 1024,
            registration_limit: usize::MAX,
            allocation_limit: usize::MAX,
            deny_registered: false,
            watch_unconnected: self.watch_unconnected,
            wakes: true,
            unfinished_closes: 0,
        };
    }

    /// The choices span the real devices, and the least that the contract allows.
    pub(super) fn draw(rng: &mut Rng) -> Self {
        let mut settings = Self {
            capabilities: Capabilities {
                max_transfer: pick(rng, &[4096, 10_001, 64 << 10, (1 << 20) - 1, 4 << 20]),
                inline_size: pick(rng, &[0, 32, 220]),
                line_size: pick(rng, &[64, 128, 256]),
                max_key: crate::MAX_KEY,
                rails: pick(rng, &[1, 1, 2, 6]),
                mapped: false,
                bulk: pick(rng, &[Bulk::Copy, Bulk::Get, Bulk::Put]),
                get_alignment: 1,
                eager_limit: pick(rng, &[256, 2 << 10, 8 << 10, 32 << 10]),
                unattended_limit: 0,
                prefers_verified: true,
                unattended_gets: false,
                medium: Medium::Direct,
                atomics: Atomics::NONE,
            },
            max_delay: pick(rng, &[1, 2, 4, 8]),
            tear_chance: pick(rng, &[25, 50, 90]),
            refuse_chance: pick(rng, &[1, 5, 30]),
            buffer_chance: pick(rng, &[10, 50, 90]),
            spurious_chance: pick(rng, &[0, 2]),
            queue_depth: pick(rng, &[2, 16, 64, 256]),
            registration_limit: pick(
                rng,
                &[8, 64, usize::MAX, usize::MAX, usize::MAX, usize::MAX],
            ),
            allocation_limit: usize::MAX,
            deny_registered: rng.u8(..8) == 0,
            watch_unconnected: false,
            wakes: rng.u8(..4) != 0,
            unfinished_closes: 0,
        };
        // The middle set is UCX's. With compare-and-swap alone, contended tests would be slow.
        // A copy of the generator leaves each seed its sequence of faults.
        let atomics = pick(
            &mut rng.clone(),
            &[&[][..], &AtomicOp::ALL[..7], &AtomicOp::ALL],
        );
        settings.capabilities.atomics = Atomics::matching(|_, op| atomics.contains(&op));
        settings
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.u32(..choices.len() as u32) as usize]
}
