//! What the project needs to know of a machine that it cannot see. Only what is listed here is read.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use crate::doctor::{self, Item};
use crate::evidence::device::OVERRIDE_VARIABLE;
use crate::hardware::amdgpu::TOPOLOGY;
use crate::project::Project;
use crate::system::process::{self, Environment, numbered};

/// Those that choose a GPU or its libraries, or change how its runtime behaves.
const VARIABLES: &str = "ROCM_PATH PROOFMARK_HIPRTC LD_LIBRARY_PATH LD_PRELOAD ROCR_VISIBLE_DEVICES \
    HIP_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL HSA_XNACK HSA_ENABLE_SDMA \
    HIP_LAUNCH_BLOCKING AMD_SERIALIZE_KERNEL HIP_FORCE_DEV_KERNARG GPU_MAX_HW_QUEUES";
/// Each file, with the starts of the lines to keep of it.
const SYSTEM_FILES: [(&str, &[&str]); 9] = [
    ("etc/os-release", &["PRETTY_NAME"]),
    ("proc/sys/kernel/osrelease", &[""]),
    ("proc/cpuinfo", &["model name"]),
    ("proc/meminfo", &["MemTotal", "MemAvailable"]),
    ("proc/driver/nvidia/version", &["NVRM"]),
    ("opt/rocm/.info/version", &[""]),
    ("sys/module/amdgpu/version", &[""]),
    ("sys/module/amdgpu/parameters/gttsize", &[""]),
    ("sys/module/ttm/parameters/pages_limit", &[""]),
];
const AMDGPU_FILES: &str = "mem_info_vram_total mem_info_vram_used mem_info_gtt_total \
    mem_info_gtt_used power_dpm_force_performance_level pp_dpm_sclk pp_dpm_mclk vbios_version";

#[derive(Serialize)]
pub struct Machine {
    /// What `doctor` finds, but for the models, whose names are their owner's affair.
    found: Vec<Item>,
    variables: Environment,
    files: BTreeMap<String, Vec<String>>,
}

pub fn describe(project: &Project) -> Machine {
    let mut found = doctor::survey(Some(project));
    found.retain(|item| item.kind != "model");
    let mut variables = process::own_environment();
    variables.retain(|name, _| {
        name.starts_with(OVERRIDE_VARIABLE) || VARIABLES.split(' ').any(|listed| listed == name)
    });
    Machine { found, variables, files: files(Path::new("/")) }
}

fn files(root: &Path) -> BTreeMap<String, Vec<String>> {
    let mut whole = Vec::new();
    for node in numbered(root.join(TOPOLOGY)) {
        whole.extend(
            ["properties", "mem_banks/0/properties"]
                .map(|name| format!("{TOPOLOGY}/{node}/{name}")),
        );
    }
    for card in root.join("sys/class/drm").read_dir().into_iter().flatten().flatten() {
        let card = card.file_name().to_string_lossy().into_owned();
        let names = AMDGPU_FILES.split(' ').filter(|_| card.starts_with("renderD"));
        whole.extend(names.map(|name| format!("sys/class/drm/{card}/device/{name}")));
    }
    let read = |(name, starts): (&str, &[&str])| {
        let text = std::fs::read_to_string(root.join(name)).ok()?;
        let lines = text.lines().filter(|line| starts.iter().any(|start| line.starts_with(start)));
        let mut lines = Vec::from_iter(lines.map(String::from));
        lines.dedup();
        Some((format!("/{name}"), lines))
    };
    let whole = whole.iter().map(|name| (name.as_str(), &[""][..]));
    SYSTEM_FILES.into_iter().chain(whole).filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_amd_gpu_is_described_by_its_topology_and_its_pools() {
        let files = super::files(crate::hardware::amdgpu::tests::machine().path());
        let topology = &files["/sys/class/kfd/kfd/topology/nodes/10/properties"];
        assert!(topology.contains(&"gfx_target_version 110501".into()));
        assert_eq!(files["/sys/class/drm/renderD129/device/mem_info_gtt_total"], ["100"]);
    }
}
