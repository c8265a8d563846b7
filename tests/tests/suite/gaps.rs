//! Long messages whose buffers have gaps, from a sender that computes. `meet` stands for that.

use std::time::Duration;

use taglane::{Gather, Layout};
use taglane_transports::sim;

use crate::overlap::warm_up;
use crate::support::*;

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
