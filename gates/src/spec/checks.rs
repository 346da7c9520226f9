//! Compiles a claim's check into the trials that it needs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;
use proofmark_protocol::{Digest, list_files};

use super::source::Check;
use super::{Compiler, source, spanned, spelt};
use crate::plan::{
    Compare, Flags, JobPlan, Python, Role, Rule, Script, Taps, Trial, TrialId, Work,
};

impl Compiler<'_> {
    pub(super) fn check(
        &mut self,
        id: &str,
        check: &Check,
        span: Range<usize>,
    ) -> Result<(Rule, Vec<TrialId>)> {
        let (rule, oracle, runs) = match check {
            Check::Exact { compare, runs } => (Rule::Exact(*compare), None, runs),
            Check::Precise { oracle, runs } => (Rule::Precise, Some(oracle), runs),
            Check::Distributional { oracle, runs } => (Rule::Distributional, Some(oracle), runs),
            Check::Prefix { oracle, runs, least_positions } => {
                (Rule::Prefix { least_positions: least_positions.get() }, Some(oracle), runs)
            }
            Check::Scored { oracle, runs } => (Rule::Scored, Some(oracle), runs),
            Check::Layers { runs, .. } => (Rule::Layers, None, runs),
            Check::Expected { runs } => (Rule::Expected, None, runs),
            Check::FreeRunning { runs } => (Rule::FreeRunning, None, runs),
            Check::Text(check) => return self.case_check(id, Rule::Text, check, span),
            Check::EndTokens(check) => return self.case_check(id, Rule::EndTokens, check, span),
            Check::StopStrings(check) => {
                return self.case_check(id, Rule::StopStrings, check, span);
            }
            Check::Softmax(check) => return self.case_check(id, Rule::Softmax, check, span),
            Check::Generation(check) => return self.case_check(id, Rule::Generation, check, span),
            Check::Command { run, passes, fails, files } => {
                return self.script(id, run.clone(), [passes, fails], files, span);
            }
            Check::Test { package, target, name, fails, files } => {
                let target = target.iter().flat_map(|target| ["--test", target]);
                let run =
                    ["cargo", "test", "--locked", "--package", package].into_iter().chain(target);
                let run = run.chain(["--", "--exact", name]).map(Into::into).collect();
                let passes = format!("test {name} ... ok");
                return self.script(id, run, [&passes, fails], files, span);
            }
            Check::Ops { settings, environment } => {
                let own = settings.iter().map(|(name, value)| (name, span.clone(), value));
                let name = TrialId::new(id, Role::Ops);
                let mut trial = Trial::new(BTreeMap::new(), Work::Ops);
                trial.settings = self.settings(own, &self.engine(&trial))?;
                trial.environment = environment.clone();
                self.add_trial(&name, trial, span)?;
                return Ok((Rule::Ops, vec![name]));
            }
        };
        let least = if matches!(rule, Rule::Exact(_)) { 2 } else { 1 };
        let help = "to compare a run with its repeat, declare it again under another name";
        let what =
            format!("this check selects too few runs: it needs {least} or more, all different");
        self.require(
            runs.len() >= least && BTreeSet::from_iter(runs).len() == runs.len(),
            span.clone(),
            &what,
            help,
        )?;

        let workload = match oracle {
            Some(name) => {
                &self.declared("oracle", name, span.clone(), &self.spec.oracles)?.workload
            }
            None => &self.declared("run", &runs[0], span.clone(), &self.spec.runs)?.workload,
        };
        let mut names = Vec::new();
        for name in runs {
            let run = self.declared("run", name, span.clone(), &self.spec.runs)?;
            let what =
                format!("the run `{name}` does not use the workload `{}`", workload.get_ref());
            self.require(
                matches!(rule, Rule::FreeRunning | Rule::Layers) || run.workload == *workload,
                span.clone(),
                &what,
                "a check has one workload",
            )?;
            let state = rule == Rule::Exact(Compare::State);
            let trial = self.trial(run, oracle, rule)?;
            if rule == Rule::Precise {
                self.require_f32(rule, name, &trial, span.clone())?;
            }
            let what = format!("the run `{name}` expects nothing");
            self.require(
                rule != Rule::Expected || !run.expect.is_empty(),
                span.clone(),
                &what,
                "give it `expect`",
            )?;
            let role = match oracle.cloned() {
                Some(oracle) if matches!(rule, Rule::Prefix { .. }) => Role::FreeBeside(oracle),
                Some(oracle) if rule == Rule::Scored => Role::Scoring(oracle),
                Some(oracle) => Role::ForcedBy(oracle),
                None if state => Role::WithState,
                None => Role::Free,
            };
            let id = TrialId::new(name, role);
            self.add_trial(&id, trial, span.clone())?;
            names.push(id);
            if let Check::Layers { python, torch_device, .. } = check {
                let python = Python {
                    program: python.as_deref().unwrap_or("python3").into(),
                    torch_device: torch_device.as_deref().unwrap_or("cpu").into(),
                };
                names.push(self.add_measured(name, python, span.clone())?);
            }
        }
        if let Rule::Exact(_) = rule {
            self.repeat_oracle(&mut names, span)?;
        }
        Ok((rule, names))
    }

    /// An engine without the full interface may work in F32 unasked, and fails the rule if it does not.
    pub(super) fn require_f32(
        &self,
        rule: Rule,
        run: &str,
        trial: &Trial,
        span: Range<usize>,
    ) -> Result<()> {
        let is_f32 = trial.settings.get("precision").is_some_and(|precision| precision == "f32");
        let what = format!("the {} rule needs F32, and the run `{run}` rounds", rule.name());
        let holds = is_f32 || !self.engine(trial).has_full_interface();
        self.require(holds, span, &what, r#"set `precision = "f32"`"#)
    }

    /// Adds the twin of a run's free trial whose taps the oracle measures.
    fn add_measured(&mut self, run: &str, python: Python, span: Range<usize>) -> Result<TrialId> {
        let mut trial = self.trials[&TrialId::new(run, Role::Free)].clone();
        let Work::Job(job) = &mut trial.work else { unreachable!("a run is a job") };
        let what = format!("the layers rule needs the run `{run}` without taps too");
        self.require(job.taps.is_none(), span.clone(), &what, "remove its `tapped`")?;
        job.taps = Some(Taps::Measured(python));
        let id = TrialId::new(run, Role::Tapped);
        self.add_trial(&id, trial, span).map(|()| id)
    }

    fn script(
        &mut self,
        id: &str,
        run: Vec<String>,
        [passes, fails]: [&String; 2],
        entries: &[String],
        span: Range<usize>,
    ) -> Result<(Rule, Vec<TrialId>)> {
        let empty =
            [run.is_empty(), entries.is_empty(), passes.trim().is_empty(), fails.trim().is_empty()];
        let help = "give the program, its files, and what it prints when its assertion holds and when it fails";
        self.require(!empty.contains(&true), span.clone(), "this check has an empty field", help)?;
        let digest =
            |name: String| Digest::of_file(&self.root.join(&name)).map(|digest| (name, digest));
        let files = (list_files(self.root, entries)
            .and_then(|names| names.into_iter().map(digest).collect()))
        .map_err(|why| {
            self.source.error(
                span.clone(),
                &why.to_string(),
                "`files` lists the check's own source",
            )
        })?;
        let script = Script { run, passes: passes.clone(), fails: fails.clone(), files };
        let name = TrialId::new(id, Role::Command);
        self.add_trial(&name, Trial::new(BTreeMap::new(), Work::Command(script)), span)?;
        Ok((Rule::Command, vec![name]))
    }

    pub(super) fn trial(
        &self,
        run: &source::Run,
        oracle: Option<&String>,
        rule: Rule,
    ) -> Result<Trial> {
        let workload = run.workload.get_ref().clone();
        let concurrency = *run.concurrency.get_ref();
        let count = self
            .declared("workload", &workload, run.workload.span(), &self.workloads)?
            .requests
            .len();
        let what = format!("{count} requests cannot run at concurrency {concurrency}");
        self.require(
            (1..=count).contains(&concurrency),
            run.concurrency.span(),
            &what,
            &format!("use 1 to {count}"),
        )?;
        if !rule.is_of_text() {
            self.refuse_chats(&run.workload)?;
        }
        self.match_fields(&run.workload, rule == Rule::Generation)?;
        if let Some(name) = &run.engine {
            self.declared("comparator", name.get_ref(), name.span(), &self.comparators)?;
        }
        let free = matches!(rule, Rule::Prefix { .. });
        let state = rule == Rule::Exact(Compare::State);
        let over_http = free
            || rule.is_of_text()
            || matches!(rule, Rule::Softmax | Rule::Generation)
            || matches!(rule, Rule::Exact(Compare::Tokens | Compare::Logprobs));
        self.require(
            over_http || !run.served,
            run.workload.span(),
            "a served run cannot be forced, and shows no logits or counters",
            "use the prefix rule, or compare `tokens` or `logprobs`",
        )?;
        self.require(
            !(run.served && run.tapped),
            run.workload.span(),
            "a served run cannot be tapped",
            "remove `served` or `tapped`",
        )?;
        let work = Work::Job(JobPlan {
            workload,
            concurrency,
            oracle: oracle.cloned(),
            free,
            state,
            retraces: None,
            taps: run.tapped.then_some(Taps::Counted),
            warm_ups: run.warm_ups,
        });
        let mut trial = Trial {
            engine: run.engine.as_ref().map(|name| name.get_ref().clone()),
            served: run.served,
            environment: run.environment.clone(),
            flags: self.flags(run)?,
            expect: run.expect.clone(),
            ..Trial::new(BTreeMap::new(), work)
        };
        let engine = self.engine(&trial);
        let span = run.engine.as_ref().map_or(run.workload.span(), |name| name.span());
        self.require(
            engine.has_full_interface() || !run.served,
            span.clone(),
            "`served` is for an engine that has both a protocol and a server of its own",
            "remove it: the adapter decides",
        )?;
        self.require(
            !engine.is_attached() || trial.flags.is_empty() && trial.environment.is_empty(),
            span,
            "a server that is running already can be given no flag or variable",
            "remove them, or give the comparator a `command` in place of its `url`",
        )?;
        trial.settings = self.settings(spanned(&run.settings), &engine)?;
        Ok(trial)
    }

    fn flags(&self, run: &source::Run) -> Result<Flags> {
        let mut flags = Flags::new();
        for (name, value) in &run.flags {
            let refuse = |help| {
                let what = format!("`{}` cannot be passed as a flag", name.get_ref());
                Err(self.source.error(name.span(), &what, help))
            };
            let value = match value {
                _ if !name.get_ref().starts_with('-') => return refuse("spell it with its dashes"),
                toml::Value::Boolean(false) => continue,
                toml::Value::Boolean(true) => None,
                toml::Value::Array(_) | toml::Value::Table(_) => {
                    return refuse("give it a text, a number, or `true` if it takes no value");
                }
                value => Some(spelt(value)),
            };
            flags.insert(name.get_ref().clone(), value);
        }
        Ok(flags)
    }
}
