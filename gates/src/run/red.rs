//! Runs a claim's check on the commit before its fix.

use anyhow::{Context, Result};
use serde::Serialize;

use super::lab::Lab;
use super::placement::Placement;
use super::snapshot::Snapshot;
use crate::evidence::red::RedRecord;
use crate::evidence::{Observations, Status};
use crate::judge::red::{inputs, judge_red};
use crate::judge::rules::Finding;
use crate::messages::suggest;
use crate::plan::{Claim, Red};
use crate::project::{Project, builds};
use crate::spec::declares;
use crate::system::files;

#[derive(Serialize)]
pub struct Replay {
    pub spec: String,
    pub claim: String,
    pub before: String,
    pub status: Status,
    pub detail: String,
}

fn find<'l>(lab: &'l Lab, id: &str) -> Result<(&'l Claim, &'l Red)> {
    let mut claims = lab.plan.claims.iter().filter_map(|claim| Some((claim, claim.red.as_ref()?)));
    let ids: Vec<&String> = claims.clone().map(|(claim, _)| &claim.id).collect();
    (claims.find(|(claim, _)| claim.id == id)).with_context(|| {
        format!("{} has no `red` claim `{id}`; {}", lab.plan.spec, suggest(id, ids))
    })
}

/// Writes the record of one claim, or of every claim that has a `red` key.
pub fn record(lab: &Lab, only: Option<&String>) -> Result<Vec<Replay>> {
    let all = lab.plan.claims.iter().filter(|claim| claim.red.is_some()).map(|claim| &claim.id);
    let ids: Vec<&String> = only.map_or_else(|| all.collect(), |id| vec![id]);
    let mut replays = Vec::new();
    for id in ids {
        let (claim, red) = find(lab, id)?;
        let (replay, observations) = attempt(lab, claim, red)?;
        if let Some(observations) = observations {
            let record = RedRecord {
                format: files::FORMAT,
                spec: lab.plan.spec.clone(),
                claim: id.clone(),
                before: red.before().into(),
                runtime: lab.plan.runtime.clone(),
                inputs: inputs(&lab.judge(), claim),
                observations,
            };
            let path = lab.project.red_record_path(&lab.plan, claim);
            files::write_compact_json(&path, &record)?;
            eprintln!("wrote {}: commit it", lab.project.relative(&path));
        }
        replays.push(replay);
    }
    Ok(replays)
}

/// Runs the claims behind these record files again.
pub fn replay(project: &Project, paths: &[String]) -> Result<Vec<Replay>> {
    let mut replays = Vec::new();
    for path in paths {
        let record: RedRecord = files::read_json(&project.root.join(path))?;
        let placement = Placement {
            backend: Some(record.observations.backend),
            device: None,
            runtime: record.runtime,
        };
        let lab = Lab::open(project, &project.listed_spec(&record.spec)?, &placement)?;
        let (claim, red) = find(&lab, &record.claim).with_context(|| path.clone())?;
        replays.push(attempt(&lab, claim, red)?.0);
    }
    Ok(replays)
}

fn attempt(lab: &Lab, claim: &Claim, red: &Red) -> Result<(Replay, Option<Observations>)> {
    lab.project.git().commit(red.before())?;
    let snapshot = Snapshot::take(std::slice::from_ref(lab))?;
    let outcome = before_and_after(lab, claim, red)?;
    snapshot.require_unchanged().map(|()| outcome)
}

/// With the old engine's trials, if the check is red there and green here.
fn before_and_after(lab: &Lab, claim: &Claim, red: &Red) -> Result<(Replay, Option<Observations>)> {
    let project = lab.project;
    let before = red.before();
    let replay = |status, detail| {
        let spec = lab.plan.spec.clone();
        let claim = claim.id.clone();
        Replay { spec, claim, before: before.into(), status, detail }
    };
    if !project.git().is_ancestor(before, "HEAD") {
        return Ok((replay(Status::Fail, "that commit is not an ancestor of HEAD".into()), None));
    }
    let names = project.git().names(&lab.plan.spec)?;
    if !names
        .iter()
        .filter_map(|name| project.git().show(before, name))
        .any(|spec| declares(&spec, &claim.id))
    {
        return Ok((
            replay(Status::Fail, "the claim was not committed before its fix".into()),
            None,
        ));
    }
    eprintln!("{}: building {before} for {}", lab.plan.spec, claim.id);
    let old = match builds::build_commit(project, before)? {
        Ok(binary) => binary,
        Err(why) => return Ok((replay(Status::Fail, format!("not red, since {why}")), None)),
    };
    let mut observations = lab.observations(&old);
    lab.decide(claim, (&old).into(), &mut observations)?;
    let detail = match judge_red(&lab.judge(), claim, red, &observations) {
        Ok(detail) => detail,
        Err((status, why)) => return Ok((replay(status, why), None)),
    };
    let engine = lab.shipped()?;
    Ok(match lab.decide_shipped(claim, &engine, &mut lab.observations(&engine))? {
        Finding::Holds(_) => (replay(Status::Pass, detail), Some(observations)),
        today => {
            (replay(Status::of(&today), format!("it is not green today: {}", today.detail())), None)
        }
    })
}
