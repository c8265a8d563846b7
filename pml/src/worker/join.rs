//! Opening a rank's transports, and exchanging addresses with the other ranks.

use crate::bootstrap::Bootstrap;
use crate::engine::Engine;
use crate::engine::peers::{Addresses, Endpoint};
use crate::{Error, Result, Settings};

/// Marks what a rank gathers in place of an address when it could not start.
const FAILED: &[u8] = b"failed: ";

/// Opens this rank's transports and exchanges addresses. Networks are opened only if some peer is
/// out of reach without them. If any rank fails, all do.
pub fn join(bootstrap: &mut dyn Bootstrap, settings: Settings) -> Result<Engine> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let (mut endpoint, addresses) = exchange(bootstrap, Endpoint::open(settings, rank, size))?;
    let mut peers = (0..size).zip(&addresses).filter(|&(peer, _)| peer != rank);
    let reached = peers.try_fold(true, |all, (peer, address)| {
        Ok(endpoint.reaches(peer, address)? && all)
    });
    let completed = reached.map(|all| {
        if !all {
            endpoint.open_networks();
        }
        endpoint
    });
    let (endpoint, addresses) = exchange(bootstrap, completed)?;
    Engine::new(endpoint, Box::new(Addresses::new(&addresses)))
}

fn exchange(
    bootstrap: &mut dyn Bootstrap,
    endpoint: Result<Endpoint>,
) -> Result<(Endpoint, Vec<Vec<u8>>)> {
    let mine = match &endpoint {
        Ok(endpoint) => endpoint.address(),
        Err(error) => [FAILED, error.to_string().as_bytes()].concat(),
    };
    let gathered = bootstrap.all_gather(&mine);
    let gathered = gathered.map_err(|cause| Error::Bootstrap(cause.to_string()));
    let (endpoint, all) = (endpoint?, gathered?);
    if all.len() != bootstrap.size() as usize {
        let (found, size) = (all.len(), bootstrap.size());
        return Err(Error::Bootstrap(format!(
            "the all-gather gave {found} pieces for {size} ranks"
        )));
    }
    for (rank, address) in all.iter().enumerate() {
        if let Some(why) = address.strip_prefix(FAILED) {
            let why = String::from_utf8_lossy(why);
            return Err(Error::Bootstrap(format!(
                "rank {rank} could not start: {why}"
            )));
        }
    }
    Ok((endpoint, all))
}
