//! Each parser of the verifier, as a function from bytes to whether it accepts them.

use std::path::Path;
use std::sync::LazyLock;

use proofmark_mutations::{Catalogue, Weave};
use proofmark_oracles::Pin;
use proofmark_protocol::{Digest, Reply};

use crate::evidence::device::Window;
use crate::hardware::{amdgpu, lease, visible};
use crate::judge::clocks::Clocks;
use crate::project::{Project, builds};
use crate::run::adapters::dialect::{Profile, ServerReply};
use crate::spec;
use crate::system::{files, process};
use crate::timing::clock_file;
use crate::timing::trace::Trace;

pub type Parser = (&'static str, fn(&[u8]) -> bool);

pub const ALL: &[Parser] = &[
    ("spec", |bytes| {
        let Project { root, catalogue, .. } = &*PROJECT;
        spec::compile_text(root, catalogue, "", &String::from_utf8_lossy(bytes), None).is_ok()
    }),
    ("workload", |bytes| {
        // Seeded prompts are allowed to take longer to make than a fuzzer waits.
        let is_huge =
            bytes.split(|byte| !byte.is_ascii_digit()).any(|it| (6..9).contains(&it.len()));
        !is_huge && in_folder(&[("it", bytes)], |folder| spec::workload::load(folder, "it").is_ok())
    }),
    ("catalogue", |bytes| {
        static SOURCES: LazyLock<proofmark_mutations::Sources> =
            LazyLock::new(|| builds::sources(&PROJECT).unwrap());
        let catalogue = in_folder(&[("it.toml", bytes)], |folder| Catalogue::load(folder, "."));
        catalogue.is_ok_and(|it| Weave::new(&SOURCES, it.mutants.values()).invalid.is_empty())
    }),
    ("clocks", |bytes| {
        let samples = in_folder(&[("it", bytes)], |folder| clock_file::read(&folder.join("it")));
        samples
            .map(|all| Clocks::of(all.iter(), &[Window(0.0, 1e10)]).generating.to_string())
            .is_ok()
    }),
    ("window", |bytes| clock_file::window(&String::from_utf8_lossy(bytes)).is_ok()),
    ("trace", |bytes| {
        let (kernels, calls) =
            bytes.split_at(bytes.iter().position(|byte| *byte == 0).unwrap_or(0));
        let files = [
            ("1_kernel_trace.csv", kernels),
            ("1_hip_api_trace.csv", calls.get(1..).unwrap_or_default()),
        ];
        in_folder(&files, Trace::read).is_ok_and(|trace| {
            trace.analyse(None).attribution.is_ok()
                & trace.analyse(Some(&(10..=40))).attribution.is_ok()
        })
    }),
    ("pin", |bytes| {
        let path = PROJECT.root.join("oracles/pins/qwen3-micro.short/pin.json");
        let mut manifest: serde_json::Value = files::read_json(&path).unwrap();
        manifest["outputs"] = Digest::of(bytes).to_string().into();
        let manifest = manifest.to_string();
        let pin = in_folder(
            &[("pin.json", manifest.as_bytes()), ("outputs.safetensors", bytes)],
            Pin::load,
        );
        pin.is_ok_and(|pin| pin.is_some_and(|pin| pin.calibrate().is_ok()))
    }),
    ("visible-devices", |bytes| {
        let list = String::from_utf8_lossy(bytes).into();
        visible::narrow(vec!["GPU-a1", "GPU-b2", "GPU-b3"], Some(list), |id| id).len() == 3
    }),
    ("kfd-properties", |bytes| {
        let node = |name| format!("sys/class/kfd/kfd/topology/nodes/1/{name}");
        let files = [
            (&*node("properties"), bytes),
            (&node("gpu_id"), b"7"),
            ("dev/dri/renderD128", b""),
            ("dev/kfd", b""),
        ];
        in_folder(&files, |root| amdgpu::find(root, 0, |_| None).is_ok())
    }),
    ("process-status", |bytes| process::parse_status(1, bytes).is_some()),
    ("locks", |bytes| lease::locker(&String::from_utf8_lossy(bytes), "00:05:77").is_some()),
    ("reply", |bytes| serde_json::from_slice::<Reply>(bytes).is_ok()),
    ("server-event", |bytes| {
        let Ok(event) = serde_json::from_slice(bytes) else { return false };
        [Profile::Proofmark, Profile::Sglang, Profile::LlamaCpp].map(|profile| {
            let mut reply = ServerReply::default();
            profile.read_event(&event, &mut reply);
            reply.ending(&[1]).is_ok()
        }) == [true; 3]
    }),
];

static PROJECT: LazyLock<Project> =
    LazyLock::new(|| Project::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap());

fn in_folder<T>(contents: &[(&str, &[u8])], read: impl FnOnce(&Path) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    contents
        .iter()
        .for_each(|(name, bytes)| files::write(&folder.path().join(name), bytes).unwrap());
    read(folder.path())
}
