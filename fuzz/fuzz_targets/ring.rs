//! A corrupt peer writes into the ring of a live engine, over the simulated fabric.
//!
//! Rank 0 is the engine under test, rank 1 is corrupt, and rank 2 is sound. Whatever rank 1 writes,
//! rank 0 must not panic, must go on talking to rank 2, and must end every request once rank 1 is
//! dead. Nothing that rank 1 writes may pass for a message of rank 2.
#![no_main]
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use taglane::raw::{Context, Endpoint, Engine, Tag, worker};
use taglane::{Any, Mode, NULL_RANK, Request, Settings, Worker};
use taglane_tag::{PackedTag, Rank};
use taglane_transports::sim::Fabric;
use taglane_transports::{Config, Event, Op, Outcome, Region, Remote, Signal, Transfer, Transport};

// The layout in pml/src/engine/peers/channel/. Every run begins with one good message, and so fails
// if these fall behind.
const RING: usize = 16 << 10;
const SLOTS: usize = RING / 256;
const SLOTS_AT: usize = 768;
const DATA_AT: usize = SLOTS_AT + 64 * SLOTS;
const EAGER: u64 = 1;
const BATCH: u64 = 12;

const LENGTHS: [usize; 6] = [0, 8, 100, 3000, 9000, 40_000];
const SOUND_TAG: i32 = 9;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let mut script = Unstructured::new(script);
    let mut job = Job::new(script.arbitrary().unwrap_or(0));
    while !script.is_empty() && job.step(&mut script).is_ok() {}
    job.finish();
});

fn header(kind: u64, len: usize) -> u64 {
    kind << 56 | (len as u64) << 32
}

