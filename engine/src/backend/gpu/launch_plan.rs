//! The launch plan: the tiling that was found fastest for each product on one architecture.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use proofmark_protocol::{Dice, Digest, Phase, Problem, RANDOM_PLAN, hub, input};
use serde::{Deserialize, Serialize};

use super::tiling::{Tiling, is_amd, is_hopper};
use crate::checkpoint::quant::BlockType;
use crate::ops::{Command, Op};
use crate::{Result, files};

const FORMAT: u32 = 1;
/// Those of an H100 SXM, which serve where there is no device to ask.
const USUAL_PROCESSORS: usize = 132;
/// The compute units of a Strix Halo, which serve for every AMD device.
const AMD_PROCESSORS: usize = 40;
const SHIPPED: [(&str, &str); 1] = [("sm_90", include_str!("../../../plans/sm_90.jsonl"))];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
enum Weights {
    Bf16,
    Quantized(&'static BlockType),
}

impl TryFrom<String> for Weights {
    type Error = String;

    fn try_from(name: String) -> std::result::Result<Self, String> {
        let quantized = BlockType::named(&name).map(Self::Quantized);
        quantized
            .or((name == "bf16").then_some(Self::Bf16))
            .ok_or(format!("`{name}` is no type of weights"))
    }
}

impl From<Weights> for String {
    fn from(weights: Weights) -> Self {
        match weights {
            Weights::Bf16 => "bf16".into(),
            Weights::Quantized(quant) => quant.name.to_lowercase(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Product {
    pub phase: Phase,
    /// The bucket of the batch.
    pub rows: usize,
    outputs: usize,
    inputs: usize,
    weights: Weights,
    /// Only a product of experts has segments. Its outputs are those of all its experts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub segment_rows: Option<usize>,
}

pub fn bucket(phase: Phase, rows: usize) -> usize {
    rows.next_power_of_two().max(if phase == Phase::Decode { 4 } else { 16 })
}

/// Each further row brings other experts, so even few rows have buckets of their own.
fn bucket_of_product(phase: Phase, rows: usize, segment_rows: Option<usize>) -> usize {
    let is_exact = phase == Phase::Decode && segment_rows.is_some();
    if is_exact { rows.next_power_of_two() } else { bucket(phase, rows) }
}

impl Product {
    pub fn of(&Command { phase, rows, op }: &Command) -> Option<Self> {
        let Op::Linear(op) = op else { return None };
        let outputs = op.weight.rows;
        let inputs = op.weight.columns;
        let weights = op.weight.quant.map_or(Weights::Bf16, Weights::Quantized);
        let segment_rows = op.routing.map(|routing| routing.segment_rows);
        let rows = bucket_of_product(phase, rows, segment_rows);
        Some(Self { phase, rows, outputs, inputs, weights, segment_rows })
    }

    /// Returns how many waves share a sum. This is all that decides its order.
    pub fn k_waves(self) -> usize {
        match (self.phase, self.segment_rows) {
            (Phase::Prefill, _) => 1,
            (Phase::Decode, None) => 8,
            // Several experts at once have strips enough, and their sums are short.
            (Phase::Decode, Some(_)) => 2,
        }
    }

    pub fn fallback(self, architecture: &str, processors: usize) -> Tiling {
        let Self { phase, rows, outputs, .. } = self;
        let quantized = self.weights != Weights::Bf16;
        if let Some(segment_rows) = self.segment_rows {
            return Tiling::routed(phase, rows, segment_rows, quantized, architecture);
        }
        let fewest_rows = if quantized { 32 } else { 128 };
        if phase == Phase::Prefill && rows >= fewest_rows && is_hopper(architecture) {
            let cost = |tiling: &Tiling| tiling.cost(outputs, rows, quantized, processors);
            return Tiling::all_pipelined().min_by_key(cost).expect("there are some");
        }
        let tiling = Tiling::fallback(phase, rows, quantized, architecture);
        if phase == Phase::Decode && quantized && is_hopper(architecture) {
            return tiling.spread(outputs.div_ceil(16), rows, processors);
        }
        tiling
    }

    fn random_tiling(self, architecture: &str, seed: u64) -> Tiling {
        let mut dice = Dice::new(seed, &self.to_string());
        let mut tilings = std::iter::repeat_with(|| Tiling::random(&mut dice));
        tilings.find(|tiling| self.check(*tiling, architecture).is_ok()).expect("there is no end")
    }

    /// Says why the tiling does not suit this product. Staged weights can be unpacked by producer waves, or where
    /// copies to shared memory pass through registers.
    pub fn check(
        self,
        tiling: Tiling,
        architecture: &str,
    ) -> std::result::Result<(), &'static str> {
        match self.weights {
            Weights::Bf16 if tiling.matrix_unpacks => Err("unpacks, and these weights are BF16"),
            Weights::Quantized(_)
                if tiling.staged && !tiling.pipelined && !is_amd(architecture) =>
            {
                Err("is staged, which here is for BF16 weights")
            }
            _ => tiling.check(self.k_waves(), architecture),
        }?;
        let [_, block_rows] = tiling.block();
        if self.segment_rows.is_some_and(|rows| rows > block_rows && rows % block_rows != 0) {
            return Err("has thread blocks whose rows neither hold a segment nor divide one");
        }
        Ok(())
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { phase, rows, outputs, inputs, weights, segment_rows } = self;
        let segments = segment_rows.map(|rows| format!(" in segments of {rows}"));
        write!(
            f,
            "{phase:?} of {rows} rows{}, {outputs} x {inputs}",
            segments.unwrap_or_default()
        )?;
        if let Weights::Quantized(quant) = weights { write!(f, " {quant:?}") } else { Ok(()) }
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    architecture: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    product: Product,
    tiling: Tiling,
}

#[derive(Debug, PartialEq)]
pub struct LaunchPlan {
    pub architecture: String,
    /// How many thread blocks that fill a processor run at once.
    pub processors: usize,
    pub tilings: BTreeMap<Product, Tiling>,
    /// With this, every product gets a random tiling, which puts the kernels to the test.
    seed: Option<u64>,
}

impl LaunchPlan {
    pub fn empty(architecture: &str) -> Self {
        Self {
            architecture: architecture.into(),
            processors: if is_amd(architecture) { AMD_PROCESSORS } else { USUAL_PROCESSORS },
            tilings: BTreeMap::new(),
            seed: None,
        }
    }

    pub fn shipped(architecture: &str) -> Self {
        let mut plan = Self::empty(architecture);
        for (_, text) in SHIPPED.iter().filter(|(name, _)| *name == architecture) {
            plan.add(text).expect("a test reads every shipped plan");
        }
        plan
    }

    /// The file that `--plan` stands for.
    pub fn path(choice: &str, architecture: &str) -> Option<PathBuf> {
        match choice {
            "none" => None,
            random if random.starts_with(RANDOM_PLAN) => None,
            "auto" => {
                Some(hub::user_cache()?.join(format!("proofmark/plans/{architecture}.jsonl")))
            }
            file => Some(file.into()),
        }
    }

    /// With `auto`, what was tuned on this machine lies over what was shipped.
    pub fn open(choice: &str, architecture: &str) -> Result<Self> {
        if let Some(seed) = choice.strip_prefix(RANDOM_PLAN) {
            let why =
                format!("--plan {RANDOM_PLAN}SEED needs a whole number, and `{seed}` is none");
            let seed = seed.parse().map_err(|_| Problem::bad_input(why))?;
            return Ok(Self { seed: Some(seed), ..Self::empty(architecture) });
        }
        let auto = choice == "auto";
        let plan = if auto { Self::shipped(architecture) } else { Self::empty(architecture) };
        match Self::path(choice, architecture) {
            Some(path) => plan.with_file(&path, auto),
            None => Ok(plan),
        }
    }

    pub fn with_file(mut self, path: &Path, optional: bool) -> Result<Self> {
        let read = match input::text(path, input::DOCUMENT_BYTES) {
            Err(why) if optional && why.kind() == ErrorKind::NotFound => Ok(()),
            Err(why) => Err(why.to_string()),
            Ok(text) => self.add(&text),
        };
        let advice = "remove it and run `proofmark-engine tune`, or use --plan none";
        let unusable = |why| format!("cannot use the plan {}: {why}; {advice}", path.display());
        read.map(|()| self).map_err(|why| Problem::bad_input(unusable(why)))
    }

    pub fn add(&mut self, text: &str) -> std::result::Result<(), String> {
        let mut lines = input::filled_lines(text);
        let (first, _) = lines.next().ok_or("it is empty")?;
        let header: Header =
            serde_json::from_str(first).map_err(|why| format!("it has no header ({why})"))?;
        if header.format != FORMAT {
            return Err(format!("its format is {}, and this engine reads {FORMAT}", header.format));
        }
        if header.architecture != self.architecture {
            return Err(format!("it is for {}, not {}", header.architecture, self.architecture));
        }
        for (line, number) in lines {
            let Line { product, tiling } =
                serde_json::from_str(line).map_err(|why| format!("line {number}: {why}"))?;
            let least = bucket_of_product(product.phase, 1, product.segment_rows);
            if !product.rows.is_power_of_two() || product.rows < least {
                return Err(format!("line {number}: {} rows is no bucket", product.rows));
            }
            product
                .check(tiling, &self.architecture)
                .map_err(|why| format!("line {number}: the tiling {why}"))?;
            self.tilings.insert(product, tiling);
        }
        Ok(())
    }

    fn text(&self) -> String {
        let header = Header { format: FORMAT, architecture: self.architecture.clone() };
        let choices = self.tilings.iter().map(|(&product, &tiling)| Line { product, tiling });
        let lines = choices.map(|choice| serde_json::to_string(&choice));
        let lines = [serde_json::to_string(&header)].into_iter().chain(lines);
        lines.map(|line| line.expect("these types are plain data") + "\n").collect()
    }

    pub fn digest(&self) -> Digest {
        let seed = self.seed.map(|seed| format!("{RANDOM_PLAN}{seed}"));
        Digest::of(self.text() + &seed.unwrap_or_default())
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        files::write_whole(path, |file| file.write_all(self.text().as_bytes()))
            .map_err(|why| Problem::bad_input(format!("cannot write {}: {why}", path.display())))
    }

    pub fn covers(&self, command: &Command) -> bool {
        Product::of(command)
            .is_some_and(|product| self.seed.is_some() || self.tilings.contains_key(&product))
    }

    /// Returns `None` for a command that is in no plan.
    pub fn tiling_of(&self, command: &Command) -> Option<Tiling> {
        Product::of(command).map(|product| self.tiling(product))
    }

    pub fn tiling(&self, product: Product) -> Tiling {
        match (self.tilings.get(&product), self.seed) {
            (Some(tiling), _) => *tiling,
            (None, Some(seed)) => product.random_tiling(&self.architecture, seed),
            (None, None) => product.fallback(&self.architecture, self.processors),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shipped_plan_reads_the_same_however_it_was_saved() {
        for (architecture, text) in SHIPPED {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            write!(file, "\u{feff}{}", text.trim_end().replace('\n', "\r\n\r\n")).unwrap();
            let plan = LaunchPlan::empty(architecture).with_file(file.path(), false).unwrap();
            assert!(!plan.tilings.is_empty());
            assert_eq!(plan.text(), text);
        }
    }

    #[test]
    fn random_plans_have_every_kind_of_tiling_and_are_named_by_their_seeds() {
        let open = |choice: &str| LaunchPlan::open(choice, "sm_90");
        let mut kinds = std::collections::BTreeSet::new();
        for seed in 0..8 {
            let plan = open(&format!("random:{seed}")).unwrap();
            for product in LaunchPlan::shipped("sm_90").tilings.into_keys() {
                let tiling = plan.tiling(product);
                assert_eq!(product.check(tiling, "sm_90"), Ok(()));
                assert_eq!(plan.tiling(product), tiling);
                kinds.insert([tiling.staged, tiling.pipelined, tiling.matrix_unpacks]);
            }
        }
        assert_eq!(kinds.len(), 4);
        let digests = ["none", "random:1", "random:2"].map(|choice| open(choice).unwrap().digest());
        assert!(digests[0] != digests[1] && digests[1] != digests[2]);
        assert!(open("random:x").unwrap_err().to_string().contains("`x` is none"));
    }

    #[test]
    fn every_fallback_can_be_launched() {
        let q4_k = Weights::try_from("q4_k".to_string()).unwrap();
        let segments = [None, Some(16), Some(32), Some(64), Some(128)];
        for (phase, kinds) in [(Phase::Prefill, &segments[..]), (Phase::Decode, &segments[..3])] {
            for rows in [1, 16, 17, 33, 256, 8192] {
                for (&segment_rows, weights) in
                    kinds.iter().flat_map(|it| [(it, Weights::Bf16), (it, q4_k)])
                {
                    let product =
                        Product { phase, rows, outputs: 4096, inputs: 768, weights, segment_rows };
                    for architecture in ["sm_80", "sm_90", "gfx1151"] {
                        let tiling = LaunchPlan::empty(architecture).tiling(product);
                        assert_eq!(product.check(tiling, architecture), Ok(()), "{product}");
                    }
                }
            }
        }
    }

    #[test]
    fn a_plan_that_does_not_fit_is_refused_with_its_line() {
        let text = r#"{"format":1,"architecture":"gfx1151"}
{"product":{"phase":"decode","rows":4,"outputs":64,"inputs":32,"weights":"bf16"},"tiling":{"staged":false,"waves":[1,1],"tiles":[2,1],"depth":4,"ahead":0,"lead":0}}"#;
        assert_eq!(LaunchPlan::empty("gfx1151").add(text), Ok(()));
        for (from, to, why) in [
            ("\"format\":1", "\"format\":2", "its format is 2"),
            ("gfx1151", "sm_90", "it is for sm_90, not gfx1151"),
            ("\"rows\":4", "\"rows\":5", "line 2: 5 rows is no bucket"),
            ("\"rows\":4", "\"rows\":1,\"segment_rows\":24", "neither hold a segment nor divide"),
            ("false", "true", "line 2: the tiling is staged"),
            ("false", "false,\"pipelined\":true", "cannot be pipelined"),
            ("false", "false,\"matrix_unpacks\":true", "these weights are BF16"),
            ("[1,1]", "[0,1]", "no waves"),
            ("[1,1]", "[255,255]", "too many waves"),
            ("[2,1]", "[7,1]", "shared memory"),
            ("[2,1]", "[2,11]", "registers"),
            ("\"depth\":4", "\"depth\":1", "depth"),
            ("\"lead\"", "\"k_waves\":4,\"lead\"", "unknown field `k_waves`"),
        ] {
            let said = LaunchPlan::empty("gfx1151").add(&text.replace(from, to)).unwrap_err();
            assert!(said.contains(why), "{said}");
        }
    }
}
