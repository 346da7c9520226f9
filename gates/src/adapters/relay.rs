//! `proofmark adapter`: the protocol on standard input and output, answered by a server.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use proofmark_protocol::{
    Completion, Device, Digest, FinishReason, Hello, Job, ModelInfo, Problem, ProblemKind, Reply,
    Request, Settings, Shape, Site, Summary, VERSION, capability,
};

use super::dialect::{self, Ask, Heard, Profile, Wanted};
use super::server::Server;
use crate::hardware::Unit;

type Result<T> = std::result::Result<T, Problem>;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long)]
    profile: Profile,
    /// One word of the server's command. Repeat it for each
    #[arg(long, required = true, allow_hyphen_values = true)]
    server: Vec<String>,
    #[arg(value_parser = ["protocol"])]
    verb: String,
    #[arg(long, default_value_t = 0)]
    device: u16,
    #[command(flatten)]
    wanted: Wanted,
}

fn emit(reply: &Reply) -> Result<()> {
    let line = serde_json::to_string(reply).expect("replies have string keys") + "\n";
    let mut out = std::io::stdout().lock();
    (out.write_all(line.as_bytes()).and_then(|()| out.flush()))
        .map_err(|why| Problem::failed(format!("cannot write to standard output: {why}")))
}

pub fn run(arguments: &Arguments) -> Result<()> {
    converse(arguments).inspect_err(|problem| {
        // A failure goes out as an exit, so that the verifier shows the server's last words too.
        if problem.kind != ProblemKind::Failed {
            let _ = emit(&Reply::Error(problem.clone()));
        }
    })
}

fn converse(arguments: &Arguments) -> Result<()> {
    let Arguments { profile, server: words, wanted, .. } = arguments;
    let unit = Unit::find(&wanted.backend, arguments.device)?;
    let mut model = wanted.model.clone();
    if *profile == Profile::LlamaCpp {
        model = only_gguf(&model)?;
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).args(profile.flags(&model.to_string_lossy(), wanted));
    let server = Server::start(command.envs(profile.environment()).envs(&unit.variables))?;
    let relay = Relay { profile: *profile, server };
    emit(&Reply::Hello(relay.hello(wanted, &unit)?))?;
    for line in std::io::stdin().lines().map_while(|line| line.ok()) {
        match serde_json::from_str(&line) {
            Ok(proofmark_protocol::Command::Run(job)) => relay.run(&job)?,
            _ => return Err(Problem::bad_input("this adapter answers only `run`")),
        }
    }
    relay.server.stop()
}

fn names(folder: &Path, wanted: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|n| wanted(n)).collect()
}

fn only_gguf(folder: &Path) -> Result<PathBuf> {
    match &Vec::from_iter(names(folder, |name| name.ends_with(".gguf")))[..] {
        [name] => Ok(folder.join(name)),
        found => Err(Problem::bad_input(format!(
            "llama.cpp needs one GGUF file, and {} has {}: give the comparator its own `model`",
            folder.display(),
            found.len()
        ))),
    }
}

/// The files that decide the results of the model at this path.
fn model_files(path: &Path) -> (PathBuf, BTreeSet<String>) {
    if let (true, Some(folder), Some(name)) = (path.is_file(), path.parent(), path.file_name()) {
        return (folder.into(), [name.to_string_lossy().into()].into());
    }
    let small = ["config.json", "generation_config.json", "tokenizer.json"];
    (path.into(), names(path, |name| small.contains(&name) || name.contains(".safetensors")))
}

struct Relay {
    profile: Profile,
    server: Server,
}

impl Relay {
    fn hello(&self, wanted: &Wanted, unit: &Unit) -> Result<Hello> {
        let answers = self.profile.fact_routes().iter().map(|route| self.server.json(route, None));
        let answers = answers.collect::<Result<Vec<_>>>()?;
        let facts = self.profile.facts(&answers, |name| std::env::var_os(name).is_some());
        let facts = facts.ok_or_else(|| {
            Problem::failed("the server does not give its version, model and graph mode")
        })?;
        let graph = if facts.graphs { "on" } else { "off" };
        let texts = [("backend", &*wanted.backend), ("graph", graph), ("version", &facts.version)];
        let mut settings = Settings::from(texts.map(|(name, text)| (name.into(), text.into())));
        // No server reports its threads, and only llama.cpp takes a number.
        let threads = wanted.threads.filter(|_| self.profile == Profile::LlamaCpp);
        for (name, size) in
            [("slots", facts.slots), ("kv-tokens", facts.kv_tokens), ("threads", threads)]
        {
            settings.extend(size.map(|size| (name.into(), size.to_string())));
        }
        let (engine, (folder, files)) =
            (format!("{} {}", self.profile.name(), facts.version), model_files(&facts.model));
        Ok(Hello {
            protocol: VERSION,
            build: Digest::of(&engine),
            engine,
            capabilities: BTreeSet::from_iter(
                self.profile.streams().then(|| capability::TOKEN_STREAM.into()),
            ),
            settings,
            device: Device {
                site: if unit.is_gpu() { Site::Physical } else { Site::Cpu },
                name: unit.hardware.name.clone(),
                architecture: unit.hardware.architecture.clone(),
            },
            model: ModelInfo { folder, files, revision: None, shape: Shape::default() },
        })
    }

