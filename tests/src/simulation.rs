//! A whole job on the simulated fabric, driven by one thread and checked against a model.
//!
//! Ranks send, receive, probe, cancel, drop, poll and die as the choices say. Then the survivors take
//! all that is left. Every message must be delivered exactly once, whole and in MPI's order, or
//! else be withdrawn, or have a dead rank to blame.

mod ledger;
mod pending;

use std::time::Duration;

use fastrand::Rng;
use taglane::raw::{self, Addresses, Endpoint, Engine};
use taglane::{Mode, Settings, Worker};
use taglane_transports::Bulk;
use taglane_transports::sim::{self, Fabric};

use self::ledger::{Ledger, MIN_LEN, Wanted};
use self::pending::{Pending, with_gaps};
use crate::sim_engine;

const LONGEST: usize = 40_000;
const TAGS: usize = 3;
/// A job that needs this many rounds of polling to move on is stuck.
const PATIENCE: u32 = 30_000;

/// Runs the job that a seed stands for. Panics if the engine departs from the model.
pub fn simulate(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut script = vec![0; rng.usize(200..2000)];
    rng.fill(&mut script);
    simulate_script(&script);
}

/// Runs the job that any bytes stand for. The first ten choose the fabric and the settings, and
/// each five after them one step, so that a fuzzer's small change stays small.
pub fn simulate_script(script: &[u8]) {
    let Some((&[seed @ .., size, tuning], steps)) = script.split_first_chunk::<10>() else {
        return;
    };
    let mut job = Simulation::new(u64::from_le_bytes(seed), 2 + u32::from(size) % 15, tuning);
    for step in steps.as_chunks().0 {
        job.step(step.map(usize::from));
    }
    job.finish();
}

/// Runs a seed's traffic with default rings, on shared memory or on a fabric whose devices work by
/// themselves. Rank 0 then starts a burst and makes no more calls. Panics unless all that it has
/// started arrives all the same.
pub fn simulate_frozen(seed: u64, on_shm: bool) {
    let mut rng = Rng::with_seed(seed);
    let (size, tuning) = (rng.u32(2..7), rng.u8(..8));
    let mut job = match on_shm {
        true => Simulation::on_shm(size, tuning),
        false => Simulation::on_unattended_fabric(seed, size, tuning),
    };
    let mut draw = |action: std::ops::Range<usize>| {
        [action, 0..256, 0..256, 0..256, 0..256].map(|range| rng.usize(range))
    };
    (0..200).for_each(|_| job.step(draw(0..256)));
    // A network's ring is finite, and a send that finds it full waits for its sender's next call.
    for _ in 0..if on_shm {
        draw(1..1200)[0]
    } else {
        draw(1..60)[0]
    } {
        let [action, _, other, detail, amount] = draw(0..40);
        job.step([
            action,
            0,
            1 + other % (job.ranks.len().min(3) - 1),
            detail,
            amount,
        ]);
    }
    let frozen = job.ranks[0].take();
    job.take_all_until(|job| job.ledger.owed_by(0).is_none());
    job.ranks[0] = frozen;
    job.finish();
}

struct Rank {
    worker: Worker,
    sends: Vec<(usize, Pending)>,
    receives: Vec<(Wanted, Pending)>,
}

struct Simulation {
    /// The dead are `None`.
    ranks: Vec<Option<Rank>>,
    fabric: Fabric,
    ledger: Ledger,
    mortal: bool,
}

impl Simulation {
    fn settings(tuning: u8) -> Settings {
        let mut settings = Settings::default();
        settings.linger = Duration::ZERO;
        settings.eager_limit = [None, None, Some(0), Some(30_000)][usize::from(tuning & 3)];
        settings.unexpected_budget = [64 << 20, 2000][usize::from(tuning >> 2 & 1)];
        settings
    }

    fn of(fabric: Fabric, engines: impl Iterator<Item = Engine>, mortal: bool) -> Self {
        let open = |engine| Rank {
            worker: raw::worker(engine).unwrap(),
            sends: Vec::new(),
            receives: Vec::new(),
        };
        Self {
            ranks: engines.map(open).map(Some).collect(),
            fabric,
            ledger: Ledger::default(),
            mortal,
        }
    }

    fn new(seed: u64, size: u32, tuning: u8) -> Self {
        let (fabric, mut settings) = (Fabric::new(seed, size), Self::settings(tuning));
        settings.ring_size = Some(16 << 10);
        let mortal = tuning & 8 != 0;
        fabric.tune(|fabric| fabric.capabilities.unattended_gets = !mortal && tuning & 16 != 0);
        let open = |rank| sim_engine(&fabric, settings.clone(), rank, size);
        Self::of(fabric.clone(), (0..size).map(open), mortal)
    }

