//! Long messages whose buffers have gaps, from a sender that computes. `meet` stands for that.

use std::time::Duration;

use taglane::{Gather, Layout, View, wait_all};
use taglane_transports::sim;

use crate::overlap::{arrive_alone, warm_up};
use crate::support::*;
use crate::system::{heap_use, map_pages, with_blocks_up_to, with_pages_hidden};

/// A layout, and the offset of each of its bytes.
struct Shape(Layout<u8>, Vec<usize>);

impl Shape {
    /// Each has `LONG` bytes: with gaps that a read bridges, with wider ones, in three dimensions,
    /// and out of order.
    fn all() -> [Self; 4] {
        let of = |layout: taglane::Result<_>, block: usize, start: &dyn Fn(usize) -> usize| {
            let offsets = (0..LONG).map(|at| start(at / block) + at % block);
            Self(layout.unwrap(), offsets.collect())
        };
        let shuffled = |n| n * 7 % 3000 * 130;
        let blocks = (0..3000).map(|n| shuffled(n)..shuffled(n) + 100);
        let cube = Layout::nested(3, 50, &[(60, 70), (100, 6000)]);
        [
            of(Layout::strided(1, LONG / 8, 8, 24), 8, &|n| 1 + 24 * n),
            of(Layout::strided(0, 600, 500, 1600), 500, &|n| 1600 * n),
            of(cube, 50, &|n| 3 + n % 60 * 70 + n / 60 * 6000),
            of(Layout::gathered(blocks), 100, &shuffled),
        ]
    }

    /// Memory that has `bytes` in this shape.
    fn spread(&self, bytes: &[u8]) -> Vec<u8> {
        let mut field = vec![0xee; 1 << 20];
        (self.1.iter().zip(bytes)).for_each(|(&at, &byte)| field[at] = byte);
        field
    }

    fn receive(&self, world: &Communicator, stamp: u64) {
        let mut field = self.spread(&[]);
        world.recv(&mut self.0.of(&mut field[..]), 0, 1).unwrap();
        assert!(field == self.spread(&pattern(stamp, LONG)));
    }
}

fn long_messages_with_gaps_arrive_without_their_sender(worker: &Worker) {
    let ((world, rank, _), shapes) = (pair(worker), Shape::all());
    warm_up(worker);
    if rank == 1 {
        meet();
        for (stamp, shape) in (0..).zip(shapes.iter().rev()) {
            expect(world, stamp, LONG, 0, 1);
            shape.receive(world, stamp);
            shape.receive(world, stamp);
        }
        return meet();
    }
    let plain = Vec::from_iter((0..4).map(|stamp| pattern(stamp, LONG)));
    let fields = Vec::from_iter((0..4).map(|n| shapes[n].spread(&plain[n])));
    let faces = Vec::from_iter((0..4).map(|n| shapes[n].0.of(&fields[n][..])));
    let sent = world.scope(|scope| {
        for (face, plain) in faces.iter().zip(&plain) {
            scope.isend(face, 1, 1)?;
            scope.isend(face, 1, 1)?;
            scope.isend(plain, 1, 1)?;
        }
        meet();
        meet();
        Ok(())
    });
    sent.unwrap();
}

fn separate_slices_arrive_without_their_sender_even_in_part(worker: &Worker) {
    let ((world, rank, _), whole) = (pair(worker), pattern(1, LONG));
    warm_up(worker);
    if rank == 1 {
        expect(world, 1, LONG, 0, 1);
        let mut start = [0u8; 100];
        let outcome = world.recv(&mut start, 0, 1);
        assert!(matches!(outcome, Err(Error::Truncated { .. })) && start == whole[..100]);
        return meet();
    }
    let parts = Vec::from_iter(whole.chunks(700).map(<[u8]>::to_vec));
    let slices = Gather::new(parts.iter().map(Vec::as_slice));
    let sent = world.scope(|scope| {
        scope.isend(&slices, 1, 1)?;
        scope.isend(&slices, 1, 1)?;
        meet();
        Ok(())
    });
    sent.unwrap();
}

/// Each start must send what the buffer holds then, and not an earlier copy.
fn a_persistent_face_arrives_without_its_sender(worker: &Worker) {
    let ((world, rank, _), [shape, ..]) = (pair(worker), Shape::all());
    warm_up(worker);
    let face = shape.0.of(shape.spread(&[]));
    let mut send = (rank == 0).then(|| world.send_init(face, 1, 1).unwrap());
    for stamp in 0..3 {
        if let Some(send) = &mut send {
            let field = shape.spread(&pattern(stamp, LONG));
            send.buffer_mut().unwrap().copy_from_slice(&field);
            send.start().unwrap();
            meet();
            send.wait().unwrap();
        } else {
            shape.receive(world, stamp);
            meet();
        }
    }
}

