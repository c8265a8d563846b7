//! Sends and receives of every size, mode and layout.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use taglane::{Gather, Layout, MAX_TAG, NULL_RANK, RuntimeTag, Scatter, wait_all};

use crate::support::*;

const MODES: [Mode; 4] = [
    Mode::Standard,
    Mode::Synchronous,
    Mode::Buffered,
    Mode::Ready,
];

/// Both sides of every limit: slots, pieces and eager limits are powers of two, less any header.
fn boundaries() -> Vec<usize> {
    let around = |limit: usize| [limit - 16, limit - 15, limit - 1, limit, limit + 1];
    let mut sizes: Vec<_> = (4..=18).flat_map(|bits| around(1 << bits)).collect();
    sizes.push((1 << 20) + 4099);
    sizes
}

fn every_size_arrives(worker: &Worker) {
    let world = worker.world();
    let (rank, size) = (world.rank(), world.size());
    let (right, left) = ((rank + 1) % size, (rank + size - 1) % size);
    let stamp = |len: usize, rank: u32| 8 * len as u64 + u64::from(rank);
    let sizes = boundaries();
    let post = |&len: &usize| world.irecv(vec![0u8; len], left, 1).unwrap();
    let send = |&len: &usize| isend(world, stamp(len, rank), len, right, 1);

    let early: Vec<_> = sizes.iter().map(post).collect();
    world.barrier().unwrap();
    let mut sends: Vec<_> = sizes.iter().map(send).collect();
    for (request, &len) in early.into_iter().zip(&sizes) {
        let status = expect_in(request, stamp(len, left), len);
        assert_eq!((status.source(), status.tag()), (left, 1));
    }

    sends.extend(sizes.iter().map(send));
    world.barrier().unwrap();
    for &len in &sizes {
        expect(world, stamp(len, left), len, left, 1);
    }
    wait_all(&sends).unwrap();
}

fn eager(settings: &mut Settings) {
    (settings.ring_size, settings.eager_limit) = (Some(16 << 10), Some(100_000));
}

on_every_transport!(Job::new(2) => every_size_arrives);
on_transports!([loopback] Job::new(1) => every_size_arrives_at_itself = every_size_arrives);
on_transports!([shm sim] Job::new(3).with(eager) =>
    every_size_crosses_small_rings = every_size_arrives);
on_transports!([shm sim] Job::new(2).with(|settings| settings.eager_limit = Some(0)) =>
    every_size_goes_by_rendezvous = every_size_arrives);

fn a_ring_shifts_with_sendrecv(worker: &Worker) {
    let world = worker.world();
    let (rank, size) = (world.rank(), world.size());
    for distance in 0..size {
        let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
        for len in ONE_OF_EACH {
            let (data, mut buffer) = (pattern(rank.into(), len), vec![0u8; len]);
            let status = world.sendrecv(&data, to, 1, &mut buffer, from, 1).unwrap();
            assert_eq!((status.source(), status.len()), (from, len));
            assert_pattern(&buffer, from.into());
        }
    }
}

fn every_mode_delivers_and_frees_its_buffer(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for (stamp, mode) in (0..).zip(MODES) {
        for len in [0].into_iter().chain(ONE_OF_EACH) {
            if rank == 0 {
                let mut data = pattern(stamp, len);
                world.send_in(mode, &data, peer, 2).unwrap();
                data.fill(0);
                let again = world.isend_in(mode, pattern(stamp + 9, len), peer, 2);
                again.unwrap().finish().unwrap().0.fill(0);
            } else {
                expect(world, stamp, len, peer, 2);
                expect(world, stamp + 9, len, peer, 2);
            }
        }
    }
}

fn a_synchronous_send_waits_for_its_match(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for len in [0].into_iter().chain(ONE_OF_EACH) {
        let start = || world.isend_in(Mode::Synchronous, pattern(1, len), peer, 1);
        let send = (rank == 0).then(|| start().unwrap());
        world.barrier().unwrap();
        match &send {
            Some(send) => assert_eq!(send.wait_timeout(BRIEF), Err(Error::Timeout)),
            None => assert_eq!(world.probe(peer, 1).unwrap().len(), len),
        }
        world.barrier().unwrap();
        match send {
            Some(send) => drop(send.finish().unwrap()),
            None => _ = expect(world, 1, len, peer, 1),
        }
    }
}

