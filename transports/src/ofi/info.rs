//! Asks libfabric what it has, and reads its answers.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::ptr::{self, NonNull};

use ofi_sys::{self as sys, Library, fi_info};

use crate::{Error, Result};

const CAPS: u64 = (sys::FI_MSG | sys::FI_RMA) as u64;

/// Every operation has a context. None carries completion data, so none uses up a receive.
const MODES: u64 = sys::FI_CONTEXT | sys::FI_CONTEXT2 | sys::FI_RX_CQ_DATA;

const MR_MODES: u32 = sys::FI_MR_LOCAL
    | sys::FI_MR_VIRT_ADDR
    | sys::FI_MR_ALLOCATED
    | sys::FI_MR_PROV_KEY
    | sys::FI_MR_ENDPOINT;

/// An owned `fi_info`, with those linked behind it.
pub(super) struct Info {
    api: Library,
    first: NonNull<fi_info>,
}

impl Info {
    /// A copy of an entry of this library, or an empty one.
    pub fn duplicate(api: &Library, entry: Option<Entry>) -> Result<Self> {
        let entry = entry.map_or(ptr::null(), |entry| ptr::from_ref(entry.0));
        // SAFETY: the entry is live, and null asks for an empty one.
        let first = NonNull::new(unsafe { (api.fi_dupinfo)(entry) });
        let first = first.ok_or_else(|| Error::Exhausted("libfabric is out of memory".into()))?;
        Ok(Self { api: *api, first })
    }

    pub fn as_ptr(&self) -> *mut fi_info {
        self.first.as_ptr()
    }

    /// Sets the completion level of the endpoint that is opened from this.
    pub fn set_completion(&mut self, level: u64) {
        // SAFETY: the entry and its attributes are ours alone.
        unsafe { (*(*self.as_ptr()).tx_attr).op_flags = level };
    }

    /// The entries that fit these hints, if any do.
    pub fn query(&self) -> Option<Self> {
        let (api, none, mut list) = (self.api, ptr::null(), ptr::null_mut());
        let version = api.version.min(sys::NEWEST_VERSION);
        // SAFETY: the hints are live, and node and service may be null.
        let code = unsafe { (api.fi_getinfo)(version, none, none, 0, self.as_ptr(), &mut list) };
        let first = NonNull::new(list).filter(|_| code == 0)?;
        Some(Self { api, first })
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        // SAFETY: each link is null or an entry that lives as long as the list.
        let follow = |entry: *mut fi_info| unsafe { entry.as_ref() }.map(Entry);
        std::iter::successors(follow(self.as_ptr()), move |entry| follow(entry.0.next))
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: this library made the list, and we own it.
        unsafe { (self.api.fi_freeinfo)(self.as_ptr()) };
    }
}

/// One entry of an [`Info`]. libfabric gives each all of its attribute structures.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a>(&'a fi_info);

/// The attributes of an [`Entry`].
pub(super) struct Attributes<'a> {
    pub transmit: &'a sys::fi_tx_attr,
    pub receive: &'a sys::fi_rx_attr,
    pub endpoint: &'a sys::fi_ep_attr,
    pub domain: &'a sys::fi_domain_attr,
    pub address_format: u32,
}

impl<'a> Entry<'a> {
    pub fn provider(self) -> String {
        // SAFETY: the attributes live with the entry, and their names are null or terminated.
        unsafe { text((*self.0.fabric_attr).prov_name) }
    }

    pub fn fabric(self) -> String {
        // SAFETY: as in `provider`.
        unsafe { text((*self.0.fabric_attr).name) }
    }

    pub fn domain(self) -> String {
        // SAFETY: as in `provider`.
        unsafe { text((*self.0.domain_attr).name) }
    }