on_transports!([shm sim] Job::new(2).with_fabric(unattended).with_seeds(2) =>
    long_messages_with_gaps_arrive_without_their_sender,
    separate_slices_arrive_without_their_sender_even_in_part,
    a_persistent_face_arrives_without_its_sender,
);

/// Runs of 1,000 bytes, each before a gap of 8.
fn rows(bytes: &[u8]) -> View<Vec<u8>> {
    let field = Vec::from_iter(bytes.chunks(1000)).join(&[0xee; 8][..]);
    (Layout::strided(0, bytes.len() / 1000, 1000, 1008).unwrap()).of(field)
}

/// So many bytes that differ from row to row, made faster than a pattern.
fn many(len: usize) -> Vec<u8> {
    let mut bytes = pattern(1, 10_007).repeat(len.div_ceil(10_007));
    bytes.truncate(len);
    bytes
}

/// Rank 1 receives `len` bytes into rows by tests alone, while rank 0 makes no call. Gives how many
/// posts a simulated fabric took meanwhile.
fn fetch_rows(worker: &Worker, len: usize) -> u64 {
    let ((world, rank, _), bytes) = (pair(worker), many(len));
    let posts = || fabric().map_or(0, |fabric| fabric.counts().accepted);
    warm_up(worker);
    if rank == 0 {
        let send = world.isend(bytes, 1, 1).unwrap();
        meet();
        meet();
        send.wait().unwrap();
        return 0;
    }
    meet();
    let before = posts();
    let receive = world.irecv(rows(&vec![0; len]), 0, 1).unwrap();
    while receive.test().unwrap().is_none() {}
    let taken = posts() - before;
    meet();
    assert!(*receive.finish().unwrap().0 == *rows(&bytes));
    taken
}

/// In pieces it would take 16. A FIN and a credit are posts too.
fn a_long_face_takes_one_get(worker: &Worker) {
    let posts = fetch_rows(worker, 4_000_000);
    assert!(posts < 8, "{posts}");
}

fn a_face_that_is_too_long_to_copy_comes_in_pieces(worker: &Worker) {
    fetch_rows(worker, 68_000_000);
}

fn receives_with_gaps_hold_bounded_memory(worker: &Worker) {
    const COUNT: usize = 400;
    let ((world, rank, _), bytes) = (pair(worker), many(LONG));
    if rank == 0 {
        let sent = world.scope(|scope| {
            (0..COUNT).try_for_each(|_| scope.isend(&bytes, 1, 1).map(drop))?;
            world.send(&NOTHING, 1, 2)
        });
        return sent.map(drop).unwrap();
    }
    let empty = vec![0; LONG];
    let (faces, mut receives) = (Vec::from_iter((0..COUNT).map(|_| rows(&empty))), Vec::new());
    world.recv(&mut [0u8], 0, 2).unwrap();
    let heap = heap_use(|| {
        receives.extend(
            faces
                .into_iter()
                .map(|face| world.irecv(face, 0, 1).unwrap()),
        );
        wait_all(&receives).unwrap();
    });
    assert!(heap.peak < 84 << 20, "{}", heap.peak);
    let wanted = rows(&bytes);
    assert!((receives.into_iter()).all(|receive| *receive.finish().unwrap().0 == *wanted));
}

on_transports!([sim] Job::new(2).with_fabric(unattended).with_seeds(1) =>
    a_long_face_takes_one_get,
    a_face_that_is_too_long_to_copy_comes_in_pieces,
    receives_with_gaps_hold_bounded_memory,
);

/// The stand-ins for RDMA devices under UCX and libfabric run on TCP, where only the sender can serve
/// a read. The models need no call by it, as long as they refuse none of its commands. So the uTofu
/// model's TOQ gets the depth of a real one, and the faces are fewer than fill a peer's share of it.
fn faces_are_fetched_without_their_sender(net: Net) {
    let child = Isolated {
        env: vec![
            (format!("{}_BUSY", net.name.to_uppercase()), "0".into()),
            ("UTOFU_MODEL_TOQ".into(), "2048".into()),
        ],
        ..Isolated::default()
    };
    let body = |worker: &Worker| {
        long_messages_with_gaps_arrive_without_their_sender(worker);
        fetch_rows(worker, 4_000_000);
        warm_up(worker);
        arrive_alone(worker, 20, 120_000);
    };
    child.run(|| Job::new(2).run_here(net, 0, &body));
}

between_processes!(faces_are_fetched_without_their_sender: utofu_model ugni_model);

