//! The state bits of a request.

bitflags::bitflags! {
    /// What a request is and how far it has come.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u16 {
        /// It has started and not completed, so its buffer is in use.
        const ACTIVE = 1 << 0;
        /// It can be started again after it completes.
        const PERSISTENT = 1 << 1;
        /// Its last run was withdrawn before it matched.
        const CANCELLED = 1 << 2;
        /// Its owner has asked for it to be withdrawn.
        const CANCELLING = 1 << 3;
        /// Its owner has freed it, so it leaves the table when it completes.
        const DETACHED = 1 << 4;
        /// Its completion is queued for its owner, who does not poll it.
        const NOTIFY = 1 << 5;
        /// It is a dropped receive, whose message goes to the next eligible one.
        const REQUEUED = 1 << 6;
        /// It is a receive that completes after several messages.
        const COUNTED = 1 << 7;
        /// A completion that carries its status frees it too.
        const ONE_SHOT = 1 << 8;
        /// It is a send whose owner stays in the library until it completes.
        const BLOCKING = 1 << 9;
        /// It is the send of a window's notification, which never travels by rendezvous.
        const NOTIFICATION = 1 << 10;
        /// It is a receive that may be dropped unreported, so all of a message that is too long for
        /// it is kept until it is freed or restarted.
        const REQUEUEABLE = 1 << 14;
        /// Its start is in the timeline, so its completion must be.
        const TRACED = 1 << 15;
    }
}
