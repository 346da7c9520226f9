//! `proofmark oracle`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use proofmark_oracles::{Calibration, Capture, Pin, Ratified, TextCapture};
use proofmark_protocol::Problem;

use super::output::Format;
use crate::evidence::Status;
use crate::plan::Plan;
use crate::project::Project;
use crate::spec;
use crate::system::progress::Heartbeat;
use crate::system::{files, terminal};

#[derive(clap::Args)]
pub struct Arguments {
    step: Step,
    spec: String,
    /// Only this oracle of the spec
    #[arg(long)]
    pin: Option<String>,
    /// For a capture: a Python with torch and transformers
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// For a capture: the torch device
    #[arg(long, default_value = "cpu")]
    torch_device: String,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Step {
    /// Run transformers, and write the pin
    Capture,
    /// Show the band that the pin gives, and how the oracle's own runs fare in it
    Calibrate,
    /// Write that band, if the held-out run passes it and the corrupted runs fail it
    Ratify,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let project = Project::find()?;
    let plan = spec::compile(&project, &project.find_spec(&arguments.spec)?, None)?;
    let mut calibrations = BTreeMap::new();
    let selected = |name: &&String| arguments.pin.as_ref().is_none_or(|only| only == *name);
    for (name, oracle) in plan.oracles.iter().filter(|(name, _)| selected(name)) {
        let folder = project.root.join(&oracle.pin);
        let capture_command = format!("proofmark oracle capture {} --pin {name}", plan.spec);
        let pin = match arguments.step {
            Step::Capture => capture(&project, &plan, name, arguments, capture_command)?,
            Step::Calibrate | Step::Ratify => Pin::load(&folder)?.ok_or_else(|| {
                Problem::absent(format!("`{name}` is not captured: run `{capture_command}`"))
            })?,
        };
        let calibration = pin.calibrate()?;
        if arguments.step == Step::Ratify && calibration.objections.is_empty() {
            files::write_json(&Ratified::path(&folder, &pin), &Ratified::new(&pin)?)?;
        }
        calibrations.insert(&oracle.pin, calibration);
    }
    let texts = Vec::from_iter(plan.text_oracles.keys().filter(selected));
    if arguments.step == Step::Capture {
        texts.iter().try_for_each(|name| capture_text(&project, &plan, name, arguments))?;
    }
    let is_empty = calibrations.is_empty() && texts.is_empty();
    ensure!(!is_empty, "the selection matches no oracle of {}", plan.spec);
    let sound = calibrations.values().all(|calibration| calibration.objections.is_empty());
    format.print(&calibrations, |all| {
        all.iter().for_each(|(pin, calibration)| print(pin, calibration));
        match (sound, arguments.step) {
            (false, _) => println!("Next: use a longer or more varied workload, and capture again"),
            _ if all.is_empty() => {
                println!("A text pin has no band. Next: commit it, once it is captured")
            }
            (true, Step::Ratify) => println!("Next: commit the pin and its band"),
            (true, _) => println!("Next: {} oracle ratify {}", project.command(), plan.spec),
        }
    })?;
    Ok(if sound { Status::Pass } else { Status::Fail })
}

fn capture(
    project: &Project,
    plan: &Plan,
    name: &String,
    arguments: &Arguments,
    command: String,
) -> Result<Pin> {
    let oracle = &plan.oracles[name];
    let mut checked = plan
        .trials
        .values()
        .filter(|trial| trial.load().is_some_and(|load| load.oracle.as_ref() == Some(name)));
    let fp8_cache =
        checked.any(|trial| trial.settings.get("kv-dtype").is_some_and(|it| it == "fp8"));
    let model = &plan.model;
    let workload = &plan.workloads[&oracle.workload];
    let folder = project.root.join(&model.source).to_string_lossy().into_owned();
    let capture = Capture {
        python: &arguments.python,
        device: &arguments.torch_device,
        model: if model.revision.is_some() { &model.source } else { &folder },
        revision: model.revision.as_deref(),
        model_files: &model.files,
        requests: &workload.requests,
        workload: &workload.digest,
        fp8_cache,
        command: format!("{command} --torch-device {}", arguments.torch_device),
    };
    let _heartbeat = Heartbeat::start(format!("capturing `{name}`"));
    capture.run(&project.root.join(&oracle.pin))
}

fn capture_text(project: &Project, plan: &Plan, name: &str, arguments: &Arguments) -> Result<()> {
    let oracle = &plan.text_oracles[name];
    let model = &plan.model;
    let workload = &plan.workloads[&oracle.workload];
    let folder = project.root.join(model.folder()).to_string_lossy().into_owned();
    let capture = TextCapture {
        python: &arguments.python,
        model: if model.revision.is_some() { &model.source } else { &folder },
        revision: model.revision.as_deref(),
        files: &oracle.files,
        requests: &workload.requests,
        chats: serde_json::json!(workload.chats),
        workload: &workload.digest,
        command: format!("proofmark oracle capture {} --pin {name}", plan.spec),
    };
    let _heartbeat = Heartbeat::start(format!("capturing `{name}`"));
    files::write_compact_json(&project.root.join(&oracle.pin), &capture.run()?)?;
    eprintln!("wrote {}", oracle.pin);
    Ok(())
}

fn print(pin: &str, calibration: &Calibration) {
    println!("{pin}: band {}", calibration.band);
    let rows = calibration.runs.iter().map(|(name, deviation)| {
        let place = if calibration.band.admits(deviation) { "inside" } else { "outside" };
        [name.to_string(), place.into(), deviation.to_string()]
    });
    terminal::print(["oracle run", "band", "nats from FP32"], rows);
    calibration.objections.iter().for_each(|objection| println!("  unsound: {objection}"));
}
