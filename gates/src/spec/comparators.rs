//! Compiles the declarations of comparators, and how claims may use them.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use proofmark_protocol::hub::is_commit;

use super::{Compiler, Mutants, source};
use crate::plan::{Adapter, Comparator, Corruption, Rule, TrialId};
use crate::system::programs;

/// Returns the words that start such an engine, if it has usual ones.
fn usual_command(adapter: Adapter) -> Vec<String> {
    let words = match adapter {
        Adapter::Vllm => &["vllm", "serve"][..],
        Adapter::Sglang => &["python3", "-m", "sglang.launch_server"],
        Adapter::LlamaCpp => &["llama-server"],
        Adapter::Pytorch => &["python3"],
        Adapter::Proofmark => &[programs::ENGINE],
        Adapter::Openai | Adapter::Protocol => &[],
    };
    words.iter().map(|&word| word.into()).collect()
}

/// Returns what is wrong with a server's address, if anything is.
fn check_url(text: &str) -> Result<(), &'static str> {
    let url = url::Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.ok_or("give one such as http://127.0.0.1:8000/v1")?;
    match url.username().is_empty() && url.password().is_none() && url.query().is_none() {
        true => Ok(()),
        false => {
            Err("leave out any user or query, since a spec is public: a key comes from a variable")
        }
    }
}

/// Returns what is wrong with a declaration, and what to do about it.
fn objection(
    declared: &source::Comparator,
    adapter: Adapter,
) -> Option<(&'static str, &'static str)> {
    let source::Comparator { revision, version, graphs, command, url, .. } = declared;
    let has_pin = revision.is_some() || version.is_some();
    let versioned = version.as_ref().is_some_and(|version| !version.trim().is_empty());
    let is_openai = adapter == Adapter::Openai;
    let is_started =
        command.is_some() || !declared.environment.is_empty() || !declared.inputs.is_empty();
    let objections = [
        (is_openai && has_pin, "reports no version", "remove it: nothing could check it"),
        (
            (has_pin || adapter.reports_a_version() && url.is_none())
                && !revision.as_deref().map_or(versioned, is_commit),
            "is unpinned",
            "give its 40-digit commit as `revision`, or its release as `version`",
        ),
        (
            *graphs && (is_openai || url.is_some()),
            "does not show its graph mode",
            "remove `graphs`: nothing could check it",
        ),
        (
            url.is_some() && !adapter.is_for_a_server() && adapter != Adapter::Proofmark,
            "is no server",
            "give it a `command` in place of its `url`",
        ),
        (
            url.is_some() && is_started,
            "is running already",
            "remove its `command`, `environment` and `inputs`, or its `url`",
        ),
        (
            url.is_none() && declared.key_variable.is_some(),
            "is started by the verifier, and needs no key",
            "remove `key_variable`",
        ),
        (!is_openai && !declared.fields.is_empty(), "takes no `fields`", "they are for `openai`"),
    ];
    let bad_url = url.as_deref().and_then(|url| check_url(url).err());
    let found =
        objections.into_iter().find_map(|(holds, what, help)| holds.then_some((what, help)));
    bad_url.map(|help| ("has no usable `url`", help)).or(found)
}

impl Compiler<'_> {
    pub(super) fn load_comparators(&mut self) -> Result<()> {
        for (name, declared) in &self.spec.comparators {
            let refuse = |what: &str, help| {
                let what = format!("the comparator `{}` {what}", name.get_ref());
                self.source.error(name.span(), &what, help)
            };
            let help =
                "set `adapter` to vllm, sglang, llama.cpp, openai, pytorch, proofmark or protocol";
            let adapter = declared.adapter.ok_or_else(|| refuse("has no adapter", help))?;
            if let Some((what, help)) = objection(declared, adapter) {
                return Err(refuse(what, help));
            }
            let command = match &declared.url {
                Some(_) => Vec::new(),
                None => declared.command.clone().unwrap_or(usual_command(adapter)),
            };
            if command.is_empty() && declared.url.is_none() {
                return Err(refuse("has no program", "give it as `command`, or a server's `url`"));
            }
            let comparator = Comparator {
                adapter,
                revision: declared.revision.clone(),
                version: declared.version.clone(),
                command,
                environment: declared.environment.clone(),
                model: declared.model.as_ref().map(|model| self.pinned(model)).transpose()?,
                graphs: declared.graphs,
                url: declared.url.clone(),
                key_variable: declared.key_variable.clone(),
                fields: declared.fields.clone(),
                inputs: declared.inputs.clone(),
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
        self.require(
            mutants == 0 && can_fail || self.mutants == Mutants::Ignored,
            span,
            &what,
            help,
        )?;
        Ok(claim.corruptions.clone())
    }
}

pub type Comparators = BTreeMap<String, Comparator>;
