//! Runs one leg, and records what happens. It judges nothing itself.

use std::io::IsTerminal;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use proofmark_protocol::{Digest, Job, Problem, capability};
use rustix::time::{ClockId, clock_gettime};

use crate::evidence::Stop;
use crate::evidence::acceptance::{Leg, Level, Turn};
use crate::evidence::device::{Sample, Window};
use crate::evidence::timeline::Event;
use crate::hardware::{Unit, Watch, boot_id};
use crate::plan::Acceptance;
use crate::run::lab::Lab;
use crate::run::session::Session;
use crate::system::process::{Family, wait_until};

pub const PROFILER: &str = "rocprofv3";
const SAMPLE_PERIOD: Duration = Duration::from_millis(250);
/// How long the driver may go on listing the engine of the leg before.
const SETTLE: Duration = Duration::from_secs(5);

struct Monitor<'a> {
    unit: &'a Unit,
    /// The system's clock may be set back, so it is read only once.
    epoch: (f64, Instant),
    seen: Mutex<(Vec<Sample>, Watch)>,
}

impl Monitor<'_> {
    fn now(&self) -> f64 {
        self.epoch.0 + self.epoch.1.elapsed().as_micros() as f64 / 1e6
    }

    fn sample(&self, family: Option<&Family>) {
        let (samples, watch) = &mut *self.seen.lock().expect("no holder panics");
        let timestamp = self.now();
        let reading = self.unit.read();
        let members = family.map(Family::members).unwrap_or_default();
        watch.note(self.unit, &reading, &members);
        samples.push(Sample {
            timestamp,
            busy_percent: reading.busy_percent,
            sclk_mhz: reading.sclk_mhz,
            device_bytes: reading.used_bytes,
            rss_bytes: members.iter().map(|member| member.rss_bytes).sum(),
        });
    }
}

fn profiler_now_ns() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

fn under_profiler(engine: &Command, out: &Path) -> Command {
    let mut command = Command::new(PROFILER);
    command.args(["--kernel-trace", "--hip-trace", "--output-format", "csv", "--output-directory"]);
    command.arg(out).arg("--").arg(engine.get_program()).args(engine.get_args());
    command.envs(engine.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.current_dir(engine.get_current_dir().unwrap_or(Path::new(".")));
    command
}

/// With `traces`, the engine runs under the profiler, which writes there.
pub fn run(
    lab: &Lab,
    accept: &Acceptance,
    unit: &Unit,
    turn: Turn,
    traces: Option<&Path>,
) -> Result<Leg> {
    let engine = lab.project.engine()?;
    let mut command = lab.command(&lab.plan.trials[&turn.arm], &engine)?;
    if let Some(out) = traces {
        command = under_profiler(&command, out);
    }
    let mut leg = Leg {
        turn,
        boot_id: boot_id()?,
        engine_binary: Digest::of_file(&lab.project.root.join(&engine.path))?,
        identity: None,
        first_token_s: None,
        levels: Vec::new(),
        stop: None,
        contention: Default::default(),
        samples: Vec::new(),
    };
    let is_vacant = wait_until(SETTLE, || unit.read().computing.is_none_or(|pids| pids.is_empty()));
    let epoch =
        (SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as f64 / 1e3, Instant::now());
    let monitor = Monitor { unit, epoch, seen: Mutex::default() };
    monitor.sample(None);
    if is_vacant {
        let mut session = Session::start(&mut command, lab.timeout())?;
        let family = session.group.family.clone();
        let (running, ended) = mpsc::channel::<()>();
        let monitor = &monitor;
        let family = &family;
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while ended.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    monitor.sample(Some(family));
                }
            });
            leg.stop = drive(lab, accept, &mut session, monitor, &mut leg).err();
            drop(running);
        });
    } else {
        leg.stop =
            Some(Stop::Reported(Problem::absent("the GPU is in use: wait until it is idle")));
    }
    let (samples, watch) = monitor.seen.into_inner().expect("no holder panics");
    Ok(Leg { samples, contention: watch.contention(unit), ..leg })
}

fn drive(
    lab: &Lab,
    accept: &Acceptance,
    session: &mut Session,
    monitor: &Monitor,
    leg: &mut Leg,
) -> Result<(), Stop> {
    let hello = session.hello()?;
    let ready_s = monitor.epoch.1.elapsed().as_secs_f64();
    let stream = hello.capabilities.contains(capability::TOKEN_STREAM);
    let identity = lab.identify(&lab.plan.trials[&leg.turn.arm], hello);
    leg.identity = Some(identity.map_err(|why| Stop::Crashed(format!("{why:#}")))?);
    let workload = &lab.plan.workloads[&accept.workload];
    for &concurrency in &accept.concurrencies {
        let requests = workload.at(concurrency).to_vec();
        let mut job = Job { requests, concurrency, ignore_eos: true, stream, ..Job::default() };
        let wave = Job { requests: job.requests[..concurrency].to_vec(), ..job.clone() };
        let warm_up = session.run(&wave)?.1;
        let first = warm_up.events().find(|(_, event, _)| *event == Event::First);
        leg.first_token_s = leg.first_token_s.or(first.map(|(seconds, ..)| ready_s + seconds));
        // One wave shows every kernel, and keeps a trace to a readable size.
        if leg.turn.round.is_none() {
            job = wave;
        }
        let name = &leg.turn.arm.name;
        let count = job.requests.len();
        let progress = |ended| {
            let end = if std::io::stderr().is_terminal() && ended < count { '\r' } else { '\n' };
            eprint!(
                "{}{end}",
                format_args!("  {name} at c{concurrency}: request {ended} of {count}")
            );
        };
        let started = (monitor.now(), profiler_now_ns());
        let (answer, timeline) = session.run_with_progress(&job, progress)?;
        let window = Window(started.0, monitor.now());
        let window_ns = started.1..=profiler_now_ns();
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
        });
    }
    session.close()
}
