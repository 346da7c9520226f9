//! A running engine, spoken to over the protocol.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use proofmark_protocol::op::{Call, Outputs};
use proofmark_protocol::{Command, Hello, Job, Problem, Reply, VERSION, exit};

use crate::evidence::{JobAnswer, Stop};

const MAX_LINE_BYTES: u64 = 1 << 30;
const LOG_LINES: usize = 8;
/// How long a closed pipe may take to turn into an exit status and a complete log.
const GRACE: Duration = Duration::from_secs(5);

pub struct Session {
    child: Child,
    /// A thread does the writing, so that an engine that stops reading cannot block the verifier.
    commands: Option<Sender<String>>,
    replies: Receiver<(Instant, String)>,
    log: Arc<Mutex<Log>>,
    logger: JoinHandle<()>,
    timeout: Duration,
}

#[derive(Default)]
struct Log {
    tail: VecDeque<String>,
}

/// When replies arrived, by the verifier's clock and from the job's dispatch.
pub struct Timing {
    /// For each request, its first token and its end.
    pub requests: Vec<[Duration; 2]>,
}

fn lines(pipe: impl Read) -> impl Iterator<Item = String> {
    let mut reader = BufReader::new(pipe);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let count = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).ok()?;
        (count > 0).then(|| String::from_utf8_lossy(&line).trim_end().to_owned())
    })
}

impl Session {
    /// `timeout` bounds the wait for each reply.
    pub fn start(command: &mut std::process::Command, timeout: Duration) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot start {command:?}"))?;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(mut stdin), Some(stdout), Some(stderr)) = pipes else {
            unreachable!("all three are piped")
        };

        let (commands, outgoing) = mpsc::channel::<String>();
        thread::spawn(move || {
            outgoing.iter().try_for_each(|line| stdin.write_all(line.as_bytes()))
        });
        let (incoming, replies) = mpsc::sync_channel(1 << 16);
        thread::spawn(move || {
            lines(stdout).try_for_each(|line| incoming.send((Instant::now(), line)))
        });
        let log = Arc::<Mutex<Log>>::default();
        let shared = log.clone();
        let logger = thread::spawn(move || {
            lines(stderr).for_each(|line| shared.lock().expect("no holder panics").push(line));
        });
        Ok(Self { child, commands: Some(commands), replies, log, logger, timeout })
    }

    pub fn hello(&mut self) -> Result<Hello, Stop> {
        match self.receive()?.1 {
            Reply::Hello(hello) if hello.protocol == VERSION => Ok(hello),
            _ => Err(Stop::Crashed(format!("it did not open with a version {VERSION} handshake"))),
        }
    }

    pub fn run(&mut self, job: &Job) -> Result<(JobAnswer, Timing), Stop> {
        let mut requests = vec![[Duration::ZERO; 2]; job.requests.len()];
        let mut completions = Vec::new();
        let dispatched = self.send(&Command::Run(job.clone()));
        for _ in 0..=2 * requests.len() {
            let (arrived, reply) = self.receive()?;
            let (index, event) = match reply {
                Reply::FirstToken { index } => (index, 0),
                Reply::Completion(completion) => {
                    let index = completion.index;
                    completions.push(completion);
                    (index, 1)
                }
                Reply::Done(summary) => {
                    completions.sort_by_key(|completion| completion.index);
                    return Ok((JobAnswer { completions, summary }, Timing { requests }));
                }
                _ => break,
            };
            if let Some(times) = requests.get_mut(index) {
                times[event] = arrived - dispatched;
            }
        }
        Err(Stop::Crashed("it sent more replies than the job has, or one of another kind".into()))
    }

    pub fn op(&mut self, call: &Call) -> Result<Outputs, Stop> {
        self.send(&Command::Op(call.clone()));
        match self.receive()?.1 {
            Reply::Op(outputs) => Ok(outputs),
            _ => Err(Stop::Crashed("it answered an operation with something else".into())),
        }
    }

    /// Asks the engine to exit. A failure in its teardown fails the trial.
    pub fn close(&mut self) -> Result<(), Stop> {
        self.commands = None;
        match self.receive() {
            Ok(_) => Err(Stop::Crashed("it sent a reply after its work was done".into())),
            Err(Stop::Crashed(_)) if matches!(self.child.try_wait(), Ok(Some(s)) if s.success()) => {
                Ok(())
            }
            Err(stop) => Err(stop),
        }
    }

    fn send(&mut self, command: &Command) -> Instant {
        let line = serde_json::to_string(command).expect("commands have string keys") + "\n";
        let now = Instant::now();
        // If the engine has gone, the next `receive` says how.
        let _ = self.commands.as_ref().map(|commands| commands.send(line));
        now
    }

    fn receive(&mut self) -> Result<(Instant, Reply), Stop> {
        match self.replies.recv_timeout(self.timeout) {
            Ok((arrived, line)) => match serde_json::from_str(&line) {
                Ok(Reply::Error(problem)) => Err(Stop::Reported(problem)),
                Ok(reply) => Ok((arrived, reply)),
                Err(why) => {
                    Err(Stop::Reported(Problem::failed(format!("it broke the protocol: {why}"))))
                }
            },
            Err(RecvTimeoutError::Timeout) => Err(Stop::TimedOut),
            Err(RecvTimeoutError::Disconnected) => Err(self.departure()),
        }
    }

    fn departure(&mut self) -> Stop {
        wait_until(|| self.logger.is_finished() && !matches!(self.child.try_wait(), Ok(None)));
        let Ok(Some(status)) = self.child.try_wait() else { return Stop::TimedOut };
        let log = Vec::from(self.log.lock().expect("no holder panics").tail.clone()).join(" / ");
        if status.code() == Some(exit::BAD_INPUT.into()) {
            return Stop::Reported(Problem::bad_input(log));
        }
        Stop::Crashed(format!("it ended with {status}: {log}"))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Both fail only if the child has already been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Log {
    fn push(&mut self, line: String) {
        if line.starts_with("downloading ") {
            eprintln!("{line}");
        } else if !line.is_empty() {
            self.tail.push_back(line);
            self.tail.drain(..self.tail.len().saturating_sub(LOG_LINES));
        }
    }
}

fn wait_until(mut done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !done() && started.elapsed() < GRACE {
        thread::sleep(Duration::from_millis(1));
    }
}
