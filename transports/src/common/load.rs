//! Loads and starts a vendor's library, and leaves the process as it found it.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};

use super::float::Untrapped;
use crate::driver::{Config, DriverOption};
use crate::error::{Error, Result};

unsafe extern "C" {
    static environ: AtomicPtr<*const c_char>;
}

/// A vendor's library, and each copy of it that has been loaded. None is ever unloaded, because
/// they leave threads and exit handlers behind.
pub struct Vendor<T: 'static> {
    /// The file that the loader looks for.
    pub file: &'static str,
    /// The setting that names another file.
    pub option: DriverOption,
    /// What to install if it is missing.
    pub package: &'static str,
    pub loaded: Mutex<Vec<(String, &'static T)>>,
}

impl<T> Vendor<T> {
    /// The path that `config` chooses.
    pub fn path<'a>(&self, config: &'a Config) -> &'a str {
        let path = config.option(&self.option).filter(|path| !path.is_empty());
        path.unwrap_or(self.file)
    }

    /// Runs `open` with the library, which `load` loads from a path if this is its first use.
    ///
    /// Both run without floating-point traps, and what they change in the environment is undone.
    /// Libraries start one at a time, since the environment is the whole process's.
    pub fn start<U>(
        &self,
        config: &Config,
        load: impl FnOnce(&str, &Environment) -> std::result::Result<T, String>,
        open: impl FnOnce(&'static T) -> Result<U>,
    ) -> Result<U> {
        static STARTING: Mutex<()> = Mutex::new(());
        let _alone = STARTING.lock().unwrap_or_else(PoisonError::into_inner);
        let (_untrapped, environment) = (Untrapped::new(), Environment(entries()));
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let path = self.path(config);
        if let Some(&(_, library)) = loaded.iter().find(|(known, _)| known == path) {
            return open(library);
        }
        let library = load(path, &environment).map_err(|why| {
            let (package, option, file) = (self.package, self.option.name, self.file);
            Error::Unavailable(format!(
                "cannot use {path}: {why}; install {package}, or set {option} to the path of {file}"
            ))
        })?;
        let library = Box::leak(Box::new(library));
        loaded.push((path.to_owned(), library));
        open(library)
    }
}

/// The process's environment as it was. Dropping it puts that back.
///
/// `setenv` may free the list that another thread's `getenv` is reading. So this points `environ`
/// at whole new lists, and leaks them.
pub struct Environment(Vec<*const c_char>);

impl Environment {
    /// Adds each `NAME=value` whose name the user has not set.
    pub fn add_defaults(&self, defaults: &[&'static CStr]) {
        let unset = defaults.iter().filter(|entry| {
            let name = entry.to_bytes().split(|&byte| byte == b'=').next();
            std::env::var_os(OsStr::from_bytes(name.unwrap_or_default())).is_none()
        });
        install([entries(), unset.map(|entry| entry.as_ptr()).collect()].concat());
    }
}

impl Drop for Environment {
    fn drop(&mut self) {
        if entries() != self.0 {
            install(std::mem::take(&mut self.0));
        }
    }
}

fn entries() -> Vec<*const c_char> {
    // SAFETY: `environ` is null or a list that ends with null, and nothing past that is read. A
    // thread that changes the environment while C code may read it is at fault already.
    unsafe {
        let list = environ.load(Ordering::Acquire);
        let all = (0..).map_while(|index| (!list.is_null()).then(|| *list.add(index)));
        all.take_while(|entry| !entry.is_null()).collect()
    }
}

fn install(mut entries: Vec<*const c_char>) {
    entries.push(ptr::null());
    // SAFETY: POSIX lets a program assign `environ`. The list is writable and never freed, and its
    // strings are static or the environment's own, which are never freed either.
    unsafe { environ.store(entries.leak().as_mut_ptr(), Ordering::Release) };
}
