//! Withdrawing one send whose receive has not been matched.
