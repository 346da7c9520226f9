//! An AMD GPU, through the files of the amdgpu and KFD drivers.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use proofmark_protocol::Problem;

use super::permission::{Denial, denial};
use super::{Probe, Reading, Unit, holds, kernel_release, text, visible};
use crate::evidence::device::{Hardware, OVERRIDE_VARIABLE};
use crate::system::process::numbered;

pub const TOPOLOGY: &str = "sys/class/kfd/kfd/topology/nodes";

#[derive(Clone)]
struct Gpu {
    /// Among the GPUs that this process may open, as ROCr counts them.
    index: usize,
    /// Among the nodes of the topology, which has the CPUs too.
    number: u32,
    uuid: String,
    /// KFD's name for it.
    gpu_id: String,
    /// Such as 110501 for gfx1151.
    target: u64,
    /// The size of the memory that KFD offers to `hipMalloc`.
    heap_bytes: Option<u64>,
    node: PathBuf,
    sysfs: PathBuf,
    processes: PathBuf,
}

/// Returns a number from one of KFD's `properties` files, unless it is 0.
fn property(properties: &str, name: &str) -> Option<u64> {
    let mut pairs = properties.lines().filter_map(|line| line.split_once(' '));
    pairs.find(|(key, _)| *key == name)?.1.parse().ok().filter(|value| *value > 0)
}

fn describe(root: &Path, number: u32) -> Option<Gpu> {
    let folder = root.join(TOPOLOGY).join(number.to_string());
    let properties = text(folder.join("properties"))?;
    let heap = text(folder.join("mem_banks/0/properties"));
    let heap_bytes = heap.and_then(|heap| property(&heap, "size_in_bytes"));
    let property = |name| property(&properties, name);
    let render = format!("renderD{}", property("simd_count").and(property("drm_render_minor"))?);
    Some(Gpu {
        index: 0,
        number,
        uuid: property("unique_id").map(|id| format!("GPU-{id:016x}")).unwrap_or_default(),
        gpu_id: text(folder.join("gpu_id"))?,
        target: property("gfx_target_version")?,
        heap_bytes,
        node: root.join("dev/dri").join(&render),
        sysfs: root.join("sys/class/drm").join(render).join("device"),
        processes: root.join("sys/class/kfd/kfd/proc"),
    })
}

fn listed(root: &Path) -> Vec<Gpu> {
    numbered(root.join(TOPOLOGY)).into_iter().filter_map(|node| describe(root, node)).collect()
}

/// Returns what the driver says that its GPUs are, which no variable changes.
pub fn architectures(root: &Path) -> Vec<String> {
    listed(root).iter().map(Gpu::architecture).collect()
}

/// Returns why this process may use none of the driver's GPUs, if the driver has any.
pub fn access_denial(root: &Path) -> Option<Denial> {
    let gpus = listed(root);
    // A device cgroup also refuses the properties of the GPUs that it hides.
    let is_hidden = |node: &u32| text(root.join(format!("{TOPOLOGY}/{node}/properties"))).is_none();
    if gpus.is_empty() && !numbered(root.join(TOPOLOGY)).iter().any(is_hidden) {
        return None;
    }
    let of_each: Option<Vec<Denial>> = gpus.iter().map(|gpu| denial(&gpu.node)).collect();
    denial(&root.join("dev/kfd")).or(of_each.and_then(|all| all.into_iter().next()))
}

pub fn find(
    root: &Path,
    ordinal: u16,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Unit, Problem> {
    if let Some(Denial { cause, remedy }) = access_denial(root) {
        return Err(Problem::absent(format!("{cause}: {remedy}")));
    }
    // A job's device cgroup hides the other GPUs by refusing their files.
    let usable = listed(root).into_iter().filter(|gpu| File::open(&gpu.node).is_ok());
    let all = Vec::from_iter(usable.enumerate().map(|(index, gpu)| Gpu { index, ..gpu }));
    // HIP chooses among what ROCr leaves, and reads CUDA's variable if its own is unset.
    let hip = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];
    let chosen = hip.iter().find_map(|name| variable(name).filter(|list| !list.is_empty()));
    let lists = [variable("ROCR_VISIBLE_DEVICES"), chosen];
    let left = lists.into_iter().fold(all, |all, list| visible::narrow(all, list, |gpu| &gpu.uuid));
    let gpu = visible::choose(left, ordinal, "AMD")?;

    // ROCr reads the variable for this node before the one for all.
    let overrides = [format!("{OVERRIDE_VARIABLE}_{}", gpu.number), OVERRIDE_VARIABLE.into()];
    let value_of = |name: &String| variable(name).filter(|value| !value.is_empty());
    let address = gpu.sysfs.canonicalize().ok();
    let address = address.and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
    let hardware = Hardware {
        name: text(gpu.sysfs.join("product_name"))
            .filter(|name| !name.is_empty())
            .unwrap_or("AMD GPU".into()),
        architecture: gpu.architecture(),
        id: address.unwrap_or(gpu.gpu_id.clone()),
        driver: text(root.join("sys/module/amdgpu/version")).unwrap_or_else(kernel_release),
        integrated: gpu.is_integrated(),
        architecture_override: overrides.iter().find_map(value_of),
    };
    let variables =
        hip.map(|name| (name, 0)).into_iter().chain([("ROCR_VISIBLE_DEVICES", gpu.index)]);
    let variables = variables.map(|(name, index)| (name.into(), index.to_string())).collect();
    Ok(Unit { hardware, variables, node: gpu.node.clone(), probe: Some(Box::new(gpu)) })
}

