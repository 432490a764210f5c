//! The uDAPL transport.
