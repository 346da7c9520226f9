//! Holds each token of a tapped run, and its log-probability, to the run's own logits.

use std::fs::File;
use std::io::{BufReader, Read};

use anyhow::Result;
use proofmark_protocol::Request;

use super::tapped::Tapped;
use crate::judge::layers::Row;
use crate::judge::rules::{PRECISE_NATS, reference_draw};
use crate::plan::is_sampled;
use crate::run::layers::Recording;

/// Returns the first row whose choice does not follow from its logits, and what is wrong with it.
pub fn first_wrong(tapped: &Tapped, recording: &Recording) -> Result<Option<(Row, String)>> {
    let mut bytes = vec![0; tapped.hello.model.shape.vocab * size_of::<f32>()];
    for span in tapped.spans.iter().filter(|span| span.outputs() > 0) {
        let request = &tapped.job.requests[span.request];
        let completion = &tapped.answer.completions[span.request];
        let mut file = BufReader::new(File::open(recording.logits_path(span.request))?);
        for (output, token) in completion.output_ids.iter().enumerate() {
            file.read_exact(&mut bytes)?;
            let logits =
                Vec::from_iter(bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)));
            let logprob = completion.logprobs.get(output).copied();
            if let Some(why) = objection(request, output, &logits, *token, logprob) {
                return Ok(Some((Row::of(span, span.rows - span.outputs() + output), why)));
            }
        }
    }
    Ok(None)
}

fn objection(
    request: &Request,
    output: usize,
    logits: &[f32],
    token: u32,
    logprob: Option<f32>,
) -> Option<String> {
    // A greedy choice is a draw from the likeliest token alone, with any that tie with it.
    let greedy = Request { top_k: Some(1), ..Request::default() };
    let draw =
        reference_draw(if is_sampled(request) { request } else { &greedy }, output, logits, token);
    let is_due = match &request.forced_ids {
        Some(forced) => forced.get(output) == Some(&token),
        None if is_sampled(request) => draw.tokens.contains(&token),
        None => logits.get(token as usize).is_some_and(|own| logits.iter().all(|it| it <= own)),
    };
    if !is_due {
        return Some(format!("the token {token} is not the one that was due"));
    }
    let given = f64::from(logprob?);
    let due = draw.logprob.unwrap_or(f64::NEG_INFINITY);
    let is_near = (given - due).abs() <= PRECISE_NATS;
    (!is_near).then(|| {
        format!(
            "the token {token} has the log-probability {given:.4}, and its logits give {due:.4}"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_must_follow_from_its_logits() {
        let logits = [0.0, 3f32.ln(), 0.0];
        let top = Some(0.6f32.ln());
        let other = Some(0.2f32.ln());
        let free = Request::default();
        let forced = Request { forced_ids: Some(vec![2]), ..Request::default() };
        let narrow = Request { temperature: Some(1.0), top_k: Some(1), ..Request::default() };
        for (request, token, logprob, words) in [
            (&free, 1, top, ""),
            (&free, 0, other, "not the one"),
            (&free, 9, top, "not the one"),
            (&free, 1, Some(0.0), "its logits give -0.5108"),
            (&free, 1, Some(f32::NAN), "its logits give"),
            (&forced, 2, other, ""),
            (&forced, 2, top, "its logits give -1.6094"),
            (&forced, 1, top, "not the one"),
            (&narrow, 1, top, ""),
            (&narrow, 2, other, "not the one"),
        ] {
            let found = objection(request, 0, &logits, token, logprob).unwrap_or_default();
            assert!(found.contains(words) && found.is_empty() == words.is_empty(), "{found}");
        }
    }
}