impl Gpu {
    fn architecture(&self) -> String {
        let target = self.target;
        format!("gfx{}{:x}{:x}", target / 10000, target / 100 % 100, target % 100)
    }

    /// Phoenix, and the RDNA 3.5 family of Strix Point and Strix Halo.
    fn is_integrated(&self) -> bool {
        self.target == 110003 || self.target / 100 == 1105
    }

    fn memory(&self, figure: &str) -> Option<u64> {
        text(self.sysfs.join(format!("mem_info_{figure}")))?.parse().ok()
    }

    /// On an APU, `hipMalloc` draws on the VRAM carve-out or on GTT, and never on both. Which one
    /// depends on their sizes and on the kernel's version, and the size of KFD's heap tells.
    fn allocates_in_gtt(&self) -> bool {
        let vram_bytes = self.memory("vram_total");
        self.is_integrated()
            && match self.heap_bytes {
                Some(heap_bytes) => Some(heap_bytes) != vram_bytes,
                None => vram_bytes < self.memory("gtt_total"),
            }
    }

    fn free_bytes(&self) -> Option<u64> {
        let pool = self.pool().to_lowercase();
        // TTM's limit on pages, which is then the heap's size, can be below the size of GTT.
        let total = self.memory(&format!("{pool}_total"))?.min(self.heap_bytes.unwrap_or(u64::MAX));
        Some(total.saturating_sub(self.memory(&format!("{pool}_used"))?))
    }

    /// Every KFD process is listed, whichever GPU it uses.
    fn computes(&self, pid: &u32) -> bool {
        let folder = self.processes.join(pid.to_string());
        let queue_is_here = |queue| {
            text(folder.join(format!("queues/{queue}/gpuid"))).as_ref() == Some(&self.gpu_id)
        };
        numbered(folder.join("queues")).into_iter().any(queue_is_here)
            || text(folder.join(format!("vram_{}", self.gpu_id))).is_some_and(|bytes| bytes != "0")
    }
}

impl Probe for Gpu {
    fn read(&self) -> Reading {
        let computing = || numbered(&self.processes).into_iter().filter(|pid| self.computes(pid));
        Reading {
            busy_percent: text(self.sysfs.join("gpu_busy_percent")).and_then(|t| t.parse().ok()),
            sclk_mhz: text(self.sysfs.join("pp_dpm_sclk")).and_then(|levels| current_mhz(&levels)),
            used_bytes: self.used_bytes(),
            free_bytes: self.free_bytes(),
            computing: self.processes.read_dir().is_ok().then(|| computing().collect()),
        }
    }

    /// What an engine takes of an APU's memory counts, whichever pool it lies in.
    fn used_bytes(&self) -> Option<u64> {
        let figures =
            if self.is_integrated() { &["vram_used", "gtt_used"][..] } else { &["vram_used"] };
        figures.iter().map(|figure| self.memory(figure)).sum()
    }

    fn pool(&self) -> &'static str {
        if self.allocates_in_gtt() { "GTT" } else { "VRAM" }
    }

    fn display_clients(&self) -> BTreeSet<u32> {
        let is_client = |pid: &u32| holds(*pid, &self.node) && !self.computes(pid);
        numbered("/proc").into_iter().filter(is_client).collect()
    }
}

/// The level that amdgpu's `pp_dpm_sclk` marks with a star, as in `1: 2900Mhz *`.
pub fn current_mhz(levels: &str) -> Option<f64> {
    let line = levels.lines().find(|line| line.contains('*'))?.split_once(':')?.1;
    line.trim().split(['M', 'm']).next()?.trim().parse().ok()
}

#[cfg(test)]
pub mod tests {
    use std::time::Duration;

    use super::*;
    use crate::hardware::Lease;
    use crate::system::files::write;

