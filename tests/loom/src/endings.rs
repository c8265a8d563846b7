//! How a rank on shared memory takes its buffers back: by closing, and by revoking its keys.

#[path = "../../../transports/src/shm/departure.rs"]
mod departure;

use loom::sync::Arc;
use loom::thread;

use crate::channel::{Geometry, Reader, Writer};
use crate::memory::atomic::{AtomicU64, Ordering, fence};
use crate::memory::{self, atomic};
use crate::{check, spin};
use departure::Departure;

#[derive(Default)]
struct Header([AtomicU64; 3]);

impl Header {
    fn departure(&self) -> Departure<'_> {
        Departure {
            closed: &self.0[0],
            goodbyes: &self.0[1..2],
            writers: &self.0[2..],
        }
    }
}

#[test]
fn no_write_of_a_peer_overlaps_what_a_rank_does_after_closing() {
    check(|| {
        let (header, buffer) = (
            Arc::new(Header::default()),
            memory::allocate(1, std::iter::empty()),
        );
        let theirs = Arc::clone(&header);
        let peer = thread::spawn(move || {
            theirs
                .departure()
                .while_open(1, || memory::write(buffer, 1))
        });
        header.departure().close(0);
        spin(|| (!header.departure().is_written_by(1)).then_some(()));
        memory::write(buffer, 2);
        peer.join().unwrap();
    });
}

#[test]
fn whoever_sees_either_kind_of_goodbye_sees_the_last_message() {
    check(|| {
        let headers = Arc::new([Header::default(), Header::default()]);
        let (theirs, message) = (
            Arc::clone(&headers),
            memory::allocate(1, std::iter::empty()),
        );
        let leaver = thread::spawn(move || {
            memory::write(message, 1);
            theirs[0].departure().record_goodbye(1, 2);
            theirs[1].departure().close(2);
        });
        let [own, theirs] = [0, 1].map(|rank| headers[rank].departure());
        assert_eq!(spin(|| own.goodbye(1).or_else(|| theirs.reason())), 2);
        assert!(!own.has_goodbye(0));
        assert_eq!(memory::read(message), 1);
        leaver.join().unwrap();
    });
}

/// The steps of `rendezvous::handle_transfer` against a sender that reuses its buffer. The kernel's
/// copy is a relaxed load here, since it may rightly race with that.
#[test]
fn bytes_that_were_read_after_their_key_was_revoked_are_not_trusted() {
    check(|| {
        let geometry = Geometry::QUIET;
        let [own, inbox] =
            [(); 2].map(|()| memory::allocate(geometry.inbox_bytes(), (0..1024).step_by(8)));
        // SAFETY: both are whole inboxes, which last for this execution.
        let (writer, reader) = unsafe {
            let mut writer = Writer::new(geometry, own);
            writer.open_mapped(inbox);
            (writer, Reader::new(geometry, inbox))
        };
        let buffer = Arc::new(AtomicU64::default());
        let theirs = Arc::clone(&buffer);
        let sender = thread::spawn(move || {
            writer.revoke_keys();
            theirs.store(1, Ordering::Relaxed);
        });
        let was_reused = buffer.load(Ordering::Relaxed) == 1;
        fence(Ordering::Acquire);
        assert!(reader.keys_are_revoked() || !was_reused);
        sender.join().unwrap();
    });
}