    /// A closed loop: each lane takes the next request when its last one has ended.
    fn run(&self, job: &Job) -> Result<()> {
        let next = AtomicUsize::new(0);
        let drive = |lane| loop {
            let index = next.fetch_add(1, Ordering::SeqCst);
            let Some(request) = job.requests.get(index) else { return Ok(()) };
            let completion = self.complete(job, index, request, lane);
            completion
                .and_then(|completion| emit(&Reply::Completion(completion)))
                .inspect_err(|_| next.store(job.requests.len(), Ordering::SeqCst))?;
        };
        std::thread::scope(|scope| {
            let lanes = 0..job.concurrency.min(job.requests.len());
            let lanes = Vec::from_iter(lanes.map(|lane| scope.spawn(move || drive(lane))));
            lanes.into_iter().try_for_each(|lane| lane.join().expect("a lane does not panic"))
        })?;
        emit(&Reply::Done(Summary::default()))
    }

    fn prompt_ids(&self, request: &Request) -> Result<Vec<u32>> {
        if request.forced_ids.is_some() || request.temperature.is_some_and(|t| t != 0.0) {
            return Err(Problem::lacks(
                capability::TEACHER_FORCING,
                "a server runs freely, and greedily",
            ));
        }
        let Some(text) = &request.prompt else {
            return request.prompt_ids.clone().ok_or(Problem::bad_input("a request has no prompt"));
        };
        let answer = self.server.json("/tokenize", Some(&self.profile.tokenize(text)))?;
        dialect::ids(&answer["tokens"]).ok_or(Problem::failed("the server tokenizes to no ids"))
    }

    /// llama.cpp lists nothing at a token that ends within a character, so it is asked again and
    /// steered to a whole one.
    fn top_after(&self, prompt: &[u32], lane: usize) -> Result<Vec<(u32, f32)>> {
        let letter =
            self.prompt_ids(&Request { prompt: Some("a".into()), ..Request::default() })?;
        let (route, body) = self.profile.request(&Ask {
            prompt,
            max_tokens: 1,
            ignore_eos: false,
            probed: true,
            lane,
            continued: false,
            steered: letter.last().copied(),
        });
        let mut heard = Heard::default();
        self.profile.hear(&self.server.json(route, Some(&body))?, &mut heard);
        Ok(heard.tops.pop().unwrap_or_default())
    }

    fn complete(
        &self,
        job: &Job,
        index: usize,
        request: &Request,
        lane: usize,
    ) -> Result<Completion> {
        let failed = |why: String| Problem::failed(format!("request {index}: {why}"));
        let max_tokens =
            request.max_tokens.ok_or(Problem::bad_input("a request has no `max_tokens`"))?;
        let mut all =
            Completion { index, prompt_ids: self.prompt_ids(request)?, ..Completion::default() };
        let (mut tops, mut announced) = (Vec::new(), 0);
        loop {
            let (prompt, before) =
                ([&all.prompt_ids[..], &all.output_ids].concat(), all.output_ids.len());
            let first_alone = before == 0 && !self.profile.streams();
            let (route, body) = self.profile.request(&Ask {
                prompt: &prompt,
                max_tokens: if first_alone { 1 } else { max_tokens - before },
                ignore_eos: job.ignore_eos,
                probed: !request.probe_ids.is_empty(),
                lane,
                continued: before > 0,
                steered: None,
            });
            let mut heard = Heard::default();
            let mut receive = |event| {
                self.profile.hear(&event, &mut heard);
                while announced < before + heard.ids.len() {
                    match announced {
                        0 => emit(&Reply::FirstToken { index })?,
                        _ if job.stream => emit(&Reply::Tokens { indices: vec![index] })?,
                        _ => {}
                    }
                    announced += 1;
                }
                Ok(())
            };
            if self.profile.streams() {
                self.server.stream(route, &body, receive)?;
            } else {
                receive(self.server.json(route, Some(&body))?)?;
            }
            let stopped = heard.stopped.ok_or_else(|| failed("the reply was cut off".into()))?;
            let counted = heard.prompt_tokens == Some(prompt.len() as u64);
            if !heard.prompt_ids.map_or(counted, |echo| echo == prompt) {
                return Err(failed("the server changed the prompt".into()));
            }
            let sent = heard.ids.len();
            if let Some(made) = heard.output_tokens.filter(|made| *made != sent as u64) {
                return Err(failed(format!(
                    "the server made {made} tokens, and sent the ids of {sent}"
                )));
            }
            all.output_ids.append(&mut heard.ids);
            all.text += &heard.text;
            tops.append(&mut heard.tops);
            let passed_over =
                stopped && job.ignore_eos && self.profile.stops_regardless() && sent > 0;
            let goes_on = passed_over || first_alone && !stopped && sent > 0;
            if !goes_on || all.output_ids.len() >= max_tokens {
                let is_stop = stopped && !passed_over;
                all.finish_reason = if is_stop { FinishReason::Stop } else { FinishReason::Length };
                break;
            }
        }
        let unlisted = tops.iter_mut().enumerate().filter(|(_, top)| top.is_empty());
        for (at, top) in
            unlisted.filter(|(at, _)| !self.profile.streams() && *at < request.probe_ids.len())
        {
            *top = self.top_after(&[&all.prompt_ids, &all.output_ids[..at]].concat(), lane)?;
        }
        for ((top, probes), token) in tops.iter().zip(&request.probe_ids).zip(&all.output_ids) {
            // A token that the server did not list is at most as likely as the last that it did.
            let least = top.iter().map(|(_, logprob)| *logprob).fold(f32::NAN, f32::min);
            let of = |id: &u32| top.iter().find(|one| one.0 == *id).map_or(least, |one| one.1);
            all.probes.0.extend(probes.iter().map(of));
            all.logprobs.extend(Some(of(token)).filter(|logprob| logprob.is_finite()));
        }
        Ok(all)
    }
}
