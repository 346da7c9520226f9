//! A lock on a device that containers can see.
//!
//! A container gets a device node, a `/tmp` and a sysfs of its own, so a lock on any of those
//! excludes no other container. But the file of a namespace is one inode for all who are in it, and
//! containers usually stay in some of the host's namespaces. The device's number, which is the
//! same everywhere, says which byte of those files to lock.

use std::fs::File;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, flock};

/// Two holders exclude each other if they share any one of these.
const NAMESPACES: [&str; 4] = ["user", "time", "ipc", "net"];

/// The kernel drops it when its holder dies.
pub struct NamespaceLock {
    _files: Vec<File>,
}

impl NamespaceLock {
    /// Returns nothing if another has the device. A namespace that cannot be locked is left out.
    ///
    /// These files open only for reading, which allows only shared locks. So each taker locks first
    /// and then looks for another. Two that race may both give way, but cannot both win.
    pub fn try_take(device_number: u64) -> Option<Self> {
        let byte = |kind: i32| flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: device_number as _,
            l_len: 1,
            l_pid: 0,
        };
        let lock = |name: &&str| {
            let file = File::open(format!("/proc/self/ns/{name}")).ok()?;
            fcntl(&file, FcntlArg::F_OFD_SETLK(&byte(libc::F_RDLCK))).ok().map(|_| file)
        };
        let files = Vec::from_iter(NAMESPACES.iter().filter_map(lock));
        let is_alone = |file: &File| {
            let mut other = byte(libc::F_WRLCK);
            fcntl(file, FcntlArg::F_OFD_GETLK(&mut other)).is_ok()
                && i32::from(other.l_type) == libc::F_UNLCK
        };
        files.iter().all(is_alone).then_some(Self { _files: files })
    }
}
