//! What lets a rank sleep, and what must keep it awake.

use taglane_transports::{Outcome, Readiness};

use crate::support::End;

#[test]
fn a_put_between_two_calls_of_arm_makes_the_second_busy() {
    let [mut a, mut b] = End::pair();
    a.connect().and(b.connect()).unwrap();
    let (target, source) = (b.register(8, 0), a.register(8, 1));
    let remote = a.import(&b.key(target)).unwrap();
    assert_eq!(b.transport.arm(), Readiness::Armed);
    for _ in 0..3 {
        assert_eq!(a.put(source, remote), Ok(Outcome::Done));
        assert_eq!(b.events(), []);
        assert_eq!(b.transport.arm(), Readiness::Busy);
        assert_eq!(b.transport.arm(), Readiness::Armed);
        assert!(!b.is_woken());
    }
}
