//! The rules of `GNI_PostFma` and `GNI_PostRdma`.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use model_core::{Change, Command, Local, Place, Update};
use ugni_sys::*;

use crate::device::{Device, Domain, Outcome, Transaction, lock, require};

/// Every delivery mode. None of them gives any order here.
const DELIVERY_MODES: u16 = 0x1ff;
/// The BTE modes that a user may set.
const RDMA_MODES: u16 = RDMAMODE_FENCE | 4;

/// Checks a descriptor, and says whether it brings bytes back.
fn check(descriptor: &PostDescriptor, bte: bool, domain: Domain) -> Result<bool, Code> {
    let get = match (bte, descriptor.kind) {
        (true, POST_RDMA_PUT) | (false, POST_FMA_PUT | POST_FMA_PUT_W_SYNCFLAG) => false,
        (true, POST_RDMA_GET) | (false, POST_FMA_GET | POST_AMO) => true,
        _ => return Err(RC_INVALID_PARAM),
    };
    let (events, len) = (descriptor.cq_mode, descriptor.length);
    let both = CQMODE_LOCAL_EVENT | CQMODE_GLOBAL_EVENT;
    let fence = bte && descriptor.rdma_mode & RDMAMODE_FENCE != 0;
    let valid = events & !(both | CQMODE_REMOTE_EVENT) == 0
        && (bte || events & CQMODE_LOCAL_EVENT == 0)
        && (events & both != both || domain.modes & CDM_MODE_DUAL_EVENTS != 0)
        && descriptor.dlvr_mode & !DELIVERY_MODES == 0
        && (!bte || descriptor.rdma_mode & !RDMA_MODES == 0)
        && (!fence || domain.modes & CDM_MODE_BTE_SINGLE_CHANNEL != 0)
        && len <= u32::MAX.into()
        && (len == 0 || descriptor.local_addr != 0)
        && (len > 0 || !(get || bte));
    require(valid, RC_INVALID_PARAM)?;
    let bits = descriptor.local_addr | descriptor.remote_addr | len;
    require(!get || bits.is_multiple_of(4), RC_ALIGNMENT_ERROR)?;
    let flagged = descriptor.kind == POST_FMA_PUT_W_SYNCFLAG;
    let aligned = descriptor.sync_flag_addr.is_multiple_of(8);
    require(!flagged || aligned, RC_ALIGNMENT_ERROR)?;
    Ok(get)
}

/// Checks the rest of an atomic's descriptor. Only the fetching commands of Aries are known.
fn update(device: &Device, descriptor: &PostDescriptor) -> Result<Update, Code> {
    let changes = [
        (ATOMIC2_FAND, Change::And),
        (ATOMIC2_FOR, Change::Or),
        (ATOMIC2_FXOR, Change::Xor),
        (ATOMIC2_FSWAP, Change::Swap),
        (ATOMIC2_FCSWAP, Change::CompareSwap),
        (ATOMIC2_FIMIN, Change::SignedMin),
        (ATOMIC2_FIMAX, Change::SignedMax),
        (ATOMIC2_FIADD, Change::Add),
    ];
    let given = (descriptor.amo_cmd, descriptor.length);
    let is_given = |&(long, _): &(u32, _)| [(long, 8), (atomic2_short(long), 4)].contains(&given);
    let found = changes.into_iter().find(is_given);
    let (_, change) = found
        .filter(|_| !device.is_gemini)
        .ok_or(RC_INVALID_PARAM)?;
    let addresses = descriptor.local_addr | descriptor.remote_addr;
    require(
        addresses.is_multiple_of(descriptor.length),
        RC_ALIGNMENT_ERROR,
    )?;
    let (first, second) = (descriptor.first_operand, descriptor.second_operand);
    Ok(Update {
        change,
        operand: if change == Change::CompareSwap {
            second
        } else {
            first
        },
        compare: first,
    })
}

/// # Safety
/// The source of an FMA put must stay mapped until the transaction has ended.
pub unsafe fn post(
    device: &Device,
    handle: Handle,
    descriptor: &mut PostDescriptor,
    bte: bool,
) -> Outcome {
    let endpoint = device.endpoint(handle)?;
    let (domain, target) = (endpoint.domain, *lock(&endpoint.target));
    let get = check(descriptor, bte, domain)?;
    let place = |memory, at| Place {
        key: domain.key(memory),
        at,
    };
    let local = place(descriptor.local_mem_hndl, descriptor.local_addr);
    let (id, events) = (device.serial(), descriptor.cq_mode);
    let flag = (descriptor.sync_flag_addr, descriptor.sync_flag_value);
    let command = Command {
        port: domain.instance,
        target: target.ok_or(RC_INVALID_PARAM)?,
        path: 0,
        local: match (get, bte) {
            (true, _) => Local::Destination(local),
            (false, true) => Local::Source(local),
            (false, false) => Local::Unregistered(descriptor.local_addr as usize),
        },
        remote: place(descriptor.remote_mem_hndl, descriptor.remote_addr),
        len: descriptor.length as usize,
        update: (descriptor.kind == POST_AMO)
            .then(|| update(device, descriptor))
            .transpose()?,
        flag: (descriptor.kind == POST_FMA_PUT_W_SYNCFLAG).then_some(flag),
        ordered: false,
        notice: (events & CQMODE_REMOTE_EVENT != 0).then(|| endpoint.remote_data.load(Relaxed)),
        context: [id, events.into(), handle.addr() as u64],
    };
    let address = std::ptr::from_mut(descriptor).expose_provenance();
    device.with(|fabric| {
        if get || bte {
            let found = fabric.resolve(domain.instance, local, command.len, get);
            found.map_err(|_| RC_INVALID_PARAM)?;
        }
        let mut transactions = lock(&endpoint.cq.transactions);
        let reused = transactions.values().any(|t| t.address == address);
        require(!reused, RC_INVALID_PARAM)?;
        let dual = domain.modes & CDM_MODE_DUAL_EVENTS != 0;
        let room = (endpoint.cq.capacity >> u8::from(dual)).min(device.posts);
        require(
            transactions.len() < room && !fabric.refuses(),
            RC_ERROR_RESOURCE,
        )?;
        // As the real library does, use the caller's descriptor for bookkeeping.
        descriptor.private = [!id, !id, id, RC_NOT_DONE.into()];
        let transaction = Transaction {
            endpoint: handle.addr(),
            address,
            descriptor: *descriptor,
            events: 1,
        };
        transactions.insert(id, transaction);
        drop(transactions);
        let (engine, verb) = (
            ["fma", "bte"][usize::from(bte)],
            ["put", "get", "atomic"][usize::from(get) + usize::from(command.update.is_some())],
        );
        fabric.trace(|| format!("{engine}: {verb} {}", command.len));
        // SAFETY: the caller keeps an unregistered source mapped.
        unsafe { fabric.post(command) };
        Ok(())
    })
}