/// The kernel cannot read the first message, as if it lay in a device's memory.
fn a_range_that_cannot_be_read_stops_no_later_pull(worker: &Worker) {
    let ((world, rank, _), [shape, ..]) = (pair(worker), Shape::all());
    warm_up(worker);
    for has_gaps in [false, true] {
        if rank == 1 {
            meet();
            world.probe(0, 1).unwrap();
            let receive = world.irecv(vec![0u8; LONG], 0, 1).unwrap();
            while worker.progress() {}
            assert!(receive.is_active());
            meet();
            expect_in(receive, 1, LONG);
        } else {
            let (pages, bytes) = (map_pages(1 << 20), pattern(1, LONG));
            let field = if has_gaps {
                shape.spread(&bytes)
            } else {
                bytes
            };
            pages[..field.len()].copy_from_slice(&field);
            let (plain, face) = (&pages[..LONG], shape.0.of(&pages[..]));
            let sent = world.scope(|scope| {
                match has_gaps {
                    true => scope.isend(&face, 1, 1).map(drop)?,
                    false => scope.isend(plain, 1, 1).map(drop)?,
                }
                with_pages_hidden(pages, || (0..2).for_each(|_| meet()));
                Ok(())
            });
            sent.unwrap();
        }
        arrive_alone(worker, 1, LONG);
    }
}

/// The receiver has room for the list, but not for a vector that doubles as it takes that.
fn a_long_list_of_runs_needs_no_longer_block(worker: &Worker) {
    let (world, rank, _) = pair(worker);
    warm_up(worker);
    let runs = Layout::gathered((0..20_000).map(|n| 16 * n..16 * n + 15)).unwrap();
    let send = (rank == 0).then(|| world.isend(runs.of(vec![7u8; 320_000]), 1, 1).unwrap());
    if rank == 1 {
        let mut bytes = vec![0u8; LONG];
        with_blocks_up_to(400_000, || world.recv(&mut bytes, 0, 1)).unwrap();
        assert!(bytes == [7; LONG]);
    }
    meet();
    wait_all(send.as_slice()).unwrap();
}

on_transports!([shm] Job::new(2) =>
    a_range_that_cannot_be_read_stops_no_later_pull,
    a_long_list_of_runs_needs_no_longer_block,
);

fn faces_are_cancelled_dropped_and_put_back(worker: &Worker) {
    let ((world, rank, _), bytes) = (pair(worker), many(LONG));
    if rank == 0 {
        let withdrawn = world.isend(rows(&[1; LONG]), 1, 1).unwrap();
        world.barrier().unwrap();
        withdrawn.cancel();
        assert!(withdrawn.wait().unwrap().is_cancelled());
        (0..4).for_each(|_| drop(world.isend(rows(&bytes), 1, 1).unwrap()));
        return world.barrier().and(world.barrier()).unwrap();
    }
    world.barrier().and(world.barrier()).unwrap();
    // The dropped receive has had more of its message each time, and at last all of it.
    for polls in [0, 1, 4, usize::MAX] {
        let dropped = world.irecv(rows(&[0; LONG]), 0, 1).unwrap();
        (0..polls)
            .take_while(|_| dropped.is_active())
            .for_each(|_| _ = worker.progress());
        drop(dropped);
        let receive = world.irecv(rows(&[0; LONG]), 0, 1).unwrap();
        assert!(*receive.finish().unwrap().0 == *rows(&bytes));
    }
    assert_eq!(world.iprobe(0, 1), Ok(None));
    world.barrier().unwrap();
}

on_transports!([shm shm_no_cma sim ucx_as_rdma utofu_model ugni_model]
    Job::new(2).with_fabric(with_unattended_gets) => faces_are_cancelled_dropped_and_put_back);

/// The sender comes back now and then, so that its stream meets the receiver's pulls anywhere.
fn a_message_that_is_both_pulled_and_streamed_is_whole(worker: &Worker) {
    let ((world, rank, _), shapes) = (pair(worker), Shape::all());
    for (stamp, shape) in (0..8).zip(shapes.iter().cycle()) {
        if rank == 1 {
            shapes[stamp as usize / 2].receive(world, stamp);
            continue;
        }
        let face = shape.0.of(shape.spread(&pattern(stamp, LONG)));
        let send = world.isend(face, 1, 1).unwrap();
        while send.test().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(100 + 60 * stamp));
        }
    }
}

/// Its gets still fail, and its registrations still run out, as each seed has it.
fn with_unattended_gets(settings: &mut sim::Settings) {
    settings.capabilities.unattended_gets = true;
}

on_transports!([shm shm_no_cma sim ucx_as_rdma] every_protocol(2).with_fabric(with_unattended_gets) =>
    a_message_that_is_both_pulled_and_streamed_is_whole);
