//! The checks of conformance. Each asks for one part of the protocol, on a few short prompts.

use std::path::Path;

use proofmark_protocol::{Completion, Hello, Job, Request, capability};

use crate::evidence::timeline::Timeline;
use crate::evidence::{JobAnswer, Stop};
use crate::judge::rules::{self, Asked, PRECISE_NATS};
use crate::plan::{
    Adapter, Engine, Model, Origin, Role, SourceEngine, Transport, Trial, TrialId, Work, Workload,
};
use crate::run::session::Session;
use crate::run::taps;

pub const GREEDY: &str = "greedy";
const TOKENS: usize = 12;

pub struct Subject<'a> {
    pub session: &'a mut Session,
    pub hello: &'a Hello,
    pub backend: &'a str,
    pub model: &'a Path,
}

pub enum Wrong {
    Answer(String),
    Stop(Stop),
}

impl From<Stop> for Wrong {
    fn from(stop: Stop) -> Self {
        Self::Stop(stop)
    }
}

type Found<T = ()> = Result<T, Wrong>;

pub struct Check {
    pub name: &'static str,
    /// What a pass shows.
    pub says: &'static str,
    pub needs: Option<&'static str>,
    pub applies: fn(&Subject) -> bool,
    pub run: fn(&mut Subject) -> Found,
}

const fn check(name: &'static str, says: &'static str, run: fn(&mut Subject) -> Found) -> Check {
    Check { name, says, needs: None, applies: |_| true, run }
}

const fn of_capability(
    name: &'static str,
    says: &'static str,
    run: fn(&mut Subject) -> Found,
) -> Check {
    Check { needs: Some(name), ..check(name, says, run) }
}

pub const CHECKS: &[Check] = &[
    check("handshake", "it names its back end, and the model's files", handshake),
    check(GREEDY, "each request gets all of its tokens, in turn", |it| it.run(&job(1)).map(drop)),
    check("second job", "the same requests get the same tokens", repeats),
    Check {
        applies: |it| it.model.join("tokenizer.json").exists(),
        ..check("text", "a `prompt` is tokenized", text)
    },
    check(
        "probes",
        "they are log-probabilities, of which the chosen token's is the highest",
        probes,
    ),
    Check {
        applies: |it| it.hello.settings.get("slots").is_some_and(|slots| slots != "1"),
        ..check("concurrency", "two requests make tokens at once", concurrency)
    },
    of_capability(capability::TOKEN_STREAM, "each token is announced", stream),
    of_capability(
        capability::TEACHER_FORCING,
        "it emits what it is told, and scores it as its own",
        forcing,
    ),
    of_capability(capability::LOGIT_DIGESTS, "each token has a digest of its own row", digests),
    of_capability(capability::LOGITS, "each token is the top of its row", logits),
    of_capability(capability::SAMPLING, "a seed decides the tokens", sampling),
    of_capability(capability::TAPS, "each row has its taps", |it| {
        Ok(taps::run(it.session, it.hello, &job(1), &mut ()).map(drop)?)
    }),
    check("exit", "it exits 0 when its input closes, and leaves no process", |it| {
        Ok(it.session.close()?)
    }),
];

fn require(holds: bool, why: impl FnOnce() -> String) -> Found {
    if holds { Ok(()) } else { Err(Wrong::Answer(why())) }
}

fn job(concurrency: usize) -> Job {
    let request = |ids: &[u32]| Request {
        prompt_ids: Some(ids.into()),
        max_tokens: Some(TOKENS),
        ..Request::default()
    };
    let requests = vec![request(&[17, 42, 99]), request(&[64]), request(&[9, 8, 7, 6, 5])];
    Job { requests, concurrency, ignore_eos: true, ..Job::default() }
}