fn a_buffered_send_needs_no_receiver(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for len in ONE_OF_EACH.into_iter().filter(|_| rank == 0) {
        let data = pattern(5, len);
        world.send_in(Mode::Buffered, &data, peer, 1).unwrap();
    }
    meet();
    for len in ONE_OF_EACH.into_iter().filter(|_| rank == 1) {
        expect(world, 5, len, peer, 1);
    }
}

fn a_completed_send_needs_no_further_call(worker: &Worker) {
    static FINISHED: AtomicU32 = AtomicU32::new(0);
    let (world, rank, peer) = pair(worker);
    for len in ONE_OF_EACH.into_iter().cycle().take(12) {
        match rank {
            0 => world.send(&pattern(1, len), peer, 1).unwrap(),
            _ => _ = expect(world, 1, len, peer, 1),
        }
        // Only the receiver may go on calling, as its last answer may still be in its device.
        FINISHED.fetch_add(1, SeqCst);
        while rank == 1 && FINISHED.load(SeqCst) % 2 == 1 {
            worker.progress();
            std::thread::yield_now();
        }
        meet();
    }
}

fn layouts_pack_and_unpack(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for rows in [1, 50, 1500, 30_000] {
        let matrix: Vec<u32> = (0..rows as u32 * 5).collect();
        let columns = Layout::strided(1, rows, 3, 5).unwrap();
        let chosen = |cell: &u32| (1..4).contains(&(cell % 5));
        let packed: Vec<u32> = matrix.iter().copied().filter(chosen).collect();
        let (head, tail) = packed.split_at(rows);
        if rank == 0 {
            world.send(&columns.of(&matrix[..]), peer, 1).unwrap();
            world.send(&packed, peer, 2).unwrap();
            world
                .send(&Gather::new([head, &[], tail]), peer, 3)
                .unwrap();
            let shared: Arc<[u32]> = matrix.into();
            let send = world.isend(columns.of(shared), peer, 4);
            send.unwrap().wait().unwrap();
            continue;
        }
        let mut flat = vec![0u32; 3 * rows];
        let status = world.recv(&mut flat, peer, 1).unwrap();
        assert!(status.count::<u32>() == Some(3 * rows) && flat == packed);

        let receive = world.irecv(columns.of(vec![u32::MAX; 5 * rows]), peer, 2);
        let spread = receive.unwrap().finish().unwrap().0.into_inner();
        let expected = |cell: &u32| if chosen(cell) { *cell } else { u32::MAX };
        assert!(spread.into_iter().eq(matrix.iter().map(expected)));

        let (mut first, mut rest) = (vec![0u32; 1], vec![0u32; 3 * rows - 1]);
        let mut both = Scatter::new([&mut first[..], &mut rest[..]]);
        world.recv(&mut both, peer, 3).unwrap();
        assert!([first, rest].concat() == packed);

        let swapped = Layout::gathered([2 * rows..3 * rows, 0..2 * rows]).unwrap();
        world.recv(&mut swapped.of(&mut flat[..]), peer, 4).unwrap();
        assert!(flat == [tail, head].concat());
    }
}

fn a_buffer_one_byte_short_truncates(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let cases = [1].into_iter().chain(ONE_OF_EACH);
    let cases = cases.flat_map(|len| [(len, Mode::Standard), (len, Mode::Synchronous)]);
    for (len, mode, early) in cases.flat_map(|(len, mode)| [(len, mode, true), (len, mode, false)])
    {
        if rank == 0 {
            world.barrier().unwrap();
            let send = world.isend_in(mode, pattern(1, len), peer, 7).unwrap();
            world.barrier().unwrap();
            send.wait().unwrap();
            world.send(&pattern(2, 100), peer, 7).unwrap();
            continue;
        }
        let mut buffer = vec![0xee; len];
        let outcome = world.scope(|scope| {
            let barriers = if early { (0, 2) } else { (2, 0) };
            (0..barriers.0).try_for_each(|_| world.barrier())?;
            scope.irecv(&mut buffer[..len - 1], Any, Any)?;
            (0..barriers.1).try_for_each(|_| world.barrier())
        });
        let Err(Error::Truncated {
            status, capacity, ..
        }) = outcome
        else {
            panic!("{len} bytes gave {outcome:?}");
        };
        assert_eq!((status.source(), status.tag(), status.len()), (0, 7, len));
        assert_eq!((capacity, buffer[len - 1]), (len - 1, 0xee));
        assert_pattern(&buffer[..len - 1], 1);
        expect(world, 2, 100, peer, 7);
    }
}

