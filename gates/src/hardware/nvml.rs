//! An NVIDIA GPU, through the driver's management library.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use nvml_wrapper::enum_wrappers::device::Clock;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};
use proofmark_protocol::Problem;

use super::{Probe, Reading, Unit, visible};
use crate::evidence::device::Hardware;

/// This loads `libnvidia-ml.so.1`, which comes with the driver and needs no toolkit.
static LIBRARY: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

/// Returns each GPU's index and UUID, in PCI order, as `nvidia-smi` and Slurm count them. A job's
/// cgroup hides the others.
fn all() -> Option<Vec<(u32, String)>> {
    let library = LIBRARY.as_ref()?;
    let identify = |index| Some((index, library.device_by_index(index).ok()?.uuid().ok()?));
    Some((0..library.device_count().ok()?).filter_map(identify).collect())
}

pub fn find(ordinal: u16, variable: impl Fn(&str) -> Option<String>) -> Result<Unit, Problem> {
    let name = "CUDA_VISIBLE_DEVICES";
    let left = visible::narrow(all().unwrap_or_default(), variable(name), |(_, uuid)| uuid);
    let (index, uuid) = visible::choose(left, ordinal, "NVIDIA")?;
    let open = || {
        let library = LIBRARY.as_ref().ok_or(NvmlError::Uninitialized)?;
        let device = library.device_by_index(index)?;
        let capability = device.cuda_compute_capability()?;
        Ok(Unit {
            hardware: Hardware {
                name: device.name()?,
                architecture: format!("sm_{}{}", capability.major, capability.minor),
                id: uuid.clone(),
                driver: library.sys_driver_version()?,
                integrated: false,
                architecture_override: None,
            },
            variables: [(name.into(), uuid.clone())].into(),
            node: format!("/dev/nvidia{}", device.minor_number()?).into(),
            probe: Some(Box::new(device)),
        })
    };
    open().map_err(|why: NvmlError| {
        Problem::absent(format!("NVML cannot describe the GPU ({why}): mend the driver"))
    })
}

fn pids(processes: Vec<ProcessInfo>) -> BTreeSet<u32> {
    processes.iter().map(|process| process.pid).collect()
}

impl Probe for Device<'static> {
    fn read(&self) -> Reading {
        // This is the second version of the call, whose `used` leaves out what the driver reserves.
        let memory = self.memory_info().ok();
        Reading {
            busy_percent: self.utilization_rates().ok().map(|rates| rates.gpu.into()),
            sclk_mhz: self.clock_info(Clock::SM).ok().map(Into::into),
            used_bytes: memory.as_ref().map(|memory| memory.used),
            free_bytes: memory.as_ref().map(|memory| memory.free),
            computing: self.running_compute_processes().ok().map(pids),
        }
    }

    fn used_bytes(&self) -> Option<u64> {
        self.memory_info().ok().map(|memory| memory.used)
    }

    /// The driver keeps these only in accounting mode, which an administrator turns on.
    fn peak_bytes(&self, pids: &BTreeSet<u32>) -> Option<u64> {
        pids.iter().map(|pid| self.accounting_stats_for(*pid).ok()?.max_memory_usage).sum()
    }

    fn display_clients(&self) -> BTreeSet<u32> {
        self.running_graphics_processes().map(pids).unwrap_or_default()
    }
}
