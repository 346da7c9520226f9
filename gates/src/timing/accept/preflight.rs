//! Everything that can be found lacking before an engine starts, so that one run lists it all.

use anyhow::Result;
use proofmark_protocol::Problem;

use crate::evidence::acceptance::Link;
use crate::evidence::{Evidence, Status};
use crate::hardware::Unit;
use crate::judge::rules;
use crate::judge::rules::{Finding, text_pin};
use crate::plan::{Acceptance, Model, Rule, Trial};
use crate::run::gather;
use crate::run::lab::Lab;
use crate::system::programs;

pub fn links(lab: &Lab, accept: &Acceptance, unit: Result<&Unit, &Problem>) -> Result<Vec<Link>> {
    let project = lab.project;
    let plan = &lab.plan;
    let mut links = vec![device(lab, accept, unit)];
    let converted = plan.comparators.values().filter_map(|other| other.model.as_ref());
    for model in [&plan.model].into_iter().chain(converted) {
        links.push(model_files(lab, model)?);
    }
    links.extend(oracles(lab));
    for (name, other) in &plan.comparators {
        let pins = other.revision.iter().chain(&other.version).map(String::as_str);
        let Some(program) = other.command.first() else { continue };
        let pin = Vec::from_iter(pins).join(", ");
        links.push(match programs::find(&project.root, program).is_some() {
            true if pin.is_empty() => Link::pass("comparator", format!("`{program}` is there")),
            false if pin.is_empty() => {
                Link::pending("comparator", &format!("there is no `{program}`: install {name}"))
            }
            true => {
                Link::pass("comparator", format!("`{program}` is there, and must report {pin}"))
            }
            false => Link::pending(
                "comparator",
                &match project.supplier(program) {
                    Some(command) => format!("there is no `{program}` at {pin}: run `{command}`"),
                    None => format!("there is no `{program}`: install {name} at {pin}"),
                },
            ),
        });
    }
    let before_trials: Evidence = gather::before_trials(lab)?;
    links.extend(
        before_trials
            .uncommitted
            .iter()
            .map(|why| Link::pending("commit", &format!("{why}: commit it"))),
    );
    if plan.review {
        let review = before_trials.review();
        links.push(match review.status {
            Status::Pass => Link::pass("review", review.detail),
            _ => Link::pending("review", &review.detail),
        });
    }
    Ok(links)
}

fn device(lab: &Lab, accept: &Acceptance, unit: Result<&Unit, &Problem>) -> Link {
    let wanted = lab.plan.architectures.join(" or ");
    let pending = |why: &str| Link::pending("device", why);
    let unit = match unit {
        _ if lab.plan.runtime.is_some() => {
            return pending("a simulated device unlocks no speed figure: run on a physical one");
        }
        Err(problem) if wanted.is_empty() => return pending(&problem.message),
        Err(problem) => return pending(&format!("the spec needs {wanted}, and {problem}")),
        Ok(unit) => unit,
    };
    let hardware = &unit.hardware;
    let free = unit.read().free_bytes;
    let is_overridden = hardware.architecture_override.is_some();
    if let Some(why) =
        rules::out_of_scope(&lab.plan, &hardware.presented_architecture(), is_overridden)
    {
        return pending(&why);
    }
    match accept.needs_device_bytes.filter(|needed| unit.is_gpu() && free < Some(*needed)) {
        Some(needed) => {
            let pool = unit.pool();
            pending(&format!(
                "{} bytes of {pool} are free: make room for {needed}",
                free.unwrap_or(0)
            ))
        }
        None => Link::pass("device", format!("{hardware}, under an exclusive lease")),
    }
}

fn model_files(lab: &Lab, model: &Model) -> Result<Link> {
    let found = match lab.project.model_folder(model) {
        Ok(folder) => lab.hash(&folder, model.files.keys())?,
        Err(problem) => return Ok(Link::pending("model", &problem.message)),
    };
    Ok(match found.iter().find(|(name, digest)| model.files[*name] != **digest) {
        Some((name, digest)) => Link::fail(
            "model",
            format!("{name} has SHA-256 {digest}, which the spec does not pin"),
            "restore the pinned file",
        ),
        None => {
            Link::pass("model", format!("{} files of {} hash as pinned", found.len(), model.source))
        }
    })
}

pub fn oracles(lab: &Lab) -> Vec<Link> {
    let plan = &lab.plan;
    let judge = lab.judge();
    let banded = plan
        .claims
        .iter()
        .filter(|c| matches!(c.rule, Rule::Distributional | Rule::Prefix { .. } | Rule::Scored));
    let banded = banded.filter_map(|claim| plan.trials[&claim.trials[0]].load()?.oracle.as_ref());
    let mut links = Vec::new();
    for (name, oracle) in &plan.oracles {
        let pinned = rules::usable(&judge, name, &oracle.workload);
        let has_band = banded.clone().any(|n| n == name);
        let checked = pinned
            .clone()
            .and_then(|pinned| has_band.then(|| rules::band(&judge, pinned)).transpose());
        links.push(match checked {
            Ok(_) => {
                Link::pass("oracle", format!("the pin `{name}` is of this model and workload"))
            }
            Err(Finding::Pending(why)) => Link::pending("oracle", &why),
            Err(finding) => {
                Link::fail("oracle", finding.detail(), "capture and ratify the pin again")
            }
        });
        if has_band && pinned.is_err() {
            let remedy = format!(
                "then run `{} oracle ratify {}`",
                judge.command,
                crate::messages::quote(&plan.spec)
            );
            links.push(Link::pending(
                "oracle",
                &format!("the band of `{name}` is not ratified: {remedy}"),
            ));
        }
    }
    for cases in plan.trials.values().filter_map(Trial::cases) {
        let finding = match cases.rule {
            Rule::Softmax => None,
            Rule::Generation => text_pin::generations(&judge, cases).err(),
            _ => text_pin::texts(&judge, cases).err(),
        };
        if let Some(finding) = finding {
            let link = Link::pending("oracle", &finding.detail());
            links.extend((!links.contains(&link)).then_some(link));
        }
    }
    links
}
