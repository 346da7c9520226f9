//! Work on a back end that serves no request.

mod candidates;
pub mod probe;
pub mod survey;
pub mod tune;