    /// Its fabric carries nothing.
    fn on_shm(size: u32, tuning: u8) -> Self {
        let mut settings = Self::settings(tuning);
        settings.transports = Some(vec!["shm".into()]);
        let open = |rank| Endpoint::open(settings.clone(), rank, size).unwrap();
        let endpoints: Vec<_> = (0..size).map(open).collect();
        let addresses = Addresses::new(&Vec::from_iter(endpoints.iter().map(Endpoint::address)));
        let start = |endpoint| Engine::new(endpoint, Box::new(addresses.clone())).unwrap();
        Self::of(
            Fabric::new(0, size),
            endpoints.into_iter().map(start),
            false,
        )
    }

    /// Rank 0 has greeted every other, since that takes calls by both ends.
    fn on_unattended_fabric(seed: u64, size: u32, tuning: u8) -> Self {
        let fabric = Fabric::new(seed, size);
        fabric.tune(unattended);
        let open = |rank| sim_engine(&fabric, Self::settings(tuning), rank, size);
        let mut job = Self::of(fabric.clone(), (0..size).map(open), false);
        (1..size as usize).for_each(|peer| job.step([128, 0, peer, 0, 0]));
        job.take_all_until(Self::is_idle);
        job
    }

    fn step(&mut self, [action, actor, other, detail, amount]: [usize; 5]) {
        // Half of all steps are among three ranks, so that queues grow in large jobs too.
        let among = self.ranks.len().min([3, 16][action >> 7]);
        let (me, peer) = ((actor % among) as u32, (other % among) as u32);
        let Some(rank) = &mut self.ranks[me as usize] else {
            return;
        };
        let (world, tag) = (rank.worker.world(), (detail % TAGS) as i32);
        let from = Some(peer).filter(|_| detail & 0x30 != 0);
        let filter = Some(tag).filter(|_| detail & 0x40 != 0);
        let post = || {
            let buffer = vec![
                0u8;
                if amount < 32 {
                    MIN_LEN + amount
                } else {
                    LONGEST
                }
            ];
            match amount % 3 {
                0 => Pending::new(world.irecv(with_gaps(&buffer), from, filter)),
                _ => Pending::new(world.irecv(buffer, from, filter)),
            }
        };
        match action % 128 {
            0..40 => {
                let modes = [
                    Mode::Standard,
                    Mode::Synchronous,
                    Mode::Buffered,
                    Mode::Ready,
                ];
                let len = MIN_LEN + amount * [0, 1, 20, 150][detail >> 4 & 3];
                let (id, data) = self.ledger.send(me, peer, tag, len, modes[detail >> 6]);
                let started = match amount % 4 {
                    3 => Pending::new(world.isend_in(
                        modes[detail >> 6],
                        with_gaps(&data),
                        peer,
                        tag,
                    )),
                    _ => Pending::new(world.isend_in(modes[detail >> 6], data, peer, tag)),
                };
                match started {
                    Ok(send) => rank.sends.push((id, send)),
                    Err(error) => self.ledger.sent(id, Err(error)),
                }
            }
            40..70 => {
                let receive = post().unwrap();
                rank.receives
                    .push((self.ledger.post(me, from, filter), receive));
            }
            70..76 => match world.improbe(from, filter) {
                Ok(Some(message)) if amount % 2 == 0 => {
                    let request = Pending::new(message.irecv(vec![0u8; LONGEST])).unwrap();
                    rank.receives
                        .push((self.ledger.post(me, from, filter), request));
                }
                Ok(_) => {}
                Err(error) => self.ledger.excuse(&error),
            },
            76..82 => {
                if let Some((id, send)) = recent(&rank.sends, amount) {
                    self.ledger.cancelled(*id);
                    send.cancel();
                }
            }
            82..86 => _ = recent(&rank.receives, amount).map(|(_, receive)| receive.cancel()),
            86 if self.mortal => self.kill(me),
            // Nobody would learn whether a send that was cancelled and then dropped is owed.
            87..90 => _ = rank.sends.pop_if(|(id, _)| !self.ledger.is_cancelling(*id)),
            // No receive is posted meanwhile, so a message that goes back keeps its turn.
            90..94 => {
                let receive = post().unwrap();
                (0..other % 4).for_each(|_| _ = rank.worker.progress());
                drop(receive);
            }
            94..120 => (0..=amount % 8).for_each(|_| _ = rank.worker.progress()),
            _ => (0..=amount % 16).for_each(|_| _ = self.poll()),
        }
    }

