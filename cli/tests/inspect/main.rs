//! `weftline inspect`, on jobs whose ranks are this program. ci/inspect_suites.py has the same causes under MPI.

mod causes;
#[path = "../common/mod.rs"]
mod common;
mod files;
mod limits;
mod running;
