//! Chooses the next transaction of an operation. It calls nothing.

use ugni_sys::{self as sys, MemHandle, PostDescriptor};

use crate::nic::device::{Bytes, Target, Update, Word, Work};
use crate::{AtomicOp, Width};

/// The longest transfer that the CPU drives. libfabric's GNI provider changes to the BTE here.
pub(super) const FMA: usize = 8 << 10;
/// The longest put that carries its signal as a sync flag. The CPU spends about 10 microseconds on
/// it. A longer one goes to the BTE, and its signal then waits for the sender's next call.
pub(super) const FMA_SIGNALLED: usize = 64 << 10;
/// One piece of bounce memory. The four of a peer cover several round trips at 10 GB/s.
pub(super) const BOUNCE: usize = 32 << 10;
/// The longest transaction, well inside the BTE's 32 bits. Each completion shows that the peer is
/// alive, and this much takes a few milliseconds.
const PIECE: usize = 16 << 20;

/// Where a transaction's local bytes are.
#[derive(Clone, Copy)]
pub(super) enum Local {
    /// Where the descriptor says.
    Direct,
    /// This word, kept beside the descriptor.
    Word(u64),
    /// In bounce memory. The caller's bytes start `skip` bytes in, and belong at `target`.
    Bounce { skip: usize, target: *mut u8 },
    /// In the cell that its slot has for an atomic's old value.
    Cell { repeatable: bool },
}

/// One transaction, and how much of the operation it takes.
pub(super) struct Plan {
    pub descriptor: PostDescriptor,
    pub local: Local,
    pub len: usize,
    pub word: bool,
    pub doorbell: bool,
}

/// A peer's address is untrusted, so the sum may wrap; the device then refuses it.
fn address(place: Target<'_>) -> u64 {
    place.key[0].wrapping_add(place.offset as u64)
}

fn handle(place: Target<'_>) -> MemHandle {
    [place.key[1], place.key[2]]
}

fn plan(kind: u32, remote: Target<'_>, local: Local, len: usize) -> Plan {
    Plan {
        descriptor: PostDescriptor {
            kind,
            cq_mode: sys::CQMODE_GLOBAL_EVENT,
            dlvr_mode: sys::DLVMODE_PERFORMANCE,
            remote_addr: address(remote),
            remote_mem_hndl: handle(remote),
            length: len as u64,
            ..PostDescriptor::default()
        },
        local,
        len,
        word: false,
        doorbell: false,
    }
}

fn direct(kind: u32, bytes: Bytes<'_>, len: usize) -> Plan {
    let mut plan = plan(kind, bytes.remote, Local::Direct, len);
    plan.descriptor.local_addr = address(bytes.local);
    plan.descriptor.local_mem_hndl = handle(bytes.local);
    plan
}

/// The next transaction, or none while the word has to wait for the bytes to arrive.
pub(super) fn next(work: &Work<'_>) -> Option<Plan> {
    let mut plan = match (work.bytes, work.word) {
        (
            None,
            Some(
                word @ Word {
                    update: Some(update),
                    ..
                },
            ),
        ) => return atomic(word, update),
        (Some(bytes), _) if work.get => return Some(get(bytes)),
        // A sync flag is addressed through its put's memory handle.
        (Some(bytes), Some(word))
            if work.total <= FMA_SIGNALLED && handle(word.remote) == handle(bytes.remote) =>
        {
            let mut plan = direct(sys::POST_FMA_PUT_W_SYNCFLAG, bytes, bytes.len);
            plan.descriptor.sync_flag_addr = address(word.remote);
            plan.descriptor.sync_flag_value = word.value;
            plan
        }
        (Some(bytes), _) if bytes.len <= FMA => {
            return Some(direct(sys::POST_FMA_PUT, bytes, bytes.len));
        }
        (Some(bytes), _) => return Some(direct(sys::POST_RDMA_PUT, bytes, bytes.len.min(PIECE))),
        (None, Some(word)) if work.in_flight == 0 => Plan {
            len: 0,
            ..plan(sys::POST_FMA_PUT, word.remote, Local::Word(word.value), 8)
        },
        (None, Some(_)) => return None,
        // An atomic has no remote event, so its doorbell is a write of its own.
        (None, None) => Plan {
            len: 0,
            ..plan(sys::POST_FMA_PUT, work.doorbell?, Local::Word(0), 8)
        },
    };
    (plan.word, plan.doorbell) = (true, work.doorbell.is_some());
    if plan.doorbell {
        plan.descriptor.cq_mode |= sys::CQMODE_REMOTE_EVENT;
    }
    Some(plan)
}

/// Aries' command for an operation on 64 bits, if it has one.
pub(super) fn atomic_command(op: AtomicOp) -> Option<u32> {
    match op {
        AtomicOp::Swap => Some(sys::ATOMIC2_FSWAP),
        AtomicOp::CompareSwap => Some(sys::ATOMIC2_FCSWAP),
        AtomicOp::Add | AtomicOp::Read => Some(sys::ATOMIC2_FIADD),
        AtomicOp::And => Some(sys::ATOMIC2_FAND),
        AtomicOp::Or => Some(sys::ATOMIC2_FOR),
        AtomicOp::Xor => Some(sys::ATOMIC2_FXOR),
        AtomicOp::SignedMin => Some(sys::ATOMIC2_FIMIN),
        AtomicOp::SignedMax => Some(sys::ATOMIC2_FIMAX),
        AtomicOp::UnsignedMin | AtomicOp::UnsignedMax => None,
    }
}

fn atomic(word: Word<'_>, update: Update) -> Option<Plan> {
    let mut plan = plan(
        sys::POST_AMO,
        word.remote,
        Local::Cell {
            repeatable: update.repeatable,
        },
        update.width.bytes(),
    );
    let (command, descriptor) = (atomic_command(update.op)?, &mut plan.descriptor);
    descriptor.amo_cmd = match update.width {
        Width::Bits32 => sys::atomic2_short(command),
        Width::Bits64 => command,
    };
    (descriptor.first_operand, descriptor.second_operand) = match update.op {
        AtomicOp::CompareSwap => (update.compare, word.value),
        _ => (word.value, 0),
    };
    (plan.len, plan.word) = (0, true);
    Some(plan)
}

/// A get needs both addresses and its length to be multiples of 4. When the two ranges are out by
/// the same amount, only their ragged ends pass through bounce memory; otherwise all of it does.
fn get(bytes: Bytes<'_>) -> Plan {
    let kind = |len| match len <= FMA {
        true => sys::POST_FMA_GET,
        false => sys::POST_RDMA_GET,
    };
    let skip = address(bytes.remote) as usize % 4;
    let in_step = skip == address(bytes.local) as usize % 4;
    let ragged = skip != 0 || !bytes.len.is_multiple_of(4);
    let len = match in_step {
        // One short transaction and a copy are cheaper than three transactions.
        _ if ragged && bytes.len <= FMA => bytes.len,
        true if skip == 0 => {
            let len = bytes.len.min(PIECE) & !3;
            return direct(kind(len), bytes, len);
        }
        true => 4 - skip,
        false => bytes.len.min(BOUNCE - skip),
    };
    let (target, whole) = (bytes.pointer, (skip + len).next_multiple_of(4));
    let mut plan = plan(
        kind(whole),
        bytes.remote,
        Local::Bounce { skip, target },
        len,
    );
    plan.descriptor.remote_addr &= !3;
    plan.descriptor.length = whole as u64;
    plan
}