    /// A CPU node, a gfx1100, a gfx1151, and a gfx1200 that the job may not open.
    pub fn machine() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let put = |name: &str, text: &str| write(&root.path().join(name), text.as_bytes()).unwrap();
        put("sys/class/kfd/kfd/topology/nodes/0/properties", "simd_count 0\ndrm_render_minor 0\n");
        for (node, minor, target) in [(1, 130, 120000), (2, 128, 110000), (10, 129, 110501)] {
            let folder = format!("sys/class/kfd/kfd/topology/nodes/{node}");
            let properties = format!(
                "simd_count 80\ngfx_target_version {target}\ndrm_render_minor {minor}\nunique_id {node}\n"
            );
            put(&format!("{folder}/properties"), &properties);
            put(&format!("{folder}/gpu_id"), &format!("{minor}\n"));
            for (name, text) in [
                ("gpu_busy_percent", "97\n"),
                ("pp_dpm_sclk", "0: 600Mhz \n1: 2873Mhz *\n2: 2900Mhz \n"),
                ("mem_info_vram_used", "1\n"),
                ("mem_info_vram_total", "4\n"),
                ("mem_info_gtt_used", "20\n"),
                ("mem_info_gtt_total", "100\n"),
            ] {
                put(&format!("sys/class/drm/renderD{minor}/device/{name}"), text);
            }
        }
        put("dev/kfd", "");
        put("dev/dri/renderD128", "");
        put("dev/dri/renderD129", "");
        put("sys/class/kfd/kfd/proc/41/queues/0/gpuid", "129");
        put("sys/class/kfd/kfd/proc/41/vram_128", "0");
        put("sys/class/kfd/kfd/proc/42/vram_128", "4096");
        root
    }

    fn unit(root: &Path, ordinal: u16, variables: &[(&str, &str)]) -> Result<Unit, Problem> {
        let variable = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.into());
        find(root, ordinal, variable)
    }

    #[test]
    fn ordinals_follow_the_cgroup_and_both_layers_of_variables() {
        let root = machine();
        let found = |ordinal, variables: &[(&str, &str)]| {
            unit(root.path(), ordinal, variables).map(|unit| {
                format!("{} {}", unit.hardware.architecture, unit.variables["ROCR_VISIBLE_DEVICES"])
            })
        };
        assert_eq!(found(0, &[]).unwrap(), "gfx1100 0");
        assert_eq!(found(0, &[("CUDA_VISIBLE_DEVICES", "1")]).unwrap(), "gfx1151 1");
        let both =
            [("ROCR_VISIBLE_DEVICES", "GPU-000000000000000a,0"), ("HIP_VISIBLE_DEVICES", "1")];
        assert_eq!(found(0, &both).unwrap(), "gfx1100 0");
        assert!(found(2, &[]).unwrap_err().message.contains("among the 2 visible"));
    }

    #[test]
    fn an_apu_counts_gtt_and_each_gpu_lists_its_own_processes() {
        let root = machine();
        let [card, apu] = [0, 1].map(|ordinal| unit(root.path(), ordinal, &[]).unwrap().read());
        assert_eq!((card.used_bytes, card.free_bytes), (Some(1), Some(3)));
        assert_eq!((apu.used_bytes, apu.free_bytes), (Some(21), Some(80)));
        assert_eq!((card.computing, apu.computing), (Some([42].into()), Some([41].into())));
        assert_eq!((apu.busy_percent, apu.sclk_mhz), (Some(97.0), Some(2873.0)));
    }

    #[test]
    fn two_names_for_one_gpu_share_a_lease() {
        let root = machine();
        let take = |ordinal, variables: &[(&str, &str)]| {
            Lease::take(unit(root.path(), ordinal, variables).unwrap(), Duration::ZERO)
        };
        let _held = take(1, &[]).unwrap();
        let refusal = take(0, &[("ROCR_VISIBLE_DEVICES", "1")]).err().unwrap();
        assert!(refusal.message.contains("is leased by"), "{refusal}");
        assert!(take(0, &[]).is_ok());
    }

    #[test]
    fn an_apu_has_room_only_in_the_pool_that_kfd_offers() {
        let root = machine();
        let heap = root.path().join(TOPOLOGY).join("10/mem_banks/0/properties");
        for (heap_bytes, pool, free_bytes) in [(4, "VRAM", 3), (100, "GTT", 80), (60, "GTT", 40)] {
            write(&heap, format!("heap_type 1\nsize_in_bytes {heap_bytes}\n").as_bytes()).unwrap();
            let apu = unit(root.path(), 1, &[]).unwrap();
            assert_eq!((apu.pool(), apu.read().free_bytes), (pool, Some(free_bytes)));
        }
    }

    #[test]
    fn a_gpu_whose_files_are_out_of_reach_is_not_reported_as_missing() {
        for (files, named) in [("dev/kfd", "dev/kfd"), ("dev/dri", "dev/dri/renderD130")] {
            let root = machine();
            crate::system::files::remove(&root.path().join(files)).unwrap();
            let why = unit(root.path(), 0, &[]).err().unwrap().message;
            assert!(why.contains(&format!("{named}: start the container with")), "{why}");
        }
        assert!(access_denial(tempfile::tempdir().unwrap().path()).is_none());
    }
}
