//! The provider's part of a rank's address, and whether two of them can reach each other.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use ofi_sys as sys;

use super::endpoint::MAX_NAME;
use super::profile::Profile;
use super::segment;
use crate::common::wire::{identify_host, malformed, push_words, split_words};
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Address {
    /// It names the host's network or shared memory, for endpoints that reach no further.
    host: u64,
    /// The port of its lifelines, or 0.
    pub port: u16,
    /// The longest message that it takes.
    pub frame: usize,
    /// The provider and libfabric's number for its wire protocol, which both ends must share.
    protocol: String,
    /// The provider's name for the endpoint.
    pub name: Vec<u8>,
}

impl Address {
    pub fn new(profile: &Profile, name: Vec<u8>) -> Self {
        Self {
            host: identify_host(match profile.is_shm() {
                true => &[segment::DIRECTORY, "/proc/self/ns/pid"],
                false => &["/proc/thread-self/ns/net"],
            }),
            port: 0,
            frame: profile.frame,
            protocol: profile.protocol.clone(),
            name,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        push_words(
            &[
                self.host,
                self.port.into(),
                self.frame as u64,
                self.name.len() as u64,
            ],
            &mut bytes,
        );
        [&bytes, &self.name, self.protocol.as_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let ([host, port, frame, len], rest) = split_words(bytes)?;
        let (name, protocol) = rest.split_at_checked(len as usize)?;
        Some(Self {
            host,
            port: port.try_into().ok()?,
            frame: frame as usize,
            protocol: str::from_utf8(protocol).ok()?.into(),
            name: (name.len() <= MAX_NAME).then(|| name.into())?,
        })
    }

    /// The endpoint's IP address, if it has one.
    pub fn socket(&self, profile: &Profile) -> Option<SocketAddr> {
        let formats = [sys::FI_SOCKADDR, sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6];
        socket_address(&self.name).filter(|_| formats.contains(&profile.address_format))
    }

    /// Decodes a peer's address, and checks that the provider can be given it and can get there.
    pub fn check_peer(&self, profile: &Profile, bytes: &[u8]) -> Result<Self> {
        let theirs = Self::decode(bytes).ok_or_else(|| malformed("address"))?;
        if self.protocol != theirs.protocol {
            return Err(Error::Unreachable(format!(
                "it uses the provider {:?}, and this rank uses {:?}",
                theirs.protocol, self.protocol
            )));
        }
        let (near, far) = (self.socket(profile), theirs.socket(profile));
        let ends = near.zip(far);
        if ends.is_some_and(|(near, far)| near.is_ipv4() != far.is_ipv4()) {
            let text = "one end uses IPv4 and the other IPv6";
            return Err(Error::Unreachable(text.into()));
        }
        let well_formed = match profile.address_format {
            _ if profile.is_shm() => segment::path(&theirs.name).is_some(),
            sys::FI_ADDR_STR => theirs.name.last() == Some(&0),
            _ => theirs.name.len() == self.name.len() && near.is_some() == far.is_some(),
        };
        if !well_formed {
            return Err(Error::Invalid("its endpoint's name is malformed".into()));
        }
        let loopback = ends.is_some_and(|(a, b)| a.ip().is_loopback() || b.ip().is_loopback());
        if (loopback || profile.is_shm()) && self.host != theirs.host {
            return Err(Error::Unreachable(format!(
                "it is on another host, and one end uses {}",
                if loopback { "loopback" } else { "shm" }
            )));
        }
        Ok(theirs)
    }
}

/// The IP address in an endpoint's name, which is a `sockaddr`.
pub(super) fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    let field = |start: usize| name.get(start..).unwrap_or_default();
    let family = u16::from_ne_bytes(*name.first_chunk()?);
    let port = u16::from_be_bytes(*field(2).first_chunk()?);
    match family.into() {
        libc::AF_INET => Some((Ipv4Addr::from(*field(4).first_chunk()?), port).into()),
        libc::AF_INET6 => {
            let host = Ipv6Addr::from(*field(8).first_chunk::<16>()?);
            let scope = u32::from_ne_bytes(*field(24).first_chunk()?);
            Some(SocketAddrV6::new(host, port, 0, scope).into())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_survives_whole_and_is_refused_when_cut() {
        let address = Address {
            host: 8,
            port: 9,
            frame: 10,
            protocol: "tcp".into(),
            name: vec![1, 2, 3],
        };
        let bytes = address.encode();
        assert_eq!(Address::decode(&bytes).as_ref(), Some(&address));
        assert!(
            (0..bytes.len()).all(|len| Address::decode(&bytes[..len]).as_ref() != Some(&address))
        );
    }
}
