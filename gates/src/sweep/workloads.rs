//! Draws a case's workloads.
//!
//! The oracle answers only `pinned`, which is small. `busy` has the wide batches, the pressure and
//! the events, and must give the bits that its requests get alone. `sampled` has the filters, and
//! `sharing` has prompts that start alike. `heavy` has so many that a small cache meets most states.

use proofmark_protocol::Dice;
use proofmark_protocol::op::BLOCK_TOKENS;
use serde_json::{Value, json};

use super::choices::HEAVY_TRAFFIC;
use super::draw::{Draw, Scale};
use super::served;

/// How many requests run at once while the cache is too small for them.
const SQUEEZED: usize = 3;
pub const PINNED_CONCURRENCY: usize = 2;
pub const SHARING_CONCURRENCY: usize = 2;
pub const SAMPLED_CONCURRENCY: usize = 3;
pub const HEAVY_CONCURRENCY: usize = 6;
/// Any request of `heavy` fits in this, and no three of the longer ones do.
pub const HEAVY_KV_TOKENS: usize = 7 * BLOCK_TOKENS;
/// In chunks of this size, the longer prompts of `heavy` take several passes.
pub const QUEUED_CHUNK: usize = 40;

#[derive(Clone)]
pub struct Request {
    prompt: usize,
    output: usize,
    /// Without these, the prompt's ids are seeded.
    ids: Option<Vec<usize>>,
    /// Seeded prompts that have the same one start alike.
    seed: Option<usize>,
    sampling: Option<Value>,
}

impl Request {
    fn new(prompt: usize, output: usize) -> Self {
        Self { prompt, output, ids: None, seed: None, sampling: None }
    }

    fn length(&self) -> usize {
        self.prompt + self.output
    }
}

pub struct Workloads {
    pub prefill_chunk: usize,
    vocab: usize,
    pinned: Vec<Request>,
    sampled: Vec<Request>,
    sharing: Vec<Request>,
    heavy: Vec<Request>,
    busy: Vec<Request>,
    served: Option<Value>,
    /// Of `busy`.
    pub concurrency: usize,
    /// No more decode steps than this pass before all of `busy`'s first wave are decoding.
    ramp: usize,
    has_events: bool,
}

impl Workloads {
    pub fn of(draw: &Draw, vocab: usize) -> Self {
        let prefill_chunk = match draw.level("prefill-chunk") {
            "usual" => 512,
            "small" => draw.size("prefill-chunk", &[16, 7, 3, 1]),
            "odd" => draw.dice("prefill-chunk").pick(&[33, 37, 50, 100, 129, 255]),
            _ => draw.dice("prefill-chunk").pick(&[1024, 2048, 8192]),
        };
        let concurrency = match draw.level("batch") {
            "pair" => 2,
            "few" => draw.size("batch", &[3, 5, 9, 4, 8, 17]),
            _ if draw.has(("wide-batch", "hundreds")) => draw.size("batch", &[261, 257, 300]),
            _ => draw.size("batch", &[37, 33, 40, 64, 65, 130]),
        };
        // Either the prompt ends beside a boundary, or the answer crosses it.
        let longest = match draw.level("context") {
            "short" => draw.size("context", &[9, 16, 17, 6]),
            "blocks" => draw.size("context", &[33, 64, 59, 32, 31, 65, 97, 128, 124]),
            "splits" => draw.size("context", &[257, 251, 256, 513, 512, 507]),
            _ => draw.size("context", &[1027, 1019, 2049, 2043, 4100]),
        };
        let mut workloads = Self {
            prefill_chunk,
            vocab,
            pinned: pinned(draw, longest, vocab),
            sampled: sampled(draw, vocab),
            sharing: sharing(draw, longest, prefill_chunk, vocab),
            heavy: heavy(draw, vocab),
            busy: Vec::new(),
            served: draw.is_served().then(|| served::workload(draw, vocab)),
            concurrency,
            ramp: 0,
            has_events: draw.has(("events", "staged")),
        };
        workloads.add_busy(draw, longest);
        workloads
    }

