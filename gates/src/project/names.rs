//! The name under which a spec's outputs are kept.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use proofmark_protocol::Digest;

use super::{Project, stem};
use crate::system::files;

impl Project {
    /// Returns a name that no other spec of the project has, fit for a file or a folder. It is the
    /// spec's file name without its extension, and a digest of its path too if that is shared.
    pub fn spec_name(&self, spec: &str) -> String {
        let [short, long] = self.spec_names(spec);
        if self.specs_named(&short) == [self.real_path(spec)].into() { short } else { long }
    }

    /// Returns the name that a spec has alone, and the one that it has beside a namesake.
    pub(super) fn spec_names(&self, spec: &str) -> [String; 2] {
        let digest = Digest::of(self.real_path(spec));
        [stem(spec).into(), format!("{}-{}", stem(spec), digest.short())]
    }

    /// Returns one spelling for all the paths and links that lead to a file.
    pub(super) fn real_path(&self, path: &str) -> String {
        let real = self.root.join(path).canonicalize();
        real.map_or_else(|_| path.into(), |real| self.relative(&real))
    }

    /// Returns the specs that contend for a name. Those of the suites come before all others, so
    /// that a draft does not rename what is committed. Some file systems ignore case, as this does.
    fn specs_named(&self, name: &str) -> BTreeSet<String> {
        let is_named = |path: &String| stem(path).to_lowercase() == name.to_lowercase();
        let mut specs = Vec::from_iter(self.all_specs().into_iter().filter(is_named));
        if specs.is_empty() {
            specs.extend(self.own_files().into_iter().filter(is_named).filter(|path| {
                files::read_text(&self.root.join(path)).is_ok_and(|text| could_be_spec(&text))
            }));
        }
        specs.iter().map(|path| self.real_path(path)).collect()
    }

    /// Returns the files that git does not ignore, or without git those outside build folders.
    fn own_files(&self) -> Vec<String> {
        let known = self.git().not_ignored().ok().filter(|files| !files.is_empty());
        known.unwrap_or_else(|| self.files_below(&self.root))
    }

    fn files_below(&self, folder: &Path) -> Vec<String> {
        let mut found = Vec::new();
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let path = entry.path();
            let name = entry.file_name().to_string_lossy().into_owned();
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                found.push(self.relative(&path));
            } else if name != "target" && !name.starts_with('.') {
                found.extend(self.files_below(&path));
            }
        }
        found
    }
}

/// Every spec has a `toml` block and names its back ends. A page that only looks like one costs its
/// namesake the short name, and nothing more.
fn could_be_spec(text: &str) -> bool {
    let squeezed = text.to_lowercase().replace([' ', '\t'], "");
    text.contains("backends") && ["```toml", "~~~toml"].iter().any(|it| squeezed.contains(it))
}
