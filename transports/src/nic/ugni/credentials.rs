//! The job's protection tag and cookie, as Cray's launchers pass them.

use std::str::FromStr;

use crate::{Error, Result};

const PTAG: &str = "PMI_GNI_PTAG";
const COOKIE: &str = "PMI_GNI_COOKIE";
const DEVICE: &str = "PMI_GNI_DEV_ID";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Credentials {
    pub ptag: u8,
    pub cookie: u32,
    pub device: u32,
    /// Whether a launcher gave them. If not they are zero, and the library judges that.
    pub given: bool,
}

fn list<T: FromStr>(name: &str, text: Option<String>) -> Result<Vec<T>> {
    let text = text.unwrap_or_default();
    let items: Option<_> = text.split_terminator(':').map(|n| n.parse().ok()).collect();
    items.ok_or_else(|| {
        Error::Unavailable(format!(
            "{name} is {text:?}, not a list of numbers in range"
        ))
    })
}

impl Credentials {
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let ptags: Vec<u8> = list(PTAG, variable(PTAG))?;
        // Launchers have printed the cookie both signed and unsigned.
        let cookies: Vec<i64> = list(COOKIE, variable(COOKIE))?;
        let devices: Vec<u32> = list(DEVICE, variable(DEVICE))?;
        if ptags.is_empty() != cookies.is_empty() {
            let cause = format!("only one of {PTAG} and {COOKIE} is set");
            return Err(Error::Unavailable(cause));
        }
        // The first pair is the one that MPI and DMAPP use, so take the last.
        let pair = ptags.into_iter().zip(cookies).next_back();
        let (ptag, cookie) = pair.unwrap_or_default();
        if !(i32::MIN.into()..=u32::MAX.into()).contains(&cookie) {
            let cause = format!("{COOKIE} holds {cookie}, which has more than 32 bits");
            return Err(Error::Unavailable(cause));
        }
        Ok(Self {
            ptag,
            cookie: cookie as u32,
            device: devices.first().copied().unwrap_or(0),
            given: pair.is_some(),
        })
    }

    /// What to add to the library's refusal.
    pub fn advice(&self) -> String {
        match self.given {
            true => format!("the credentials came from {PTAG} and {COOKIE}"),
            false => format!("{PTAG} and {COOKIE} are not set: start the job with aprun or srun"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(ptag: &str, cookie: &str) -> Result<(u8, u32)> {
        let variable = |name: &str| match name {
            PTAG => Some(ptag.into()),
            COOKIE => Some(cookie.into()),
            _ => None,
        };
        Credentials::read(variable).map(|c| (c.ptag, c.cookie))
    }

    #[test]
    fn the_last_whole_pair_is_taken() {
        assert_eq!(read("7", "9"), Ok((7, 9)));
        assert_eq!(read("7:8", "9:4000000000"), Ok((8, 4_000_000_000)));
        assert_eq!(read("7:8", "9"), Ok((7, 9)));
        assert_eq!(read("7:", "-1:"), Ok((7, u32::MAX)));
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (ptag, cookie, name) in [
            ("256", "1", PTAG),
            ("1", "x", COOKIE),
            ("1", "4294967296", COOKIE),
            ("1", "", COOKIE),
        ] {
            assert!(read(ptag, cookie).unwrap_err().to_string().contains(name));
        }
    }
}
