//! Reading input of a bounded size. `docs/formats.md` states these limits.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

/// For what people write or edit: configs, specs, workloads, catalogues and plans.
pub const DOCUMENT_BYTES: u64 = 64 << 20;
/// For what programs write: requests, tokenizers, pins, clock samples and evidence.
pub const DATA_BYTES: u64 = 1 << 30;
const LINE_BYTES: u64 = 256 << 20;

fn within(bytes: u64, limit: u64, what: &str) -> io::Result<()> {
    let over = || io::Error::other(format!("{what} is over the limit of {} MiB", limit >> 20));
    if bytes <= limit { Ok(()) } else { Err(over()) }
}

/// For a source that does not know its length, such as a pipe or a decompressor.
pub fn drain(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    within(bytes.len() as u64, limit, "it").map(|()| bytes)
}

pub fn bytes(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    within(file.metadata()?.len(), limit, "it")?;
    drain(file, limit)
}

/// Without a byte-order mark. Lines may also all end in a bare CR.
pub fn text(path: &Path, limit: u64) -> io::Result<String> {
    let mut text = String::from_utf8(bytes(path, limit)?).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = before.split(|byte| *byte == b'\n').count();
        io::Error::other(format!("line {line} is not UTF-8: save the file in that encoding"))
    })?;
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(if text.contains('\n') { text } else { text.replace('\r', "\n") })
}

/// The lines that are not blank, with their numbers.
pub fn filled_lines(text: &str) -> impl Iterator<Item = (&str, usize)> {
    text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty())
}

/// A stream's lines as they arrive, with their ends.
pub fn lines(mut source: impl BufRead) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        match source.by_ref().take(LINE_BYTES + 1).read_until(b'\n', &mut line) {
            Ok(0) => None,
            Ok(count) => Some(within(count as u64, LINE_BYTES, "a line").map(|()| line)),
            Err(error) => Some(Err(error)),
        }
    })
}
