//! Compiles text oracles, and the checks whose rules make their own cases.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use proofmark_protocol::Digest;

use super::{Compiler, source};
use crate::plan::{CasePlan, Role, Rule, TextOracle, Trial, TrialId, Work};
use crate::system::files;

const TOKENIZER: &str = "tokenizer.json";
/// A spec pins those of these that its engines read.
const PINNED_FILES: [&str; 3] = ["config.json", "generation_config.json", TOKENIZER];
const CHAT_FILES: [&str; 4] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
];

/// Returns the digests of a folder's files that bear on text.
pub fn text_files(folder: &Path) -> Result<BTreeMap<String, Digest>> {
    let names = PINNED_FILES.into_iter().chain(CHAT_FILES).filter(|it| folder.join(it).exists());
    names.map(|name| Ok((name.into(), Digest::of_file(&folder.join(name))?))).collect()
}

impl Compiler<'_> {
    pub(super) fn text_oracles(&self) -> Result<BTreeMap<String, TextOracle>> {
        let mut oracles = BTreeMap::new();
        for (name, source::Oracle { pin, workload }) in &self.spec.text_oracles {
            let span = workload.span();
            let loaded =
                self.declared("workload", workload.get_ref(), span.clone(), &self.workloads)?;
            let is_generated = !loaded.fields.is_empty();
            let mut text_files = self.text_files()?;
            if is_generated {
                text_files.extend(self.model.files.clone());
            }
            self.require(
                text_files.contains_key(TOKENIZER),
                span.clone(),
                &format!("the text oracle `{name}` needs a model with a {TOKENIZER}"),
                "list a hub model's in `sha256`, or put a GGUF file beside the files that it was converted from",
            )?;
            self.require(
                !is_generated || self.model.folder() == self.model.source,
                span.clone(),
                "the oracle reads no generation config from a GGUF file",
                "give `fields` to a model in safetensors",
            )?;
            let path = self.root.join(pin);
            let mut oracle = TextOracle {
                pin: pin.clone(),
                workload: workload.get_ref().clone(),
                files: text_files,
                captured: None,
                generated: None,
            };
            let read = match (path.exists(), is_generated) {
                (false, _) => Ok(()),
                (true, false) => files::read_json(&path).map(|pin| oracle.captured = Some(pin)),
                (true, true) => files::read_json(&path).map(|pin| oracle.generated = Some(pin)),
            };
            read.map_err(|why| {
                let help = "remove that pin, and capture it again";
                self.source.error(span, &format!("{why:#}"), help)
            })?;
            oracles.insert(name.clone(), oracle);
        }
        Ok(oracles)
    }

    /// The oracle reads each of these that the model's folder has, whether or not an engine does and
    /// the spec pins it. A revision of the hub fixes them all.
    fn text_files(&self) -> Result<BTreeMap<String, Digest>> {
        let mut found = self.model.files.clone();
        found.retain(|name, _| PINNED_FILES.contains(&name.as_str()));
        if self.model.revision.is_none() {
            found.extend(text_files(&self.root.join(self.model.folder()))?);
        }
        Ok(found)
    }

    pub(super) fn refuse_chats(&self, workload: &source::Name) -> Result<()> {
        self.require(
            self.workloads[workload.get_ref()].chats.is_empty(),
            workload.span(),
            &format!("the workload `{}` has chats", workload.get_ref()),
            "only a text oracle, and the text, end-tokens and stop-strings rules, take `messages`",
        )
    }

    pub(super) fn match_fields(&self, workload: &source::Name, are_wanted: bool) -> Result<()> {
        let name = workload.get_ref();
        self.require(
            self.workloads[name].fields.is_empty() != are_wanted,
            workload.span(),
            &format!("the workload `{name}` has {}`fields`", if are_wanted { "no " } else { "" }),
            "the generation rule needs a request with `fields`, and no other rule takes one",
        )
    }

    pub(super) fn case_check(
        &mut self,
        id: &str,
        rule: Rule,
        source::CaseCheck { oracle, runs }: &source::CaseCheck,
        span: Range<usize>,
    ) -> Result<(Rule, Vec<TrialId>)> {
        let (kind, oracles) = match rule {
            Rule::Softmax => ("oracle", &self.spec.oracles),
            _ => ("text oracle", &self.spec.text_oracles),
        };
        let workload = self.declared(kind, oracle, span.clone(), oracles)?.workload.get_ref();
        let require = |holds, what: String, help| self.require(holds, span.clone(), &what, help);
        require(
            !runs.is_empty() && BTreeSet::from_iter(runs).len() == runs.len(),
            "this check selects too few runs: it needs 1 or more, all different".into(),
            "list each run once",
        )?;
        require(
            self.workloads[workload].events.is_empty(),
            format!("the workload `{workload}` has events, which this rule does not stage"),
            "give it a workload without them",
        )?;
        let mut trials = Vec::new();
        for name in runs {
            let run = self.declared("run", name, span.clone(), &self.spec.runs)?;
            require(
                run.workload.get_ref() == workload,
                format!("the run `{name}` does not use the workload `{workload}`"),
                "a check has one workload",
            )?;
            require(
                run.served || !matches!(rule, Rule::StopStrings | Rule::Generation),
                format!(
                    "only a server takes stop strings or fields, and the run `{name}` is not served"
                ),
                "set `served = true`",
            )?;
            require(
                run.expect.is_empty() && !run.tapped && run.warm_ups.is_none(),
                format!(
                    "this rule cannot check the `expect`, `tapped` or `warm_ups` of the run `{name}`"
                ),
                "declare the run again without it",
            )?;
            let work = Work::Cases(CasePlan {
                rule,
                workload: workload.clone(),
                concurrency: *run.concurrency.get_ref(),
                oracle: oracle.clone(),
            });
            let trial = Trial { work, ..self.trial(run, None, rule)? };
            if rule == Rule::Generation {
                self.require_f32(rule, name, &trial, span.clone())?;
            }
            trials.push((TrialId::new(name, Role::CasesOf(id.into())), trial));
        }
        for (id, trial) in &trials {
            self.add_trial(id, trial.clone(), span.clone())?;
        }
        Ok((rule, trials.into_iter().map(|(id, _)| id).collect()))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::evidence::Observations;
    use crate::judge::fixtures::Wanted;
    use crate::judge::rules::Judge;
    use crate::plan::Plan;
    use crate::project::Project;
    use crate::spec::compile_text;
    use crate::system::files;

    fn compile_edited(from: &str, to: &str) -> anyhow::Result<Plan> {
        let project = Project::open(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap())?;
        let text = files::read_text(&project.root.join("specs/interface/text-bytes.md"))?;
        assert!(text.contains(from), "{from}");
        let edited = text.replacen(from, to, 1);
        compile_text(&project.root, &project.catalogue, "spec.md", &edited, None)
    }

    #[test]
    fn a_check_that_its_runs_cannot_answer_is_refused() {
        for (from, to, why) in [
            ("runs = [\"served\"]", "runs = [\"direct\"]", "only a server takes stop strings"),
            ("runs = [\"served\"]", "runs = []", "too few runs"),
            ("served = true", "served = true, expect = { slots = 1 }", "cannot check the `expect`"),
            ("\"text\", oracle = \"transformers\"", "\"exact\", compare = \"tokens\"", "has chats"),
            ("[text_oracles]", "[oracles]", "has chats"),
            ("\"text\", oracle", "\"softmax\", oracle", "named but not declared"),
            ("\"stop-strings\", oracle", "\"generation\", oracle", "has chats"),
            ("served = true", "served = true, warm_ups = 1", "or `warm_ups`"),
        ] {
            let error = compile_edited(from, to).map(drop).expect_err(to).to_string();
            assert!(error.contains(why), "{error}");
        }
    }

    #[test]
    fn a_text_pin_binds_a_file_that_the_spec_does_not_pin() {
        let plan = compile_edited("sha256.\"generation_config.json\"", "# ").unwrap();
        assert!(plan.text_oracles["transformers"].files.contains_key("generation_config.json"));
    }

    #[test]
    fn a_text_pin_holds_only_for_its_own_workload_and_chat_template() {
        for (from, to, why) in [
            ("format", "format", "was not run"),
            (".text.json", ".gone.json", "is not captured"),
            ("workloads/text.toml", "workloads/mixed.toml", "is of another workload"),
            ("models/text-bytes", "models/text-spaces", "is of another model"),
        ] {
            let plan = compile_edited(from, to).unwrap();
            let judge = Judge { plan: &plan, oracles: &Default::default(), command: "proofmark" };
            let observations = Observations::new("cpu", &plan.digest);
            Wanted::Pending(why).assert(&judge.check(&plan.claims[0], &observations));
        }
    }
}
