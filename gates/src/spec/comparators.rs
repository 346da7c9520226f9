//! Compiles the declarations of other engines, and how claims may use them.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use proofmark_protocol::hub::is_commit;

use super::{Compiler, source};
use crate::plan::{Adapter, Comparator, Corruption, Rule};
use crate::system::programs;

impl Compiler<'_> {
    pub(super) fn load_comparators(&mut self) -> Result<()> {
        for (name, declared) in &self.spec.comparators {
            let refuse = |what: &str, help| {
                let what = format!("the comparator `{}` {what}", name.get_ref());
                self.source.error(name.span(), &what, help)
            };
            let source::Comparator { adapter, revision, version, graphs, command, .. } = declared;
            let versioned = version.as_ref().is_some_and(|version| !version.trim().is_empty());
            if !revision.as_deref().map_or(versioned, is_commit) {
                let help = "give its 40-digit commit as `revision`, or its release as `version`";
                return Err(refuse("is unpinned", help));
            } else if !graphs {
                let help = "set `graphs = true`: a ratio over a slowed engine means nothing";
                return Err(refuse("runs eager", help));
            }
            let help = "set `adapter` to vllm, sglang, llama.cpp, pytorch, proofmark or protocol";
            let adapter = adapter.ok_or_else(|| refuse("has no adapter", help))?;
            let usual = match adapter {
                Adapter::Vllm => &["vllm", "serve"][..],
                Adapter::Sglang => &["python3", "-m", "sglang.launch_server"],
                Adapter::LlamaCpp => &["llama-server"],
                Adapter::Pytorch => &["python3"],
                Adapter::Proofmark => &[programs::ENGINE],
                Adapter::Protocol => &[],
            };
            let command = command.clone().unwrap_or(usual.iter().map(|&w| w.into()).collect());
            if command.is_empty() {
                return Err(refuse("has no program", "give it as `command`"));
            }
            let comparator = Comparator {
                adapter,
                revision: revision.clone(),
                version: version.clone(),
                command,
                environment: declared.environment.clone(),
                model: declared.model.as_ref().map(|model| self.pinned(model)).transpose()?,
            };
            self.comparators.insert(name.get_ref().clone(), comparator);
        }
        Ok(())
    }

    /// An exact check's first run is its oracle. If that is another engine's, the run is made twice.
    pub(super) fn repeat_oracle(
        &mut self,
        trials: &mut Vec<String>,
        span: Range<usize>,
    ) -> Result<()> {
        let engines = Vec::from_iter(trials.iter().map(|name| &self.trials[name].engine));
        if engines.iter().all(|engine| *engine == engines[0]) {
            return Ok(());
        }
        let what = "the project's own engine cannot be another engine's oracle";
        self.require(engines[0].is_some(), span, what, "list the other engine's run first")?;
        let repeat = format!("{} (repeated)", trials[0]);
        self.trials.insert(repeat.clone(), self.trials[&trials[0]].clone());
        trials.insert(1, repeat);
        Ok(())
    }

    /// Empty for a claim about the project's own engine, which needs mutants.
    pub(super) fn corruptions(
        &self,
        claim: &source::Claim,
        rule: Rule,
        trials: &[String],
    ) -> Result<Vec<Corruption>> {
        let (id, span) = (claim.id.get_ref(), claim.id.span());
        if trials.iter().any(|name| self.trials[name].engine.is_none()) {
            let what = format!("the claim `{id}` is about an engine whose source is here");
            let help = "name mutants in `kills`: corruptions are for other engines";
            return self.require(claim.corruptions.is_empty(), span, &what, help).map(|()| vec![]);
        }
        let mutants = claim.kills.len() + claim.crashes.len() + claim.hangs.len();
        let asserts = claim.corruptions.iter().any(|c| *c != Corruption::DroppedRequest);
        let what = format!("the claim `{id}` is about another engine, which no mutant can change");
        let help = "check it against an oracle, with `corruptions` such as \"swapped-token\"";
        self.require(mutants == 0 && asserts && rule != Rule::Expected, span, &what, help)?;
        Ok(claim.corruptions.clone())
    }
}

pub type Comparators = BTreeMap<String, Comparator>;