fn tag_from(source: u32, tag: i32) -> u64 {
    let (tag, source) = (Tag::new(tag).unwrap(), Rank::new(source).unwrap());
    PackedTag::new(tag, source, Context::new(0)).bits()
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

fn start(fabric: &Fabric, rank: u32, budget: usize) -> Worker {
    let mut settings = Settings::default();
    settings.ring_size = Some(RING);
    settings.unexpected_budget = budget;
    settings.linger = Duration::ZERO;
    let mut endpoint = Endpoint::new(settings, rank, 3).unwrap();
    endpoint.add(fabric.open(endpoint.config()).unwrap());
    let all = [0, 1, 2].map(|r| endpoint.address_with([("sim", fabric.address(r))].into_iter()));
    let directory = move |rank: u32| Ok(all[rank as usize].clone());
    worker(Engine::new(endpoint, Box::new(directory)).unwrap()).unwrap()
}

struct Job {
    requests: Vec<Request<Vec<u8>>>,
    fabric: Fabric,
    tested: Worker,
    sound: Worker,
    corrupt: Box<dyn Transport>,
    /// Rank 1's inbox, the memory that it puts from, and the key of some more.
    inbox: Region,
    source: Region,
    key: Vec<u8>,
    /// Rank 0's inbox, and how many slots and bytes of its ring have been written.
    target: Option<Remote>,
    slots: usize,
    data: usize,
    pending: bool,
}

impl Job {
    fn new(seed: u8) -> Self {
        let fabric = Fabric::new(seed.into(), 3);
        let mut corrupt = fabric.open(&Config::new(1, 3)).unwrap();
        corrupt.reach(0, &fabric.address(0)).unwrap();
        corrupt.connect(0, &fabric.address(0)).unwrap();
        let [inbox, source, offered] =
            [DATA_AT + RING, 4096, 40_000].map(|len| corrupt.allocate(len).unwrap());
        let [mut greeting, mut key] = [Vec::new(), Vec::new()];
        corrupt.export(inbox, &mut greeting).unwrap();
        corrupt.export(offered, &mut key).unwrap();
        corrupt.greet(0, &greeting).unwrap();
        let mut job = Self {
            requests: Vec::new(),
            tested: start(&fabric, 0, if seed < 64 { 4096 } else { 1 << 20 }),
            sound: start(&fabric, 2, 1 << 20),
            fabric,
            corrupt,
            inbox,
            source,
            key,
            target: None,
            slots: 0,
            data: 0,
            pending: false,
        };
        job.until("the greeting", |job| job.target.is_some());
        let first = job.tested.world().irecv(vec![0u8; 8], 1, 0).unwrap();
        job.batch(&bytes_of(&[header(EAGER, 8), tag_from(1, 0), u64::MAX]), 0);
        job.until("the good message", |_| !first.is_active());
        assert_eq!(first.finish().unwrap().0, [0xff; 8]);
        job
    }

    fn poll(&mut self) {
        self.tested.progress();
        self.sound.progress();
        let mut events = Vec::new();
        self.corrupt.progress(&mut events);
        for event in events {
            match event {
                Event::Greeting(_, key) => self.target = self.corrupt.import(0, &key).ok(),
                Event::Completed(..) => self.pending = false,
                _ => {}
            }
        }
    }

    /// The limit is a time, since the engine does some things by the clock.
    fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let began = Instant::now();
        while !done(self) {
            assert!(began.elapsed().as_secs() < 20, "no end to {what}");
            self.poll();
        }
    }

    /// Writes bytes and then a word into rank 0's inbox.
    fn write(&mut self, bytes: &[u8], at: usize, offset: usize, value: u64) {
        let (local, remote) = (self.source, self.target.unwrap());
        let len = bytes.len().min(local.len).min(remote.len - at);
        // SAFETY: that much fits in the region, and no put is pending from it.
        unsafe { local.base.copy_from(bytes.as_ptr(), len) };
        let transfer = (len != 0).then_some(Transfer {
            local,
            local_offset: 0,
            remote,
            remote_offset: at,
            len,
        });
        let signal = Signal {
            remote,
            offset,
            value,
            trailing: false,
            verified: false,
        };
        let op = Op {
            peer: 0,
            token: 0,
            rail: None,
        };
        self.until("a post", |job| {
            // SAFETY: no handle is ever released, and the source is left alone until completion.
            let outcome = unsafe { job.corrupt.put_signal(op, transfer, signal) };
            job.pending = outcome == Ok(Outcome::Pending);
            outcome != Ok(Outcome::Retry)
        });
        self.until("a put", |job| !job.pending);
        self.corrupt.notify(0);
    }

    /// Publishes the next slot, with some bits of its header flipped. It heeds no credits.
    fn batch(&mut self, bytes: &[u8], damage: u64) {
        let sequence = (self.slots + 1).wrapping_sub(4 * SLOTS) as u16;
        let word = header(BATCH, bytes.len()) | u64::from(sequence);
        let slot = SLOTS_AT + 64 * (self.slots % SLOTS);
        self.write(bytes, DATA_AT + self.data % RING, slot, word ^ damage);
        self.slots += 1;
        self.data += bytes.len().next_multiple_of(64);
    }

    /// A word that is likely to mean something: a length, a tag, or one that rank 0 has sent.
    fn word(&self, script: &mut Unstructured) -> Result<u64> {
        let [kind, small] = script.arbitrary::<[u8; 2]>()?;
        Ok(match kind % 8 {
            0 => small.into(),
            1 => LENGTHS[usize::from(small) % LENGTHS.len()] as u64,
            2 => tag_from(1, i32::from(small % 3)),
            3 => tag_from(u32::from(small % 4), SOUND_TAG),
            4..=6 => {
                let at = DATA_AT + 8 * usize::from(small);
                // SAFETY: the word is inside the inbox, which only this thread writes.
                unsafe { self.inbox.base.add(at).cast::<u64>().read() }
            }
            _ => script.arbitrary()?,
        })
    }

    fn packet(&self, script: &mut Unstructured) -> Result<Vec<u8>> {
        let (kind, argument) = (script.int_in_range(0..=15)?, self.word(script)?);
        let words = (0..script.int_in_range(0..=3)?).map(|_| self.word(script));
        let mut payload = bytes_of(&words.collect::<Result<Vec<_>>>()?);
        match script.int_in_range(0..=3)? {
            0 => {}
            1 => payload.extend(&self.key),
            2 => payload.resize(*script.choose(&LENGTHS[..4])?, 1),
            _ => payload.extend(script.arbitrary::<&[u8]>()?),
        }
        let head = bytes_of(&[header(kind, payload.len()), argument]);
        payload.resize(payload.len().next_multiple_of(8), 0);
        Ok([head, payload].concat())
    }

    fn step(&mut self, script: &mut Unstructured) -> Result<()> {
        let world = self.tested.world().clone();
        let [action, choice] = script.arbitrary::<[u8; 2]>()?;
        let (buffer, tag) = (
            vec![0; LENGTHS[usize::from(choice / 3) % 6]],
            i32::from(choice % 3),
        );
        match action % 16 {
            0..=3 => self.batch(&self.packet(script)?, 0),
            4 => self.batch(&[self.packet(script)?, self.packet(script)?].concat(), 0),
            5 => self.batch(&self.packet(script)?, 1 << (choice % 64)),
            6 => {
                let (at, slot) = script.arbitrary::<(u16, u16)>()?;
                let (at, slot) = (
                    usize::from(at) % (DATA_AT + RING),
                    usize::from(slot) % DATA_AT,
                );
                let (value, bytes) = script.arbitrary()?;
                self.write(bytes, at, slot & !7, value);
            }
            7 => self.requests.extend(world.irecv(buffer, 1, tag)),
            8 => self.requests.extend(world.irecv(buffer, Any, tag)),
            9 => self.requests.extend(world.isend(buffer, 1, tag)),
            10 => (self.requests).extend(world.isend_in(Mode::Synchronous, buffer, 1, tag)),
            11 => {
                if let Ok(Some(message)) = world.improbe(1, Any) {
                    self.requests.extend(message.irecv(buffer));
                }
            }
            12 => script.choose(&self.requests)?.cancel(),
            13 => drop(self.requests.pop()),
            _ => (0..=choice % 32).for_each(|_| self.poll()),
        }
        Ok(())
    }

    /// Passes a message between the two engines.
    fn pass(&mut self, from: u32, to: u32) {
        let world = |rank| if rank == 0 { &self.tested } else { &self.sound }.world();
        let sent = vec![7u8; 3000];
        let receive = world(to).irecv(vec![0u8; 3000], from, SOUND_TAG).unwrap();
        let send = world(from).isend(sent.clone(), to, SOUND_TAG).unwrap();
        self.until("a sound message", |_| {
            !receive.is_active() && !send.is_active()
        });
        send.finish().unwrap();
        assert_eq!(receive.finish().unwrap().0, sent);
    }

    fn finish(mut self) {
        (0..30).for_each(|_| self.poll());
        self.pass(0, 2);
        self.pass(2, 0);

        // A receive from any source may outlive rank 1, so all are also cancelled.
        self.fabric.kill(1);
        self.requests.iter().for_each(|request| request.cancel());
        self.until("rank 1 and the requests", |job| {
            job.tested.gone_ranks() == [1] && job.requests.iter().all(|r| !r.is_active())
        });
        while let Some(left) = self.tested.world().improbe(Any, Any).unwrap() {
            assert_eq!(left.status().source(), 1);
            let _ = left.recv(&mut [0u8; 8]);
        }
        for status in self.requests.iter().flat_map(|request| request.wait()) {
            assert!([1, NULL_RANK].contains(&status.source()), "{status:?}");
        }
        self.pass(2, 0);
    }
}
