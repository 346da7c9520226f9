//! An exclusive hold on one device.
//!
//! The lock is on the device's own file. A lock file elsewhere would exclude only those who agree
//! on its folder, and a Slurm job or a container often has a `/tmp` of its own. The kernel drops
//! the lock when its holder dies, and says who that is, so nothing can go stale.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use proofmark_protocol::Problem;
use rustix::fs::{major, minor};

use super::{Unit, text};
use crate::system::process::wait_until;
use crate::system::terminal::plain;

pub struct Lease {
    pub unit: Unit,
    _lock: File,
}

impl Lease {
    pub fn take(unit: Unit, patience: Duration) -> Result<Self, Problem> {
        let cannot = |why| Problem::absent(format!("cannot lock {}: {why}", unit.node.display()));
        let file = File::open(&unit.node).map_err(cannot)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(why)) => return Err(cannot(why)),
            Err(TryLockError::WouldBlock) => {
                let held = || {
                    let holder =
                        holder(&file).unwrap_or("a process that is hidden from here".into());
                    plain(&format!("{} is leased by {holder}", unit.hardware.name))
                };
                eprintln!("waiting: {}", held());
                if !wait_until(patience, || file.try_lock().is_ok()) {
                    return Err(Problem::absent(format!("{}: wait for it to finish", held())));
                }
            }
        }
        Ok(Self { unit, _lock: file })
    }
}

/// The process that `/proc/locks` lists for a device and an inode.
pub fn locker<'a>(locks: &'a str, place: &str) -> Option<&'a str> {
    locks.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [_, "FLOCK", _, _, pid, found, ..] if found == place => Some(pid),
        _ => None,
    })
}

fn holder(file: &File) -> Option<String> {
    let metadata = file.metadata().ok()?;
    let device = metadata.dev();
    let inode = metadata.ino();
    let place = format!("{:02x}:{:02x}:{inode}", major(device), minor(device));
    let locks = text("/proc/locks")?;
    let pid = locker(&locks, &place)?;
    let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let command = String::from_utf8_lossy(&command).replace('\0', " ");
    let user = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
    let groups = text(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let job = groups.split(['/', '\n']).find_map(|part| part.strip_prefix("job_"));
    let job = job.map(|job| format!(" in Slurm job {job}")).unwrap_or_default();
    Some(format!("process {pid} of user {user}{job}, `{}`", command.trim()))
}
