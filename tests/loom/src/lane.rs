//! A lane's two halves: the watchdog publishes a slot, and the credit gives it back.

#[path = "../../../pml/src/lane/receiver.rs"]
mod receiver;
#[path = "../../../pml/src/lane/sender.rs"]
mod sender;
#[path = "../../../pml/src/lane/slots.rs"]
mod slots;

use taglane_tag::Tag;

use crate::channel::word::Word;
use crate::engine::Engine;
use crate::{Communicator, check, memory, spin};
use receiver::Receiver;
use sender::Sender;
use slots::Parameters;

fn lane(depth: usize) -> (Sender<u8>, Receiver<u8>) {
    let parameters = Parameters {
        capacity: 8,
        depth,
        rail: None,
        identity: 0,
        stride: 0,
        word_stride: 0,
        stamp_line: 0,
    };
    let (communicator, name) = (Communicator::default(), (0, Tag::default(), 0));
    let mut sender = Sender::open(&communicator, name, parameters, None).unwrap();
    let mut receiver = Receiver::open(&communicator, name, parameters, None).unwrap();
    sender.meet(&receiver.end.offer).unwrap();
    receiver.meet(&sender.end.offer).unwrap();
    (sender, receiver)
}

fn send(sender: &mut Sender<u8>, number: u8, released: u64) {
    if !sender.has_room() {
        spin(|| sender.poll(&mut Engine)).unwrap();
    }
    memory::write(sender.lend().cast(), number);
    sender.publish(1, released).unwrap();
}

/// Gives the credit that rode on the message.
fn receive(receiver: &mut Receiver<u8>, number: u8) -> u64 {
    let watchdog = spin(|| receiver.watchdog(&mut Engine)).unwrap();
    let slot = receiver.lend(watchdog).unwrap();
    assert_eq!((slot.len(), memory::read(slot.cast())), (1, number));
    receiver.release().unwrap();
    watchdog.credit()
}

#[test]
fn a_slot_is_read_after_its_watchdog_and_filled_after_its_credit() {
    for depth in [1, 2] {
        check(move || {
            let (mut sender, mut receiver) = lane(depth);
            let thread = loom::thread::spawn(move || (1..=4).for_each(|n| send(&mut sender, n, 0)));
            (1..=4).for_each(|number| _ = receive(&mut receiver, number));
            thread.join().unwrap();
        });
    }
}

#[test]
fn a_credit_that_rides_on_a_reply_frees_the_slot() {
    check(|| {
        let ((mut ask, mut hear), (mut reply, mut answer)) = (lane(1), lane(1));
        let thread = loom::thread::spawn(move || {
            for number in 1..=2 {
                reply.take_credit(receive(&mut hear, number));
                send(&mut reply, number, hear.next.count);
            }
        });
        for number in 1..=2 {
            assert!(ask.has_room());
            send(&mut ask, number, answer.next.count);
            ask.take_credit(receive(&mut answer, number));
        }
        thread.join().unwrap();
    });
}

/// The steps of a mesh's face, in the order of `halo/face.rs`. Its owner stamps a word when it has
/// finished with its ghosts. A neighbour that sees the stamp writes them, and otherwise packs.
#[test]
fn ghosts_are_gathered_in_place_only_inside_their_exchange() {
    check(|| {
        let (mut sender, mut receiver) = lane(2);
        let (words, ghost) = (memory::allocate(8, 0..1), memory::allocate(1, 0..0));
        // SAFETY: the word lasts for this execution.
        let ready = move || unsafe { Word::at(words, 0) };
        let thread = loom::thread::spawn(move || {
            for stamp in 1..=3 {
                let is_in_place = ready().read() == u64::from(stamp);
                if is_in_place {
                    memory::write(ghost, stamp);
                }
                if !sender.has_room() {
                    spin(|| sender.poll(&mut Engine)).unwrap();
                }
                memory::write(sender.lend().cast(), stamp);
                sender.publish(1 + usize::from(!is_in_place), 0).unwrap();
            }
        });
        for stamp in 1..=3 {
            ready().publish(stamp.into());
            let watchdog = spin(|| receiver.watchdog(&mut Engine)).unwrap();
            let slot = receiver.lend(watchdog).unwrap();
            if slot.len() == 2 {
                memory::write(ghost, memory::read(slot.cast()));
            }
            receiver.release().unwrap();
            assert_eq!(memory::read(ghost), stamp);
            memory::write(ghost, 0);
        }
        thread.join().unwrap();
    });
}
