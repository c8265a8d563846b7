//! A work queue under tokio. Rank 0 hands out texts, and the others count their words.
//!
//! One job is slow the first time, and is given to a second worker. Another makes its worker panic.
//! The rest finish the work, and stop when they are told to. It needs three ranks or more.
//!
//! `cargo build --example work_queue && cargo run -- run -n 4 --keep-going -- target/debug/examples/work_queue`

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use taglane::{Any, Departed, Error, ProgressThread, SharedCommunicator, Worker};
use tokio::time::{Instant, sleep, sleep_until};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ORDERS: i32 = 1;
const ANSWERS: i32 = 2;
const LONGEST_MESSAGE: usize = 1 << 20;
const JOBS: usize = 24;
const PATIENCE: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
enum Order {
    Count {
        job: usize,
        text: String,
        is_retry: bool,
    },
    Stop,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    job: usize,
    words: usize,
}

/// What the supervisor has seen.
#[derive(Debug, Default)]
pub struct Summary {
    /// How many words each job's text has.
    pub words: HashMap<usize, usize>,
    /// How many jobs took too long.
    pub timeouts: usize,
    /// How each worker left.
    pub departures: Vec<Departed>,
}

/// Hands out every job, until each has an answer, and then stops the workers.
pub async fn supervise(world: &SharedCommunicator) -> Result<Summary> {
    let mut answers = world.messages::<u8>(Any, ANSWERS, LONGEST_MESSAGE);
    let (mut departures, mut summary) = (world.departures()?, Summary::default());
    let mut waiting: VecDeque<_> = (0..JOBS).map(|job| (job, false)).collect();
    let mut idle: Vec<u32> = (1..world.size()).collect();
    let mut running: HashMap<u32, (usize, Instant)> = HashMap::new();
    while summary.words.len() < JOBS {
        while let (Some(&rank), Some(&(job, is_retry))) = (idle.last(), waiting.front()) {
            let text = "word ".repeat(100 * job * job);
            let order = serde_json::to_vec(&Order::Count {
                job,
                text,
                is_retry,
            })?;
            if world.isend(order, rank, ORDERS).await.is_ok() {
                running.insert(rank, (job, Instant::now() + PATIENCE));
                waiting.pop_front();
            }
            idle.pop();
        }
        let due = running.iter().map(|(&rank, &(_, due))| (due, rank)).min();
        // The branches that lose are dropped, and lose nothing.
        let unfinished = tokio::select! {
            Some(message) = answers.next() => {
                let (bytes, status) = match message {
                    // A worker died with its answer on the way. Its departure requeues the job.
                    Err(Error::PeerGone { .. }) => continue,
                    message => message?,
                };
                let Answer { job, words } = serde_json::from_slice(&bytes)?;
                summary.words.insert(job, words);
                running.remove(&status.source());
                idle.push(status.source());
                None
            }
            Some(gone) = departures.next() => {
                idle.retain(|&rank| rank != gone.rank);
                let job = running.remove(&gone.rank);
                summary.departures.push(gone);
                job
            }
            () = sleep_until(due.map_or_else(Instant::now, |due| due.0)), if due.is_some() => {
                summary.timeouts += 1;
                due.and_then(|(_, rank)| running.remove(&rank))
            }
            else => return Err("no worker is left".into()),
        };
        waiting.extend(unfinished.map(|(job, _)| (job, true)));
    }
    for rank in 1..world.size() {
        let stop = serde_json::to_vec(&Order::Stop)?;
        match world.isend(stop, rank, ORDERS).await {
            Err(failure) if !matches!(failure.error, Error::PeerGone { .. }) => {
                return Err(failure.error.into());
            }
            _ => {}
        }
    }
    while let Some(gone) = departures.next().await {
        summary.departures.push(gone);
    }
    Ok(summary)
}

/// Answers orders until it is told to stop, or the supervisor is gone.
pub async fn work(world: &SharedCommunicator) -> Result<()> {
    let mut orders = world.messages::<u8>(0, ORDERS, LONGEST_MESSAGE);
    while let Some(message) = orders.next().await {
        let Order::Count {
            job,
            text,
            is_retry,
        } = serde_json::from_slice(&message?.0)?
        else {
            break;
        };
        match job {
            5 if !is_retry => sleep(10 * PATIENCE).await,
            9 if !is_retry => panic!("job {job} crashes its first worker on purpose"),
            _ => {}
        }
        let words = tokio::task::spawn_blocking(move || text.split_whitespace().count()).await?;
        let answer = serde_json::to_vec(&Answer { job, words })?;
        world.isend(answer, 0, ANSWERS).await?;
    }
    Ok(())
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<()> {
    let progress = ProgressThread::spawn(Worker::from_env)?;
    match progress.world().rank() {
        0 => println!("{:#?}", supervise(progress.world()).await?),
        _ => work(progress.world()).await?,
    }
    Ok(progress.close()?)
}
