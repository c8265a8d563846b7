//! The [`Transport`] methods.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::rc::Rc;

use ucx_sys::UCS_ERR_INVALID_ADDR;

use super::Writes;
use super::library::{Library, UCX};
use super::listeners::ROOM;
use super::outbox::Message;
use super::regions::{Import, RemoteKey, Route};
use super::settings::Medium;
use super::state::State;
use super::wire::{Header, Key, Kind};
use crate::common::float::Untrapped;
use crate::{
    Bulk, Capabilities, Config, Error, Event, MAX_KEY, Op, Outcome, Peer, Protection, Readiness,
    Region, Remote, Result, Signal, Token, Transfer, Transport,
};

/// On loopback TCP, copying took 35 µs at 128 KiB against 48 µs for a get, and lost at 256 KiB.
const TCP_EAGER_LIMIT: usize = 128 << 10;

/// On a NIC each rendezvous also pins its pages, as there is no registration cache. Not measured.
const RDMA_EAGER_LIMIT: usize = 64 << 10;

pub(super) fn open(config: &Config) -> Result<Box<dyn Transport>> {
    let writes = Writes::of(config)?;
    let open = |library| State::new(library, config, writes);
    Ok(Box::new(UCX.start(config, Library::load, open)?))
}

impl Transport for State {
    fn name(&self) -> &'static str {
        super::DRIVER.name
    }

    fn describe(&self) -> String {
        let [major, minor, release] = self.worker.library().version;
        let writes = match self.writes {
            Writes::Auto if self.devices.has(Medium::Rdma) => "puts on RDMA devices",
            Writes::Auto if self.devices.has(Medium::Shared) => "messages and mapped memory",
            Writes::Put => "puts where the device has them",
            Writes::Auto | Writes::Message => "messages",
        };
        format!(
            "UCX {major}.{minor}.{release} on {}, writing by {writes}",
            self.devices.list()
        )
    }

    fn capabilities(&self) -> Capabilities {
        let rdma = self.devices.has(Medium::Rdma);
        Capabilities {
            max_transfer: 1 << 30,
            inline_size: 0,
            line_size: 64,
            // UCX stripes over NICs by itself.
            rails: 1,
            mapped: false,
            // A put would need a flush, which is one more round trip.
            bulk: Bulk::Get,
            get_alignment: 1,
            eager_limit: if rdma {
                RDMA_EAGER_LIMIT
            } else {
                TCP_EAGER_LIMIT
            },
        }
    }

    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn reach(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.locate(peer, address).map(drop)
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let address = self.locate(peer, address)?;
        let _untrapped = Untrapped::new();
        self.catch_up();
        // A peer that has called first is answered over the connection that it made.
        if self.links.get(peer).is_none() && taglane_sys::reserve::make_room(ROOM) < ROOM {
            return Err(crate::common::no_descriptors());
        }
        self.open_link(&address);
        Ok(())
    }

    fn greet(&mut self, peer: Peer, note: &[u8]) -> Result<()> {
        let _untrapped = Untrapped::if_needed();
        self.catch_up();
        let link = self.links.connected(peer)?;
        if link.note.is_some() || note.len() > MAX_KEY + 32 {
            return Err(Error::Invalid(
                "a peer takes only one short greeting".into(),
            ));
        }
        let note = link.note.insert(note.into());
        // SAFETY: the link keeps the note, unchanged, until its endpoint has been closed.
        link.outbox
            .push(unsafe { Message::new(Header::of(Kind::Greeting), note.as_ptr(), note.len()) });
        self.advance(peer);
        Ok(())
    }

    fn notify(&mut self, peer: Peer) {
        let _untrapped = Untrapped::if_needed();
        self.catch_up();
        if let Some(link) = self.links.get(peer).filter(|link| link.error().is_none()) {
            if !link.outbox.ends_with_ring() {
                link.outbox.push(Message::empty(Header::of(Kind::Ring)));
            }
            self.advance(peer);
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        self.regions.allocate(len)
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        // SAFETY: the contracts are the same.
        unsafe { self.regions.register(base, len, access) }
    }

    unsafe fn release(&mut self, region: Region) {
        // Cut off a peer whose get is still being answered from it. A NIC may report a send
        // after the peer has it all, but then it reads only pages that it has pinned.
        for index in 0..self.links.busy.len() {
            if let Some(link) = self.links.get(self.links.busy[index])
                && !matches!(link.medium, Some(Medium::Rdma | Medium::Datagram))
                && link.outbox.lends(region.id)
            {
                link.fail_with(self.worker.library(), UCS_ERR_INVALID_ADDR);
                link.wind_up(&mut self.events);
            }
        }
        self.regions.release(region.id);
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        self.regions.export(self.rank, region.id, key)
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        let Key {
            owner,
            allocated,
            region,
            base,
            len,
            packed,
        } = Key::decode(key)?;
        if owner != peer {
            return Err(Error::Invalid(format!(
                "the key is of rank {owner}, not {peer}"
            )));
        }
        let link = self.links.connected(peer)?;
        let shared = link.medium == Some(Medium::Shared);
        // Where the device has no puts UCX emulates them, and aborts if a peer dies meanwhile.
        let direct = self.writes != Writes::Message
            && !matches!(link.medium, Some(Medium::Tcp | Medium::Datagram));
        let _untrapped = Untrapped::if_needed();
        // On shared memory UCX would only emulate puts to memory that it did not allocate.
        let usable =
            direct && (allocated || !shared) && !packed.is_empty() && link.error().is_none();
        // Messages reach whatever UCX cannot, and show whether the peer is still there.
        let endpoint = link.endpoint.as_ref().filter(|_| usable);
        let key = endpoint.and_then(|endpoint| RemoteKey::unpack(endpoint, packed).ok());
        let pointer = key
            .as_ref()
            .filter(|_| shared)
            .and_then(|key| key.pointer(base));
        let mapped = pointer.filter(|_| self.writes == Writes::Auto);
        let route = match (key, mapped) {
            (Some(_key), Some(base)) => Route::Mapped { base, _key },
            (Some(key), None) if pointer.is_some() || !shared => Route::Rma(Rc::new(key)),
            _ => Route::Message,
        };
        let id = self.imports.insert(Import {
            peer,
            region,
            base,
            route,
        }) as u64;
        Ok(Remote { id, len, mapped })
    }

    unsafe fn forget(&mut self, remote: Remote) {
        self.imports.try_remove(remote.id as usize);
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        // SAFETY: `post` checks the ranges, and the rest is the caller's promise.
        self.post(op.peer, op.token, Some(transfer), None, |post| unsafe {
            post.write()
        })
    }

    unsafe fn put_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        // SAFETY: as in `put`.
        self.post(op.peer, op.token, transfer, Some(signal), |post| unsafe {
            post.write()
        })
    }

    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        // SAFETY: as in `put`.
        self.post(op.peer, op.token, Some(transfer), None, |post| unsafe {
            post.read()
        })
    }

    fn flush(&mut self, peer: Peer, token: Token) -> Result<Outcome> {
        self.post(peer, token, None, None, |post| post.flush())
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        self.poll();
        events.append(&mut self.events);
    }

    fn check_peers(&mut self) {
        self.check_sockets();
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.worker.descriptor
    }

    fn arm(&mut self) -> Readiness {
        self.prepare_to_sleep()
    }
}
