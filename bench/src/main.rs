//! Four cases of `taglane bench`, in a fixed order, for `instructions.py` to count.
//!
//! Two ranks on shared memory take turns, so every message has arrived before it is waited for
//! and nothing spins. The program is also built against older commits, so it keeps to the API of
//! the first release.

use std::sync::mpsc::{Receiver, Sender, channel};

use taglane::bootstrap::Threads;
use taglane::{Communicator, Result, Settings, Worker, start_all, wait_all};

/// The messages of a short and of a long loop. Longer ones would seldom fit between two of the
/// engine's timers. Powers of two hold a fixed share of what it does every so many calls.
const LENGTHS: [usize; 2] = [64, 256];
const SAMPLES: usize = 24;
const WINDOW: usize = 64;
const FACES: usize = 4;

type Round<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

struct Rank<'a> {
    world: &'a Communicator,
    leads: bool,
    peer: u32,
    give: Sender<()>,
    take: Receiver<()>,
}

/// Callgrind counts inside this function, which it knows by name.
#[inline(never)]
fn counted(rounds: usize, round: Round<'_>) -> Result<()> {
    (0..rounds as u64).try_for_each(round)
}

/// Sleeps until the peer passes the turn back. Callgrind knows it by name, and does not count it.
#[inline(never)]
fn pass_turn(rank: &Rank<'_>) {
    rank.give.send(()).expect("the peer failed");
    rank.take.recv().expect("the peer failed");
}

impl Rank<'_> {
    /// Runs the loops of a case whose every round moves `messages`. The leader has the first turn.
    fn sample(&self, case: &str, messages: usize, round: Round<'_>) -> Result<()> {
        self.world.barrier()?;
        if !self.leads {
            self.take.recv().expect("the peer failed");
        }
        for length in LENGTHS.repeat(SAMPLES) {
            counted(length / messages, round)?;
            if self.leads {
                println!("loop {case} {length}");
            }
        }
        if self.leads {
            self.give.send(()).expect("the peer failed");
        }
        Ok(())
    }

    fn pingpong(&self) -> Result<()> {
        let Self { world, peer, .. } = *self;
        // As in most programs, the compiler does not know the length.
        let mut word = std::hint::black_box(vec![0u64]);
        self.sample("pingpong-8", 2, &mut |serial| {
            if self.leads {
                word[0] = serial;
                world.send(&word[..], peer, 1)?;
                pass_turn(self);
            }
            world.recv(&mut word[..], peer, 1)?;
            assert_eq!(word[0], serial + u64::from(self.leads));
            if !self.leads {
                word[0] += 1;
                world.send(&word[..], peer, 1)?;
                pass_turn(self);
            }
            Ok(())
        })
    }

    /// The receives are posted before the messages are sent.
    fn stream(&self) -> Result<()> {
        let Self { world, peer, .. } = *self;
        let mut window = [0u64; WINDOW];
        self.sample("stream-8", WINDOW, &mut |serial| {
            if self.leads {
                pass_turn(self);
                window.fill(serial);
                world.scope(|scope| {
                    let mut words = window.chunks(1);
                    words.try_for_each(|word| scope.isend(word, peer, 1).map(drop))
                })?;
                pass_turn(self);
                return world.recv(&mut [0u8; 0], peer, 0).map(drop);
            }
            world.scope(|scope| {
                for word in window.chunks_mut(1) {
                    scope.irecv(word, peer, 1)?;
                }
                pass_turn(self);
                Ok(())
            })?;
            assert!(window.iter().all(|&word| word == serial));
            world.send(&[0u8; 0], peer, 0)?;
            pass_turn(self);
            Ok(())
        })
    }

    fn persistent(&self) -> Result<()> {
        let Self { world, peer, .. } = *self;
        let tags = || 1..=FACES as i32;
        let receives = tags().map(|tag| world.recv_init(vec![0u64; 8], peer, tag));
        let sends = tags().map(|tag| world.send_init(vec![0u64; 8], peer, tag));
        let requests = receives.chain(sends).map(|request| Ok(request?));
        let mut requests = requests.collect::<Result<Vec<_>>>()?;
        self.sample("persistent-64", 2 * FACES, &mut |serial| {
            for send in &mut requests[FACES..] {
                send.buffer_mut()?[0] = serial;
            }
            start_all(&mut requests)?;
            if self.leads {
                pass_turn(self);
            }
            wait_all(&requests)?;
            for receive in &requests[..FACES] {
                assert_eq!(receive.buffer()?[0], serial);
            }
            if !self.leads {
                pass_turn(self);
            }
            Ok(())
        })
    }

    fn lane(&self) -> Result<()> {
        let Self { world, peer, .. } = *self;
        let mut lane = world.lane::<u64>(1, 1).to(peer).from(peer).open()?;
        lane.connect()?;
        self.sample("lane-8", 2, &mut |serial| {
            if self.leads {
                lane.acquire()?[0] = serial;
                lane.publish(1)?;
                pass_turn(self);
            }
            assert_eq!(lane.receive()?[0], serial);
            lane.release()?;
            if !self.leads {
                lane.acquire()?[0] = serial;
                lane.publish(1)?;
                pass_turn(self);
            }
            Ok(())
        })?;
        lane.close().map(drop)
    }
}

fn take_part(mut member: Threads, give: Sender<()>, take: Receiver<()>) -> Result<()> {
    let worker = Worker::new(&mut member, Settings::default())?;
    let world = worker.world();
    let rank = Rank {
        world,
        leads: world.rank() == 0,
        peer: world.rank() ^ 1,
        give,
        take,
    };
    rank.pingpong()?;
    rank.stream()?;
    rank.persistent()?;
    rank.lane()?;
    worker.close()
}

fn main() {
    let ((to_first, first), (to_second, second)) = (channel(), channel());
    let turns = [(to_second, first), (to_first, second)];
    std::thread::scope(|scope| {
        for (member, (give, take)) in Threads::group(2).into_iter().zip(turns) {
            scope.spawn(|| take_part(member, give, take).expect("a rank failed"));
        }
    });
}
