//! The C library of taglane.
