//! Compiles the declarations of comparators, and how claims may use them.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use proofmark_protocol::hub::is_commit;

use super::{Compiler, source};
use crate::plan::{Adapter, Comparator, Corruption, Rule, TrialId};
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
        trials: &mut Vec<TrialId>,
        span: Range<usize>,
    ) -> Result<()> {
        let engines = Vec::from_iter(trials.iter().map(|name| &self.trials[name].engine));
        if engines.iter().all(|engine| *engine == engines[0]) {
            return Ok(());
        }
        let what = "an engine that mutants change cannot be another engine's oracle";
        let is_fixed = !self.engine(&self.trials[&trials[0]]).has_source();
        self.require(is_fixed, span, what, "list the comparator's run first")?;
        let repeat = TrialId { repeated: true, ..trials[0].clone() };
        self.trials.insert(repeat.clone(), self.trials[&trials[0]].clone());
        trials.insert(1, repeat);
        Ok(())
    }

    /// Returns none for a claim about an engine whose source is here, since that needs mutants.
    pub(super) fn corruptions(
        &self,
        claim: &source::Claim,
        rule: Rule,
        trials: &[TrialId],
    ) -> Result<Vec<Corruption>> {
        let id = claim.id.get_ref();
        let span = claim.id.span();
        if trials.iter().any(|name| self.engine(&self.trials[name]).has_source()) {
            let what = format!("the claim `{id}` is about an engine whose source is here");
            let help = "name mutants in `kills`: corruptions are for comparators";
            return self.require(claim.corruptions.is_empty(), span, &what, help).map(|()| vec![]);
        }
        let mutants = claim.kills.len() + claim.crashes.len() + claim.hangs.len();
        let asserts = claim.corruptions.iter().any(|c| *c != Corruption::DroppedRequest);
        let what = format!("the claim `{id}` is about a comparator, which no mutant can change");
        let help = "check it against an oracle, with `corruptions` such as \"swapped-token\"";
        // No corruption can make the assertion of these rules fail.
        let can_fail = asserts && !matches!(rule, Rule::Expected | Rule::Layers);
        self.require(mutants == 0 && can_fail, span, &what, help)?;
        Ok(claim.corruptions.clone())
    }
}

pub type Comparators = BTreeMap<String, Comparator>;
