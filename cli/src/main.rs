//! The `taglane` command.

fn main() {}
