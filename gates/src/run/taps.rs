//! Runs a job with taps, and holds the engine to sending every row of it.

use std::collections::BTreeMap;

use proofmark_protocol::{Hello, Job, Problem, Reply, Shape, Tap, capability};

use super::session::Session;
use crate::evidence::layers::Span;
use crate::evidence::{JobAnswer, Stop};

/// Takes each request's rows as they come, which is in the order of their positions.
pub trait Sink {
    /// This is called before any row comes.
    fn start(&mut self, _shape: &Shape) {}
    fn tap(&mut self, _tap: &Tap) {}
    fn logits(&mut self, _request: usize, _values: &[f32]) {}
}

/// This sink keeps nothing.
impl Sink for () {}

/// How many rows of each kind a request has sent.
#[derive(Clone, Copy, Default)]
struct Sent {
    taps: usize,
    logits: usize,
}

/// Returns the answer, and a span for each request that had any row.
pub fn run(
    session: &mut Session,
    hello: &Hello,
    job: &Job,
    sink: &mut dyn Sink,
) -> Result<(JobAnswer, Vec<Span>), Stop> {
    if !hello.capabilities.contains(capability::TAPS) {
        let advice = "add it, or write a taps file and give that to `proofmark explain --taps`";
        return Err(Stop::Reported(Problem::lacks(capability::TAPS, advice)));
    }
    let breach =
        |why: String| Stop::Reported(Problem::failed(format!("its taps are wrong: {why}")));
    let shape = hello.model.shape;
    if shape.layers == 0 || shape.hidden == 0 {
        return Err(breach("its handshake does not give the model's shape".into()));
    }
    sink.start(&shape);
    let mut sent: BTreeMap<usize, Sent> = BTreeMap::new();
    let mut amiss = None;
    let answer = session.run_with_taps(job, |reply| match reply {
        _ if amiss.is_some() => {}
        Reply::Tap(tap) => {
            let next = &mut sent.entry(tap.index).or_default().taps;
            let length = Tap::length(&shape);
            if tap.position == *next && tap.values.0.len() == length {
                sink.tap(&tap);
            } else {
                amiss = Some(format!(
                    "request {} has {} values at position {}, and {length} were due at {next}",
                    tap.index,
                    tap.values.0.len(),
                    tap.position
                ));
            }
            *next += 1;
        }
        Reply::Logits { index, values } if values.0.len() == shape.vocab => {
            sent.entry(index).or_default().logits += 1;
            sink.logits(index, &values.0);
        }
        _ => amiss = Some(format!("a row of logits does not have {} values", shape.vocab)),
    })?;
    amiss.map_or(Ok(()), |why| Err(breach(why)))?;
    let mut spans = Vec::new();
    for completion in &answer.completions {
        let request = completion.index;
        let Sent { taps: rows, logits } = sent.remove(&request).unwrap_or_default();
        let span = Span { request, prompt_length: Some(completion.prompt_ids.len()), rows };
        if !span.covers(completion) || span.outputs() != logits {
            return Err(breach(format!(
                "request {request} has {rows} taps and {logits} rows of logits, for {} prompt tokens and {} output tokens",
                completion.prompt_ids.len(),
                completion.output_ids.len()
            )));
        }
        spans.extend((rows > 0).then_some(span));
    }
    Ok((answer, spans))
}