    pub fn attributes(self) -> Attributes<'a> {
        // SAFETY: the attributes live with the entry.
        unsafe {
            Attributes {
                transmit: &*self.0.tx_attr,
                receive: &*self.0.rx_attr,
                endpoint: &*self.0.ep_attr,
                domain: &*self.0.domain_attr,
                address_format: self.0.addr_format,
            }
        }
    }

    /// The PCI address of its NIC, as Linux writes it.
    pub fn device(self) -> Option<String> {
        // SAFETY: both pointers are null or live with the entry, and the type says what the union is.
        let pci = unsafe {
            let bus = self.0.nic.as_ref()?.bus_attr.as_ref()?;
            (bus.bus_type == sys::FI_BUS_PCI).then_some(bus.attr.pci)?
        };
        let (domain, bus, device) = (pci.domain_id, pci.bus_id, pci.device_id);
        Some(format!(
            "{domain:04x}:{bus:02x}:{device:02x}.{:x}",
            pci.function_id
        ))
    }

    /// Whether it has what every hint asks for, and demands no more. Some providers ignore hints.
    pub fn is_usable(self) -> bool {
        let Attributes {
            transmit,
            endpoint,
            domain,
            ..
        } = self.attributes();
        self.0.caps & CAPS == CAPS
            && self.0.mode & !MODES == 0
            && domain.mr_mode as u32 & !MR_MODES == 0
            && endpoint.type_ == sys::FI_EP_RDM
            && domain.resource_mgmt == sys::FI_RM_ENABLED
            && transmit.iov_limit.min(transmit.rma_iov_limit) > 0
    }

    pub fn has_atomics(self) -> bool {
        self.0.caps & u64::from(sys::FI_ATOMIC) != 0
    }

    /// Whether a message lands after the writes before it.
    pub fn is_ordered(self) -> bool {
        let Attributes {
            transmit, receive, ..
        } = self.attributes();
        transmit.msg_order & receive.msg_order & u64::from(sys::FI_ORDER_SAW) != 0
    }

    /// Whether a write can be made to complete only once it has landed.
    pub fn confirms_delivery(self) -> bool {
        self.attributes().transmit.op_flags & u64::from(sys::FI_DELIVERY_COMPLETE) != 0
    }
}

/// # Safety
/// `name` must be null or terminated.
unsafe fn text(name: *const c_char) -> String {
    if name.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
}

/// Makes libfabric start its providers, by a query that none of them answers.
pub(super) fn start(api: &Library) {
    if let Ok(hints) = hints(api, Some("none"), false, false) {
        hints.query();
    }
}

/// Asks for send-after-write order if `ordered`, and otherwise for confirmed delivery.
pub(super) fn hints(
    api: &Library,
    provider: Option<&str>,
    ordered: bool,
    atomics: bool,
) -> Result<Info> {
    let provider = provider.map(CString::new).transpose();
    let provider =
        provider.map_err(|_| Error::Unavailable("the provider's name holds a NUL".into()))?;
    let info = Info::duplicate(api, None)?;
    // SAFETY: the entry and its attributes are ours alone. `fi_freeinfo` frees the name with
    // `free`, so it comes from `strdup`.
    unsafe {
        let hints = &mut *info.as_ptr();
        let (transmit, domain) = (&mut *hints.tx_attr, &mut *hints.domain_attr);
        (hints.caps, hints.mode) = (
            CAPS | (u64::from(atomics) * u64::from(sys::FI_ATOMIC)),
            MODES,
        );
        (*hints.ep_attr).type_ = sys::FI_EP_RDM;
        domain.threading = sys::FI_THREAD_DOMAIN;
        domain.resource_mgmt = sys::FI_RM_ENABLED;
        domain.mr_mode = MR_MODES as _;
        if ordered {
            transmit.msg_order = sys::FI_ORDER_SAW.into();
            (*hints.rx_attr).msg_order = sys::FI_ORDER_SAW.into();
        } else {
            transmit.op_flags = sys::FI_DELIVERY_COMPLETE.into();
        }
        if let Some(name) = provider {
            (*hints.fabric_attr).prov_name = libc::strdup(name.as_ptr());
        }
    }
    Ok(info)
}
