//! The job's protection tag and cookie, as Cray's launchers pass them.

use std::str::FromStr;

use crate::{Error, Result};

const PTAG: &str = "PMI_GNI_PTAG";
const COOKIE: &str = "PMI_GNI_COOKIE";
const DEVICE: &str = "PMI_GNI_DEV_ID";
/// Slurm sets this itself. The others come from Cray's PMI library, which not every program starts.
const SLURM: &str = "CRAY_COOKIES";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Credentials {
    pub ptag: u8,
    pub cookie: u32,
    pub device: u32,
    /// The variable that gave the cookie. With none, all are zero, and the library judges that.
    source: Option<&'static str>,
}

fn list<T: FromStr>(name: &str, text: Option<String>) -> Result<Vec<T>> {
    let text = text.unwrap_or_default();
    let items: Option<_> = text
        .split_terminator([':', ','])
        .map(|n| n.parse().ok())
        .collect();
    items.ok_or_else(|| {
        Error::Unavailable(format!(
            "{name} is {text:?}, not a list of numbers in range"
        ))
    })
}

impl Credentials {
    /// `find_ptag` gives the tag that a device has for a cookie.
    pub fn read(
        variable: impl Fn(&str) -> Option<String>,
        find_ptag: impl FnOnce(u32, u32) -> std::result::Result<u8, String>,
    ) -> Result<Self> {
        let ptags: Vec<u8> = list(PTAG, variable(PTAG))?;
        // Launchers have printed the cookie both signed and unsigned.
        let cookies: Vec<i64> = list(COOKIE, variable(COOKIE))?;
        let devices: Vec<u32> = list(DEVICE, variable(DEVICE))?;
        if ptags.is_empty() != cookies.is_empty() {
            let cause = format!("only one of {PTAG} and {COOKIE} is set");
            return Err(Error::Unavailable(cause));
        }
        // The first credential is the one that MPI and DMAPP use, so take the last.
        let (source, ptag, cookie) = match ptags.into_iter().zip(cookies).next_back() {
            Some((ptag, cookie)) => (Some(COOKIE), Some(ptag), cookie),
            None => match list(SLURM, variable(SLURM))?.pop() {
                Some(cookie) => (Some(SLURM), None, cookie),
                None => (None, Some(0), 0),
            },
        };
        let wrong = |why| {
            Error::Unavailable(format!(
                "{} holds {cookie}, {why}",
                source.unwrap_or_default()
            ))
        };
        if !(i32::MIN.into()..=u32::MAX.into()).contains(&cookie) {
            return Err(wrong("which has more than 32 bits".into()));
        }
        let (cookie, device) = (cookie as u32, devices.first().copied().unwrap_or(0));
        let ptag = ptag.map_or_else(|| find_ptag(device, cookie), Ok);
        Ok(Self {
            ptag: ptag.map_err(|why| wrong(format!("which has no protection tag: {why}")))?,
            cookie,
            device,
            source,
        })
    }

    /// What to add to the library's refusal.
    pub fn advice(&self) -> String {
        match self.source {
            Some(variable) => format!("the cookie came from {variable}"),
            None => format!(
                "{SLURM}, {PTAG} and {COOKIE} are not set: start the job with srun, or start MPI first"
            ),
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
        Credentials::read(variable, |_, _| Err("it was not to be asked".into()))
            .map(|c| (c.ptag, c.cookie))
    }

    #[test]
    fn the_last_whole_pair_is_taken() {
        assert_eq!(read("7", "9"), Ok((7, 9)));
        assert_eq!(read("7:8", "9:4000000000"), Ok((8, 4_000_000_000)));
        assert_eq!(read("7:8", "9"), Ok((7, 9)));
        assert_eq!(read("7:", "-1:"), Ok((7, u32::MAX)));
    }

    #[test]
    fn slurms_cookie_is_the_second_choice_and_needs_a_tag() {
        let slurm = |name: &str| (name == SLURM).then(|| "3,4".into());
        let found = Credentials::read(slurm, |_, cookie| Ok(cookie as u8 + 10)).unwrap();
        assert_eq!((found.ptag, found.cookie), (14, 4));
        let refusal = Credentials::read(slurm, |_, _| Err("no".into())).unwrap_err();
        assert!(refusal.to_string().contains("CRAY_COOKIES holds 4"));
        let both = |name: &str| slurm(name).or(Some("0".into()));
        assert_eq!(Credentials::read(both, |_, _| Ok(1)).unwrap().cookie, 0);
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
