//! Opening a rank's transports, and exchanging addresses with the other ranks.
//!
//! There are two rounds. The first shows whether a network is needed, and the second has the final
//! addresses. A rank that fails publishes the reason in place of its address.

use std::io;

use crate::bootstrap::{Bootstrap, Fetch, Pieces};
use crate::engine::Engine;
use crate::engine::peers::{Addresses, Directory, Endpoint};
use crate::{Error, Result, Settings, blame};

/// Marks what a rank publishes when it could not start.
const FAILED: &[u8] = b"failed: ";
const COULD_NOT_START: &str = " could not start: ";

/// Opens this rank's transports and exchanges addresses. Networks are opened only if some peer is
/// out of reach without them. If any rank fails, all do.
pub fn join(bootstrap: &mut dyn Bootstrap, settings: Settings) -> Result<Engine> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let endpoint = Endpoint::open(settings, rank, size);
    match bootstrap.publish(&piece(rank, endpoint.as_ref())) {
        Ok(Pieces::Gathered(first)) => join_gathered(bootstrap, endpoint?, first),
        Ok(Pieces::Stored(first)) => join_stored(bootstrap, endpoint, first),
        Err(cause) => endpoint.and(Err(failure(cause))),
    }
}

/// Every rank has all pieces, and so comes to the same verdict.
fn join_gathered(
    bootstrap: &mut dyn Bootstrap,
    mut endpoint: Endpoint,
    first: Vec<Vec<u8>>,
) -> Result<Engine> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let first = addresses(first, size)?;
    let mut peers = (0..size).zip(&first).filter(|&(peer, _)| peer != rank);
    let reached = peers.try_fold(true, |all, (peer, address)| {
        Ok(endpoint.reaches(peer, address)? && all)
    });
    if reached == Ok(false) {
        endpoint.open_networks();
    }
    let second = bootstrap.all_gather(&piece(rank, reached.as_ref().map(|_| &endpoint)));
    let all = addresses(reached.and(second.map_err(failure))?, size)?;
    Engine::new(endpoint, Box::new(Addresses::new(&all)))
}

/// Each piece costs a request, so only rank 0 reads them all. Its second piece is the verdict.
fn join_stored(
    bootstrap: &mut dyn Bootstrap,
    endpoint: Result<Endpoint>,
    first: Fetch,
) -> Result<Engine> {
    let surveyed = endpoint.and_then(|mut endpoint| {
        let neighbours = survey(&mut endpoint, &mut Stored(first))?;
        if neighbours.is_none() {
            endpoint.open_networks();
        }
        Ok((endpoint, neighbours))
    });
    let mine = piece(bootstrap.rank(), surveyed.as_ref().map(|found| &found.0));
    let second = bootstrap.publish(&mine);
    let (endpoint, neighbours) = surveyed?;
    let mut directory: Box<dyn Directory> = match second.map_err(failure)? {
        Pieces::Stored(fetch) => Box::new(Stored(fetch)),
        Pieces::Gathered(all) => Box::new(Addresses::new(&addresses(all, bootstrap.size())?)),
    };
    directory.address(0)?;
    Engine::new(endpoint, neighbours.map_or(directory, |all| Box::new(all)))
}

/// Gives every rank's address if all share this host. Otherwise a rank stops at the first that does
/// not, except for rank 0, which goes on to see that every rank has started and is compatible.
fn survey(endpoint: &mut Endpoint, directory: &mut Stored) -> Result<Option<Addresses>> {
    let (rank, size) = (endpoint.config().rank, endpoint.config().size);
    // Launchers fill one host after another, so this rank is the likeliest to be on another.
    let opposite = (rank + size / 2) % size;
    let mut all = Some(Vec::new());
    for peer in (opposite..size).chain(0..opposite) {
        let address = directory.address(peer)?;
        let is_near = peer == rank || {
            endpoint.reaches(peer, &address)? && endpoint.shares_host(peer, &address)
        };
        match &mut all {
            Some(all) if is_near => all.push(address),
            _ if rank == 0 => all = None,
            _ => return Ok(None),
        }
    }
    Ok(all.map(|mut all| {
        all.rotate_right(opposite as usize);
        Addresses::new(&all)
    }))
}

/// The addresses in a launcher's store.
struct Stored(Fetch);

impl Directory for Stored {
    fn address(&mut self, rank: u32) -> Result<Vec<u8>> {
        let fetched = (self.0)(rank).map_err(|cause| {
            Error::Bootstrap(format!(
                "could not fetch the address of rank {rank}: {cause}"
            ))
        });
        address(fetched?)
    }
}

fn piece(rank: u32, endpoint: Result<&Endpoint, &Error>) -> Vec<u8> {
    let why = match endpoint {
        Ok(endpoint) => return endpoint.address(),
        Err(Error::Bootstrap(relayed)) if relayed.contains(COULD_NOT_START) => relayed.clone(),
        Err(error) => format!("rank {rank}{COULD_NOT_START}{error}"),
    };
    [FAILED, why.as_bytes()].concat()
}

fn address(piece: Vec<u8>) -> Result<Vec<u8>> {
    match piece.strip_prefix(FAILED).map(String::from_utf8_lossy) {
        Some(why) => Err(Error::Bootstrap(blame::reported(why).into_owned())),
        None => Ok(piece),
    }
}

fn addresses(pieces: Vec<Vec<u8>>, size: u32) -> Result<Vec<Vec<u8>>> {
    if pieces.len() != size as usize {
        let found = pieces.len();
        return Err(Error::Bootstrap(format!(
            "the all-gather gave {found} pieces for {size} ranks"
        )));
    }
    pieces.into_iter().map(address).collect()
}

fn failure(cause: io::Error) -> Error {
    Error::Bootstrap(cause.to_string())
}
