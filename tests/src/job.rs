//! A job whose ranks are threads, on one transport.

use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use taglane::bootstrap::{Bootstrap, Threads};
use taglane::raw::{self, Endpoint, Engine};
use taglane::{Counters, Settings, Traffic, Worker};
use taglane_transports::sim::{self, Fabric};

use crate::child::{DEADLINE, Isolated};
use crate::net::{KINDS_OF_FABRIC, Net, covering_fabric, seeds};

/// What a model reports when nothing was left open and no rule broken.
const CLEAN_MODEL: &str = "registrations=0 queues=0 handles=0 rejected=0";

/// How many ranks to run, and with what settings.
#[derive(Clone, Debug)]
pub struct Job {
    pub(crate) ranks: u32,
    pub(crate) settings: Settings,
    pub(crate) deadline: Duration,
    tune: fn(&mut sim::Settings),
    seeds: u64,
    silent: bool,
    hosts: u32,
}

/// What the ranks of one run share.
struct Run {
    net: Net,
    fabric: Option<Fabric>,
    ranks: usize,
    barrier: Barrier,
    arrivals: AtomicUsize,
}

thread_local! {
    static RUN: OnceCell<Arc<Run>> = const { OnceCell::new() };
}

impl Job {
    /// A job with default settings, except that waits yield at once, as tests share cores.
    pub fn new(ranks: u32) -> Self {
        let mut settings = Settings::default();
        settings.spin = Duration::ZERO;
        settings.linger = DEADLINE / 2;
        Self {
            ranks,
            settings,
            deadline: DEADLINE,
            tune: |_| {},
            seeds: KINDS_OF_FABRIC,
            silent: false,
            hosts: 0,
        }
    }

    /// Changes every rank's settings.
    pub fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// Changes the simulated fabric, after its settings were drawn from the seed.
    pub fn with_fabric(self, tune: fn(&mut sim::Settings)) -> Self {
        Self { tune, ..self }
    }

    /// Sets how many seeds the simulated fabric gets by default. Seven cover every kind of device.
    pub fn with_seeds(self, seeds: u64) -> Self {
        Self { seeds, ..self }
    }

    /// Sets the time after which the job is killed and the test fails.
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Deals the ranks out to so many pretended hosts in turn. Those of one host share memory, and
    /// only the others use the job's transport.
    pub fn with_hosts(self, hosts: u32) -> Self {
        Self { hosts, ..self }
    }

    /// Allows a job in which no rank sends a message to another.
    pub fn silent(mut self) -> Self {
        self.silent = true;
        self
    }

    /// Runs `body` on every rank, in a new process. A simulated device is run once per seed.
    /// A rank's worker is closed when its body returns, without waiting for the others.
    ///
    /// It fails if a rank panics or cannot close, if the traffic took another transport, or if a
    /// simulated device saw a leak or a breach of its contract. It gives what was printed.
    pub fn run(&self, net: Net, body: impl Fn(&Worker) + Sync) -> Option<String> {
        if net.is_model() {
            return self.run_on_model(net, &body);
        }
        let seeds = match net.transport {
            "sim" => seeds(self.seeds),
            _ => 0..1,
        };
        let batches = (seeds.end - seeds.start).div_ceil(self.seeds) as u32;
        let child = Isolated {
            env: net.env(),
            deadline: self.deadline * batches,
            ..Isolated::default()
        };
        child.run(|| seeds.for_each(|seed| self.run_here(net, seed, &body)))
    }

    /// A model takes its seed once, so each gets a process. No two tests have the same seeds.
    fn run_on_model(&self, net: Net, body: &(dyn Fn(&Worker) + Sync)) -> Option<String> {
        let variable = format!("{}_MODEL_SEED", net.transport.to_uppercase());
        let mix = |sum: u64, byte| sum.wrapping_mul(131).wrapping_add(u64::from(byte));
        let mut last = None;
        for seed in seeds(1) {
            let mixed = thread::current().name().unwrap().bytes().fold(seed, mix);
            let child = Isolated {
                env: [net.env(), vec![(variable.clone(), mixed.to_string())]].concat(),
                deadline: self.deadline,
                ..Isolated::default()
            };
            last = child.run(|| self.run_here(net, seed, body));
            if let Some(output) = &last {
                let clean = output.contains(CLEAN_MODEL);
                assert!(clean, "the model did not end clean:\n{output}");
            }
        }
        last
    }

