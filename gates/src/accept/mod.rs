//! Hardware acceptance.
//!
//! `preflight` lists what is lacking, a gate qualifies the arms, and `leg` times them in turn. Each
//! writes a `record` to the `folder` as it ends. `judge` and `figures` read those with no IO, and
//! `checks` decides whether one leg can be trusted.

mod checks;
mod figures;
mod folder;
mod judge;
mod leg;
mod preflight;
mod record;
mod series;

pub use self::figures::{Comparison, Figures};
pub use self::folder::{Folder, MANIFEST};
pub use self::judge::Assessment;
pub use self::preflight::oracles as oracle_links;
pub use self::record::{Conclusion, Leg, Records};
pub use self::series::{Options, accept};
