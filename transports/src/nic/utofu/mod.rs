//! The `utofu` transport, for Fujitsu's Tofu-D interconnect. It has never run on hardware;
//! `docs/utofu.md` lists what it assumes.
//!
//! A rank has one VCQ on each TNI, and a key holds one stadd per VCQ.
#![allow(unsafe_code)]

mod device;
mod post;
mod stadds;
mod vcq;

use utofu_sys::{self as sys, Api};

use self::device::{RAILS, SIGNAL, Utofu};
use super::device::Device;
use super::slots;
use super::state::Nic;
use crate::common::load::Vendor;
use crate::{Driver, DriverOption, Span};

const LIB: DriverOption = DriverOption {
    name: "TAGLANE_UTOFU_LIB",
    choices: &[],
    help: "Path of libtofucom.so. Unset: the loader's choice",
};

const MAILBOXES: DriverOption = slots::option("TAGLANE_UTOFU_MAILBOXES");

pub(crate) const DRIVER: Driver = Driver {
    name: Utofu::NAME,
    span: Span::Network,
    options: &[LIB, RAILS, SIGNAL, MAILBOXES],
    open: |config| {
        // SAFETY: the library is the system's, or the one that the user named as such.
        let load =
            |path: &str, _: &_| unsafe { Api::load(path.as_ref()) }.map_err(|e| e.to_string());
        UTOFU.start(config, load, |&api| {
            Nic::open(
                Utofu::open(api, UTOFU.path(config), config)?,
                config,
                &MAILBOXES,
            )
        })
    },
};

static UTOFU: Vendor<Api> = Vendor::new(sys::LIBRARY, LIB, "Fujitsu's uTofu");
