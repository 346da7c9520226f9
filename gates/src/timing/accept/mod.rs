//! Hardware acceptance.
//!
//! `preflight` lists what is lacking, a gate qualifies the arms, and `leg` times them in turn. Each
//! writes a record to the `folder` as it ends. `series` asks the judge what is due next.

mod folder;
mod leg;
mod marks;
mod monitor;
mod preflight;
mod series;

pub use self::folder::{Folder, MANIFEST};
pub use self::preflight::oracles as oracle_links;
pub use self::series::{Options, accept};
