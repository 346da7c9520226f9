//! Whether the engine that answered is the one that the plan names.

use proofmark_protocol::op::BLOCK_TOKENS;
use proofmark_protocol::{Hello, Site};

use super::guards::trial;
use super::{Checked, Finding, guard};
use crate::evidence::device::{OVERRIDE_SETTING, OVERRIDE_VARIABLE};
use crate::evidence::{Identity, Observations};
use crate::plan::TrialId;
use crate::plan::{Adapter, Comparator, Engine, Model, Origin, Plan, Safeguard};

/// The `graph` setting of a server that uses graphs unless it is told not to, and does not say.
pub const GRAPHS_UNCHECKED: &str = "unchecked";

pub fn has_graphs(hello: &Hello) -> bool {
    hello.settings.get("graph").is_some_and(|mode| mode == "on")
}

/// Whether it says that it has graphs, or is llama.cpp with nothing set that turns them off.
pub fn is_not_eager(engine: &Engine, hello: &Hello) -> bool {
    let is_unchecked = hello.settings.get("graph").is_some_and(|mode| mode == GRAPHS_UNCHECKED);
    has_graphs(hello) || is_unchecked && engine.adapter == Adapter::LlamaCpp
}

/// Checks that it is the right build, on the right model and device, with the settings asked for.
pub fn identity(
    plan: &Plan,
    name: &TrialId,
    observations: &Observations,
    found: &Identity,
) -> Checked<()> {
    let trial = trial(plan, name)?;
    let engine = plan.engine(trial);
    let hello = &found.hello;
    if let Some(comparator) = engine.comparator().filter(|_| engine.is_attached()) {
        pinned_version(name, comparator, hello)?;
        return right_device(plan, name, observations, found);
    }
    if is_stale(&engine, hello, observations) {
        return Err(Finding::Pending(format!(
            "the engine is stale: it was built from {}, and the source is {}; rebuild it",
            hello.build.short(),
            observations.build.short()
        )));
    }
    let asked = trial.settings.iter().map(|(key, value)| (key.as_str(), value));
    for (key, value) in asked.chain([("backend", &observations.backend)]) {
        let resolved = hello.settings.get(key);
        guard(resolved.is_some_and(|resolved| honours(&engine, key, value, resolved)), || {
            let resolved = resolved.map_or("no such setting", String::as_str);
            format!("`{name}` asked for {key} = {value}, and the engine has {resolved}")
        })?;
    }
    pinned_model(&engine, found)?;
    if let Origin::Installed(comparator) = engine.origin {
        guard(!engine.has_full_interface() || hello.build != observations.build, || {
            format!("`{name}` was built from this project's source, so mutants must check it")
        })?;
        pinned_version(name, comparator, hello)?;
    }
    // An engine with the full interface has its graph mode as a setting.
    let needs_graphs = engine.is_pinned_with_graphs() && !engine.has_full_interface();
    guard(!needs_graphs || observations.backend == "cpu" || is_not_eager(&engine, hello), || {
        format!("`{name}` runs eager, and the spec pins it with graphs")
    })?;
    if engine.has_source() || plan.has(Safeguard::EveryEngine) {
        right_device(plan, name, observations, found)?;
    }
    Ok(())
}

/// An engine that embeds no digest of its source is built by the verifier, just before it runs.
pub fn is_stale(engine: &Engine, hello: &Hello, observations: &Observations) -> bool {
    matches!(engine.origin, Origin::Source(source) if source.embeds_digest)
        && hello.build != observations.build
}

/// Whether the engine's resolved value is what a run that asked for `asked` must get.
fn honours(engine: &Engine, key: &str, asked: &str, resolved: &str) -> bool {
    let tokens = asked.parse::<usize>().ok().zip(resolved.parse::<usize>().ok());
    match tokens.filter(|_| key == "kv-tokens") {
        Some((asked, resolved)) if engine.has_full_interface() => {
            resolved == asked.next_multiple_of(BLOCK_TOKENS)
        }
        // A server sizes its own cache, and more room than was asked for changes no result.
        Some((asked, resolved)) => resolved >= asked,
        None => resolved == asked || asked == "auto",
    }
}

