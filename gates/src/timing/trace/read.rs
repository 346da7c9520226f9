//! Streams the CSV files, and keeps four numbers of each row.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{Read, Take};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use proofmark_protocol::list_files;

use super::{Role, rocpd};

const KERNELS: &str = "kernel_trace.csv";
const CALLS: &str = "hip_api_trace.csv";
/// `rocpd convert` puts the HIP calls here, among those of other libraries and the markers.
const REGIONS: &str = "regions_trace.csv";
const FILE_BYTES: u64 = 64 << 30;
const ROW_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Row {
    pub start: u64,
    pub end: u64,
    pub correlation: u64,
    pub name: u32,
}

/// Correlation ids mean something only within one process.
#[derive(Default)]
pub struct Process {
    /// By correlation id, then by start.
    pub kernels: Vec<Row>,
    /// By start.
    pub calls: Vec<Row>,
}

impl Process {
    pub fn kernels_of(&self, call: &Row) -> &[Row] {
        let below = |id: u64| self.kernels.partition_point(|kernel| kernel.correlation < id);
        &self.kernels[below(call.correlation)..below(call.correlation.saturating_add(1))]
    }
}

#[derive(Default)]
pub struct Trace {
    pub(super) processes: Vec<Process>,
    pub(super) names: Vec<String>,
    /// Of each name, taken as a function's.
    pub(super) roles: Vec<Role>,
    pub(super) columns: BTreeSet<String>,
    pub(super) warnings: Vec<String>,
    /// Rows that are lost or unreadable.
    pub(super) damage: Vec<String>,
    /// Whether HIP calls were traced, even if none is left.
    pub(super) has_calls: bool,
    known: HashMap<Vec<u8>, u32>,
}

/// The rows of one process in one file.
#[derive(Default)]
struct Part {
    rows: Vec<Row>,
    dispatches: Vec<u64>,
}

fn names_in(folder: &Path, endings: &[&str]) -> Result<Vec<String>> {
    let names = list_files(folder, &["."])?.into_iter().map(|name| name[2..].to_owned());
    Ok(names.filter(|name| endings.iter().any(|ending| name.ends_with(ending))).collect())
}

/// The CSV trace files at or below a folder, from that folder.
pub fn files_in(folder: &Path) -> Result<Vec<String>> {
    names_in(folder, &[KERNELS, CALLS, REGIONS])
}

impl Trace {
    /// Reads a database, or a folder of CSV files or of databases.
    pub fn read(path: &Path) -> Result<Self> {
        let is_database = path.is_file() && path.to_string_lossy().ends_with(rocpd::EXTENSION);
        ensure!(
            is_database || path.is_dir(),
            "{} is not a folder or a .db file: give the one that rocprofv3 wrote",
            path.display()
        );
        let mut trace = Self::default();
        if is_database {
            trace.add_folder(rocpd::export(path)?.path())?;
            return Ok(trace);
        }
        let databases = names_in(path, &[rocpd::EXTENSION])?;
        if files_in(path)?.is_empty() {
            for name in databases {
                trace.add_folder(rocpd::export(&path.join(name))?.path())?;
            }
        } else {
            let unread = |name| format!("{name} is not read, since the folder has CSV files");
            trace.warnings.extend(databases.iter().map(unread));
            trace.add_folder(path)?;
        }
        Ok(trace)
    }

    fn add_folder(&mut self, folder: &Path) -> Result<()> {
        let mut processes = BTreeMap::<(String, Vec<u8>), Process>::new();
        for name in files_in(folder)? {
            let path = folder.join(&name);
            let split = |ending| Some((name.strip_suffix(ending)?, ending));
            let Some((stem, ending)) = [KERNELS, CALLS, REGIONS].into_iter().find_map(split) else {
                continue;
            };
            let column = if ending == KERNELS { "kernel_name" } else { "function" };
            let parts =
                self.parts(&path, &name, column).with_context(|| path.display().to_string())?;
            self.has_calls |= ending == CALLS || ending == REGIONS && !parts.is_empty();
            for (guid, Part { mut rows, .. }) in parts {
                let process = processes.entry((stem.into(), guid)).or_default();
                if ending == KERNELS {
                    rows.sort_unstable_by_key(|row| (row.correlation, row.start));
                    process.kernels = rows;
                } else {
                    rows.sort_unstable_by_key(|row| (row.start, row.correlation));
                    process.calls = rows;
                }
            }
        }
        self.processes.extend(processes.into_values());
        Ok(())
    }

