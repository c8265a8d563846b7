//! Settings: reading the caller's, and listing them all.

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, PoisonError};

use taglane::{Error, Settings};

use crate::arguments::{array, required};
use crate::error::{Fault, Result, TAGLANE_ERROR_SETTINGS};
use crate::objects::guard;

/// One line of `taglane_settings_list`.
#[repr(C)]
pub struct taglane_setting {
    /// The name of the variable.
    pub name: *const c_char,
    /// Its value, written as the variable accepts it, or NULL if it is unset and the default in `help`
    /// applies.
    pub value: *const c_char,
    /// The values that it accepts.
    pub accepts: *const c_char,
    /// What it does, in one line.
    pub help: *const c_char,
}

/// Each different text that has been listed. None is freed, so a list belongs to no worker or thread.
static TEXTS: Mutex<Vec<CString>> = Mutex::new(Vec::new());

fn lasting(text: &str) -> *const c_char {
    let text = CString::new(text).unwrap_or_default();
    let mut texts = TEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    let index = texts.iter().position(|known| *known == text);
    let index = index.unwrap_or_else(|| {
        texts.push(text);
        texts.len() - 1
    });
    texts[index].as_ptr()
}

/// # Safety
/// Unless it is null, `list` must point to strings, ended by a null pointer.
pub(crate) unsafe fn settings_of(mut list: *const *const c_char) -> Result<Settings> {
    // This also warns of misspelt variables.
    Settings::from_env().map_err(Error::from)?;
    let mut variables: Vec<(OsString, OsString)> = std::env::vars_os().collect();
    // SAFETY: by the caller's contract, the list goes on until a null pointer.
    while let Some(&text) = unsafe { list.as_ref() }.filter(|text| !text.is_null()) {
        // SAFETY: by the caller's contract.
        let (name, value) = setting_of(unsafe { CStr::from_ptr(text) })?;
        variables.retain(|(other, _)| other != name);
        variables.push((name.into(), value.into()));
        list = list.wrapping_add(1);
    }
    Ok(Settings::from_vars(variables).map_err(Error::from)?.0)
}

fn setting_of(text: &CStr) -> Result<(&OsStr, &OsStr)> {
    let refuse = |why: &str| Fault::new(TAGLANE_ERROR_SETTINGS, &why);
    let mut parts = text.to_bytes().splitn(2, |&byte| byte == b'=');
    let name = parts.next().filter(|name| name.starts_with(b"TAGLANE_"));
    let (Some(name), Some(value)) = (name, parts.next()) else {
        return Err(refuse(&format!(
            "the setting {text:?} is not TAGLANE_NAME=VALUE"
        )));
    };
    let setting = (OsStr::from_bytes(name), OsStr::from_bytes(value));
    let (_, warnings) = Settings::from_vars([setting]).map_err(Error::from)?;
    warnings
        .first()
        .map_or(Ok(setting), |unknown| Err(refuse(unknown)))
}

/// Counts all settings, the transports' included, and lists the first `capacity` with the values that
/// a worker would have. `settings` is as in `taglane_worker_options`, and may be NULL. It needs no
/// worker, so it can check them before a job starts. A transport's own numbers, paths and names are
/// checked only when it opens. The texts last as long as the process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_settings_list(
    settings: *const *const c_char,
    list: *mut taglane_setting,
    capacity: usize,
    count: Option<&mut usize>,
) -> c_int {
    guard(|| {
        // SAFETY: the caller keeps to the header.
        let (settings, list) = unsafe { (settings_of(settings)?, array(list, capacity, "list")?) };
        let all = settings.list();
        *required(count, "count")? = all.len();
        for (out, setting) in list.iter_mut().zip(all) {
            *out = taglane_setting {
                name: lasting(setting.name),
                value: setting.value.as_deref().map_or(std::ptr::null(), lasting),
                accepts: lasting(&setting.accepts),
                help: lasting(setting.help),
            };
        }
        Ok(())
    })
}
