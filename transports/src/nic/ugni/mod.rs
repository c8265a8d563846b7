//! The `ugni` transport, for Cray's Aries and Gemini interconnects. It has never run on hardware;
//! `docs/ugni.md` lists what it assumes.
//!
//! A key is a region's address and the two words of its memory handle.
#![allow(unsafe_code)]

mod credentials;
mod device;
mod domain;
mod plan;
mod posts;
mod quota;

use ugni_sys::{self as sys, Api};

use self::device::Ugni;
use super::device::Device;
use super::slots;
use super::state::Nic;
use crate::common::load::Vendor;
use crate::{Driver, DriverOption, Span};

const LIB: DriverOption = DriverOption {
    name: "TAGLANE_UGNI_LIB",
    choices: &[],
    help: "Path of libugni.so. Unset: the loader's choice",
};

const MAILBOXES: DriverOption = slots::option("TAGLANE_UGNI_MAILBOXES");

pub(crate) const DRIVER: Driver = Driver {
    name: Ugni::NAME,
    span: Span::Network,
    options: &[LIB, MAILBOXES],
    open: |config| {
        // SAFETY: the library is the system's, or the one that the user named as such.
        let load =
            |path: &str, _: &_| unsafe { Api::load(path.as_ref()) }.map_err(|e| e.to_string());
        UGNI.start(config, load, |&api| {
            Nic::open(
                Ugni::open(api, UGNI.path(config), config)?,
                config,
                &MAILBOXES,
            )
        })
    },
};

static UGNI: Vendor<Api> = Vendor::new(sys::LIBRARY, LIB, "Cray's uGNI");
