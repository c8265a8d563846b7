//! Loads and starts a vendor's library, and leaves the process as it found it.

use std::sync::{Mutex, PoisonError};

use taglane_sys::environment::Environment;
use taglane_sys::float::Untrapped;

use crate::driver::{Config, DriverOption};
use crate::error::{Error, Result};

/// A vendor's library, and each copy of it that has been loaded. None is ever unloaded, because
/// they leave threads and exit handlers behind.
pub struct Vendor<T: 'static> {
    /// The file that the loader looks for.
    file: &'static str,
    /// The setting that names another file.
    option: DriverOption,
    /// What to install if it is missing.
    package: &'static str,
    loaded: Mutex<Vec<(String, &'static T)>>,
}

impl<T> Vendor<T> {
    pub const fn new(file: &'static str, option: DriverOption, package: &'static str) -> Self {
        let loaded = Mutex::new(Vec::new());
        Self {
            file,
            option,
            package,
            loaded,
        }
    }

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
        let (_untrapped, environment) = (Untrapped::new(), Environment::save());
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