    fn intern(&mut self, bytes: &[u8]) -> u32 {
        if let Some(index) = self.known.get(bytes) {
            return *index;
        }
        let name = String::from_utf8_lossy(bytes).into_owned();
        if name.as_bytes() != bytes {
            self.warnings.push(format!("a name has bytes that are not UTF-8: {name}"));
        }
        self.known.insert(bytes.into(), self.names.len() as u32);
        self.roles.push(Role::of(&name));
        self.names.push(name);
        self.names.len() as u32 - 1
    }

    /// Returns the rows by `Guid`, with which `rocpd convert` tells the processes in a file apart.
    fn parts(
        &mut self,
        path: &Path,
        file: &str,
        name_column: &str,
    ) -> Result<BTreeMap<Vec<u8>, Part>> {
        let source = File::open(path)?;
        let end = File::open(path)?;
        ensure!(
            end.metadata()?.len() <= FILE_BYTES,
            "it is over the limit of {} GiB",
            FILE_BYTES >> 30
        );
        let mut reader =
            csv::ReaderBuilder::new().flexible(true).from_reader(source.take(ROW_BYTES));
        let header = reader.byte_headers()?.iter().map(String::from_utf8_lossy);
        let header = Vec::from_iter(header.map(|name| name.trim().to_lowercase()));
        next_row(&mut reader)?;
        if header.is_empty() {
            return Ok(BTreeMap::new());
        }
        let column = |wanted: &str| {
            let mut places = (0..header.len()).filter(|at| header[*at] == wanted);
            places.next().filter(|_| places.next().is_none()).with_context(|| {
                format!(
                    "it needs one column `{wanted}`, and its comma-separated header has {header:?}"
                )
            })
        };
        let name = column(name_column)?;
        let dispatch = column("dispatch_id").ok();
        let guid = column("guid").ok();
        let domain = file.ends_with(REGIONS).then(|| column("domain")).transpose()?;
        let numbers =
            [column("start_timestamp")?, column("end_timestamp")?, column("correlation_id")?];
        self.columns.extend(header.iter().cloned());

        let mut parts = BTreeMap::<Vec<u8>, Part>::new();
        let mut record = csv::ByteRecord::new();
        let mut swapped = 0;
        let mut last_swapped = false;
        let mut bad = None;
        while reader.read_byte_record(&mut record)? {
            next_row(&mut reader)?;
            let number =
                |at: usize| str::from_utf8(record.get(at)?).ok()?.trim().parse::<u64>().ok();
            match numbers.map(number) {
                [Some(a), Some(b), Some(correlation)] if record.len() == header.len() => {
                    (swapped, last_swapped) = (swapped + usize::from(a > b), a > b);
                    if domain.is_some_and(|at| !record[at].to_ascii_uppercase().starts_with(b"HIP"))
                    {
                        continue;
                    }
                    let part =
                        parts.entry(guid.map_or(Vec::new(), |at| record[at].into())).or_default();
                    part.dispatches.extend(dispatch.and_then(number));
                    let name = self.intern(&record[name]);
                    part.rows.push(Row { start: a.min(b), end: a.max(b), correlation, name });
                }
                _ if record.iter().all(|field| field.trim_ascii().is_empty()) => {}
                _ => bad = bad.or(record.position().map(csv::Position::line)),
            }
        }
        next_row(&mut reader)?;
        let mut last_byte = [0];
        end.read_at(&mut last_byte, end.metadata()?.len().saturating_sub(1))?;
        // A cut within a last timestamp leaves a number, but one that lies before its start.
        if last_swapped && last_byte != *b"\n" {
            self.damage.push(format!("{file} is cut off in its last row"));
        }
        let needed = "a row has every column, and whole numbers as its times and id";
        self.damage
            .extend(bad.map(|line| format!("{file}:{line} is cut off or damaged: {needed}")));
        for Part { dispatches, .. } in parts.values_mut() {
            dispatches.sort_unstable();
            if let Some(pair) = dispatches.windows(2).find(|pair| pair[1] - pair[0] != 1) {
                self.damage.push(format!("{file} goes from dispatch {} to {}", pair[0], pair[1]));
            }
        }
        if swapped > 0 {
            self.warnings.push(format!("{file} has {swapped} rows whose timestamps were swapped"));
        }
        Ok(parts)
    }
}

/// The reader holds a whole row, so it is allowed only so many bytes for each.
fn next_row(reader: &mut csv::Reader<Take<File>>) -> Result<()> {
    ensure!(reader.get_ref().limit() > 0, "a row is over the limit of {} MiB", ROW_BYTES >> 20);
    reader.get_mut().set_limit(ROW_BYTES);
    Ok(())
}
