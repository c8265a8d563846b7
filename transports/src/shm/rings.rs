//! Memory that one rank makes for another, which needs no call by the receiver.
//!
//! It lies in the receiver's file, so that it outlives its maker. A rank that has not been handed
//! that file yet uses its own, which its hello keeps alive.

use std::fs::File;

use taglane_sys::file::punch;
use taglane_sys::memory::{Mapping, check_room_for_mapping};

use super::address::Route;
use super::os;
use super::peers::Peers;
use super::segment::{Header, Layout};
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
    match (theirs.zip(known.header()), known.route) {
        (Some((file, header)), _) => allocate(file, header, &own.layout, len),
        (None, Route::Socket) => allocate(&own.file, &own.header, &own.layout, len)
            .map(|(offset, memory)| (offset | IN_MAKERS_FILE, memory)),
        (None, Route::Proc) => Err(Error::Left),
    }
}

fn allocate(file: &File, header: &Header, layout: &Layout, len: usize) -> Result<(u64, Mapping)> {
    let offset = header.allocate(file, layout, len)?;
    let memory = os::map(file, offset, len);
    Ok((
        offset,
        memory.inspect_err(|_| punch(file, offset, len.next_multiple_of(layout.page)))?,
    ))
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
