//! Edits of the engine's source, as unified diffs.

use proofmark_mutations::Mutant;
use similar::TextDiff;

use super::Project;
use crate::system::files;

pub fn unified(file: &str, old: &str, new: &str) -> String {
    let diff = TextDiff::from_lines(old, new);
    diff.unified_diff()
        .context_radius(2)
        .header(&format!("a/{file}"), &format!("b/{file}"))
        .to_string()
}

/// A bundle has no source, so there the diff is of the anchor alone.
pub fn catalogue_diff(project: &Project, mutant: &Mutant) -> String {
    let source = files::read_text(&project.root.join(&mutant.file)).ok();
    let old =
        source.filter(|text| text.contains(&mutant.anchor)).unwrap_or(mutant.anchor.clone() + "\n");
    unified(&mutant.file, &old, &old.replacen(&mutant.anchor, &mutant.replacement, 1))
}
