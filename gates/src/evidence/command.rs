//! What a command check did with an engine, and what shows whether that engine ran at all.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Stop;

pub type DeadEngines = BTreeMap<String, Result<CommandRun, Stop>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommandAnswer {
    #[serde(flatten)]
    pub run: CommandRun,
    /// The same check on stand-ins that exit at once, by their exit status in decimal.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub dead_engines: DeadEngines,
    /// Made only after a failure that a dead engine would also give.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watched: Option<WatchedRun>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommandRun {
    pub exit_code: Option<i32>,
    pub output: String,
}

/// A second run of the check, in which a launcher noted each start and exit of the engine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WatchedRun {
    pub run: Result<CommandRun, Stop>,
    pub starts: usize,
    pub exit_statuses: Vec<u8>,
}
