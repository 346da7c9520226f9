//! The engine, back ends, compilers, tools and models that are here.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use proofmark_protocol::{Device, hub, input};
use serde::{Deserialize, Serialize};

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
/// What the engine looks for, likewise.
const LIBRARIES: [(&str, &str); 4] = [
    ("hip", "sudo amdgpu-install --usecase=rocm"),
    ("cuda", "sudo apt install nvidia-driver"),
    (
        "hiprtc",
        "micromamba create -p ~/rocm -c conda-forge hip-runtime-amd; export ROCM_PATH=~/rocm",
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
