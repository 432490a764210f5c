//! The verbs transport.
