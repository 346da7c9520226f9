//! Faults as data, and the weaving of all of them into one scratch build.

mod catalogue;
mod weave;

pub use catalogue::{Catalogue, Mutant};
pub use weave::{ACTIVE_VARIABLE, FIRED_VARIABLE, Sources, Weave};
