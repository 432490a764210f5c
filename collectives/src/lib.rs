//! Groups and collective operations, on the public API of weftline.
//!
//! ```
//! use weftline::Job;
//! use weftline_collectives::Group;
//!
//! let mut worker = weftline::context()?.worker()?;
//! let job = Job::join(&mut worker)?;
//! let mut world = Group::world(&mut worker, &job)?;
//!
//! let mut sums = [1.0, 0.5];
//! world.allreduce(&mut worker, &mut sums, |a, b| a + b)?;
//! assert_eq!(sums, [world.size() as f64, world.size() as f64 / 2.0]);
//! # Ok::<_, weftline::Error>(())
//! ```
//!
//! Every operation is a method of [`Group`]. The page `docs/collectives.md` of the `weftline` package has the
//! guarantees and the algorithms.

#[cfg(doctest)]
#[doc = include_str!("../../docs/collectives.md")]
#[doc = include_str!("../../docs/from-mpi.md")]
#[doc = include_str!("../../docs/tutorial.md")]
struct Manual;

mod alltoall;
mod barrier;
mod blocks;
mod broadcast;
mod call;
mod combine;
mod combiner;
mod failure;
mod gather;
mod group;
mod members;
mod position;
mod reduce;
mod scratch;
mod split;
mod watch;
mod wire;

pub use group::Group;
