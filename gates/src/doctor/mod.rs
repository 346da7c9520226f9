//! What this machine has, and what that lets it run. Nothing is built, downloaded or written.

mod machine;
mod specs;

pub use self::machine::{Item, survey};
pub use self::specs::{Readiness, readiness};
