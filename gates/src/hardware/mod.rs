//! The physical device behind a back end and an ordinal: what it is, and what it is doing.

pub mod amdgpu;
mod contention;
pub mod gfx_override;
pub mod lease;
mod namespace_lock;
mod nvml;
mod permission;
pub mod visible;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use proofmark_protocol::Problem;

pub use self::contention::Watch;
pub use self::lease::Lease;
use crate::evidence::device::Hardware;
use crate::system::process::wait_until;

pub const SAMPLE_PERIOD: Duration = Duration::from_millis(250);
/// How long the driver may go on listing an engine that has ended.
const SETTLE: Duration = Duration::from_secs(5);

/// Whatever could not be read is absent.
#[derive(Default)]
pub struct Reading {
    pub busy_percent: Option<f64>,
    pub sclk_mhz: Option<f64>,
    pub used_bytes: Option<u64>,
    /// In the one pool that an allocation draws on.
    pub free_bytes: Option<u64>,
    pub computing: Option<BTreeSet<u32>>,
}

trait Probe: Send + Sync {
    fn read(&self) -> Reading;
    fn display_clients(&self) -> BTreeSet<u32>;
    /// This is cheaper than a whole reading.
    fn used_bytes(&self) -> Option<u64>;
    /// Returns the sum of these processes' high-water marks, from a driver that keeps them.
    fn peak_bytes(&self, _pids: &BTreeSet<u32>) -> Option<u64> {
        None
    }
    /// Returns the name of the pool that an allocation draws on.
    fn pool(&self) -> &'static str {
        "VRAM"
    }
}

pub struct Unit {
    pub hardware: Hardware,
    /// With these, it is the only device that a child can see.
    pub variables: BTreeMap<String, String>,
    /// Its own file, which every user and job outside a container shares.
    node: PathBuf,
    /// None for the CPU.
    probe: Option<Box<dyn Probe>>,
}

impl Unit {
    /// The ordinal counts the devices that the visible-devices variables leave.
    pub fn find(backend: &str, ordinal: u16) -> Result<Self, Problem> {
        let variable = |name: &str| std::env::var(name).ok();
        match backend {
            "hip" => amdgpu::find(Path::new("/"), ordinal, variable),
            "cuda" => nvml::find(ordinal, variable),
            _ => Ok(Self::cpu()),
        }
    }

    fn cpu() -> Self {
        let info = text("/proc/cpuinfo").unwrap_or_default();
        let line = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let hardware = Hardware {
            name: line.map_or("CPU", |(_, name)| name.trim()).into(),
            architecture: std::env::consts::ARCH.into(),
            id: "cpu".into(),
            driver: kernel_release(),
            integrated: false,
            architecture_override: None,
        };
        let node = "/sys/devices/system/cpu".into();
        Self { hardware, variables: BTreeMap::new(), node, probe: None }
    }

    pub fn is_gpu(&self) -> bool {
        self.probe.is_some()
    }

    pub fn pool(&self) -> &'static str {
        self.probe.as_ref().map_or("RAM", |probe| probe.pool())
    }

    pub fn used_bytes(&self) -> Option<u64> {
        self.probe.as_ref()?.used_bytes()
    }

    pub fn peak_bytes(&self, reading: &Reading) -> Option<u64> {
        self.probe.as_ref()?.peak_bytes(reading.computing.as_ref()?)
    }

    /// Waits a moment for the device to have no compute process, and says whether it came to that.
    pub fn settles(&self) -> bool {
        wait_until(SETTLE, || self.read().computing.is_none_or(|pids| pids.is_empty()))
    }

    pub fn read(&self) -> Reading {
        self.probe.as_ref().map(|probe| probe.read()).unwrap_or_default()
    }
}

fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

fn kernel_release() -> String {
    format!("Linux {}", text("/proc/sys/kernel/osrelease").unwrap_or_default())
}

pub fn boot_id() -> Result<String, Problem> {
    let path = "/proc/sys/kernel/random/boot_id";
    text(path).ok_or_else(|| Problem::absent(format!("cannot read {path}: mount /proc")))
}

/// Whether the process has this file open.
fn holds(pid: u32, node: &Path) -> bool {
    let mut files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    files.any(|file| file.path().read_link().is_ok_and(|target| target == node))
}
