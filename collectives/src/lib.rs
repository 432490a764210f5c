//! Groups and collective operations, on the public API of weftline.