impl Subject<'_> {
    /// Runs a job, and holds its answer to the guards of a gate.
    fn timed(&mut self, job: &Job) -> Found<(JobAnswer, Timeline)> {
        let (answer, timeline) = self.session.run(job)?;
        let source = SourceEngine::default();
        let engine = Engine {
            name: None,
            origin: Origin::Source(&source),
            adapter: Adapter::Protocol,
            transport: Transport::Protocol,
            model: &Model::default(),
        };
        let asked = Asked {
            name: &TrialId::new("the job", Role::Free),
            trial: &Trial::new(Default::default(), Work::Ops),
            engine,
            workload: &Workload::of(job.requests.clone()),
            requests: &job.requests,
            concurrency: job.concurrency,
        };
        rules::requests(&asked, &answer).map_err(|it| Wrong::Answer(it.detail()))?;
        timeline.requests(job.requests.len(), job.concurrency).map_err(|why| {
            Wrong::Answer(format!("{why}: each needs one `first_token`, and then its `completion`"))
        })?;
        rules::complete(&asked, self.hello, &answer).map_err(|it| Wrong::Answer(it.detail()))?;
        Ok((answer, timeline))
    }

    fn run(&mut self, job: &Job) -> Found<Vec<Completion>> {
        Ok(self.timed(job)?.0.completions)
    }

    /// Returns the job with two probes at each position, the first of them its own greedy token.
    fn probed(&mut self) -> Found<(Job, Vec<Vec<u32>>)> {
        let mut job = job(1);
        let tokens = outputs(self.run(&job)?);
        for (request, tokens) in job.requests.iter_mut().zip(&tokens) {
            request.probe_ids =
                tokens.iter().map(|token| vec![*token, u32::from(*token == 0)]).collect();
        }
        Ok((job, tokens))
    }
}

fn outputs(completions: Vec<Completion>) -> Vec<Vec<u32>> {
    completions.into_iter().map(|completion| completion.output_ids).collect()
}

fn handshake(subject: &mut Subject) -> Found {
    let Subject { hello, backend, .. } = *subject;
    require(hello.settings.get("backend").is_some_and(|it| it == backend), || {
        format!("its `settings` must have `backend` as \"{backend}\"")
    })?;
    let folder = &hello.model.folder;
    for name in &hello.model.files {
        require(folder.join(name).is_file(), || {
            format!("it lists {name}, which is not in {}", folder.display())
        })?;
    }
    let entries = subject.model.read_dir().into_iter().flatten().flatten();
    let mut names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    let is_omitted = |name: &String| {
        Model::needs_file(name) && !name.ends_with(".gguf") && !hello.model.files.contains(name)
    };
    match names.find(is_omitted) {
        Some(name) => Err(Wrong::Answer(format!(
            "`model.files` must list every file that it reads, and lacks {name}"
        ))),
        None => require(!hello.model.files.is_empty(), || "`model.files` is empty".into()),
    }
}

fn repeats(subject: &mut Subject) -> Found {
    let mut job = job(1);
    let first = outputs(subject.run(&job)?);
    job.requests.reverse();
    require(outputs(subject.run(&job)?).iter().rev().eq(&first), || {
        "requests in another order got other tokens: some state outlives a request".into()
    })
}

fn text(subject: &mut Subject) -> Found {
    let mut job = job(1);
    job.requests = vec![Request {
        prompt: Some("the gate".into()),
        prompt_ids: None,
        ..job.requests.remove(0)
    }];
    require(!subject.run(&job)?[0].prompt_ids.is_empty(), || {
        "a completion must give the `prompt_ids` of its text".into()
    })
}

fn probes(subject: &mut Subject) -> Found {
    let (job, _) = subject.probed()?;
    for completion in subject.run(&job)? {
        let values = &completion.probes.0;
        require(values.len() == 2 * TOKENS, || {
            format!(
                "{} tokens were probed, and `probes` has {} values of F32",
                2 * TOKENS,
                values.len()
            )
        })?;
        for (position, pair) in values.chunks(2).enumerate() {
            require(
                pair[1] <= pair[0]
                    && f64::from(pair[0].exp() + pair[1].exp()) <= 1.0 + PRECISE_NATS,
                || {
                    format!(
                        "at position {position}, the chosen token has {} and another {}: give the log-softmax",
                        pair[0], pair[1]
                    )
                },
            )?;
        }
        let own = values.iter().step_by(2);
        require(completion.logprobs.is_empty() || own.eq(&completion.logprobs), || {
            "`logprobs` must be empty, or the very F32 values that the probes give its tokens"
                .into()
        })?;
    }
    Ok(())
}