    fn kill(&mut self, rank: u32) {
        self.fabric.kill(rank);
        self.ledger.died(rank);
        if let Some(Rank { worker, .. }) = self.ranks[rank as usize].take() {
            // It fails if it had messages to deliver, which nobody is left to hear of.
            let _ = worker.close();
        }
    }

    /// Polls every rank and records what has completed. Says whether anything has.
    fn poll(&mut self) -> bool {
        let mut completed = false;
        for rank in self.ranks.iter_mut().flatten() {
            rank.worker.progress();
            for (id, send) in rank.sends.extract_if(.., |(_, send)| !send.is_active()) {
                self.ledger.sent(id, send.wait());
                send.finish();
                completed = true;
            }
            for (wanted, receive) in rank.receives.extract_if(.., |(_, r)| !r.is_active()) {
                let outcome = receive.wait();
                self.ledger.received(wanted, outcome, &receive.finish());
                completed = true;
            }
        }
        completed
    }

    /// Withdraws the receives that still wait, and takes whatever each survivor is owed.
    fn finish(mut self) {
        for rank in self.ranks.iter().flatten() {
            rank.receives.iter().rev().for_each(|(_, r)| r.cancel());
        }
        self.take_all_until(Self::is_idle);
        self.check_end();
    }

    /// Has every rank receive whatever comes.
    fn take_all_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let mut idle = 0;
        while !is_done(self) {
            for rank in self.ranks.iter_mut().flatten() {
                let world = rank.worker.world();
                while let Ok(Some(message)) = world.improbe(None, None) {
                    let buffer = vec![0u8; message.status().len()];
                    let receive = match buffer.len() % 3 {
                        0 => Pending::new(message.irecv(with_gaps(&buffer))),
                        _ => Pending::new(message.irecv(buffer)),
                    };
                    let wanted = self.ledger.post(world.rank(), None, None);
                    rank.receives.push((wanted, receive.unwrap()));
                }
            }
            idle = if self.poll() { 0 } else { idle + 1 };
            if idle > PATIENCE / 100 {
                // A link that broke is given up by the clock.
                std::thread::sleep(Duration::from_micros(1));
            }
            assert!(idle < PATIENCE, "stuck: {}", self.describe());
        }
    }

    fn check_end(mut self) {
        self.ledger.check_order();
        assert_eq!(self.fabric.counts().violations, 0, "{:?}", self.fabric);
        (0..self.ranks.len() as u32).for_each(|rank| self.kill(rank));
        let counts = self.fabric.counts();
        let left = (counts.allocated, counts.registered, counts.imported);
        assert_eq!((counts.violations, left), (0, (0, 0, 0)), "{counts:?}");
    }

    fn describe(&self) -> String {
        let ranks = || self.ranks.iter().flatten();
        let sends = ranks().flat_map(|rank| &rank.sends);
        let sends: Vec<_> = sends.map(|&(id, _)| self.ledger.message(id)).collect();
        let receives = ranks().flat_map(|rank| &rank.receives);
        let receives: Vec<_> = receives.map(|(wanted, _)| wanted).collect();
        let (owed, dead) = (self.ledger.owed(), self.ledger.dead());
        format!(
            "owed {owed:?}, dead {dead:?}, active {sends:?} and {receives:?}\n{:?}",
            self.fabric
        )
    }

    fn is_idle(&self) -> bool {
        let mut ranks = self.ranks.iter().flatten();
        ranks.all(|rank| rank.sends.is_empty() && rank.receives.is_empty())
            && self.ledger.owed().is_none()
            && self.fabric.is_idle()
    }
}

/// One of the last few requests, which are the likeliest to be in a race.
fn recent<T>(requests: &[T], choice: usize) -> Option<&T> {
    requests.iter().rev().nth(choice % 3)
}

/// A device that never refuses a post or a registration, and needs no call to serve one.
pub fn unattended(settings: &mut sim::Settings) {
    settings.capabilities.unattended_limit = usize::MAX;
    settings.capabilities.unattended_gets = true;
    (settings.refuse_chance, settings.queue_depth) = (0, u16::MAX);
    (settings.registration_limit, settings.deny_registered) = (usize::MAX, false);
    // Longer transfers and signals take several posts, and a copy takes the sender's help.
    (
        settings.capabilities.max_transfer,
        settings.capabilities.bulk,
    ) = (4 << 20, Bulk::Put);
}
