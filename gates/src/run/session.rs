//! A running engine, spoken to over the protocol.

use std::io::{BufReader, Read, Write};
use std::process::Stdio;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use proofmark_protocol::op::{Call, Outputs};
use proofmark_protocol::tiling::{Excerpt, Excerpted, Tiled};
use proofmark_protocol::{Command, Hello, Job, Problem, Reply, Request, VERSION, exit, input};

use super::adapters::CaseJob;
use super::log::Log;
use crate::evidence::timeline::{Arrival, Event, Timeline};
use crate::evidence::{CaseAnswer, JobAnswer, Stop};
use crate::system::process::{Group, wait_until};
use crate::system::programs;

/// Replies that may wait to be parsed. One can hold a whole row of logits.
const BACKLOG_LINES: usize = 1 << 12;
/// How much of a line that is no reply an error shows.
const QUOTED_CHARACTERS: usize = 80;
/// How long a closed pipe may take to turn into an exit status and a complete log.
const GRACE: Duration = Duration::from_secs(5);
/// How often a silent engine is checked for having exited. A child of its may hold its pipe open.
const POLL: Duration = Duration::from_millis(200);

pub struct Session {
    pub group: Group,
    pub pulse: Pulse,
    /// A thread does the writing, so that an engine that stops reading cannot block the verifier.
    commands: Option<Sender<String>>,
    replies: Receiver<(Instant, String)>,
    log: Arc<Mutex<Log>>,
    logger: JoinHandle<()>,
    /// This bounds the wait for each reply.
    pub timeout: Duration,
}

/// When the engine was last asked something, or last replied. Another thread may read it.
#[derive(Clone)]
pub struct Pulse(Arc<Mutex<Instant>>);

impl Pulse {
    pub fn silence(&self) -> Duration {
        self.0.lock().expect("no holder panics").elapsed()
    }

    fn beat(&self) {
        *self.0.lock().expect("no holder panics") = Instant::now();
    }
}

/// A line that cannot be read becomes an error, and is the last.
fn lines(pipe: impl Read) -> impl Iterator<Item = String> {
    let mut lines = input::lines(BufReader::new(pipe));
    let mut broken = false;
    std::iter::from_fn(move || match (!broken).then(|| lines.next())?? {
        Ok(line) => Some(String::from_utf8_lossy(&line).trim_end().to_owned()),
        Err(why) => {
            broken = true;
            serde_json::to_string(&Reply::Error(breach(why))).ok()
        }
    })
}

/// A text has at most a token for each byte, and a few that its tokenizer puts around it.
fn most_prompt_tokens(request: &Request) -> usize {
    const FRAMING: usize = 16;
    let of_text = request.prompt.as_ref().map_or(0, |text| text.len() + FRAMING);
    request.prompt_ids.as_ref().map_or(of_text, Vec::len)
}

fn breach(why: impl std::fmt::Display) -> Problem {
    Problem::failed(format!("it broke the protocol: {why}"))
}

fn parse(line: &str) -> Result<Reply, Stop> {
    match serde_json::from_str(line) {
        Ok(Reply::Error(problem)) => Err(Stop::Reported(problem)),
        Ok(reply) => Ok(reply),
        Err(why) => {
            let start = String::from_iter(line.chars().take(QUOTED_CHARACTERS));
            let advice = if line.starts_with('{') { "" } else { ": log to standard error" };
            Err(Stop::Reported(breach(format!("{why}, in the line `{start}`{advice}"))))
        }
    }
}

impl Session {
    pub fn start(command: &mut std::process::Command, timeout: Duration) -> Result<Self, Problem> {
        Self::start_logging(command, timeout, Log::default())
    }

