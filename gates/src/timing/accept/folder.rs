//! An evidence folder: numbered files that are only ever added, under a manifest of their hashes.
//!
//! A file is written and synced under a staging name, then listed, then renamed. So whenever the
//! writer dies or the disk fills, each listed file is whole under one of its two names.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use proofmark_protocol::input::{self, DATA_BYTES};
use proofmark_protocol::{Digest, Problem, list_files};
use serde::{Deserialize, Serialize};

use super::marks::Marks;
use crate::evidence::acceptance::Entry;
use crate::judge::acceptance::Journal;
use crate::system::files;

pub const MANIFEST: &str = "manifest.json";
const RECORD_KINDS: [&str; 7] = [
    "start.json.gz",
    "gate.json.gz",
    "begun.json",
    "leg.json.gz",
    "interrupted.json.gz",
    "earlier.json",
    "verdict.json",
];
const STAGED_FILE: &str = ".staged";
const STAGED_MANIFEST: &str = ".manifest";

#[derive(Clone, Serialize, Deserialize)]
struct Manifest {
    format: u32,
    /// In the order in which they were written.
    files: Vec<Listed>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Listed {
    name: String,
    sha256: Digest,
}

/// A record is named by its number and its kind. The other listed files are traces.
fn is_record(name: &str) -> bool {
    name.split_once('-').is_some_and(|(number, kind)| {
        number.len() >= 5
            && number.bytes().all(|byte| byte.is_ascii_digit())
            && RECORD_KINDS.contains(&kind)
    })
}

impl Manifest {
    fn names(&self) -> impl Iterator<Item = &String> {
        self.files.iter().map(|entry| &entry.name)
    }

    fn records(&self) -> impl Iterator<Item = &String> {
        self.names().filter(|name| is_record(name))
    }
}

pub struct Folder {
    pub path: PathBuf,
    manifest: Manifest,
    pub journal: Journal,
}

impl Folder {
    /// Checks every file. A folder without a manifest has no records.
    pub fn read(path: &Path) -> Result<Self> {
        let manifest = match path.join(MANIFEST).exists() {
            true => files::read_json(&path.join(MANIFEST))?,
            false => Manifest { format: files::FORMAT, files: Vec::new() },
        };
        let mut folder = Self { path: path.into(), manifest, journal: Journal::default() };
        let faults = folder.faults()?;
        ensure!(
            faults.is_empty(),
            Problem::failed(format!("in {}, {}", path.display(), faults.join("; ")))
        );
        for name in folder.manifest.records() {
            let read = || {
                let mut bytes = input::bytes(&folder.locate(name), DATA_BYTES)?;
                if name.ends_with(".gz") {
                    bytes = input::drain(GzDecoder::new(&bytes[..]), DATA_BYTES)?;
                }
                anyhow::Ok(serde_json::from_slice(&bytes)?)
            };
            let record = read().with_context(|| path.join(name).display().to_string())?;
            folder.journal.push(record);
        }
        if let Some(unfinished) = &mut folder.journal.unfinished {
            Marks::read(path, folder.journal.begun, unfinished);
        }
        Ok(folder)
    }

    /// The newest file may still have its staging name.
    fn locate(&self, name: &str) -> PathBuf {
        let path = self.path.join(name);
        let newest = self.manifest.names().last();
        let is_staged = !path.exists() && newest.is_some_and(|newest| newest == name);
        if is_staged { self.path.join(STAGED_FILE) } else { path }
    }

    fn faults(&self) -> Result<Vec<String>> {
        let mut faults = Vec::new();
        let mut records = self.manifest.records().enumerate();
        if let Some((index, _)) = records.find(|(index, name)| !name.starts_with(&number(*index))) {
            faults.push(format!("{MANIFEST} was altered: it has no file {}*", number(index)));
        }
        for Listed { name, sha256: digest } in &self.manifest.files {
            let inside =
                Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(inside, Problem::failed(format!("{MANIFEST} was altered: it lists {name}")));
            match Digest::of_file(&self.locate(name)) {
                Ok(found) if found == *digest => {}
                Ok(_) => faults.push(format!("{name} was altered")),
                Err(_) => faults.push(format!("{name} is missing")),
            }
        }
        // Others may keep notes and reports here, but nothing that looks like a record.
        let present = if self.path.exists() { list_files(&self.path, &["."])? } else { Vec::new() };
        let records = present.iter().map(|name| &name[2..]).filter(|name| is_record(name));
        let strays = records.filter(|name| self.manifest.names().all(|listed| listed != name));
        faults.extend(strays.map(|name| format!("{name} is not in {MANIFEST}")));
        Ok(faults)
    }