/// Every put lands in pieces, mostly tail first, and each buffer is read as soon as it completes.
fn no_payload_is_seen_torn(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    for (stamp, len) in (0..40).zip(ONE_OF_EACH.into_iter().cycle()) {
        let send = isend(world, stamp, len, peer, 1);
        expect(world, stamp, len, peer, 1);
        send.wait().unwrap();
    }
}

on_transports!([sim] every_protocol(2).with_fabric(|fabric| fabric.tear_chance = 100) =>
    no_payload_is_seen_torn);

fn the_largest_tag_arrives_and_the_next_is_refused(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    assert_says(world.send(&[1u8], peer, MAX_TAG + 1), "8388607");
    assert_says(world.recv(&mut [1u8], peer, MAX_TAG + 1), "8388607");
    let send = isend(world, rank.into(), 8, peer, MAX_TAG);
    assert_eq!(expect(world, peer.into(), 8, Any, Any).tag(), 8_388_607);
    send.wait().unwrap();
}

on_every_transport!(every_protocol(3) => a_ring_shifts_with_sendrecv);
on_every_transport!(every_protocol(2) =>
    every_mode_delivers_and_frees_its_buffer,
    a_synchronous_send_waits_for_its_match,
    a_buffered_send_needs_no_receiver,
    a_completed_send_needs_no_further_call,
    layouts_pack_and_unpack,
    a_buffer_one_byte_short_truncates,
    the_largest_tag_arrives_and_the_next_is_refused,
);

fn the_null_rank_completes_at_once(worker: &Worker) {
    let world = worker.world();
    let mut buffer = [7u8];
    for mode in MODES {
        world.send_in(mode, &buffer, NULL_RANK, 1).unwrap();
    }
    let mut persistent = world.recv_init(vec![0u8], NULL_RANK, 1).unwrap();
    persistent.start().unwrap();
    for status in [
        world.recv(&mut buffer, NULL_RANK, Any),
        world.sendrecv(&[1u8], NULL_RANK, 1, &mut buffer, NULL_RANK, 1),
        world.probe(NULL_RANK, 1),
        world.mprobe(NULL_RANK, 1).unwrap().recv(&mut buffer),
        persistent.wait(),
    ] {
        let status = status.unwrap();
        assert_eq!((status.source(), status.len()), (NULL_RANK, 0));
    }
    assert_eq!(buffer, [7]);
    assert_eq!(worker.counters().connections, 0);
}

fn bad_arguments_are_errors_and_nothing_is_done(worker: &Worker) {
    let world = worker.world();
    let no_rank = "rank 1 is not in a communicator of 1";
    assert_says(world.send(&[1u8], 1, 0), no_rank);
    assert_says(world.recv(&mut [1u8], 1, 0), no_rank);
    assert_says(world.iprobe(1, 0), no_rank);
    assert_says(world.send_init(vec![1u8], 1, 0), no_rank);
    assert_says(world.sendrecv(&[1u8], 1, 0, &mut [0u8], 0, 0), no_rank);
    assert_says(world.sendrecv(&[1u8], 0, 0, &mut [0u8], 1, 0), no_rank);
    assert_says(world.send(&[1u8], u32::MAX, 0), "4294967295");
    assert_says(world.send(&[1u8], 0, -1), "-1");
    assert_says(world.send(&[1u8], 0, RuntimeTag(0)), "runtime tag 0");
    assert_says(world.send(&[1u8], 0, RuntimeTag(-8_388_608)), "outside");
    let too_wide = Layout::strided(0, 2, 1, 4).unwrap();
    assert_says(world.send(&too_wide.of(&[0u8; 4][..]), 0, 0), "byte 5");
    assert_says(Layout::<u64>::strided(0, usize::MAX, 2, 2), "larger");
    assert_eq!(world.isend(vec![9u8], 5, 0).unwrap_err().buffer, [9]);
    assert_eq!(world.iprobe(Any, Any), Ok(None));
    assert_eq!(worker.counters().posted, 0);
}

on_transports!([loopback] Job::new(1).silent() =>
    the_null_rank_completes_at_once,
    bad_arguments_are_errors_and_nothing_is_done,
);

fn a_long_eager_message_waits_whole_for_its_receive(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    world.send(&pattern(1, 5 * LONG), peer, 1).unwrap();
    world.barrier().unwrap();
    assert!((5 * LONG..5 * LONG + 1000).contains(&worker.counters().unexpected_bytes));
    expect(world, 1, 5 * LONG, peer, 1);
}

on_transports!([shm] Job::new(2).with(|settings| settings.eager_limit = Some(5 * LONG)) =>
    a_long_eager_message_waits_whole_for_its_receive);