    pub fn start_logging(
        command: &mut std::process::Command,
        timeout: Duration,
        log: Log,
    ) -> Result<Self, Problem> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut group =
            Group::spawn(command).map_err(|why| programs::unstartable(command, &why))?;
        let child = &mut group.child;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(mut stdin), Some(stdout), Some(stderr)) = pipes else {
            unreachable!("all three are piped")
        };

        let (commands, outgoing) = mpsc::channel::<String>();
        thread::spawn(move || {
            outgoing.iter().try_for_each(|line| stdin.write_all(line.as_bytes()))
        });
        let (incoming, replies) = mpsc::sync_channel(BACKLOG_LINES);
        thread::spawn(move || {
            lines(stdout).try_for_each(|line| incoming.send((Instant::now(), line)))
        });
        let log = Arc::new(Mutex::new(log));
        let shared = log.clone();
        let logger = thread::spawn(move || {
            lines(stderr).for_each(|line| shared.lock().expect("no holder panics").push(line));
        });
        let pulse = Pulse(Arc::new(Mutex::new(Instant::now())));
        Ok(Self { group, pulse, commands: Some(commands), replies, log, logger, timeout })
    }

    pub fn hello(&mut self) -> Result<Hello, Stop> {
        match self.receive()?.1 {
            Reply::Hello(hello) if hello.protocol == VERSION => Ok(hello),
            _ => Err(Stop::Crashed(format!("it did not open with a version {VERSION} handshake"))),
        }
    }

    pub fn run(&mut self, job: &Job) -> Result<(JobAnswer, Timeline), Stop> {
        self.run_with_progress(job, |_| {})
    }

    /// `ended` is told how many requests have ended so far.
    pub fn run_with_progress(
        &mut self,
        job: &Job,
        ended: impl Fn(usize),
    ) -> Result<(JobAnswer, Timeline), Stop> {
        self.converse(&Command::Run(job.clone()), job, ended, |_| {})
    }

    /// `row` is given each output position's logits, with the index of its request.
    pub fn run_with_logits(
        &mut self,
        job: &Job,
        mut row: impl FnMut(usize, &[f32]),
    ) -> Result<JobAnswer, Stop> {
        let row = |reply| {
            if let Reply::Logits { index, values } = reply {
                row(index, &values.0);
            }
        };
        Ok(self.converse(&Command::Logits(job.clone()), job, |_| {}, row)?.0)
    }

    /// `row` is given each `Tap` and each `Logits`.
    pub fn run_with_taps(&mut self, job: &Job, row: impl FnMut(Reply)) -> Result<JobAnswer, Stop> {
        Ok(self.converse(&Command::Taps(job.clone()), job, |_| {}, row)?.0)
    }

    fn converse(
        &mut self,
        command: &Command,
        job: &Job,
        ended: impl Fn(usize),
        mut row: impl FnMut(Reply),
    ) -> Result<(JobAnswer, Timeline), Stop> {
        let mut completions = Vec::new();
        let mut timeline = Timeline::default();
        let mut last_us = 0;
        let tokens: usize = job.requests.iter().filter_map(|request| request.max_tokens).sum();
        let is_tapped = matches!(command, Command::Taps(_));
        let has_logits = is_tapped || matches!(command, Command::Logits(_));
        let taps = if is_tapped {
            tokens + job.requests.iter().map(most_prompt_tokens).sum::<usize>()
        } else {
            0
        };
        let dispatched = self.send(command);
        // Room for every reply twice over, so that a guard can name what was repeated.
        for _ in 0..=2 * (2 * job.requests.len() + tokens + taps) {
            let (arrived, reply) = self.receive()?;
            let (event, requests) = match reply {
                Reply::FirstToken { index } => (Event::First, vec![index]),
                Reply::LateFirstToken { index, late_us } => {
                    let now_us = arrived.saturating_duration_since(dispatched).as_micros() as u64;
                    let ends_before = index.saturating_add(1).saturating_sub(job.concurrency);
                    timeline.insert(
                        now_us.saturating_sub(late_us),
                        Event::First,
                        index,
                        ends_before,
                    );
                    last_us = timeline.0.iter().map(|arrival| arrival.0).sum();
                    continue;
                }
                Reply::Tokens { indices } => (Event::Token, indices),
                Reply::Logits { .. } if has_logits => {
                    row(reply);
                    continue;
                }
                Reply::Tap(_) if is_tapped => {
                    row(reply);
                    continue;
                }
                Reply::Completion(completion) => {
                    let index = completion.index;
                    completions.push(completion);
                    ended(completions.len());
                    (Event::End, vec![index])
                }
                Reply::Done(mut summary) => {
                    summary.counters.extend(self.log().counts());
                    completions.sort_by_key(|completion| completion.index);
                    let overlap = Some(timeline.concurrency(&summary));
                    let draws = Default::default();
                    let answer = JobAnswer { completions, summary, overlap, draws, layers: None };
                    return Ok((answer, timeline));
                }
                _ => break,
            };
            if arrived < dispatched {
                return Err(Stop::Crashed("it answered before it was asked".into()));
            }
            let now_us = (arrived - dispatched).as_micros() as u64;
            timeline.0.push(Arrival(now_us - last_us, event, requests));
            last_us = now_us;
        }
        Err(Stop::Crashed("it sent more replies than the job has, or one of another kind".into()))
    }

    /// Only the verifier's own adapter understands this. The answers are in the order of the cases.
    pub fn run_cases(&mut self, job: &CaseJob) -> Result<Vec<CaseAnswer>, Stop> {
        self.send(job);
        let mut answers = Vec::<CaseAnswer>::new();
        for _ in &job.cases {
            let line = self.receive_line()?.1;
            let Ok(answer) = serde_json::from_str(&line) else {
                parse(&line)?;
                return Err(Stop::Crashed("it answered a case with something else".into()));
            };
            answers.push(answer);
        }
        answers.sort_by_key(|answer| answer.index);
        Ok(answers)
    }

    pub fn op(&mut self, call: &Call) -> Result<Outputs, Stop> {
        self.send(&Command::Op(call.clone()));
        match self.receive()?.1 {
            Reply::Op(outputs) => Ok(outputs),
            _ => Err(Stop::Crashed("it answered an operation with something else".into())),
        }
    }

    pub fn tilings(&mut self) -> Result<Vec<Tiled>, Stop> {
        self.send(&Command::Tilings);
        match self.receive()?.1 {
            Reply::Tilings(tilings) => Ok(tilings),
            _ => Err(Stop::Crashed("it answered `tilings` with something else".into())),
        }
    }

    pub fn excerpt(&mut self, excerpt: &Excerpt) -> Result<Excerpted, Stop> {
        self.send(&Command::Excerpt(excerpt.clone()));
        match self.receive()?.1 {
            Reply::Excerpt(found) => Ok(found),
            _ => Err(Stop::Crashed("it answered `excerpt` with something else".into())),
        }
    }

    /// Asks the engine to exit. A failure in its teardown fails the trial, as does a survivor.
    pub fn close(&mut self) -> Result<(), Stop> {
        self.commands = None;
        self.pulse.beat();
        match self.receive() {
            Ok(_) => Err(Stop::Crashed("it sent a reply after its work was done".into())),
            Err(Stop::Crashed(_)) if matches!(self.group.child.try_wait(), Ok(Some(s)) if s.success()) =>
            {
                let left = |names| Err(Stop::Crashed(format!("it left processes behind: {names}")));
                self.group.survivors().map_or(Ok(()), left)
            }
            Err(stop) => Err(stop),
        }
    }

    fn send(&mut self, command: &impl serde::Serialize) -> Instant {
        let line = serde_json::to_string(command).expect("commands have string keys") + "\n";
        self.pulse.beat();
        let now = Instant::now();
        // If the engine has gone, the next `receive` says how.
        let _ = self.commands.as_ref().map(|commands| commands.send(line));
        now
    }

    fn receive(&mut self) -> Result<(Instant, Reply), Stop> {
        let (arrived, line) = self.receive_line()?;
        Ok((arrived, parse(&line)?))
    }

    fn receive_line(&mut self) -> Result<(Instant, String), Stop> {
        // Polls are counted, since the clock also runs while the verifier itself is suspended.
        let mut waited = Duration::ZERO;
        let mut exited = false;
        let reply = loop {
            match self.replies.recv_timeout(POLL) {
                Ok(reply) => break reply,
                Err(RecvTimeoutError::Timeout) if !exited => exited = self.group.has_exited(),
                Err(_) => return Err(self.departure()),
            }
            waited += POLL;
            if !exited && waited > self.timeout {
                return Err(self.silence());
            }
        };
        self.pulse.beat();
        Ok(reply)
    }

    fn departure(&mut self) -> Stop {
        wait_until(self.timeout.max(GRACE), || self.group.has_exited());
        let Ok(Some(status)) = self.group.child.try_wait() else { return self.silence() };
        wait_until(GRACE, || status.success() || self.logger.is_finished());
        let log = self.log().tail();
        if status.code() == Some(exit::BAD_INPUT.into()) {
            return Stop::Reported(Problem::bad_input(log));
        }
        let gap = if log.contains('\n') { '\n' } else { ' ' };
        Stop::Crashed(format!("it ended with {status}:{gap}{log}"))
    }

    /// Returns the counts of the watched lines, once the engine has ended and its log is read.
    pub fn final_log_counts(&self) -> Vec<(String, u64)> {
        wait_until(GRACE, || self.log().counts().is_empty() || self.logger.is_finished());
        self.log().counts()
    }

    fn silence(&self) -> Stop {
        Stop::Silent { seconds: self.timeout.as_secs(), log: self.log().tail() }
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().expect("no holder panics")
    }
}
