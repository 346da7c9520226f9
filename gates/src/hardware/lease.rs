//! An exclusive hold on one device.
//!
//! The first lock is on the device's own file. A lock file elsewhere would exclude only those who
//! agree on its folder, and a Slurm job often has a `/tmp` of its own. The kernel drops the lock
//! when its holder dies, and says who that is, so nothing can go stale. A container has its own
//! copy of the device's file, so a [`NamespaceLock`] is taken as well.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use proofmark_protocol::Problem;
use rustix::fs::{major, minor};

use super::namespace_lock::NamespaceLock;
use super::{Unit, text};
use crate::system::process::wait_until;
use crate::system::terminal::plain;

pub struct Lease {
    pub unit: Unit,
    _file_lock: File,
    /// The CPU has none, since a container usually has cores of its own.
    _namespace_lock: Option<NamespaceLock>,
}

impl Lease {
    pub fn take(unit: Unit, patience: Duration) -> Result<Self, Problem> {
        let cannot = |why| Problem::absent(format!("cannot lock {}: {why}", unit.node.display()));
        let file = File::open(&unit.node).map_err(cannot)?;
        let wait = |holder: &dyn Fn() -> String, is_free: &mut dyn FnMut() -> bool| {
            let held = || plain(&format!("{} is leased by {}", unit.hardware.name, holder()));
            eprintln!("waiting: {}", held());
            match wait_until(patience, is_free) {
                true => Ok(()),
                false => Err(Problem::absent(format!("{}: wait for it to finish", held()))),
            }
        };
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(why)) => return Err(cannot(why)),
            Err(TryLockError::WouldBlock) => wait(
                &|| holder(&file).unwrap_or("a process that is hidden from here".into()),
                &mut || file.try_lock().is_ok(),
            )?,
        }
        let node = file.metadata().map_err(cannot)?;
        let mut namespace_lock = None;
        let mut take = || {
            namespace_lock = NamespaceLock::try_take(node.rdev());
            namespace_lock.is_some()
        };
        if node.file_type().is_char_device() && !take() {
            wait(&|| "a process in another container, or on the host".into(), &mut take)?;
        }
        Ok(Self { unit, _file_lock: file, _namespace_lock: namespace_lock })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_that_locked_another_node_of_the_device_keeps_the_lease() {
        let take = |node: &str, seconds| {
            Lease::take(Unit { node: node.into(), ..Unit::cpu() }, Duration::from_secs(seconds))
        };
        // This is all that shows here of a lease that was taken in another container.
        let elsewhere = NamespaceLock::try_take(fs::metadata("/dev/full").unwrap().rdev()).unwrap();
        let refusal = take("/dev/full", 0).err().unwrap();
        assert!(refusal.message.contains("leased by a process in another container"), "{refusal}");
        assert!(take("/dev/zero", 0).is_ok());
        drop(elsewhere);
        assert!(take("/dev/full", 60).is_ok());
    }
}
