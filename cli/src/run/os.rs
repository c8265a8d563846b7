//! The system calls for signals, children and CPU affinity.

#![allow(unsafe_code)]

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{fs, io, mem, ptr};

use libc::{c_int, c_ulong};
use rustix::process::{self, Pid, Signal, WaitOptions};

const FORWARDED: [Signal; 6] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
];

/// The most CPUs that Linux can be built for; `cpu_set_t` and rustix's set stop at 1,024.
const MAX_CPUS: usize = 8192;
const WORD: usize = c_ulong::BITS as usize;
type CpuMask = [c_ulong; MAX_CPUS / WORD];

fn checked(result: c_int) -> io::Result<()> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

fn signal_set(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    // SAFETY: a `sigset_t` is plain integers, and the calls write only within it.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// The launcher's word to the supervisor that the ranks are to get a signal.
///
/// It travels as a real-time signal. The signal itself would merge with, or be taken for, the one
/// that the supervisor gets as a member of the process group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Relay {
    pub signal: Signal,
    /// The process group has got it, so only the ranks that have left the group lack it.
    pub group_has_it: bool,
}

impl Relay {
    /// Each one, with the number of the signal that carries it.
    fn all() -> impl Iterator<Item = (Self, c_int)> {
        let both = |signal| {
            [false, true].map(|group_has_it| Self {
                signal,
                group_has_it,
            })
        };
        FORWARDED.into_iter().flat_map(both).zip(libc::SIGRTMIN()..)
    }

    pub fn send(self, supervisor: u32) {
        if let Some((_, carrier)) = Self::all().find(|&(relay, _)| relay == self) {
            // SAFETY: it is one of the real-time signals that the C library leaves to programs.
            kill(supervisor, unsafe { Signal::from_raw_unchecked(carrier) });
        }
    }
}

/// Takes one of `set`, which must be blocked, if it is pending or comes in time.
fn take_signal(set: &libc::sigset_t, patience: Duration) -> Option<(c_int, libc::siginfo_t)> {
    let timeout = libc::timespec {
        tv_sec: patience.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: patience.subsec_nanos() as _,
    };
    // SAFETY: all zeros is a valid `siginfo_t`, and all three pointers are to live values.
    let (signal, info) = unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        (libc::sigtimedwait(set, &mut info, &timeout), info)
    };
    (signal > 0).then_some((signal, info))
}

/// While it lives, SIGCHLD, the forwarded signals and their relays wait to be asked for.
pub(super) struct Signals {
    blocked: libc::sigset_t,
    before: libc::sigset_t,
}

impl Signals {
    /// Blocks them in this thread and the threads that it starts. Those that the caller had
    /// ignored, as `nohup` does, stay ignored.
    pub fn block() -> Self {
        let wanted = FORWARDED
            .map(Signal::as_raw)
            .into_iter()
            .filter(|&s| !is_ignored(s));
        let carriers = Relay::all().map(|(_, carrier)| carrier);
        let blocked = signal_set(wanted.chain(carriers).chain([libc::SIGCHLD]));
        let mut before = signal_set([]);
        // SAFETY: both sets are initialised, and `SIG_DFL` installs no code. An ignored SIGCHLD
        // would make the kernel discard exit codes.
        unsafe {
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        }
        Self { blocked, before }
    }

    /// Waits for any blocked signal, and returns it if it is one of those that are forwarded.
    pub fn next_to_forward(&self, patience: Duration) -> Option<Relay> {
        let (number, info) = take_signal(&self.blocked, patience)?;
        let signal = FORWARDED
            .into_iter()
            .find(|signal| signal.as_raw() == number)?;
        // A terminal sends these to the whole process group.
        let is_key = matches!(signal, Signal::INT | Signal::QUIT);
        let group_has_it = is_key && info.si_code == libc::SI_KERNEL;
        Some(Relay {
            signal,
            group_has_it,
        })
    }

    /// Waits for any blocked signal, and returns the relay that it carries, if any.
    pub fn next_relay(&self, patience: Duration) -> Option<Relay> {
        let (number, _) = take_signal(&self.blocked, patience)?;
        Relay::all().find_map(|(relay, carrier)| (carrier == number).then_some(relay))
    }

    /// Takes a signal if it is pending, and says whether it was.
    pub fn take(&self, signal: Signal) -> bool {
        take_signal(&signal_set([signal.as_raw()]), Duration::ZERO).is_some()
    }

