//! `proofmark-engine profile`.

use proofmark_protocol::{Phase, Problem};

use super::generate::Arguments;
use super::{print_json, print_line};
use crate::Result;
use crate::runner::kernel_times::KernelTimes;
use crate::settings::Switch;

pub fn run(mut arguments: Arguments) -> Result<()> {
    // The kernels of a graph cannot be timed one by one.
    arguments.options.graph = Switch::Off;
    let json = arguments.json;
    let (mut engine, mut job, lines) = arguments.start()?;
    job.requests =
        lines.into_iter().map(|line| line.map_err(Problem::bad_input)).collect::<Result<_>>()?;
    engine.runner.kernel_times = Some(KernelTimes::default());
    engine.run(job, false, &mut |_| Ok(()))?;
    let times = engine.runner.kernel_times.take().unwrap_or_default().0;
    if json {
        return times.iter().try_for_each(print_json);
    }
    for phase in [Phase::Prefill, Phase::Decode] {
        let mut times = times.iter().filter(|time| time.phase == phase);
        let Some(total_us) = times.clone().map(|time| time.total_us).reduce(|a, b| a + b) else {
            continue;
        };
        print_line(&format!("{phase:?} on {}: {:.3} ms", engine.hello.device, total_us / 1e3))?;
        print_line("  launches    mean us   share  kernel")?;
        times.try_for_each(|time| {
            let mean = time.total_us / time.launches as f64;
            let share = time.total_us / total_us;
            let launches = time.launches;
            let percent = 100.0 * share;
            let kernel = &time.kernel;
            print_line(&format!("  {launches:8}  {mean:9.1}  {percent:5.1}%  {kernel}"))
        })?;
    }
    Ok(())
}
