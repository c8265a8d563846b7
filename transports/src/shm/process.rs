//! Another process as `/proc` shows it: whether it lives, and the files that it holds.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use taglane_sys::reserve::{self, Brief};
use taglane_sys::{Errno, errno, file, process};

/// A process, told from any other that has had its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    /// In clock ticks since boot.
    pub started: u64,
}

/// A descriptor of some process, and the inode that it must lead to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle {
    pub fd: u32,
    pub inode: u64,
}

/// What became of a process and one of its descriptors.
pub enum Fate {
    /// This thread of it holds the descriptor.
    Holds(u32),
    /// It runs on without the descriptor.
    Closed,
    /// None of its threads will run again.
    Dead,
    /// It cannot be examined, which is no reason to think it dead.
    Unknown(io::Error),
}

impl Handle {
    pub fn of(file: &File) -> io::Result<Self> {
        Ok(Self {
            fd: file.as_raw_fd() as u32,
            inode: file.metadata()?.ino(),
        })
    }

    /// Checks that a thread holds it, with one system call and no descriptor.
    pub fn check(self, thread: u32) -> io::Result<()> {
        self.with_path(thread, |path| self.expect(&fs::metadata(path)?))
    }

    /// Opens a thread's file for reading and writing.
    pub fn open(self, thread: u32) -> io::Result<Brief<File>> {
        // The number may have been reused for a device, and merely opening one can have effects.
        self.check(thread)?;
        let file = self.with_path(thread, |path| {
            reserve::open(|| file::open_nonblocking(path))
        })?;
        self.expect_in(&file).map(|()| file)
    }

    /// Checks that an open file is the one that it names.
    pub fn expect_in(self, file: &File) -> io::Result<()> {
        self.expect(&file.metadata()?)
    }

