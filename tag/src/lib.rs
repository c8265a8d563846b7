//! Packed 64-bit tags and the message matcher of taglane.
