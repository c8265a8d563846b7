//! The request table, statuses and buffer descriptions of taglane.
