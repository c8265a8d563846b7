//! Memory that one rank makes for another, which needs no call by the receiver.
//!
//! It lies in the receiver's file, so that it outlives its maker. A rank that has not been handed
//! that file yet uses its own, which its hello keeps alive.

use taglane_sys::memory::{Mapping, check_room_for_mapping};

use super::address::Route;
use super::os;
use super::peers::Peers;
use super::regions::allocate;
use crate::{Error, Peer, Result};

/// A name is an offset, with this bit if that is in the maker's file.
const IN_MAKERS_FILE: u64 = 1;

pub fn share(peers: &mut Peers, peer: Peer, len: usize) -> Result<(u64, Mapping)> {
    check_room_for_mapping().map_err(os::exhausted("map", len))?;
    let opened = match peers.get(peer)?.route {
        Route::Proc => peers.open(peer)?,
        Route::Socket => None,
    };
    let (known, own) = (peers.get(peer)?, &peers.own);
    known.check_present()?;
    let theirs = (opened.as_deref()).or(known.link.as_ref().and_then(|link| link.file.as_ref()));
    let (file, header, place) = match (theirs.zip(known.header()), known.route) {
        (Some((file, header)), _) => (file, header, 0),
        (None, Route::Socket) => (&*own.file, &own.header, IN_MAKERS_FILE),
        (None, Route::Proc) => return Err(Error::Left),
    };
    let layout = known.layout(&own.layout);
    let (offset, memory) = allocate(file, header, layout, len, |at| os::map(file, at, len))?;
    Ok((offset | place, memory))
}

pub fn attach(peers: &mut Peers, peer: Peer, name: u64, len: usize) -> Result<Mapping> {
    let (known, own, offset) = (peers.get(peer)?, &peers.own, name & !IN_MAKERS_FILE);
    let file = match (name & IN_MAKERS_FILE, known.header()) {
        (0, _) => &*own.file,
        (_, Some(header)) if known.handed_file().is_err() => {
            return header.map_allocation(&own.layout, offset, len);
        }
        _ => known.handed_file()?,
    };
    own.layout.check_allocation(file, offset, len)?;
    os::map(file, offset, len)
}
