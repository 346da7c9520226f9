//! `proofmark explain`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ArgGroup;
use proofmark_oracles::LayerOracle;

use super::output::Format;
use crate::evidence::Status;
use crate::explain::{self, Explanation, TapsFile};
use crate::judge::layers::Precision;
use crate::messages::suggest;
use crate::mutate::faults::{self, Origin};
use crate::project::Project;
use crate::project::builds::{MutantBuilds, build_edited};
use crate::project::python::OraclePython;
use crate::run::lab::{Lab, Subject};
use crate::run::placement::Placement;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("subject").required(true).args(["spec", "taps"])))]
pub struct Arguments {
    /// A spec file, or its name
    spec: Option<String>,
    /// Only this claim [default: those that fail, and then every run that an oracle checks]
    #[arg(long, value_name = "ID", conflicts_with = "taps")]
    claim: Option<String>,
    /// Explain this mutant of the catalogue, in place of the engine
    #[arg(long, value_name = "ID", conflicts_with = "taps")]
    mutant: Option<String>,
    /// Explain the engine with this unified diff applied
    #[arg(long, value_name = "FILE", conflicts_with_all = ["taps", "mutant"])]
    patch: Option<PathBuf>,
    #[command(flatten)]
    placement: Placement,
    /// A safetensors file with one sequence's residual stream, from any engine
    #[arg(long, value_name = "FILE", requires = "model")]
    #[arg(conflicts_with_all = ["backend", "device", "runtime"])]
    taps: Option<PathBuf>,
    /// For a taps file: the model's folder, GGUF file or hub id
    #[arg(long, conflicts_with = "spec")]
    model: Option<String>,
    /// For a taps file: the revision of a model on the hub
    #[arg(long, conflicts_with = "spec")]
    revision: Option<String>,
    /// For a taps file: what its engine computes in [default: f32 if any part is that exact]
    #[arg(long, value_parser = ["f32", "bf16"], conflicts_with = "spec")]
    precision: Option<String>,
    /// For a taps file: what its engine rounds keys and values to [default: its precision]
    #[arg(long, value_parser = ["f32", "bf16", "fp8"], conflicts_with = "spec")]
    kv_dtype: Option<String>,
    #[command(flatten)]
    python: OraclePython,
    /// The oracle's torch device
    #[arg(long, default_value = "cpu")]
    torch_device: String,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let mut oracle = LayerOracle::new(&arguments.python.path(), &arguments.torch_device);
    let explanation = match (&arguments.spec, &arguments.taps, &arguments.model) {
        (Some(spec), ..) => of_spec(spec, arguments, &mut oracle)?,
        (None, Some(path), Some(model)) => {
            let file = TapsFile {
                path,
                model,
                revision: arguments.revision.as_deref(),
                precision: arguments.precision.as_deref().and_then(Precision::named),
                kv_dtype: arguments.kv_dtype.as_deref(),
            };
            explain::explain_file(&file, &mut oracle)?
        }
        _ => unreachable!("the flags need a spec, or taps and a model"),
    };
    format.print(&explanation, explain::text::print)?;
    Ok(explanation.status)
}

fn of_spec(spec: &str, arguments: &Arguments, oracle: &mut LayerOracle) -> Result<Explanation> {
    let project = Project::find()?;
    let lab = Lab::open(&project, &project.find_spec(spec)?, &arguments.placement)?;
    let mutant = arguments.mutant.as_deref();
    let binary = if let Some(id) = mutant {
        let catalogue = &project.catalogue.mutants;
        let missing = || format!("there is no mutant `{id}`; {}", suggest(id, catalogue.keys()));
        let backends = &catalogue.get(id).with_context(missing)?.backends;
        ensure!(
            backends.contains(&lab.plan.backend),
            "the mutant `{id}` fires only on {}: choose one with --backend",
            backends.join(" and ")
        );
        let built = MutantBuilds::get(&project, |wanted| wanted == id)?.mutants.remove(id);
        let built = built.unwrap_or(Err("it was not built".into()));
        built.map_err(|why| anyhow!("cannot use the mutant `{id}`: {why}"))?
    } else if let Some(path) = &arguments.patch {
        let Origin::Patch(edits) = faults::patch_file(&project, path)?.origin else {
            unreachable!("a patch is not of the catalogue")
        };
        let unusable = |why| anyhow!("cannot use {}: {why}", path.display());
        build_edited(&project, &edits.map_err(unusable)?)?.map_err(unusable)?
    } else {
        lab.shipped()?
    };
    let subject = Subject { mutant, ..Subject::from(&binary) };
    explain::explain_spec(&lab, arguments.claim.as_deref(), subject, oracle)
}
