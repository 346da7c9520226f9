//! Compiles claims: where each applies, and the mutants that it must kill.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{BACKENDS, Compiler, Mutants, is_commit, source};
use crate::messages::list;
use crate::plan::{Claim, Kill, Rule, Symptom, Trial, Work};

impl<'a> Compiler<'a> {
    /// The claims of each back end in the scope.
    pub(super) fn claims(&mut self, scope: &[&'a str]) -> Result<BTreeMap<&'a str, Vec<Claim>>> {
        let mut by_backend: BTreeMap<&str, Vec<Claim>> = BTreeMap::new();
        let mut ids = BTreeSet::new();
        for claim in &self.spec.claim {
            let id = claim.id.get_ref();
            let span = claim.id.span();
            let plain = !id.is_empty() && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            let help = "give each claim its own id of letters, digits and dashes";
            self.require(
                plain && ids.insert(id),
                span.clone(),
                &format!("`{id}` cannot be this claim's id"),
                help,
            )?;
            let check = claim.check.as_ref().ok_or_else(|| {
                let help = r#"add one, such as `check = { rule = "ops" }`"#;
                self.source.error(span.clone(), &format!("the claim `{id}` has no check"), help)
            })?;
            let (rule, trials) = self.check(id, check.get_ref(), check.span())?;
            let has_model = rule == Rule::Command || self.spec.model.is_some();
            self.require(
                has_model,
                check.span(),
                "this check needs a model",
                "add a [model] table",
            )?;
            if let Some(red) = &claim.red {
                let help = "give the 40-digit hash of the commit before the fix";
                self.require(
                    is_commit(red.get_ref().before()),
                    red.span(),
                    "`before` is not a commit",
                    help,
                )?;
            }
            let backends = match &claim.backends {
                Some(names) => self.backends(names, scope)?,
                None => scope.to_vec(),
            };
            self.require(
                !backends.is_empty(),
                span,
                "the claim selects no back end",
                "remove `backends`",
            )?;
            let corruptions = self.corruptions(claim, rule, &trials)?;
            for backend in backends {
                let kills = corruptions.is_empty().then(|| self.kills(claim, backend));
                by_backend.entry(backend).or_default().push(Claim {
                    id: id.clone(),
                    says: claim.says.clone(),
                    rule,
                    trials: trials.clone(),
                    kills: kills.transpose()?.unwrap_or_default(),
                    corruptions: corruptions.clone(),
                    red: claim.red.as_ref().map(|red| red.get_ref().clone()),
                    must_not_crash: claim.must_not_crash,
                    added: false,
                });
            }
        }
        for backend in scope.iter().filter(|_| self.mutants != Mutants::Ignored) {
            let what = format!("the scope has {backend}, and no claim applies there");
            self.require(
                by_backend.contains_key(backend),
                self.spec.scope.span(),
                &what,
                "add a [[claim]]",
            )?;
            let mut trials = by_backend[backend].iter().flat_map(|claim| &claim.trials);
            let tells = |it: &Trial| !matches!(it.work, Work::Command(_));
            self.require(
                self.spec.scope.get_ref().architectures.is_empty()
                    || trials.any(|name| tells(&self.trials[name])),
                self.spec.scope.span(),
                "no check here can tell which architecture it ran on",
                "remove `architectures`, or check a run of an engine",
            )?;
        }
        Ok(by_backend)
    }

    fn kills(&self, claim: &source::Claim, backend: &str) -> Result<Vec<Kill>> {
        let named = (claim.kills.iter().map(|name| (name, Symptom::Assertion)))
            .chain(claim.crashes.iter().map(|(name, words)| (name, Symptom::Crash(words.clone()))))
            .chain(claim.hangs.iter().map(|name| (name, Symptom::Hang)));
        let mut kills = Vec::new();
        for (name, symptom) in named.filter(|_| self.mutants != Mutants::Ignored) {
            let mutant =
                self.declared("mutant", name.get_ref(), name.span(), &self.catalogue.mutants)?;
            let unknown = |known: &String| !BACKENDS.contains(&known.as_str());
            self.require(
                !mutant.backends.is_empty() && !mutant.backends.iter().any(unknown),
                name.span(),
                &format!(
                    "this mutant would never run: its back ends are {}",
                    list(&mutant.backends)
                ),
                &format!("in {}, list some of {}", mutant.defined_in, BACKENDS.join(", ")),
            )?;
            let runnable = mutant.backends.iter().any(|name| name == backend);
            let vague = symptom == Symptom::Crash(String::new());
            let help = "quote a few words of the error";
            self.require(!vague, name.span(), "any crash at all would count as this kill", help)?;
            kills.push(Kill { mutant: mutant.id.clone(), symptom, runnable });
        }
        let what = format!("the claim `{}` has no mutant on {backend}", claim.id.get_ref());
        let help = "list in `kills` a fault of the catalogue that its check must catch there";
        let is_enough = self.mutants != Mutants::Required || kills.iter().any(|kill| kill.runnable);
        self.require(is_enough, claim.id.span(), &what, help)?;
        Ok(kills)
    }
}
