//! A child and everything that it starts, which never outlive this process.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, kill_process};

/// How long helpers may take to follow their parent out.
const GRACE: Duration = Duration::from_secs(3);
/// Leads the process group, and kills it when its input closes. The kernel closes that even if
/// this process is killed outright.
const WATCHDOG: &str = "trap '' INT TERM HUP; read -r _; kill -s KILL 0";

pub type Environment = BTreeMap<String, String>;

pub struct Group {
    pub child: Child,
    watchdog: Child,
    pub family: Family,
}

/// Recognises a group's processes. One may leave the process group, overwrite its environment or
/// lose its parent, so any of the three ties counts.
#[derive(Clone)]
pub struct Family {
    leader: u32,
    marker: String,
}

pub struct Member {
    pub pid: u32,
    pub name: String,
    pub rss_bytes: u64,
}

impl Member {
    /// Returns the variables that it was started with.
    pub fn environment(&self) -> Environment {
        let bytes = fs::read(format!("/proc/{}/environ", self.pid)).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// Returns the kernel's high-water mark of its resident memory, unless it has ended.
    pub fn peak_rss_bytes(&self) -> Option<u64> {
        let status = fs::read(format!("/proc/{}/status", self.pid)).ok()?;
        let status = String::from_utf8_lossy(&status);
        let mark = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        mark.trim().strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
    }
}

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let mut watchdog = Command::new("/bin/sh");
        watchdog.args(["-c", WATCHDOG]).process_group(0).stdin(Stdio::piped());
        let mut watchdog = watchdog.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let leader = watchdog.id();
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        let marker = format!("PROOFMARK_GROUP_{leader}_{count}");
        match command.process_group(leader as i32).env(&marker, "1").spawn() {
            Ok(child) => Ok(Self { child, watchdog, family: Family { leader, marker } }),
            Err(why) => watchdog.wait().and(Err(why)),
        }
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Asks the child to stop itself and its helpers.
    pub fn terminate(&mut self) {
        if !self.has_exited() {
            signal(self.child.id(), Signal::TERM);
        }
    }

    /// Once the child has exited or been given its time: who is still there.
    pub fn survivors(&self) -> Option<String> {
        wait_until(GRACE, || self.family.members().is_empty());
        let names = self.family.members().into_iter().map(|m| format!("{} ({})", m.name, m.pid));
        Some(Vec::from_iter(names).join(", ")).filter(|names| !names.is_empty())
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        wait_until(GRACE, || {
            let members = self.family.members();
            members.iter().for_each(|member| signal(member.pid, Signal::KILL));
            members.is_empty()
        });
        // These fail only for a process that has already been reaped.
        let _ = (self.watchdog.wait(), self.child.wait());
    }
}

/// Returns this process's variables, with whatever is not UTF-8 replaced.
pub fn own_environment() -> Environment {
    let text = |word: std::ffi::OsString| word.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
}

/// A process that has gone needs no signal.
fn signal(pid: u32, signal: Signal) {
    let _ = Pid::from_raw(pid as i32).map(|pid| kill_process(pid, signal));
}

pub struct Status {
    member: Member,
    parent: u32,
    group: u32,
}

/// `None` for a process that has ended.
fn status(pid: u32) -> Option<Status> {
    parse_status(pid, &fs::read(format!("/proc/{pid}/stat")).ok()?)
}

pub fn parse_status(pid: u32, stat: &[u8]) -> Option<Status> {
    let stat = String::from_utf8_lossy(stat);
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    let fields = Vec::from_iter(rest.split_whitespace());
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    let rss_bytes = number(21)?.checked_mul(rustix::param::page_size() as u64)?;
    // A zombie whose other threads still run holds on to its memory and devices.
    (!matches!(*fields.first()?, "Z" | "X") || number(17)? > 1).then_some(Status {
        member: Member { pid, name: name.into(), rss_bytes },
        parent: number(1)? as u32,
        group: number(2)? as u32,
    })
}

/// The entries of a folder that are named by numbers, such as the processes in `/proc`.
pub fn numbered(folder: impl AsRef<std::path::Path>) -> BTreeSet<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn name(pid: u32) -> Option<String> {
    status(pid).map(|status| status.member.name)
}

impl Family {
    pub fn members(&self) -> Vec<Member> {
        let all = numbered("/proc").into_iter().filter(|pid| *pid != self.leader);
        let mut all: BTreeMap<u32, Status> = all.filter_map(|p| Some((p, status(p)?))).collect();
        let marked = |pid: u32| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            let mut names = environment.split(|byte| matches!(byte, 0 | b'='));
            names.any(|name| name == self.marker.as_bytes())
        };
        let tied = all.iter().filter(|(pid, status)| status.group == self.leader || marked(**pid));
        let mut pending = Vec::from_iter(tied.map(|(pid, _)| *pid));
        let mut members = Vec::new();
        while let Some(pid) = pending.pop() {
            members.extend(all.remove(&pid).map(|status| status.member));
            pending.extend(all.iter().filter(|(_, s)| s.parent == pid).map(|(child, _)| *child));
        }
        members
    }
}

/// Whether `done` came true in time.
pub fn wait_until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !done() {
        if started.elapsed() > limit {
            return false;
        }
        thread::sleep((started.elapsed() / 16).clamp(Duration::from_millis(1), GRACE / 30));
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finished(script: &str) -> Group {
        let mut group = Group::spawn(Command::new("/bin/sh").args(["-c", script])).unwrap();
        group.child.wait().unwrap();
        group
    }

    #[test]
    fn a_child_that_leaves_nothing_has_no_survivors() {
        assert_eq!(finished("sleep 0.2 & true").survivors(), None);
    }

    #[test]
    fn a_helper_is_found_and_killed_whichever_tie_it_cuts() {
        let group = finished("env -i sleep 600 & setsid sleep 600 &");
        assert_eq!(group.survivors().unwrap().matches("sleep").count(), 2);
        let pids = Vec::from_iter(group.family.members().iter().map(|member| member.pid));
        drop(group);
        assert_eq!(Vec::from_iter(pids.into_iter().map(name)), [None, None]);
    }
}
