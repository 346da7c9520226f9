//! The one file that a first run leaves: a gzipped tar of texts, from which secrets are taken out.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

use crate::system::files;
use crate::system::process::Environment;

/// A variable holds a secret if a word of its name ends in one of these.
const SECRET_WORDS: [&str; 9] =
    ["TOKEN", "KEY", "SECRET", "PASSWORD", "PASSWD", "PASS", "CREDENTIALS", "AUTH", "COOKIE"];
/// A shorter value is a switch or a count, and taking it out would damage the evidence.
const LEAST_SECRET_BYTES: usize = 8;

pub struct Pack {
    texts: BTreeMap<String, String>,
    /// Nothing asks for these, but a program's log may quote its environment.
    secrets: Vec<String>,
}

impl Pack {
    pub fn new(environment: &Environment) -> Self {
        let is_secret = |(name, value): &(&String, &String)| {
            let is_telling = |word: &str| SECRET_WORDS.iter().any(|end| word.ends_with(end));
            let has_password = url::Url::parse(value).is_ok_and(|url| url.password().is_some());
            value.len() >= LEAST_SECRET_BYTES
                && (name.to_uppercase().split('_').any(is_telling) || has_password)
        };
        let spellings = |(_, value): (&String, &String)| {
            let quoted = serde_json::json!(value).to_string();
            [quoted[1..quoted.len() - 1].to_owned(), value.clone()]
        };
        let mut secrets = Vec::from_iter(environment.iter().filter(is_secret).flat_map(spellings));
        // One secret may be the start of another.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { texts: BTreeMap::new(), secrets }
    }

    pub fn add(&mut self, name: &str, text: &str) {
        let hide = |text: String, secret: &String| text.replace(secret, "[a secret]");
        self.texts.insert(name.into(), self.secrets.iter().fold(text.into(), hide));
    }

    pub fn add_json(&mut self, name: &str, value: &impl Serialize) -> Result<()> {
        self.add(name, &(serde_json::to_string_pretty(value)? + "\n"));
        Ok(())
    }

    pub fn add_file(&mut self, name: &str, path: &Path) -> Result<()> {
        self.add(name, &files::read_data(path)?);
        Ok(())
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
        for (name, text) in &self.texts {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o644);
            header.set_mtime(chrono::Utc::now().timestamp().try_into()?);
            archive.append_data(&mut header, format!("first-run/{name}"), text.as_bytes())?;
        }
        files::write(path, &archive.into_inner()?.finish()?)?;
        // A GPU that hangs in the next step may take the page cache with it.
        Ok(std::fs::File::open(path)?.sync_all()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_taken_out_however_it_is_quoted_and_other_values_stay() {
        let environment = [
            ("HF_TOKEN", "hf_12345678"),
            ("PGPASSWORD", "a \"long\" one"),
            ("https_proxy", "http://me:word@proxy.example"),
            ("TOKENIZERS_CACHE", "/a/long/path"),
            ("USE_KEY", "1"),
        ];
        let mut pack =
            Pack::new(&environment.map(|(name, value)| (name.into(), value.into())).into());
        let values = environment.map(|(_, value)| value);
        pack.add("log", &values.join(","));
        pack.add("json", &serde_json::json!(values.join(",")).to_string());
        let left = "[a secret],[a secret],[a secret],/a/long/path,1";
        assert_eq!([&pack.texts["log"], pack.texts["json"].trim_matches('"')], [left; 2]);
    }
}
