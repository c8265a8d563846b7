//! Raw bindings to uTofu, loaded at run time.
