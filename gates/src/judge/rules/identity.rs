//! Whether the engine that answered is the one that the plan names.

use proofmark_protocol::Hello;

use super::guards::trial;
use super::{Checked, Finding, guard};
use crate::evidence::{Identity, Observations};
use crate::plan::{Adapter, Comparator, Plan};

pub fn has_graphs(hello: &Hello) -> bool {
    hello.settings.get("graph").is_some_and(|mode| mode == "on")
}

/// The right build, on the right model, with the settings that were asked for.
pub fn identity(
    plan: &Plan,
    name: &str,
    observations: &Observations,
    found: &Identity,
) -> Checked<()> {
    let (trial, Identity { hello, model_files, .. }) = (trial(plan, name)?, found);
    let (comparator, model) = (plan.comparator(trial), plan.model_of(trial));
    if comparator.is_none() && hello.build != observations.build {
        let (was, is) = (hello.build.short(), observations.build.short());
        let why = format!(
            "the engine is stale: it was built from {was}, and the source is {is}; rebuild it"
        );
        return Err(Finding::Pending(why));
    }
    let asked = trial.settings.iter().map(|(key, value)| (key.as_str(), value));
    for (key, value) in asked.chain([("backend", &observations.backend)]) {
        let resolved = hello.settings.get(key);
        // A server sizes its own cache, and more room than was asked for changes no result.
        let roomier = comparator.is_some() && key == "kv-tokens" && {
            resolved.and_then(|tokens| tokens.parse::<u64>().ok()) > value.parse().ok()
        };
        guard(roomier || resolved.is_some_and(|r| r == value || value == "auto"), || {
            format!("`{name}` asked for {key} = {value}, and the engine has {resolved:?}")
        })?;
    }
    // Another engine is handed the revision's folder, so only the files' hashes speak for it.
    guard(comparator.is_some() || hello.model.revision == model.revision, || {
        format!(
            "the model is at {:?}, and the spec pins {:?}",
            hello.model.revision, model.revision
        )
    })?;
    for file in model_files.keys().chain(model.files.keys()) {
        guard(model_files.get(file) == model.files.get(file), || match model_files.get(file) {
            Some(digest) => {
                format!("the model's {file} has SHA-256 {digest}, which the spec does not pin")
            }
            None => format!("the spec pins the model's {file}, which the engine did not read"),
        })?;
    }
    if let Some(comparator) = comparator {
        guard(
            comparator.adapter != Adapter::Proofmark || hello.build != observations.build,
            || format!("`{name}` was built from this project's source, so mutants must check it"),
        )?;
        return as_pinned(name, comparator, hello, &observations.backend);
    }
    let architecture = &hello.device.architecture;
    if !plan.architectures.is_empty() && !plan.architectures.contains(architecture) {
        let wanted = plan.architectures.join(" or ");
        return Err(Finding::Pending(format!("this device is {architecture}: run on {wanted}")));
    }
    guard(observations.identity().is_none_or(|first| first.hello.device == hello.device), || {
        format!("`{name}` ran on {}, and other trials ran elsewhere", hello.device)
    })
}

/// A version holds a commit if one of its words starts that commit, as in `0.2.dev7+g1a2b3c4d5`.
fn holds_commit(version: &str, commit: &str) -> bool {
    let words = version.split(|c: char| !c.is_ascii_alphanumeric());
    words.map(|word| word.trim_start_matches('g')).any(|w| w.len() >= 7 && commit.starts_with(w))
}

fn as_pinned(name: &str, comparator: &Comparator, hello: &Hello, backend: &str) -> Checked<()> {
    let found = hello.settings.get("version").map_or("no version", String::as_str);
    let release = found.split('+').next().unwrap_or(found);
    let versions = comparator.version.iter().map(|pin| (pin, pin == found || pin == release));
    let commits = comparator.revision.iter().map(|pin| (pin, holds_commit(found, pin)));
    for (pin, holds) in versions.chain(commits) {
        guard(holds, || format!("`{name}` reports {found}, and the spec pins {pin}"))?;
    }
    // An installed Proofmark engine is asked for its graph mode, run by run.
    guard(backend == "cpu" || comparator.adapter == Adapter::Proofmark || has_graphs(hello), || {
        format!("`{name}` runs eager, and the spec pins it with graphs")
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