    fn add_busy(&mut self, draw: &Draw, longest: usize) {
        let mut dice = draw.dice("busy");
        let most = if self.concurrency > 9 { 5 } else { 40.min(4 * self.prefill_chunk) };
        let count = self.concurrency + 2 + self.concurrency / 8;
        let mut prompts = Vec::from_iter((0..count).map(|_| dice.between(1, most)));
        // The youngest is the first to be preempted. But all others must wait for its prompt.
        let is_quick = longest / self.prefill_chunk <= 8;
        prompts[if is_quick { self.squeezed() - 1 } else { 0 }] = longest;
        // Nothing decodes until the first prompt is down to its last chunk.
        let mut wave = prompts[..self.concurrency].to_vec();
        wave[0] = (wave[0] - 1) % self.prefill_chunk + 1;
        self.ramp = prefill_passes(&wave, self.prefill_chunk);
        for (index, prompt) in prompts.into_iter().enumerate() {
            let output = match index {
                // It may replace a cancelled request, so it too must share some decode steps.
                _ if index == self.concurrency => dice.between(3, 6),
                _ if index > self.concurrency => dice.between(1, 6),
                _ if index < self.squeezed() && draw.has(("pressure", "preemption")) => {
                    2 * self.ramp + BLOCK_TOKENS + dice.between(4, 12)
                }
                _ => self.ramp + dice.between(6, 10),
            };
            let sampling = sampling(draw, &mut dice, self.vocab).filter(|_| index % 3 == 1);
            self.busy.push(Request { sampling, ..Request::new(prompt, output) });
        }
        if draw.has(("routing", "skewed")) {
            // Equal tokens go to the same experts, and the others keep the rest of the experts in use.
            let length = draw.size("skewed", &[256, 128, 512]);
            let repeated = dice.between(0, self.vocab - 1);
            let token =
                |at| if at < length * 3 / 4 { repeated } else { dice.between(0, self.vocab - 1) };
            let ids = Some((0..length).map(token).collect());
            self.busy.push(Request { ids, ..Request::new(length, 2) });
        }
    }

    /// The concurrency of the run whose cache is too small.
    pub fn squeezed(&self) -> usize {
        SQUEEZED.min(self.concurrency)
    }

    /// Returns a cache that lets that many requests start decoding, and whether it is sure to run out.
    pub fn squeezed_kv_tokens(&self) -> (usize, bool) {
        let tokens_after = |steps: usize| -> usize {
            let each = self.busy[..self.squeezed()].iter().map(|request| request.prompt + steps);
            each.map(|length| length.next_multiple_of(BLOCK_TOKENS)).sum()
        };
        let longest = self.busy.iter().map(Request::length).max().unwrap_or(0);
        let tokens = tokens_after(self.ramp + 2).max(longest).next_multiple_of(BLOCK_TOKENS);
        (tokens, !self.has_events && tokens < tokens_after(self.ramp + BLOCK_TOKENS + 2))
    }

    /// Returns a cache in which no request waits.
    pub fn roomy_kv_tokens(&self) -> usize {
        let needed = |requests: &[Request]| -> usize {
            requests.iter().map(|request| request.length().next_multiple_of(BLOCK_TOKENS)).sum()
        };
        let alone = if self.heavy.is_empty() { 0 } else { HEAVY_KV_TOKENS };
        let together = [&self.pinned, &self.busy, &self.sampled, &self.sharing];
        together.map(|it| needed(it)).into_iter().fold(alone, usize::max)
    }

    fn all(&self) -> impl Iterator<Item = &Request> {
        [&self.pinned, &self.busy, &self.sampled, &self.sharing, &self.heavy].into_iter().flatten()
    }

    pub fn longest(&self) -> usize {
        let served = self.served.as_ref().map_or(0, |_| served::LONGEST);
        self.all().map(Request::length).fold(served, usize::max)
    }

    pub fn prompt_tokens(&self) -> usize {
        self.all().map(|request| request.prompt).sum()
    }

    pub fn output_tokens(&self) -> usize {
        self.all().map(|request| request.output).sum()
    }

    /// Returns each workload by its name, as its file has it.
    pub fn files(&self) -> Vec<(&'static str, Value)> {
        let mut busy = self.file(&self.busy);
        if self.has_events {
            let step = self.ramp + 2;
            busy["events"] = json!([
                { "step": step - 1, "action": { "grow_cache": 2 } },
                { "step": step, "action": { "cancel": 1 } },
                { "step": step + 1, "action": "relaunch" },
                { "step": step + 1, "action": { "grow_cache": 1 } },
                { "step": step + 2, "action": "drop_graphs" },
            ]);
        }
        let mut files = vec![("pinned", self.file(&self.pinned)), ("busy", busy)];
        files.extend(self.served.clone().map(|file| ("served", file)));
        for (name, requests) in
            [("sampled", &self.sampled), ("sharing", &self.sharing), ("heavy", &self.heavy)]
        {
            files.extend((!requests.is_empty()).then(|| (name, self.file(requests))));
        }
        files
    }

    fn file(&self, requests: &[Request]) -> Value {
        let entry = |request: &Request| {
            let mut entry = match &request.ids {
                Some(ids) => json!({ "prompt_ids": ids }),
                None => json!({ "seeded_length": request.prompt }),
            };
            entry["max_tokens"] = request.output.into();
            request.seed.iter().for_each(|seed| entry["prompt_seed"] = json!(seed));
            request.sampling.iter().for_each(|sampling| entry["sampling"] = sampling.clone());
            entry
        };
        let requests = Vec::from_iter(requests.iter().map(entry));
        json!({ "format": 1, "max_tokens": 1, "vocab": self.vocab, "requests": requests })
    }
}

/// At most this many passes take in the prompts, since any two in a row hold more than one chunk.
fn prefill_passes(prompts: &[usize], chunk: usize) -> usize {
    let apart: usize = prompts.iter().map(|prompt| prompt.div_ceil(chunk)).sum();
    apart.min(2 * prompts.iter().sum::<usize>().div_ceil(chunk))
}

