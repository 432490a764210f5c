//! What a worker holds and waits for at one moment.
