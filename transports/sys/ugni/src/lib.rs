//! Raw bindings to uGNI, loaded at run time.
