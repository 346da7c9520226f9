//! A new spec and its workload, as far as they are known.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use proofmark_protocol::Hello;
use serde_json::{Map, Value, json};

use super::pin::Facts;
use super::{Options, claims};
use crate::evidence::Identity;
use crate::plan::{Adapter, Model};
use crate::project::{OWN_FOLDER, Project};
use crate::run::adapters::PORT;
use crate::spec::{BACKENDS, write};
use crate::system::files;

pub const ORACLE: &str = "transformers";
pub const RUN: &str = "usual";
pub const SWITCHED_RUN: &str = "switched";
/// The output lengths to try. A longer output sees more, and a shorter one shows a wrong position better.
const LENGTHS: [u32; 4] = [32, 16, 64, 8];
/// The variables in which a server's key is looked for, unless one is named.
const KEY_VARIABLES: [&str; 2] = ["PROOFMARK_API_KEY", "OPENAI_API_KEY"];

#[derive(clap::Args)]
#[command(next_help_heading = "The engine")]
pub struct EngineOptions {
    /// protocol, openai, vllm, sglang, llama.cpp, pytorch or proofmark [default: openai with --url
    /// or a command that has {port}, protocol with any other command, and otherwise proofmark]
    #[arg(long, value_parser = |name: &str| serde_json::from_value::<Adapter>(name.into()))]
    adapter: Option<Adapter>,
    /// Of a server that is running, such as http://127.0.0.1:8000/v1
    #[arg(long, conflicts_with = "command")]
    url: Option<String>,
    /// The variable with that server's key [default: PROOFMARK_API_KEY or OPENAI_API_KEY, if it is set]
    #[arg(long, value_name = "NAME", requires = "url")]
    key_variable: Option<String>,
    /// For `openai`: a field for each request, such as model=NAME or ignore_eos=true. May be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    field: Vec<String>,
    /// Gate the [engine] of proofmark.toml, whose claims need mutants
    #[arg(long, conflicts_with_all = ["adapter", "url", "command", "field"])]
    source: bool,
    /// With --source: a mutant that the claims must catch. May be repeated
    #[arg(long, value_name = "ID", requires = "source")]
    kills: Vec<String>,
    #[arg(long, default_value = "cpu", value_parser = BACKENDS)]
    backend: String,
    /// How many requests the engine must run at once. That needs as many prompts of unequal lengths
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub concurrency: usize,
    /// The program that starts the engine, and its own arguments. It runs in the project's root
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "An A/B run")]
#[group(skip)]
pub struct SwitchOptions {
    /// A variable or a flag of the engine, to bench with and without: NAME=VALUE, --flag=VALUE or --flag
    #[arg(long, allow_hyphen_values = true, requires = "witness", conflicts_with = "url")]
    switch: Option<String>,
    /// The engine's counter that is zero in just one arm
    #[arg(long, group = "witness", requires = "switch", value_name = "NAME")]
    counter: Option<String>,
    /// Or such a metric of a server
    #[arg(long, group = "witness", requires = "switch", value_name = "NAME")]
    metric: Option<String>,
    /// Or a text that the log of just one arm holds
    #[arg(long, group = "witness", requires = "switch", value_name = "TEXT")]
    log: Option<String>,
}

impl EngineOptions {
    pub fn lacks_mutants(&self) -> bool {
        self.source && self.kills.is_empty()
    }
}

impl SwitchOptions {
    /// Returns the switch's name, and the key and table by which a run sets it.
    fn parts(&self) -> Result<Option<(&str, &'static str, Value)>> {
        let Some(switch) = self.switch.as_deref() else { return Ok(None) };
        let (name, value) =
            switch.split_once('=').map_or((switch, json!(true)), |(a, b)| (a, json!(b)));
        let is_flag = name.starts_with('-');
        ensure!(is_flag || value.is_string(), "give the variable a value, as in --switch {name}=1");
        Ok(Some((name, if is_flag { "flags" } else { "environment" }, json!({ name: value }))))
    }
}

pub struct Draft<'o> {
    pub options: &'o Options,
    pub adapter: Adapter,
    pub model: Model,
    pub prompts: Vec<String>,
    pub max_tokens: u32,
    /// Until the engine has started, there is none.
    pub hello: Option<Hello>,
    pub facts: Facts,
}

impl<'o> Draft<'o> {
    pub fn new(project: &Project, options: &'o Options, prompts: Vec<String>) -> Result<Self> {
        let EngineOptions { adapter, url, command, source, .. } = &options.engine;
        let adapter = match adapter {
            _ if *source => project.engine_config()?.source_engine().adapter,
            Some(adapter) => *adapter,
            None if url.is_some() || command.iter().any(|it| it.contains(PORT)) => Adapter::Openai,
            None if command.is_empty() => Adapter::Proofmark,
            None => Adapter::Protocol,
        };
        options.switch.parts()?;
        let max_tokens = options.max_tokens.unwrap_or(LENGTHS[0]);
        let (model, hello, facts) = Default::default();
        Ok(Self { options, adapter, model, prompts, max_tokens, hello, facts })
    }

    pub fn spec(&self) -> String {
        self.folder() + ".md"
    }

    pub fn folder(&self) -> String {
        format!("{OWN_FOLDER}/{}", self.options.name)
    }

    /// Returns the output lengths to try, in order.
    pub fn lengths(&self) -> Vec<u32> {
        self.options.max_tokens.map_or(LENGTHS.into(), |length| vec![length])
    }

    /// Also pins the files that the engine reads and the oracle does not.
    pub fn adapt_to(&mut self, identity: &Identity) {
        for (name, digest) in identity.model_files.iter().filter(|(it, _)| !Model::needs_file(it)) {
            self.model.files.entry(name.clone()).or_insert(digest.clone());
        }
        self.hello = Some(identity.hello.clone());
    }

