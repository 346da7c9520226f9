//! When a run took place, and on what weights.

use chrono::DateTime;

use crate::judge::acceptance::Journal;
use crate::plan::Model;

/// `started` is in RFC 3339.
pub fn when(started: Option<&str>) -> String {
    match started.and_then(|text| DateTime::parse_from_rfc3339(text).ok()) {
        Some(time) => format!("It began on {} UTC.", time.to_utc().format("%Y-%m-%d at %H:%M")),
        None => "This evidence does not record when it ran.".into(),
    }
}

/// The first release recorded no start, but its legs' samples have their times.
pub fn series_start(journal: &Journal) -> Option<String> {
    journal.started.clone().filter(|started| !started.is_empty()).or_else(|| {
        let sample = journal.legs.iter().find_map(|leg| leg.samples.first())?;
        Some(DateTime::from_timestamp(sample.timestamp as i64, 0)?.to_rfc3339())
    })
}

pub fn weights(model: &Model, seeded: Option<bool>) -> String {
    let source = &model.source;
    // A config alone holds no weights, so old evidence can tell that much.
    let is_config_alone = model.files.keys().eq(["config.json"]);
    match seeded.or(is_config_alone.then_some(true)) {
        _ if model.files.is_empty() => "The spec names no model, so it has no weights.".into(),
        Some(true) => format!("The model {source} has seeded weights, which are random."),
        Some(false) => format!("The model {source} has weights from its files, and not seeded."),
        None => {
            format!("This evidence does not record whether the weights of {source} are seeded.")
        }
    }
}