fn pinned(draw: &Draw, longest: usize, vocab: usize) -> Vec<Request> {
    let output = if draw.scale == Scale::Full { 24 } else { 12 };
    let mut dice = draw.dice("pinned");
    let ids = vec![vocab - 1, 0, dice.between(vocab / 2, vocab - 1), 1, vocab - 2];
    let ends_of_vocabulary = Request { ids: Some(ids), ..Request::new(5, output) };
    let over_a_block = Request::new(BLOCK_TOKENS - dice.between(1, 8), output);
    let mut requests = vec![Request::new(longest, output), ends_of_vocabulary, over_a_block];
    requests.extend((draw.scale == Scale::Full).then(|| Request::new(dice.between(1, 3), output)));
    requests
}

/// The first prompt comes again last, so even a recurrent model has something to resume from.
fn sharing(draw: &Draw, longest: usize, chunk: usize, vocab: usize) -> Vec<Request> {
    if draw.has(("prefix-cache", "off")) {
        return Vec::new();
    }
    let mut dice = draw.dice("sharing");
    let first = BLOCK_TOKENS + dice.between(8, 40);
    let longer = longest.min(8 * chunk).max(first) + dice.between(1, 40);
    // The first is still decoding when the second starts to.
    let outputs = [2 * longer.div_ceil(chunk) + 6, 4, 4, 4];
    let request = |(prompt, output)| Request {
        seed: Some(0),
        sampling: sampling(draw, &mut dice, vocab),
        ..Request::new(prompt, output)
    };
    [first, longer, longer - 1, first].into_iter().zip(outputs).map(request).collect()
}

/// Half of the prompts end beside a block's edge, so that requests often need a new block together.
fn heavy(draw: &Draw, vocab: usize) -> Vec<Request> {
    if !draw.has(HEAVY_TRAFFIC) {
        return Vec::new();
    }
    let mut dice = draw.dice("heavy");
    let request = |index: usize| {
        // The first wave is sure to decode together.
        if index < HEAVY_CONCURRENCY {
            return Request::new(1 + index, 36);
        }
        let prompt = match dice.flip() {
            true => BLOCK_TOKENS * dice.between(1, 2) + dice.between(0, 4) - 2,
            false => dice.between(1, 2 * BLOCK_TOKENS + 12),
        };
        Request {
            seed: Some(dice.between(0, 3)),
            sampling: sampling(draw, &mut dice, vocab).filter(|_| index % 4 == 1),
            ..Request::new(prompt, dice.pick(&[1, 2, 3, 5, 9, 20, 36]))
        }
    };
    let mut requests = Vec::from_iter((0..64).map(request));
    // Long prompts that start alike and queue together keep finding what the others have just computed.
    requests.extend((0..16).map(|index| Request {
        seed: Some(4 + index / 8),
        ..Request::new(dice.between(BLOCK_TOKENS + 1, 6 * BLOCK_TOKENS), dice.between(1, 3))
    }));
    requests
}

fn sampled(draw: &Draw, vocab: usize) -> Vec<Request> {
    if draw.has(("sampling", "greedy")) {
        return Vec::new();
    }
    let mut dice = draw.dice("sampled");
    let request = |index: usize| Request {
        sampling: sampling(draw, &mut dice, vocab).filter(|_| index != 1),
        ..Request::new(1 + index % SAMPLED_CONCURRENCY, 8)
    };
    // Heat reaches the far end of the vocabulary, where a count that was cut short shows.
    let mut hot = json!({ "temperature": 100.0 });
    if draw.has(("sampling", "filtered")) {
        hot["top_k"] = (vocab - 1).into();
    }
    // A long context can come from a long answer too. Each sampled token ships a row of logits.
    let is_long =
        matches!(draw.level("context"), "splits" | "long") && draw.has(("vocabulary", "small"));
    let output = if is_long { draw.size("answer", &[260, 300, 520]) } else { 8 };
    (0..6)
        .map(request)
        .chain([Request { sampling: Some(hot), ..Request::new(2, output) }])
        .collect()
}

fn sampling(draw: &Draw, dice: &mut Dice, vocab: usize) -> Option<Value> {
    let mut sampling = json!({ "temperature": dice.pick(&[0.05, 0.3, 0.7, 1.0, 1.3, 2.0, 4.0]) });
    let top_k = dice.pick(&[1, 2, 3, 5, 20, 50, 200, 1500, vocab, vocab + 7]);
    let top_p = dice.pick(&[0.05, 0.3, 0.5, 0.8, 0.95, 0.999]);
    let (has_k, has_p) = match draw.level("sampling") {
        "greedy" => return None,
        "temperature" => (false, false),
        _ => dice.pick(&[(true, false), (false, true), (true, true)]),
    };
    if has_k {
        sampling["top_k"] = top_k.into();
    }
    if has_p {
        sampling["top_p"] = top_p.into();
    }
    Some(sampling)
}
