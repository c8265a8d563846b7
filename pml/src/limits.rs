//! The fixed limits, for `taglane info`.

use taglane_tag::Rank;

use crate::{MAX_TAG, active, engine, halo, lane};

/// Each limit that no setting changes, by name.
pub const LIMITS: &[(&str, u64)] = &[
    ("max_tag", MAX_TAG as u64),
    ("max_ranks", Rank::MAX.get() as u64 + 1),
    ("contexts", u16::MAX as u64 + 1),
    ("max_message_bytes", isize::MAX as u64),
    ("max_lane_depth", lane::MAX_DEPTH as u64),
    ("max_lane_slot_bytes", lane::MAX_SLOT as u64),
    ("max_halo_axes", halo::MAX_AXES as u64),
    ("max_halo_fields", halo::MAX_FIELDS as u64),
    ("max_notification_count", engine::MAX_COUNT as u64),
    ("max_accesses_per_peer", engine::rma::MOST_ACCESSES as u64),
    ("max_active_arguments", active::MAX_ARGUMENTS as u64),
    ("max_active_medium_bytes", active::MAX_MEDIUM as u64),
    ("max_active_requests_per_peer", active::CREDITS as u64),
];
