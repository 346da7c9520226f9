//! The engine, back ends, compilers, tools and models that are here.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use proofmark_protocol::{Device, Site, hub, input};
use serde::{Deserialize, Serialize};

use crate::evidence::device::OVERRIDE_VARIABLE;
use crate::hardware::amdgpu;
use crate::project::Project;
use crate::system::programs;
use crate::system::programs::ENGINE;

/// By kind and name, with the command that supplies each.
const PROGRAMS: [(&str, &str, &str); 6] = [
    ("compiler", "cargo", "rustup default stable"),
    ("compiler", "g++", "sudo apt install g++"),
    ("profiler", "rocprofv3", "sudo apt install rocprofiler-sdk"),
    ("tool", "git", "sudo apt install git"),
    ("tool", "hf", "pip install huggingface_hub"),
    ("tool", "cargo-mutants", "cargo install --locked cargo-mutants"),
];
/// What the engine looks for, likewise. `ROCM_PATH` would swap the HIP runtime with the compiler.
const LIBRARIES: [(&str, &str); 4] = [
    ("hip", "sudo amdgpu-install --usecase=rocm"),
    ("cuda", "sudo apt install nvidia-driver"),
    (
        "hiprtc",
        "micromamba create -p ~/hiprtc -c conda-forge 'hip-runtime-amd>=6.3'; export PROOFMARK_HIPRTC=~/hiprtc",
    ),
    (
        "nvrtc",
        "micromamba create -p ~/nvrtc -c conda-forge cuda-nvrtc; export LD_LIBRARY_PATH=~/nvrtc/lib",
    ),
];
/// Reads the versions without the seconds that importing takes.
const ORACLE_PROBE: &str = "from importlib.metadata import version as v; \
    print('transformers', v('transformers'), 'on torch', v('torch'))";

/// `proofmark-engine devices --json` prints these too.
#[derive(Serialize, Deserialize)]
pub struct Item {
    pub kind: String,
    pub name: String,
    pub usable: bool,
    pub detail: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<Device>,
    /// The command that supplies it, if it is missing.
    #[serde(default)]
    pub supply: Option<String>,
    /// What to do, if it is there but out of reach.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl Item {
    fn new(kind: &str, name: &str, found: Option<String>, supply: &str) -> Self {
        Self {
            kind: kind.into(),
            name: name.into(),
            usable: found.is_some(),
            supply: found.is_none().then(|| supply.into()),
            detail: found.unwrap_or_default(),
            devices: Vec::new(),
            remedy: None,
        }
    }
}

fn output(program: &Path, arguments: &[&str]) -> Option<String> {
    let mut command = Command::new(program);
    let output = command.args(arguments).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

pub fn survey(project: Option<&Project>) -> Vec<Item> {
    let find = |name| programs::find(Path::new("."), name);
    // A project's own binary may be any program, and is run only if it has the engine's name.
    let own = project.filter(|it| it.bundle.is_none());
    let own = own.and_then(|project| Some((&project.root, project.config.engine.as_ref()?)));
    let (engine, supply) = match own.filter(|(_, config)| config.binary.ends_with(ENGINE)) {
        Some((root, config)) => {
            (Some(root.join(&config.binary)), crate::messages::command(&config.build))
        }
        None => (find(ENGINE), format!("cargo install --locked --git URL {ENGINE}")),
    };
    let version = engine.as_ref().and_then(|engine| output(engine, &["--version"]));
    let version = version.map(|line| line.trim_start_matches(ENGINE).trim().into());
    let mut items = vec![Item::new("engine", ENGINE, version, &supply)];
    let listed = engine.and_then(|engine| output(&engine, &["devices", "--json"]));
    for (line, _) in input::filled_lines(&listed.unwrap_or_default()) {
        items.extend(serde_json::from_str(line).map(|item: Item| {
            let supply = LIBRARIES.iter().find(|(name, _)| *name == item.name && !item.usable);
            Item { supply: supply.map(|(_, command)| (*command).into()), ..item }
        }));
    }
    note_amd_driver(Path::new("/"), &mut items);
    for (kind, name, supply) in PROGRAMS {
        items.push(Item::new(
            kind,
            name,
            find(name).map(|path| path.display().to_string()),
            supply,
        ));
    }
    let oracle = output(Path::new("python3"), &["-c", ORACLE_PROBE]);
    items.push(Item::new("tool", "oracle", oracle, "pip install torch transformers==5.17.0"));
    items.extend(cached_models());
    items
}

/// Adds what the driver's files show, and the HIP runtime does not tell the engine.
fn note_amd_driver(root: &Path, items: &mut [Item]) {
    let Some(hip) = items.iter_mut().find(|item| item.name == "hip") else { return };
    if let Some(denial) = amdgpu::access_denial(root).filter(|_| !hip.usable) {
        hip.detail = denial.cause;
        hip.remedy = Some(denial.remedy);
        hip.supply = None;
    }
    for (ordinal, device) in (0..).zip(&mut hip.devices) {
        let Ok(unit) = amdgpu::find(root, ordinal, |name| std::env::var(name).ok()) else {
            continue;
        };
        if unit.hardware.architecture_override.is_some() && device.site == Site::Physical {
            device.architecture = unit.hardware.presented_architecture();
            hip.detail +=
                &format!("; device {ordinal} is {} by {OVERRIDE_VARIABLE}", device.architecture);
        }
    }
}

fn children(folder: &Path) -> BTreeSet<PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Those in the hub's cache that have weights.
fn cached_models() -> Vec<Item> {
    let has_weights = |snapshot: &PathBuf| {
        let is_weights =
            |file: &PathBuf| file.extension().is_some_and(|it| it == "safetensors" || it == "gguf");
        children(snapshot).iter().any(is_weights)
    };
    let model = |folder: PathBuf| {
        let id = folder.file_name()?.to_str()?.strip_prefix("models--")?.replace("--", "/");
        let snapshots = children(&folder.join("snapshots")).into_iter().filter(has_weights);
        let commits =
            Vec::from_iter(snapshots.filter_map(|it| Some(it.file_name()?.to_str()?.to_owned())));
        (!commits.is_empty())
            .then(|| Item::new("model", &id, Some(format!("at {}", commits.join(", "))), ""))
    };
    children(&hub::cache().unwrap_or_default()).into_iter().filter_map(model).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::files;

    #[test]
    fn a_gpu_that_is_out_of_reach_gets_its_own_remedy_and_no_install() {
        let root = amdgpu::tests::machine();
        let mut items = [Item::new("back end", "hip", None, "install ROCm")];
        note_amd_driver(root.path(), &mut items);
        assert!(items[0].supply.is_some() && items[0].remedy.is_none());
        files::remove(&root.path().join("dev/kfd")).unwrap();
        note_amd_driver(root.path(), &mut items);
        let [hip] = items;
        assert!(hip.detail.ends_with("dev/kfd") && hip.supply.is_none());
        assert!(hip.remedy.unwrap().contains("--device /dev/kfd"));
    }

    #[test]
    fn the_advice_for_hiprtc_leaves_the_runtime_alone() {
        let (_, advice) = LIBRARIES.iter().find(|(name, _)| *name == "hiprtc").unwrap();
        assert!(advice.contains("export PROOFMARK_HIPRTC=") && !advice.contains("ROCM_PATH"));
    }
}