pub fn pinned_model(engine: &Engine, found: &Identity) -> Checked<()> {
    let model = engine.model;
    let revision = &found.hello.model.revision;
    // An engine that is handed a folder knows no revision, so only the files' hashes speak for it.
    guard(!engine.has_full_interface() || *revision == model.revision, || {
        let [found, pinned] =
            [revision, &model.revision].map(|it| it.as_deref().unwrap_or("no revision"));
        format!("the model is at {found}, and the spec pins {pinned}")
    })?;
    let read = &found.model_files;
    let unpinned = read.keys().find(|file| !model.files.contains_key(*file));
    unpinned.or(Model::difference(read, &model.files)).into_iter().try_for_each(|file| {
        guard(engine.is_attached(), || match read.get(file) {
            Some(digest) => {
                format!("the model's {file} has SHA-256 {digest}, which the spec does not pin")
            }
            None => format!("the spec pins the model's {file}, which the engine did not read"),
        })
    })
}

/// Returns why a device does not meet the plan's `architectures`. An overridden one never does.
pub fn out_of_scope(plan: &Plan, architecture: &String, is_overridden: bool) -> Option<String> {
    let is_met = plan.architectures.contains(architecture) && !is_overridden;
    (!plan.architectures.is_empty() && !is_met).then(|| {
        let unset =
            if is_overridden { format!("unset {OVERRIDE_VARIABLE}, and ") } else { String::new() };
        format!("this device is {architecture}: {unset}run on {}", plan.architectures.join(" or "))
    })
}

/// Engines name one device differently, so a trial is compared with those of the same engine.
fn right_device(
    plan: &Plan,
    name: &TrialId,
    observations: &Observations,
    found: &Identity,
) -> Checked<()> {
    let device = &found.hello.device;
    let is_overridden =
        device.site == Site::Physical && found.hello.settings.contains_key(OVERRIDE_SETTING);
    if let Some(why) = out_of_scope(plan, &device.architecture, is_overridden) {
        return Err(Finding::Pending(why));
    }
    let mut identities = observations.trials.values().filter_map(|seen| seen.identity.as_ref());
    let first = identities.find(|other| other.engine == found.engine);
    guard(first.is_none_or(|first| first.hello.device == *device), || {
        format!("`{name}` ran on {device}, and other trials ran elsewhere")
    })
}

/// A version holds a commit if one of its words starts that commit, as in `0.2.dev7+g1a2b3c4d5`.
fn holds_commit(version: &str, commit: &str) -> bool {
    let words = version.split(|c: char| !c.is_ascii_alphanumeric());
    words.map(|word| word.trim_start_matches('g')).any(|w| w.len() >= 7 && commit.starts_with(w))
}

fn pinned_version(name: &TrialId, comparator: &Comparator, hello: &Hello) -> Checked<()> {
    let found = hello.settings.get("version").map_or("no version", String::as_str);
    let release = found.split('+').next().unwrap_or(found);
    let versions = comparator.version.iter().map(|pin| (pin, pin == found || pin == release));
    let commits = comparator.revision.iter().map(|pin| (pin, holds_commit(found, pin)));
    versions.chain(commits).try_for_each(|(pin, holds)| {
        guard(holds, || format!("`{name}` reports {found}, and the spec pins {pin}"))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_commit_is_found_in_a_version_only_as_a_word_of_seven_digits_or_more() {
        let commit = "e126687a9a828d513c01a07cd69f025f27d63280";
        let versions = ["0.1.dev1+ge126687a9.rocm7", "b9-e126687", "e12668", "0.1+ge126687b9", ""];
        let held = versions.map(|version| super::holds_commit(version, commit));
        assert_eq!(held, [true, true, false, false, false]);
    }
}
