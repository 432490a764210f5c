//! A software ConnectX for tests.