    pub fn has_full_interface(&self) -> bool {
        self.adapter == Adapter::Proofmark && self.options.engine.url.is_none()
    }

    pub fn write(&self, root: &Path) -> Result<()> {
        let requests =
            Vec::from_iter(self.prompts.iter().map(|prompt| json!({ "prompt": prompt })));
        let workload =
            json!({ "format": files::FORMAT, "max_tokens": self.max_tokens, "requests": requests });
        let workload_path = self.folder() + "/prompts.toml";
        files::write(&root.join(&workload_path), write::lines(&workload)?.as_bytes())?;

        let Model { source, revision, files: hashes } = &self.model;
        let model = match revision {
            Some(revision) => json!({ "hub": source, "revision": revision }),
            None => json!({ "path": source }),
        };
        let oracle = json!({ "pin": self.folder() + "/pin", "workload": "prompts" });
        let comparator_header = format!("[comparators.{}]", self.comparator_name());
        let mut runs = self.runs()?;
        let claims = claims::strongest(self, &mut runs);
        let mut tables = vec![
            ("[scope]", json!({ "backends": [self.options.engine.backend] })),
            ("[model]", model),
            ("[model.sha256]", json!(hashes)),
            ("[settings]", self.settings()),
            ("[workloads]", json!({ "prompts": workload_path })),
            ("[oracles]", json!({ ORACLE: oracle })),
            (&comparator_header, self.comparator()?),
            ("[runs]", runs.into()),
        ];
        tables.extend(claims.into_iter().map(|claim| ("[[claim]]", self.with_faults(claim))));
        tables.push(("[[bench]]", self.bench()?));
        let mut toml = format!("format = {}\n", files::FORMAT);
        for (header, mut table) in tables {
            let fields = table.as_object_mut().context("a table is an object")?;
            fields.retain(|_, value| !value.is_null());
            if !fields.is_empty() {
                toml += &write::table(header, &table)?;
            }
        }
        let text = format!(
            "# {}\n\nThe engine must agree with Hugging Face transformers on these prompts, by the strongest rules that its\n\
             handshake allows. Longer prompts and a higher `concurrency` would check more of it.\n\n```toml\n{toml}```\n",
            self.options.name
        );
        files::write(&root.join(self.spec()), text.as_bytes())
    }

    fn comparator_name(&self) -> String {
        self.options.name.replace('.', "-")
    }

    /// A server that the adapter starts would otherwise take all the room that there is.
    fn settings(&self) -> Value {
        let slots = self.options.engine.concurrency;
        let is_sized = self.adapter.is_for_a_server() && self.adapter != Adapter::Openai;
        if !is_sized || self.options.engine.url.is_some() {
            return json!({});
        }
        // A text has at most a token for each byte, and a few around it.
        let longest = self.prompts.iter().map(String::len).max().unwrap_or(0) + 16;
        let context = longest + self.lengths().into_iter().max().unwrap_or(0) as usize;
        json!({ "slots": slots, "kv-tokens": slots * context.next_multiple_of(256) })
    }

    fn comparator(&self) -> Result<Value> {
        let EngineOptions { url, command, field, key_variable, source, .. } = &self.options.engine;
        if *source {
            return Ok(json!({}));
        }
        let mut fields = Map::new();
        for pair in field {
            let (name, value) =
                pair.split_once('=').with_context(|| format!("--field {pair} has no ="))?;
            let parsed = value.parse().ok().filter(|_| name != "model");
            fields.insert(name.into(), parsed.unwrap_or(json!(value)));
        }
        let version = match &self.hello {
            Some(hello) => hello.settings.get("version").map(String::as_str),
            None => Some("not asked yet").filter(|_| url.is_none()),
        };
        let is_set = |name: &&str| url.is_some() && std::env::var_os(name).is_some();
        Ok(json!({
            "adapter": self.adapter,
            // The user's own program is bound by its hash, and its version would only go out of date.
            "version": version.filter(|_| self.adapter.reports_a_version()),
            "url": url,
            "key_variable": key_variable.as_deref().or(KEY_VARIABLES.into_iter().find(is_set)),
            "command": (!command.is_empty()).then_some(command),
            "fields": (!fields.is_empty()).then_some(fields),
        }))
    }

    fn runs(&self) -> Result<Map<String, Value>> {
        let engine = &self.options.engine;
        let mut run = json!({ "workload": "prompts", "concurrency": engine.concurrency });
        if !engine.source {
            run["engine"] = self.comparator_name().into();
        }
        let mut runs = Map::from_iter([(RUN.into(), run.clone())]);
        if let Some((_, key, table)) = self.options.switch.parts()? {
            run[key] = table;
            runs.insert(SWITCHED_RUN.into(), run);
        }
        Ok(runs)
    }

    fn with_faults(&self, mut claim: Value) -> Value {
        match self.options.engine.source {
            true => claim["kills"] = json!(self.options.engine.kills),
            false if self.facts.can_swap => {
                claim["corruptions"] = json!(["swapped-token", "shifted-row", "dropped-request"])
            }
            false => claim["corruptions"] = json!(["shifted-row", "dropped-request"]),
        }
        claim
    }

    fn bench(&self) -> Result<Value> {
        let SwitchOptions { counter, metric, log, .. } = &self.options.switch;
        let Some((name, ..)) = self.options.switch.parts()? else { return Ok(json!({})) };
        Ok(json!({
            "id": name.trim_start_matches('-'), "baseline": RUN, "candidate": SWITCHED_RUN, "switches": [name],
            "counter": counter, "metric": metric, "log": log, "pairs": 6,
        }))
    }

    pub fn is_on_the_cpu(&self) -> bool {
        self.options.engine.backend == "cpu"
    }
}
