//! What Linux says about this machine.

use std::path::Path;

use proofmark_protocol::{Device, Site};

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The rest of the line that starts with `label`.
fn after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(label))
}

/// The number that follows `label`.
pub fn figure(text: &str, label: &str) -> Option<usize> {
    after(text, label)?.split_whitespace().next()?.parse().ok()
}

pub fn device() -> Device {
    let info = read("/proc/cpuinfo");
    let name = after(&info, "model name").map(|rest| rest.trim_start_matches(['\t', ' ', ':']));
    let architecture = std::env::consts::ARCH.into();
    Device { site: Site::Cpu, name: name.unwrap_or("CPU").trim().into(), architecture }
}

/// The least of the free memory and swap, and the limits of this process and of its control groups.
pub fn free_bytes() -> Option<usize> {
    let memory = read("/proc/meminfo");
    let groups = read("/proc/self/cgroup");
    let bytes = |label| figure(&memory, label)?.checked_mul(1024);
    let own = Path::new("/sys/fs/cgroup").join(after(&groups, "0::/").unwrap_or_default());
    let files = own.ancestors().map(|group| group.join("memory.max"));
    let files = files.chain(["/sys/fs/cgroup/memory/memory.limit_in_bytes".into()]);
    let in_ram =
        files.filter_map(|file| figure(&read(file), "")).chain(bytes("MemAvailable:")).min()?;
    let free = in_ram.saturating_add(bytes("SwapFree:").unwrap_or(0));
    let addressable = figure(&read("/proc/self/limits"), "Max address space");
    Some(free.min(addressable.unwrap_or(usize::MAX)))
}