fn concurrency(subject: &mut Subject) -> Found {
    let stream = subject.hello.capabilities.contains(capability::TOKEN_STREAM);
    subject.run(&Job { stream, ..job(2) }).map(drop)
}

fn stream(subject: &mut Subject) -> Found {
    let (_, timeline) = subject.timed(&Job { stream: true, ..job(1) })?;
    let times = timeline.requests(job(1).requests.len(), 1).map_err(Wrong::Answer)?;
    times.iter().try_for_each(|times| {
        require(times.tokens.len() == TOKENS, || {
            format!("it announced {} of {TOKENS} tokens", times.tokens.len())
        })
    })
}

fn forcing(subject: &mut Subject) -> Found {
    let (mut job, tokens) = subject.probed()?;
    let free = subject.run(&job)?;
    for (request, tokens) in job.requests.iter_mut().zip(&tokens) {
        let mut forced = tokens.clone();
        forced[TOKENS - 1] = u32::from(tokens[TOKENS - 1] == 0);
        request.forced_ids = Some(forced);
    }
    for ((request, forced), free) in job.requests.iter().zip(subject.run(&job)?).zip(free) {
        require(Some(&forced.output_ids) == request.forced_ids.as_ref(), || {
            "it did not emit the `forced_ids`".into()
        })?;
        require(forced.top_ids == free.output_ids, || {
            "`top_ids` must be what it would have chosen at each position".into()
        })?;
        require(forced.probes == free.probes, || {
            "forced on its own tokens, it must give the same bits as when it chooses them".into()
        })?;
    }
    Ok(())
}

fn digests(subject: &mut Subject) -> Found {
    let job = Job { digests: true, ..job(1) };
    let all = |completions: Vec<Completion>| {
        Vec::from_iter(completions.into_iter().flat_map(|it| it.digests))
    };
    let first = all(subject.run(&job)?);
    require(first.len() == job.requests.len() * TOKENS, || {
        "`digests` must have one for each token".into()
    })?;
    require(first[0] != first[TOKENS], || "two prompts have one digest".into())?;
    require(all(subject.run(&job)?) == first, || "the same job got other digests".into())
}

fn logits(subject: &mut Subject) -> Found {
    let job = job(1);
    let mut rows = vec![Vec::new(); job.requests.len()];
    let answer = subject.session.run_with_logits(&job, |index, row| {
        rows.get_mut(index).into_iter().for_each(|rows| rows.push(row.to_vec()));
    })?;
    answer.completions.iter().zip(&rows).try_for_each(|(completion, rows)| {
        require(rows.len() == TOKENS, || {
            format!("it sent {} rows for {TOKENS} tokens", rows.len())
        })?;
        let is_top = |(row, token): (&Vec<f32>, &u32)| {
            row.iter().all(|it| Some(it) <= row.get(*token as usize))
        };
        require(rows.iter().zip(&completion.output_ids).all(is_top), || {
            "a greedy token is not the top of its row".into()
        })
    })
}

fn sampling(subject: &mut Subject) -> Found {
    let mut draw = |seed| {
        let mut job = job(1);
        job.requests
            .iter_mut()
            .for_each(|it| (it.temperature, it.seed) = (Some(100.0), Some(seed)));
        subject.run(&job).map(outputs)
    };
    let first = draw(1)?;
    require(draw(1)? == first, || "one seed gave two outputs".into())?;
    require(draw(2)? != first, || "two seeds gave one output, at a temperature of 100".into())
}
