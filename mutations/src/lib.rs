//! Faults as data, and the weaving of all of them into one scratch build.

mod catalogue;
mod firing;
mod sites;
mod weave;

pub use catalogue::{Catalogue, Mutant};
pub use weave::{ACTIVE_VARIABLE, Change, Culprit, FIRED_VARIABLE, SURVEY, Sources, Weave};