    /// One run in this process, which must be [isolated](crate::isolated): there is no deadline,
    /// and the process exits if a rank panics.
    pub fn run_here(&self, net: Net, seed: u64, body: &(dyn Fn(&Worker) + Sync)) {
        let fabric = (net.transport == "sim").then(|| covering_fabric(seed, self.ranks));
        if let Some(fabric) = &fabric {
            println!("{:?}", fabric.tune(self.tune));
        }
        let run = Arc::new(Run {
            net,
            fabric,
            ranks: self.ranks as usize,
            barrier: Barrier::new(self.ranks as usize),
            arrivals: AtomicUsize::new(0),
        });
        let counters: Vec<Counters> = thread::scope(|scope| {
            let start = |member: Threads| {
                let builder = thread::Builder::new().name(format!("rank {}", member.rank()));
                let run = &run;
                let rank = move || self.run_rank(run, member, body);
                builder.spawn_scoped(scope, || or_exit(rank)).unwrap()
            };
            let ranks: Vec<_> = Threads::group(self.ranks).into_iter().map(start).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
        });
        let all = counters.iter().flat_map(|counters| &counters.transports);
        let used = all.filter(|(_, traffic)| *traffic != Traffic::default());
        let mut used: Vec<_> = used.map(|&(name, _)| name).collect();
        used.retain(|&name| name != "self" || net.transport == "self");
        assert!(
            self.hosts == 0 || used.contains(&"shm"),
            "no memory was shared"
        );
        used.retain(|&name| name != "shm" || self.hosts == 0);
        used.dedup();
        let as_intended = used == [net.transport] || used.is_empty() && self.silent;
        assert!(as_intended, "the traffic took {used:?}, not {}", net.name);
        if let Some(counts) = run.fabric.as_ref().map(Fabric::counts) {
            let left = (counts.allocated, counts.registered, counts.imported);
            assert_eq!((counts.violations, left), (0, (0, 0, 0)), "{counts:?}");
        }
    }

    fn run_rank(&self, run: &Arc<Run>, mut member: Threads, body: &dyn Fn(&Worker)) -> Counters {
        RUN.with(|cell| drop(cell.set(Arc::clone(run))));
        let mut settings = self.settings.clone();
        run.net.select(&mut settings);
        let worker = match &run.fabric {
            fabric if self.hosts != 0 => {
                raw::worker(engine_on_host(&mut member, settings, fabric, self.hosts))
            }
            Some(fabric) => raw::worker(sim_engine(fabric, settings, member.rank(), self.ranks)),
            None => Worker::new(&mut member, settings),
        };
        let worker = or_exit(|| worker.unwrap());
        or_exit(|| body(&worker));
        let counters = worker.counters();
        worker.close().unwrap();
        counters
    }
}

/// Ends the process on a panic, so that the other ranks' errors do not bury the first.
fn or_exit<T>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| std::process::exit(101))
}

/// The engine of a rank that finds the shared memory of only every `hosts`-th rank.
fn engine_on_host(
    member: &mut Threads,
    mut settings: Settings,
    fabric: &Option<Fabric>,
    hosts: u32,
) -> Engine {
    let rank = member.rank();
    (settings.transports.get_or_insert_default()).insert(0, "shm".into());
    let mut endpoint = Endpoint::open(settings, rank, member.size()).unwrap();
    if let Some(fabric) = fabric {
        endpoint.add(fabric.open(endpoint.config()).unwrap());
    }
    endpoint.set_host(1 + u64::from(rank % hosts));
    let mut addresses = member.all_gather(&endpoint.address()).unwrap();
    for (_, address) in (0..)
        .zip(&mut addresses)
        .filter(|(peer, _)| peer % hosts != rank % hosts)
    {
        let name = address.windows(3).position(|name| name == b"shm").unwrap();
        address[name..name + 3].copy_from_slice(b"far");
    }
    Engine::new(endpoint, Box::new(raw::Addresses::new(&addresses))).unwrap()
}

/// The engine of one rank of `size` on a fabric. It needs no other rank to be open.
pub fn sim_engine(fabric: &Fabric, settings: Settings, rank: u32, size: u32) -> Engine {
    let mut endpoint = Endpoint::new(settings.clone(), rank, size).unwrap();
    endpoint.add(fabric.open(endpoint.config()).unwrap());
    // Addresses are a prefix that all ranks share, and then the fabric's own.
    let mut prefix = endpoint.address();
    prefix.truncate(prefix.len() - fabric.address(rank).len());
    let fabric = fabric.clone();
    let directory = move |rank| Ok([&prefix[..], &fabric.address(rank)].concat());
    Engine::new(endpoint, Box::new(directory)).unwrap()
}

fn this_run() -> Arc<Run> {
    RUN.with(|run| Arc::clone(run.get().expect("this thread is a rank of a job")))
}

/// The transport that this rank runs on.
pub fn net() -> Net {
    this_run().net
}

/// The fabric that this rank runs on, if it is simulated.
pub fn fabric() -> Option<Fabric> {
    this_run().fabric.clone()
}

/// Waits for all ranks to call it, without any call into the library.
pub fn meet() {
    this_run().barrier.wait();
}

/// Waits for all ranks to call it, making progress but sending nothing.
pub fn meet_polling(worker: &Worker) {
    let run = this_run();
    let goal = (run.arrivals.fetch_add(1, SeqCst) / run.ranks + 1) * run.ranks;
    poll_until(worker, || run.arrivals.load(SeqCst) >= goal);
}

/// Makes progress until `done`.
pub fn poll_until(worker: &Worker, mut done: impl FnMut() -> bool) {
    let mut idle = 0u32;
    while !done() {
        idle = if worker.progress() { 0 } else { idle + 1 };
        match idle {
            0 => {}
            1..20 => thread::yield_now(),
            _ => thread::sleep(Duration::from_micros(50)),
        }
    }
}
