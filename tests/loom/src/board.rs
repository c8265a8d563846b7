//! The board of a collective call: a beat publishes a cell, and its readers' releases give it back.

#[path = "../../../pml/src/engine/coll/cells.rs"]
mod cells;

use crate::{check, memory, spin};
use cells::{Cells, Found, Layout, Set};

fn board<const SEATS: usize>(cells: usize) -> [Cells; SEATS] {
    let layout = Layout {
        head: 16,
        cell: 16,
        cells,
    };
    let len = SEATS * layout.seat();
    let is_word = |offset: &usize| offset % 16 == 0 || offset % layout.seat() == 8;
    let base = memory::allocate(len, (0..len).step_by(8).filter(is_word));
    // SAFETY: the memory is zeroed, lasts for this execution, and each seat is given once.
    std::array::from_fn(|own| unsafe { Cells::new(base, layout, SEATS as u32, own as u32) })
}

fn post(seat: &mut Cells, beat: u64, readers: Set) {
    let value = 10 * seat.own() as u8 + beat as u8;
    memory::write(spin(|| seat.claim(beat, |_| false).ok()), value);
    seat.post(beat, readers);
}

fn read(seat: &Cells, writer: u32, beat: u64) {
    let contents = spin(|| match seat.look(writer, beat) {
        Found::Nothing => None,
        Found::Posted(contents) => Some(contents),
        Found::Later => panic!("a cell was filled again before its reader had released it"),
    });
    assert_eq!(memory::read(contents), 10 * writer as u8 + beat as u8);
}

/// One thread plays both readers, in each order, since loom cannot finish with two that spin.
#[test]
fn a_cell_is_read_after_its_beat_and_filled_after_every_release() {
    for order in [[0, 1], [1, 0]] {
        check(move || {
            let [mut root, readers @ ..] = board::<3>(1);
            let other = loom::thread::spawn(move || {
                for (beat, index) in (1..=2).flat_map(|beat| order.map(|index| (beat, index))) {
                    read(&readers[index], 0, beat);
                    readers[index].release(beat);
                }
            });
            (1..=2).for_each(|beat| post(&mut root, beat, Set::run(1, 2)));
            other.join().unwrap();
        });
    }
}

/// The steps of the fast path. No member releases anything, so only `clear` frees a cell.
#[test]
fn a_post_shows_that_its_writer_has_finished_the_beats_before() {
    check(|| {
        let exchange = |mut seat: Cells| {
            for beat in 1..=4 {
                post(&mut seat, beat, Set::run(0, 2));
                read(&seat, 1 - seat.own(), beat);
                seat.clear(beat - 1);
            }
        };
        let [first, second] = board(2);
        let other = loom::thread::spawn(move || exchange(second));
        exchange(first);
        other.join().unwrap();
    });
}

#[test]
fn a_board_is_cleared_only_after_the_last_read_of_it() {
    check(|| {
        let [mut maker, reader] = board(1);
        let other = loom::thread::spawn(move || {
            read(&reader, 0, 1);
            reader.leave();
        });
        let contents = maker.claim(1, |_| false).unwrap();
        post(&mut maker, 1, Set::one(1));
        spin(|| maker.has_left(1).then_some(()));
        memory::write(contents, 0);
        other.join().unwrap();
    });
}