    fn expect(self, found: &fs::Metadata) -> io::Result<()> {
        if found.ino() == self.inode {
            Ok(())
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    /// The path is built on the stack, because a warm wait must not allocate.
    fn with_path<T>(self, thread: u32, act: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
        let mut path = io::Cursor::new([0; 32]);
        write!(path, "/proc/{thread}/fd/{}", self.fd)?;
        act(str::from_utf8(&path.get_ref()[..path.position() as usize])
            .map_err(io::Error::other)?)
    }
}

impl Process {
    pub fn current() -> io::Result<Self> {
        let pid = std::process::id();
        if fs::read_link("/proc/self")?.as_os_str() != pid.to_string().as_str() {
            return Err(io::Error::other("it belongs to another pid namespace"));
        }
        Ok(Self {
            pid,
            started: Stat::read(pid)?.started,
        })
    }

    /// The parent of the process that now has an id, if it has one that can be seen.
    pub fn parent_of(pid: u32) -> Option<u32> {
        Some(Stat::read(pid).ok()?.parent).filter(|&parent| parent != 0)
    }

    /// Whether it runs as this process's user and group, or is hidden or gone.
    pub fn may_be_ours(self) -> bool {
        let found = fs::metadata(format!("/proc/{}", self.pid)).ok();
        found.is_none_or(|found| (found.uid(), found.gid()) == process::credentials())
    }

    /// Whether none of its threads will run again.
    pub fn is_dead(self) -> bool {
        match self.running_thread() {
            Ok(thread) => thread.is_none(),
            Err(_) => process::is_vacant(self.pid),
        }
    }

    /// Whether each thread was seen to be stopped, by a signal or a debugger, during this call. A
    /// thread stops only before or after a system call, never within one.
    pub fn is_stopped(self) -> bool {
        let is_stopped = |&thread: &u32| Stat::read(thread).is_ok_and(|s| s.stopped || s.exiting);
        (self.threads()).is_ok_and(|threads| threads.iter().all(is_stopped))
    }

    fn threads(self) -> io::Result<Brief<Vec<u32>>> {
        reserve::open(|| {
            let mut threads = Vec::new();
            for entry in fs::read_dir(format!("/proc/{}/task", self.pid))? {
                threads.extend(
                    entry?
                        .file_name()
                        .to_str()
                        .and_then(|id| id.parse::<u32>().ok()),
                );
            }
            Ok(threads)
        })
    }

    /// Finds out what became of the process and a descriptor of its.
    pub fn examine(self, handle: Handle) -> Fate {
        loop {
            let thread = match self.running_thread() {
                Ok(Some(thread)) => thread,
                Ok(None) => return Fate::Dead,
                Err(_) if process::is_vacant(self.pid) => return Fate::Dead,
                Err(error) => return Fate::Unknown(error),
            };
            let Err(error) = handle.check(thread) else {
                return Fate::Holds(thread);
            };
            // A thread that began to exit meanwhile has lost its descriptors, so ask another.
            match Stat::read(thread) {
                Ok(stat) if stat.exiting => {}
                Ok(_) if error.kind() == io::ErrorKind::NotFound => return Fate::Closed,
                Ok(_) => return Fate::Unknown(error),
                Err(error) if has_vanished(&error) => {}
                Err(error) => return Fate::Unknown(error),
            }
        }
    }

    /// A thread that is not exiting. The first may be a zombie while others go on working.
    fn running_thread(self) -> io::Result<Option<u32>> {
        let first = Stat::read(self.pid)?;
        if first.started != self.started {
            return Ok(None);
        }
        if !first.exiting {
            return Ok(Some(self.pid));
        }
        for &thread in self.threads()?.iter() {
            match Stat::read(thread) {
                Ok(stat) if !stat.exiting => return Ok(Some(thread)),
                Err(error) if !has_vanished(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }
}

fn has_vanished(error: &io::Error) -> bool {
    matches!(errno(error), Some(Errno::NOENT | Errno::SRCH))
}

/// What matters here of a thread's `stat` file.
#[derive(Debug, PartialEq, Eq)]
struct Stat {
    exiting: bool,
    stopped: bool,
    parent: u32,
    started: u64,
}

impl Stat {
    fn read(thread: u32) -> io::Result<Self> {
        // The file under `task` does not add up the times of all threads, as the one above does.
        let mut path = io::Cursor::new([0; 48]);
        write!(path, "/proc/{thread}/task/{thread}/stat")?;
        let path = str::from_utf8(&path.get_ref()[..path.position() as usize]);
        let mut text = [0; 1024];
        let path = path.map_err(io::Error::other)?;
        let len = io::Read::read(&mut &*reserve::open(|| File::open(path))?, &mut text)?;
        Self::parse(&text[..len]).ok_or_else(|| io::Error::other("its stat file is malformed"))
    }

    fn parse(text: &[u8]) -> Option<Self> {
        const PF_EXITING: u64 = 4;
        // The second field is the program's name in brackets, which may hold any byte.
        let name_end = text.iter().rposition(|&byte| byte == b')')?;
        let mut fields = str::from_utf8(&text[name_end + 1..])
            .ok()?
            .split_ascii_whitespace();
        // These are fields 3, 4, 9 and 22 of proc(5).
        let state = fields.next()?;
        let parent = fields.next()?.parse().ok()?;
        let flags: u64 = fields.nth(4)?.parse().ok()?;
        let started = fields.nth(12)?.parse().ok()?;
        Some(Self {
            exiting: matches!(state, "Z" | "X") || flags & PF_EXITING != 0,
            stopped: matches!(state, "T" | "t"),
            parent,
            started,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_state() {
        let text = b"7 (a) Z \xff) S 1 7 7 0 -1 4194560 9 0 0 0 1 2 0 0 20 0 1 0 4242 99 3";
        assert_eq!(
            Stat::parse(text),
            Some(Stat {
                exiting: false,
                stopped: false,
                parent: 1,
                started: 4242
            })
        );
    }

    #[test]
    fn a_reused_pid_or_descriptor_is_not_the_peer() {
        let file = file::in_memory().unwrap();
        let (me, handle) = (Process::current().unwrap(), Handle::of(&file).unwrap());
        assert!(matches!(me.examine(handle), Fate::Holds(_)));
        let earlier = Process {
            started: me.started - 1,
            ..me
        };
        assert!(matches!(earlier.examine(handle), Fate::Dead));
        let other = Handle {
            inode: handle.inode + 1,
            ..handle
        };
        assert!(matches!(me.examine(other), Fate::Closed));
    }
}
