//! The libfabric provider of weftline.
