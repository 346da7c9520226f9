//! An NVIDIA GPU, through the driver's management library.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint};

use libloading::Library;
use proofmark_protocol::Problem;

use super::{Probe, Reading, Unit, visible};
use crate::evidence::device::Hardware;

const CLOCK_SM: c_uint = 1;
const MAX_PROCESSES: usize = 512;
/// The first word of `nvmlMemory_v2_t`: its size, and its version in the top byte.
const MEMORY_V2: u64 = 40 | 2 << 24;

/// An opaque pointer, valid on any thread.
type Handle = usize;

/// Calls an NVML function, and is `None` unless that succeeds.
macro_rules! call {
    ($library:expr, $name:literal $(, $argument:expr => $type:ty)*) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        let library: &Library = $library;
        // SAFETY: each use gives the signature in `nvml.h`, and pointers to locals of that size.
        let status = unsafe { library.get::<Function>($name).map(|call| call($($argument),*)) };
        status.ok().filter(|status| *status == 0)
    }};
}

#[derive(Clone)]
struct Gpu {
    library: &'static Library,
    handle: Handle,
    uuid: String,
}

fn text(read: impl FnOnce(*mut u8, c_uint) -> Option<c_int>) -> Option<String> {
    let mut bytes = [0; 128];
    read(bytes.as_mut_ptr(), 128)?;
    Some(std::ffi::CStr::from_bytes_until_nul(&bytes).ok()?.to_string_lossy().into())
}

/// In PCI order, as `nvidia-smi` and Slurm count them. A job's cgroup hides the others.
fn all() -> Option<Vec<Gpu>> {
    // SAFETY: this is the driver's own library. It is never unloaded.
    let library: &Library = Box::leak(Box::new(unsafe { Library::new("libnvidia-ml.so.1") }.ok()?));
    let mut count = 0;
    call!(library, b"nvmlInit_v2")?;
    call!(library, b"nvmlDeviceGetCount_v2", &mut count => *mut c_uint)?;
    let open = |index| {
        let mut handle = 0;
        call!(library, b"nvmlDeviceGetHandleByIndex_v2", index => c_uint, &mut handle => *mut Handle)?;
        let uuid = text(
            |to, size| call!(library, b"nvmlDeviceGetUUID", handle => Handle, to => *mut u8, size => c_uint),
        )?;
        Some(Gpu { library, handle, uuid })
    };
    Some((0..count).filter_map(open).collect())
}

pub fn find(ordinal: u16, variable: impl Fn(&str) -> Option<String>) -> Result<Unit, Problem> {
    let name = "CUDA_VISIBLE_DEVICES";
    let left = visible::narrow(all().unwrap_or_default(), variable(name), |gpu| &gpu.uuid);
    let gpu = visible::choose(left, ordinal, "NVIDIA")?;
    let (hardware, minor) = gpu
        .describe()
        .ok_or_else(|| Problem::absent("NVML cannot describe the GPU: mend the driver"))?;
    let variables = [(name.into(), gpu.uuid.clone())].into();
    let node = format!("/dev/nvidia{minor}");
    Ok(Unit { hardware, variables, node: node.into(), probe: Some(Box::new(gpu)) })
}

impl Gpu {
    /// With the number of its device file.
    fn describe(&self) -> Option<(Hardware, c_uint)> {
        let Self { library, handle, .. } = *self;
        let mut major = 0;
        let mut minor = 0;
        let mut file = 0;
        call!(library, b"nvmlDeviceGetMinorNumber", handle => Handle, &mut file => *mut c_uint)?;
        call!(library, b"nvmlDeviceGetCudaComputeCapability", handle => Handle,
            &mut major => *mut c_int, &mut minor => *mut c_int)?;
        let name = text(
            |to, size| call!(library, b"nvmlDeviceGetName", handle => Handle, to => *mut u8, size => c_uint),
        )?;
        let driver = text(
            |to, size| call!(library, b"nvmlSystemGetDriverVersion", to => *mut u8, size => c_uint),
        )?;
        let architecture = format!("sm_{major}{minor}");
        let id = self.uuid.clone();
        Some((Hardware { name, architecture, id, driver, integrated: false }, file))
    }
}

/// An `nvmlProcessInfo_t` is three words, with the process id in the low half of the first.
fn processes(
    list: impl FnOnce(*mut c_uint, *mut [u64; 3]) -> Option<c_int>,
) -> Option<BTreeSet<u32>> {
    let mut count = MAX_PROCESSES as c_uint;
    let mut entries = vec![[0; 3]; MAX_PROCESSES];
    list(&mut count, entries.as_mut_ptr())?;
    Some(entries.iter().take(count as usize).map(|entry| entry[0] as u32).collect())
}

impl Probe for Gpu {
    fn read(&self) -> Reading {
        let Self { library, handle, .. } = *self;
        // The GPU's and the memory's percentages; then version, total, reserved, free and used.
        let mut busy = [0; 2];
        let mut memory = [MEMORY_V2, 0, 0, 0, 0];
        let mut mhz = 0;
        let has_busy = call!(library, b"nvmlDeviceGetUtilizationRates", handle => Handle,
            &mut busy => *mut [c_uint; 2]);
        let has_clock = call!(library, b"nvmlDeviceGetClockInfo", handle => Handle,
            CLOCK_SM => c_uint, &mut mhz => *mut c_uint);
        let has_memory = call!(library, b"nvmlDeviceGetMemoryInfo_v2", handle => Handle,
            &mut memory => *mut [u64; 5]);
        Reading {
            busy_percent: has_busy.map(|_| busy[0].into()),
            sclk_mhz: has_clock.map(|_| mhz.into()),
            used_bytes: has_memory.map(|_| memory[4]),
            free_bytes: has_memory.map(|_| memory[3]),
            computing: processes(|count, entries| {
                call!(library, b"nvmlDeviceGetComputeRunningProcesses_v3", handle => Handle,
                    count => *mut c_uint, entries => *mut [u64; 3])
            }),
        }
    }

    fn display_clients(&self) -> BTreeSet<u32> {
        let clients = processes(|count, entries| {
            call!(self.library, b"nvmlDeviceGetGraphicsRunningProcesses_v3", self.handle => Handle,
                count => *mut c_uint, entries => *mut [u64; 3])
        });
        clients.unwrap_or_default()
    }
}
