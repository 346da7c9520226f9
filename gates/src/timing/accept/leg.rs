//! Runs one leg, and records what happens. It judges nothing itself.

use std::io::IsTerminal;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;

use anyhow::Result;
use proofmark_protocol::{Job, Problem, Request, capability};
use rustix::time::{ClockId, clock_gettime};

use super::marks::{Mark, Marks};
use super::monitor::{Monitor, Seen};
use crate::evidence::acceptance::{Leg, Level, Phase, Turn};
use crate::evidence::device::Window;
use crate::evidence::timeline::Event;
use crate::evidence::{JobAnswer, Stop};
use crate::hardware::{Unit, boot_id};
use crate::plan::Acceptance;
use crate::run::lab::Lab;
use crate::run::session::Session;

pub const PROFILER: &str = "rocprofv3";

fn profiler_now_ns() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// What the profiler records, and where.
#[derive(Clone, Copy)]
pub struct Profile<'a> {
    pub folder: &'a Path,
    pub kernels_only: bool,
}

fn under_profiler(engine: &Command, profile: Profile) -> Command {
    let mut command = Command::new(PROFILER);
    command.arg("--kernel-trace").args((!profile.kernels_only).then_some("--hip-trace"));
    command.args(["--output-format", "csv", "--output-directory"]);
    command.arg(profile.folder).arg("--").arg(engine.get_program()).args(engine.get_args());
    command.envs(engine.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.current_dir(engine.get_current_dir().unwrap_or(Path::new(".")));
    command
}

/// Is shown each answer as it comes, with its requests.
type Check<'a> = &'a dyn Fn(&[Request], &JobAnswer);

/// With a `profile`, the engine runs under the profiler.
pub fn run(
    lab: &Lab,
    accept: &Acceptance,
    unit: &Unit,
    turn: Turn,
    marks: &Marks,
    profile: Option<Profile>,
    check: Check,
) -> Result<Leg> {
    let engine = lab.project.engine()?;
    let mut command = match profile {
        Some(profile) => under_profiler(&lab.profiled_command(&turn.arm, &engine)?, profile),
        None => lab.timed_command(&turn.arm, &engine)?,
    };
    let mut leg = Leg {
        turn,
        boot_id: boot_id()?,
        engine_binary: lab.project.engine_digest()?,
        identity: None,
        first_token_s: None,
        warm_ups: Vec::new(),
        levels: Vec::new(),
        silences: Default::default(),
        comparator_files: Default::default(),
        changed: None,
        stop: None,
        contention: Default::default(),
        samples: Vec::new(),
    };
    let is_vacant = unit.settles();
    let monitor = Monitor::new(unit, marks)?;
    monitor.sample(None);
    if is_vacant {
        let mut session = lab.start_timed(&leg.turn.arm, &mut command)?;
        let family = session.group.family.clone();
        let pulse = session.pulse.clone();
        let (running, ended) = mpsc::channel::<()>();
        let monitor = &monitor;
        std::thread::scope(|scope| {
            scope.spawn(move || monitor.run(&family, &pulse, &ended));
            leg.stop = drive(lab, accept, &mut session, monitor, check, &mut leg).err();
            if let Some(stop) = leg.stop.clone().filter(|_| leg.absence().is_none()) {
                marks.add(&Mark::Stop(stop));
            }
            drop(running);
        });
    } else {
        leg.stop =
            Some(Stop::Reported(Problem::absent("the GPU is in use: wait until it is idle")));
    }
    let Seen { samples, watch, silences, .. } = monitor.finish();
    Ok(Leg { samples, silences, contention: watch.contention(unit), ..leg })
}

fn drive(
    lab: &Lab,
    accept: &Acceptance,
    session: &mut Session,
    monitor: &Monitor,
    check: Check,
    leg: &mut Leg,
) -> Result<(), Stop> {
    let hello = session.hello()?;
    let ready_s = monitor.elapsed_s();
    let stream = hello.capabilities.contains(capability::TOKEN_STREAM);
    let identity = lab.identify(&lab.plan.trials[&leg.turn.arm], session, hello);
    leg.identity = Some(identity.map_err(|why| Stop::Crashed(format!("{why:#}")))?);
    for planned in accept.levels() {
        let workload = &lab.plan.workloads[planned.workload];
        let concurrency = planned.concurrency;
        let requests = workload.at(concurrency).to_vec();
        let mut job = Job { requests, concurrency, ignore_eos: true, stream, ..Job::default() };
        let wave = Job { requests: job.requests[..concurrency].to_vec(), ..job.clone() };
        monitor.enter(Phase::WarmUp);
        let (answer, warm_up) = session.run(&wave)?;
        monitor.marks.add(&Mark::WarmUp(answer.clone()));
        check(&wave.requests, &answer);
        leg.warm_ups.push(answer);
        let mut first_tokens_s = None;
        if leg.turn.arm == accept.candidate && accept.counts_from_a_first_token() {
            let mut first_tokens = wave.clone();
            first_tokens.requests.iter_mut().for_each(|request| request.max_tokens = Some(1));
            first_tokens_s =
                session.run(&first_tokens)?.1.events().last().map(|(seconds, ..)| seconds);
        }
        let first = warm_up.events().find(|(_, event, _)| *event == Event::First);
        leg.first_token_s = leg.first_token_s.or(first.map(|(seconds, ..)| ready_s + seconds));
        // One wave shows every kernel, and keeps a trace to a readable size.
        if leg.turn.round.is_none() {
            job = wave;
        }
        let name = planned.of(&leg.turn.arm);
        let count = job.requests.len();
        let progress = |ended| {
            let end = if std::io::stderr().is_terminal() && ended < count { '\r' } else { '\n' };
            eprint!("  {name}: request {ended} of {count}{end}");
        };
        monitor.enter(Phase::Timed);
        let started = (monitor.now(), profiler_now_ns());
        let (answer, timeline) = session.run_with_progress(&job, progress)?;
        let window = Window(started.0, monitor.now());
        let window_ns = started.1..=profiler_now_ns();
        monitor.marks.add(&Mark::Timed(answer.clone()));
        check(&job.requests, &answer);
        // However short the job was, this sees its memory.
        monitor.sample(Some(&session.group.family));
        let workload = workload.digest.clone();
        leg.levels.push(Level {
            concurrency,
            workload,
            window,
            window_ns,
            answer,
            timeline,
            trace: None,
            first_tokens_s,
        });
    }
    monitor.enter(Phase::Exit);
    session.close()
}
