//! Which end moves a long message, as the traces of the software devices show.

use std::fs;

use crate::support::*;

/// Sends `len` bytes between buffers that start so far past an aligned address, and gives how many
/// bytes the device put and how many it got, in transfers too long to be control messages.
fn moved(name: &str, skews: [usize; 2], len: usize) -> Option<[usize; 2]> {
    let net = Net::named(name);
    let directory = env!("CARGO_TARGET_TMPDIR");
    let trace = format!("{directory}/{name}-{}-{}-{len}", skews[0], skews[1]);
    let variable = format!("{}_MODEL_TRACE", net.transport.to_uppercase());
    let child = Isolated {
        env: vec![(variable, trace.clone())],
        ..Isolated::default()
    };
    let exchange = |worker: &Worker| {
        let (world, rank, other) = pair(worker);
        let mut memory = vec![0u8; len + 8];
        let start = memory.as_ptr().align_offset(4) + skews[rank as usize];
        let buffer = &mut memory[start..start + len];
        if rank == 0 {
            buffer.copy_from_slice(&pattern(7, len));
            world.send(&*buffer, other, 0).unwrap();
        } else {
            world.recv(&mut *buffer, other, 0).unwrap();
            assert_pattern(buffer, 7);
        }
    };
    child.run(|| {
        fs::write(&trace, "").unwrap();
        Job::new(2).run_here(net, 0, &exchange);
    })?;
    let text = fs::read_to_string(&trace).unwrap();
    Some(["put", "get"].map(|verb| {
        let commands = text.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let chosen = commands.filter(|words| words[1] == verb);
        let lens = chosen.map(|words| words[2].parse::<usize>().unwrap());
        lens.filter(|&len| len > 1000).sum()
    }))
}

/// Bytes that were copied through the ring would be put too, but with headers between them.
fn assert_moved(name: &str, skews: [usize; 2], len: usize, expected: [usize; 2]) {
    if let Some(found) = moved(name, skews, len) {
        assert_eq!(found, expected, "{len} bytes with skews of {skews:?}");
    }
}

#[test]
fn the_sender_puts_on_the_utofu_model() {
    assert_moved("utofu_model", [0, 0], LONG, [LONG, 0]);
    assert_moved("utofu_model", [1, 2], LONG + 1, [LONG + 1, 0]);
}

#[test]
fn the_receiver_gets_aligned_buffers_on_the_ugni_model() {
    assert_moved("ugni_model", [0, 0], LONG, [0, LONG]);
}

#[test]
fn the_sender_puts_unaligned_buffers_on_the_ugni_model() {
    for (skews, len) in [
        ([1, 0], LONG),
        ([0, 2], LONG),
        ([3, 3], LONG),
        ([0, 0], LONG + 1),
    ] {
        assert_moved("ugni_model", skews, len, [len, 0]);
    }
}