    /// Takes the forwarded signals that are pending.
    pub fn take_pending(&self) -> impl Iterator<Item = Signal> {
        FORWARDED.into_iter().filter(|&signal| self.take(signal))
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        // SAFETY: `before` is the initialised set that `block` saved.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, ptr::null_mut()) };
    }
}

/// Signals a child that has not been reaped.
pub(super) fn kill(child: u32, signal: Signal) {
    Pid::from_raw(child as i32).map(|child| process::kill_process(child, signal));
}

/// Whether a child is still in this process's group.
pub(super) fn is_in_group(child: u32) -> bool {
    process::getpgid(Pid::from_raw(child as i32)) == process::getpgid(None)
}

/// Makes orphaned descendants our children.
pub(super) fn adopt_orphans() -> io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// Kills and reaps every child but the `spared`, and so in turn the orphans that those leave.
pub(super) fn kill_children(spared: &[u32]) {
    loop {
        let doomed = children().filter(|pid| !spared.contains(pid));
        let mut killed = Vec::from_iter(doomed.filter_map(|pid| Pid::from_raw(pid as i32)));
        // One that has changed its user cannot be killed, and must not be waited for.
        killed.retain(|&pid| process::kill_process(pid, Signal::KILL).is_ok());
        if killed.is_empty() {
            return;
        }
        for pid in killed {
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
        }
    }
}

/// Makes our parent's death raise SIGCHLD.
pub(super) fn watch_parent() -> io::Result<()> {
    Ok(process::set_parent_process_death_signal(Some(
        Signal::CHILD,
    ))?)
}

/// Makes a rank start with no signal blocked, on `cpu` if given, and die with the calling thread.
pub(super) fn prepare_rank(command: &mut Command, cpu: Option<usize>) {
    let supervisor = process::getpid();
    let nothing = signal_set([]);
    // SAFETY: the closure allocates nothing, takes no lock and makes only plain system calls, with
    // pointers to values that it owns.
    unsafe {
        command.pre_exec(move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() != Some(supervisor) {
                return Err(io::Error::from_raw_os_error(libc::ESRCH));
            }
            if let Some(cpu) = cpu {
                allow_only(&[cpu])?;
            }
            checked(libc::sigprocmask(
                libc::SIG_SETMASK,
                &nothing,
                ptr::null_mut(),
            ))
        });
    }
}

pub(super) fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mut mask: CpuMask = [0; MAX_CPUS / WORD];
    // SAFETY: the length passed is that of `mask`.
    checked(unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) })?;
    let allowed = |cpu: &usize| (mask[cpu / WORD] >> (cpu % WORD)) & 1 == 1;
    Ok((0..MAX_CPUS).filter(allowed).collect())
}

/// Keeps this thread, and the processes that it starts, on some of the [`allowed_cpus`].
pub(super) fn allow_only(cpus: &[usize]) -> io::Result<()> {
    let mut mask: CpuMask = [0; MAX_CPUS / WORD];
    for cpu in cpus {
        mask[cpu / WORD] |= 1 << (cpu % WORD);
    }
    // SAFETY: the length passed is that of `mask`.
    checked(unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) })
}

/// A child that has exited, if any has. It is an error if there are no children.
pub(super) fn reap() -> io::Result<Option<(u32, ExitStatus)>> {
    let exited = process::wait(WaitOptions::NOHANG)?;
    Ok(exited.map(|(pid, status)| {
        (
            pid.as_raw_pid() as u32,
            ExitStatus::from_raw(status.as_raw()),
        )
    }))
}

/// The children of this process, adopted ones included. Not every kernel has the `children` file.
pub(super) fn children() -> impl Iterator<Item = u32> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        // "pid (name) state parent ...", where the name may hold any bytes.
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let rest = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let parent: u32 = rest.split_whitespace().nth(1)?.parse().ok()?;
        (parent == std::process::id()).then_some(pid)
    })
}

/// The code that a shell would give: a death by signal is 128 plus its number.
pub(super) fn exit_code(status: ExitStatus) -> u8 {
    let by_signal = || 128 + status.signal().unwrap_or(0);
    status.code().unwrap_or_else(by_signal) as u8
}

/// How a process ended, as the rest of a sentence.
pub(super) fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with code {code}"),
        // It displays as "signal: 9 (SIGKILL)".
        None => format!("was killed by {}", status.to_string().replace(':', "")),
    }
}
