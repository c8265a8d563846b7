//! Second processes: this test binary, run again.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStderr, Command, Stdio};

use taglane_transports::{Outcome, Peer};

use crate::rank::{Rank, wait};

const ROLE: &str = "OFI_TEST_ROLE";

/// How many pieces the `burst` order sends, and their length.
pub const PIECES: usize = 40;
pub const PIECE: usize = 1000;

fn command(wrapper: &[&str], test: &str, role: &str) -> Command {
    let binary = std::env::current_exe().unwrap();
    let mut command = Command::new("timeout");
    command
        .args(["-s", "KILL", "300"])
        .args(wrapper)
        .arg(binary);
    command.args([test, "--exact", "--include-ignored", "--nocapture"]);
    command.env(ROLE, role).env("FI_TCP_IFACE", "lo");
    command
}

/// Runs the body of the test called `test` in a process of its own, started through `wrapper`.
pub fn alone(test: &str, wrapper: &[&str], body: impl FnOnce()) {
    if std::env::var_os(ROLE).is_some() {
        return body();
    }
    let output = command(wrapper, test, "alone").output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let passed = output.status.success() && out.contains(" 1 passed");
    assert!(passed, "{}\n{out}{err}", output.status);
}

fn encode(card: &[Vec<u8>; 2]) -> String {
    let hex = |bytes: &Vec<u8>| bytes.iter().map(|b| format!("{b:02x}")).collect::<String>();
    card.each_ref().map(hex).join(" ")
}

fn decode(line: &str) -> [Vec<u8>; 2] {
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
    let fields: [&str; 2] = line.split_once(' ').unwrap().into();
    fields.map(|hex| hex.as_bytes().chunks(2).map(byte).collect())
}

/// A rank in another process. It makes no calls except to carry out an order.
pub struct Other {
    child: Child,
    answers: BufReader<ChildStderr>,
    pub process: i32,
}

impl Other {
    /// Starts it, and connects it with `here`, which is rank 0.
    pub fn start(provider: &str, rank: Peer, here: &mut Rank) -> Self {
        let (other, card) = Self::unknown(provider, rank, here);
        here.connect(rank, &card);
        other
    }

    /// Starts it and connects it to `here`, but not `here` to it. Its card comes with it.
    pub fn unknown(provider: &str, rank: Peer, here: &mut Rank) -> (Self, [Vec<u8>; 2]) {
        let mut command = command(&[], "process::other_rank", &format!("{provider} {rank}"));
        command.stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        let mut other = Self {
            answers: BufReader::new(child.stderr.take().unwrap()),
            child,
            process: 0,
        };
        other.process = other.answer().parse().unwrap();
        other.order(&encode(&here.card()));
        let card = decode(&other.answer());
        (other, card)
    }

    pub fn order(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    fn answer(&mut self) -> String {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        let answer = line.trim_end().strip_prefix("> ");
        answer.unwrap_or_else(|| panic!("it said {line:?}")).into()
    }

    /// Swaps a signal each way, so that the provider is connected, and leaves it idle.
    pub fn shake_hands(&mut self, rank: Peer, here: &mut Rank) {
        self.order("shake");
        here.events.clear();
        assert_eq!(here.send(rank, 0, 0, 1), Ok(Outcome::Pending));
        here.until("the handshake", |here| {
            here.completed(1).is_some() && here.signal() == rank.into()
        });
        assert_eq!(self.answer(), "shaken");
        here.events.clear();
    }

    pub fn kill(&mut self) {
        // SAFETY: the process is our own, and has not been waited for.
        unsafe { libc::kill(self.process, libc::SIGKILL) };
        self.child.wait().unwrap();
    }

    /// Lets it finish its orders and close.
    pub fn finish(&mut self) {
        self.child.stdin = None;
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.child.stdin = None;
            let _ = self.child.wait();
        }
    }
}

#[test]
#[ignore = "the second process of other tests"]
fn other_rank() {
    let role = std::env::var(ROLE).expect("only other tests start this one");
    let (provider, number) = role.split_once(' ').unwrap();
    let mut rank = Rank::new(provider, number.parse().unwrap());
    let mut orders = std::io::stdin().lines().map(Result::unwrap);
    eprintln!("> {}", std::process::id());
    rank.connect(0, &decode(&orders.next().unwrap()));
    eprintln!("> {}", encode(&rank.card()));
    for order in orders {
        match order.as_str() {
            "shake" => {
                rank.until("the handshake", |rank| rank.signal() == 1);
                let value = number.parse().unwrap();
                assert_eq!(rank.send(0, 0, 0, value), Ok(Outcome::Pending));
                rank.until("its completion", |rank| rank.completed(value).is_some());
                eprintln!("> shaken");
            }
            "serve" => rank.until("the last signal", |rank| rank.signal() == u64::MAX),
            "ring" => rank.transport.notify(0),
            "burst" => {
                rank.data()[..PIECES * PIECE].fill(7);
                for piece in 0..PIECES {
                    wait("room", || {
                        let outcome = rank.send(0, piece * PIECE, PIECE, piece as u64 + 1);
                        rank.step();
                        outcome.unwrap() == Outcome::Pending
                    });
                }
            }
            "exit" => std::process::exit(0),
            _ => panic!("unknown order {order}"),
        }
    }
}
