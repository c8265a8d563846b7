//! A job whose ranks are processes, which a test can kill.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use taglane::Worker;
use taglane::bootstrap::{Hub, Launched};

use crate::child::{part, scaled};
use crate::{Job, Net};

const ANNOUNCEMENT: &str = "announcing ";

/// The running ranks of a job. Dropping it kills those that are left.
pub struct Processes {
    ranks: Vec<(Child, Receiver<String>)>,
    deadline: Instant,
    hub: Hub,
}

/// Tells the test that started this rank something, for [`Processes::expect`].
pub fn announce(word: &str) {
    println!("{ANNOUNCEMENT}{word}");
}

/// Announces something, and stays out of the library until the test [resumes](Processes::resume)
/// this rank.
pub fn pause(word: &str) {
    announce(word);
    assert_eq!(std::io::stdin().read_line(&mut String::new()).unwrap(), 1);
}

/// Stays out of the library until the process is ended.
pub fn idle() -> ! {
    loop {
        std::thread::park();
    }
}

/// Announces `ready`, and is [idle] from then on.
pub fn wait_to_be_killed() -> ! {
    announce("ready");
    idle()
}

impl Job {
    /// Starts a process for each rank, which joins the job and runs `body`. It gives `None` in a
    /// child that is on its way to a later part of the test. The simulated fabric cannot do this.
    pub fn spawn(&self, net: Net, body: impl FnOnce(Worker)) -> Option<Processes> {
        let command = part(|| {
            let mut settings = self.settings.clone();
            net.select(&mut settings);
            let mut launched = Launched::from_env().unwrap().unwrap();
            body(Worker::new(&mut launched, settings).unwrap());
        })?;
        let mut hub = Hub::new(self.ranks);
        let start = |_| {
            let mut command = command(&[]);
            command.envs(net.env());
            command.stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut child = hub.spawn(command).unwrap();
            let lines = BufReader::new(child.stdout.take().unwrap()).lines();
            let (sender, words) = channel();
            thread::spawn(move || {
                for line in lines.map_while(Result::ok) {
                    if let Some((_, word)) = line.split_once(ANNOUNCEMENT) {
                        let _ = sender.send(word.to_owned());
                    }
                }
            });
            (child, words)
        };
        Some(Processes {
            ranks: (0..self.ranks).map(start).collect(),
            deadline: Instant::now() + scaled(self.deadline),
            hub,
        })
    }
}

impl Processes {
    /// The process id of a rank.
    pub fn id(&self, rank: u32) -> u32 {
        self.ranks[rank as usize].0.id()
    }

    /// The next thing that a rank [announces](announce).
    #[track_caller]
    pub fn hear(&self, rank: u32) -> String {
        let left = self.deadline.saturating_duration_since(Instant::now());
        match self.ranks[rank as usize].1.recv_timeout(left) {
            Ok(word) => word,
            Err(why) => panic!("rank {rank} announced nothing: {why}"),
        }
    }

    /// Waits for a rank to [`announce`] this next.
    #[track_caller]
    pub fn expect(&self, rank: u32, word: &str) {
        assert_eq!(self.hear(rank), word, "from rank {rank}");
    }

    /// Ends a rank's present or next [`pause`], unless the rank has ended.
    pub fn resume(&self, rank: u32) {
        let _ = writeln!(self.ranks[rank as usize].0.stdin.as_ref().unwrap());
    }

    /// Sends a rank SIGKILL, and waits until it is gone.
    pub fn kill(&mut self, rank: u32) {
        self.ranks[rank as usize].0.kill().unwrap();
        self.wait(rank);
    }

    /// Waits for a rank to end.
    #[track_caller]
    pub fn wait(&mut self, rank: u32) -> ExitStatus {
        loop {
            if let Some(status) = self.ranks[rank as usize].0.try_wait().unwrap() {
                self.hub.exited(rank);
                return status;
            }
            assert!(Instant::now() < self.deadline, "rank {rank} hangs");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Waits for every rank, and panics unless all but the `killed` succeed.
    #[track_caller]
    pub fn finish(mut self, killed: &[u32]) {
        for rank in 0..self.ranks.len() as u32 {
            let status = self.wait(rank);
            let expected = status.success() || killed.contains(&rank);
            assert!(expected, "rank {rank} ended with {status}");
        }
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for (child, _) in &mut self.ranks {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
