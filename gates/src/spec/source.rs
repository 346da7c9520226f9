//! A spec as it is written: the `toml` blocks of a Markdown file.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use anyhow::{Error, Result, anyhow};
use proofmark_protocol::Digest;
use serde::Deserialize;
use serde_json::{Map, Value};
use toml::Spanned;

use super::fences::{self, Unclear};
use crate::messages::suggest;
use crate::plan::{Adapter, Compare, Corruption, Expect, Metric, Red};
use crate::system::terminal::plain;

pub type Name = Spanned<String>;
pub type Settings = BTreeMap<Name, toml::Value>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub format: Spanned<u32>,
    pub timeout_s: Option<u32>,
    #[serde(default)]
    pub review: bool,
    pub scope: Spanned<Scope>,
    pub model: Option<Spanned<Model>>,
    #[serde(default)]
    pub settings: Settings,
    #[serde(default)]
    pub workloads: BTreeMap<String, Name>,
    #[serde(default)]
    pub oracles: BTreeMap<String, Oracle>,
    #[serde(default)]
    pub text_oracles: BTreeMap<String, Oracle>,
    #[serde(default)]
    pub comparators: BTreeMap<Name, Comparator>,
    #[serde(default)]
    pub runs: BTreeMap<String, Run>,
    #[serde(default)]
    pub claim: Vec<Claim>,
    #[serde(default)]
    pub bench: Vec<Spanned<Bench>>,
    pub accept: Option<Spanned<Accept>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    pub backends: Vec<Name>,
    #[serde(default)]
    pub architectures: Vec<String>,
    pub runtime: Option<String>,
    #[serde(default)]
    pub needs: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    pub path: Option<String>,
    pub hub: Option<String>,
    pub revision: Option<String>,
    #[serde(default)]
    pub sha256: BTreeMap<String, Digest>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Oracle {
    pub pin: String,
    pub workload: Name,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Comparator {
    pub adapter: Option<Adapter>,
    pub revision: Option<String>,
    pub version: Option<String>,
    #[serde(default)]
    pub graphs: bool,
    pub command: Option<Vec<String>>,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
    pub model: Option<Spanned<Model>>,
    pub url: Option<String>,
    pub key_variable: Option<String>,
    #[serde(default)]
    pub fields: Map<String, Value>,
    #[serde(default)]
    pub inputs: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bench {
    pub id: String,
    pub baseline: String,
    pub candidate: String,
    pub switches: Vec<String>,
    pub counter: Option<String>,
    pub metric: Option<String>,
    pub log: Option<String>,
    pub pairs: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Accept {
    pub workload: Option<String>,
    pub concurrencies: Option<Vec<usize>>,
    pub levels: Option<Vec<TimedLevel>>,
    pub pairs: Option<usize>,
    pub candidate: String,
    #[serde(default)]
    pub against: Vec<Spanned<Against>>,
    pub needs_device_bytes: Option<u64>,
    pub most_device_bytes: Option<u64>,
    pub most_rss_bytes: Option<u64>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TimedLevel {
    pub workload: String,
    pub concurrency: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Against {
    pub run: String,
    pub at_least: Ratios,
    pub metrics: Option<Vec<Metric>>,
    #[serde(default)]
    pub switches: Vec<String>,
    pub counter: Option<String>,
    pub metric: Option<String>,
    pub log: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a ratio, or a list of them")]
pub enum Ratios {
    All(f64),
    Each(Vec<f64>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub engine: Option<Name>,
    #[serde(default)]
    pub served: bool,
    #[serde(default)]
    pub tapped: bool,
    pub warm_ups: Option<NonZeroUsize>,
    pub workload: Name,
    pub concurrency: Spanned<usize>,
    #[serde(default)]
    pub settings: Settings,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
    #[serde(default)]
    pub flags: BTreeMap<Name, toml::Value>,
    #[serde(default)]
    pub expect: BTreeMap<String, Expect>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    pub id: Name,
    pub says: String,
    pub backends: Option<Vec<Name>>,
    pub check: Option<Spanned<Check>>,
    #[serde(default)]
    pub kills: Vec<Name>,
    #[serde(default)]
    pub crashes: BTreeMap<Name, String>,
    #[serde(default)]
    pub hangs: Vec<Name>,
    #[serde(default)]
    pub corruptions: Vec<Corruption>,
    pub red: Option<Spanned<Red>>,
    #[serde(default)]
    pub must_not_crash: bool,
}

#[derive(Deserialize)]
#[serde(tag = "rule", rename_all = "snake_case", deny_unknown_fields)]
pub enum Check {
    Exact {
        compare: Compare,
        runs: Vec<String>,
    },
    Precise {
        oracle: String,
        runs: Vec<String>,
    },
    Distributional {
        oracle: String,
        runs: Vec<String>,
    },
    Prefix {
        oracle: String,
        runs: Vec<String>,
        least_positions: NonZeroUsize,
    },
    Scored {
        oracle: String,
        runs: Vec<String>,
    },
    Ops {
        #[serde(default)]
        settings: BTreeMap<String, toml::Value>,
        #[serde(default)]
        environment: BTreeMap<String, String>,
    },
    Layers {
        runs: Vec<String>,
        python: Option<String>,
        torch_device: Option<String>,
    },
    Expected {
        runs: Vec<String>,
    },
    #[serde(rename = "free-running")]
    FreeRunning {
        runs: Vec<String>,
    },
    Text(CaseCheck),
    #[serde(rename = "end-tokens")]
    EndTokens(CaseCheck),
    #[serde(rename = "stop-strings")]
    StopStrings(CaseCheck),
    Softmax(CaseCheck),
    Generation(CaseCheck),
    Command {
        run: Vec<String>,
        passes: String,
        fails: String,
        files: Vec<String>,
    },
    /// A cargo test, by its full name.
    Test {
        package: String,
        target: Option<String>,
        name: String,
        fails: String,
        files: Vec<String>,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CaseCheck {
    pub oracle: String,
    pub runs: Vec<String>,
}

/// Keys with which an author might try to set a bound.
const TOLERANCES: &[&str] =
    &["tol", "threshold", "band", "bound", "epsilon", "margin", "gap", "mean", "p99", "max", "nat"];

/// A spec's text with everything outside its `toml` blocks blanked, so that lines keep their numbers.
pub struct Source<'a> {
    path: &'a str,
    toml: String,
}

/// Whether a spec of any age has a claim with this id.
pub fn declares(markdown: &str, id: &str) -> bool {
    // An old commit cannot be mended, so it is read as the release of its day read it.
    let table = fences::read_plain(markdown).ok().and_then(|toml| toml.parse::<toml::Table>().ok());
    let claims = table.as_ref().and_then(|table| table.get("claim")?.as_array());
    claims
        .into_iter()
        .flatten()
        .any(|claim| claim.get("id").and_then(toml::Value::as_str) == Some(id))
}

impl<'a> Source<'a> {
    pub fn new(path: &'a str, markdown: &str) -> Result<Self> {
        match fences::toml_of(markdown) {
            Ok(toml) => Ok(Self { path, toml }),
            Err(Unclear { line, what, help }) => {
                let start = markdown.split_inclusive('\n').take(line).map(str::len).sum();
                Err(diagnostic(path, markdown, start..markdown.len(), what, help))
            }
        }
    }

    pub fn toml(&self) -> &str {
        &self.toml
    }

    pub fn parse(&self) -> Result<Spec> {
        toml::from_str(&self.toml).map_err(|error| {
            let mut span = error.span().unwrap_or(0..0);
            let message = error.message();
            let mut quoted = message.split('`').skip(1).step_by(2);
            let unknown = quoted.next().filter(|_| message.starts_with("unknown "));
            let Some(word) = unknown else {
                return self.error(
                    span,
                    message,
                    "docs/specs.md lists every key, in ```toml blocks",
                );
            };
            // For a key inside a check, the error spans the whole table.
            if let Some(at) = self.toml[span.start..].find(word) {
                span = span.start + at..span.start + at + word.len();
            }
            if word.split(['_', '-']).any(|part| TOLERANCES.iter().any(|key| part.contains(key))) {
                let help = "remove it: bands come from the oracle, and other bounds from the rule";
                return self.error(span, &format!("`{word}` is a hand-typed tolerance"), help);
            }
            let kind = if message.starts_with("unknown field") { "key" } else { "value" };
            self.error(span, &format!("unknown {kind} `{word}`"), &suggest(word, quoted))
        })
    }

    pub fn error(&self, span: Range<usize>, what: &str, help: &str) -> Error {
        diagnostic(self.path, &self.toml, span, what, help)
    }
}

/// Shows the line on which the span starts. All of the texts may hold a user's words.
fn diagnostic(path: &str, text: &str, span: Range<usize>, what: &str, help: &str) -> Error {
    let before = &text[..span.start];
    let number = before.matches('\n').count() + 1;
    let start = before.rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let [from, to] = [span.start, span.end.max(span.start)].map(|at| (at - start).min(line.len()));
    let mark = AnnotationKind::Primary.span(from..to);
    let report = (Level::ERROR.no_name())
        .primary_title(plain(&format!("{path}:{number}: {what}")))
        .element(Snippet::source(line).line_start(number).annotation(mark))
        .element(Level::HELP.message(plain(help)));
    anyhow!(Renderer::plain().render(&[report]))
}