    pub fn add(&mut self, record: Entry) -> Result<()> {
        let name = match &record {
            Entry::Start(_) => "start.json.gz",
            Entry::Gate(_) => "gate.json.gz",
            Entry::Begun(_) => "begun.json",
            Entry::Leg(_) => "leg.json.gz",
            Entry::Interrupted(_) => "interrupted.json.gz",
            Entry::Earlier(_) => "earlier.json",
            Entry::Verdict(_) => "verdict.json",
        };
        self.add_file(number(self.manifest.records().count()) + name, |file| {
            if !name.ends_with(".gz") {
                return writeln!(file, "{}", serde_json::to_string_pretty(&record)?);
            }
            let mut packed = GzEncoder::new(file, Compression::best());
            packed.write_all(&serde_json::to_vec(&record)?)?;
            packed.try_finish()
        })?;
        self.journal.push(record);
        Ok(())
    }

    pub fn add_trace(&mut self, source: &Path, names: &[String]) -> Result<()> {
        let folder = format!("trace-{}", self.journal.begun);
        names.iter().try_for_each(|name| {
            let copy = |file: &mut dyn Write| io::copy(&mut File::open(source.join(name))?, file);
            self.add_file(format!("{folder}/{}", name.replace('/', "-")), |file| {
                copy(file).map(drop)
            })
        })
    }

    fn add_file(
        &mut self,
        name: String,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let mut manifest = self.manifest.clone();
        let [staged, listing] = [STAGED_FILE, STAGED_MANIFEST].map(|name| self.path.join(name));
        let attempt = || {
            if let Some(newest) = manifest.names().last() {
                fs::rename(self.locate(newest), self.path.join(newest))?;
            }
            fs::create_dir_all(self.path.join(&name).with_file_name(""))?;
            write_synced(&staged, write)?;
            manifest.files.push(Listed { name: name.clone(), sha256: Digest::of_file(&staged)? });
            write_synced(&listing, |file| {
                writeln!(file, "{}", serde_json::to_string_pretty(&manifest)?)
            })?;
            for (from, to) in [(&listing, MANIFEST), (&staged, &name)] {
                fs::rename(from, self.path.join(to))?;
                File::open(&self.path)?.sync_all()?;
            }
            io::Result::Ok(())
        };
        attempt().map_err(|why| {
            let path = self.path.join(&name);
            Problem::absent(format!(
                "cannot write {}: {why}. Every finished leg is kept: make room, and run the same command",
                path.display()
            ))
        })?;
        self.manifest = manifest;
        Ok(())
    }
}

fn number(index: usize) -> String {
    format!("{:05}-", index + 1)
}

fn write_synced(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    write(&mut file)?;
    file.into_inner()?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::evidence::acceptance::Turn;

    fn add(path: &Path) -> Result<()> {
        Folder::read(path)?.add(Entry::Begun(Turn { arm: "a".to_owned().into(), round: None }))
    }

    #[test]
    fn a_writer_that_died_at_any_point_lost_nothing_that_it_had_listed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path();
        let begun = || Folder::read(folder.path()).unwrap().journal.begun;
        add(path).unwrap();
        for name in [STAGED_FILE, STAGED_MANIFEST] {
            fs::write(path.join(name), "cut o").unwrap();
        }
        assert_eq!(begun(), 1);
        add(path).unwrap();
        fs::rename(path.join("00002-begun.json"), path.join(STAGED_FILE)).unwrap();
        assert_eq!(begun(), 2);
        add(path).unwrap();
        assert!(begun() == 3 && path.join("00002-begun.json").exists());
    }

    #[test]
    fn a_note_whose_name_starts_with_a_number_is_no_record() {
        let folder = tempfile::tempdir().unwrap();
        add(folder.path()).unwrap();
        for name in ["2026-12-25.md", "20261225-notes.json", "1.txt", "2026-verdict.json"] {
            fs::write(folder.path().join(name), "A note.").unwrap();
            add(folder.path()).unwrap();
        }
    }

    #[test]
    fn a_file_that_is_dropped_from_the_manifest_is_missed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path();
        (0..3).for_each(|_| add(path).unwrap());
        let honest = Folder::read(path).unwrap().manifest;
        for (name, why) in
            [("00002-begun.json", "no file 00002-"), ("00003-begun.json", "is not in")]
        {
            let mut manifest = honest.clone();
            manifest.files.retain(|entry| entry.name != name);
            files::write_json(&path.join(MANIFEST), &manifest).unwrap();
            assert!(add(path).unwrap_err().to_string().contains(why));
        }
    }
}
