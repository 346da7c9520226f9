//! A pin: what the oracle said about one model and one workload.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use proofmark_protocol::{Digest, Floats, input};
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

/// Log-probabilities pinned at each position.
pub const TOP: usize = 20;
pub(crate) const FORMAT: u32 = 1;
pub(crate) const MANIFEST: &str = "pin.json";
pub(crate) const OUTPUTS: &str = "outputs.safetensors";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub tool: String,
    pub device: String,
    pub command: String,
    pub revision: Option<String>,
    pub model_files: BTreeMap<String, Digest>,
    pub workload: Digest,
    pub outputs: Digest,
    /// What the oracle's BF16 runs kept their cache in, if not BF16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kv_dtype: Option<String>,
}

impl Manifest {
    /// The KV type that the pin's band is for.
    pub fn kv_dtype(&self) -> &str {
        self.kv_dtype.as_deref().unwrap_or("bf16")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    pub prompt_ids: Vec<u32>,
    pub output_ids: Vec<u32>,
}

/// The FP32 run. The flat arrays hold [`TOP`] entries for each position of each sequence.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Truth {
    pub sequences: Vec<Sequence>,
    pub top_ids: Vec<u32>,
    pub top_logprobs: Floats,
}

/// A teacher-forced run: its log-probabilities of the pinned tokens, and its own top choices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rerun {
    pub logprobs: Floats,
    pub choices: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    /// Of the manifest file, which in turn holds the digest of the outputs.
    pub digest: Digest,
    pub manifest: Manifest,
    pub truth: Truth,
    /// The oracle's own reduced-precision and corrupted runs.
    pub reruns: BTreeMap<String, Rerun>,
}

impl Pin {
    /// `None` if nothing has been captured there.
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        if !folder.join(MANIFEST).exists() {
            return Ok(None);
        }
        Self::read(folder).map(Some).with_context(|| format!("the pin in {}", folder.display()))
    }

    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let text = input::bytes(&folder.join(MANIFEST), input::DOCUMENT_BYTES).context(MANIFEST)?;
        let manifest: Manifest = serde_json::from_slice(&text).context(MANIFEST)?;
        ensure!(manifest.format == FORMAT, "format {} needs a newer Proofmark", manifest.format);
        let bytes = input::bytes(&folder.join(OUTPUTS), input::DATA_BYTES).context(OUTPUTS)?;
        ensure!(Digest::of(&bytes) == manifest.outputs, "{OUTPUTS} was changed after its capture");
        let file = Tensors(SafeTensors::deserialize(&bytes).context(OUTPUTS)?);

        let prompts = file.ragged("prompt")?;
        let outputs = file.ragged("output")?;
        ensure!(prompts.len() == outputs.len(), "it has more prompts than outputs, or fewer");
        let positions: usize = outputs.iter().map(Vec::len).sum();
        let sequences = (prompts.into_iter().zip(outputs))
            .map(|(prompt_ids, output_ids)| Sequence { prompt_ids, output_ids })
            .collect();
        let truth = Truth {
            sequences,
            top_ids: file.words("top_ids", Dtype::I32, Some(positions * TOP))?,
            top_logprobs: file.floats("top_logprobs", positions * TOP)?,
        };
        truth.refuse_degenerate()?;
        let mut reruns = BTreeMap::new();
        for name in file.0.names().into_iter().filter_map(|name| name.strip_suffix(".choices")) {
            let rerun = Rerun {
                logprobs: file.floats(&format!("{name}.logprobs"), positions * TOP)?,
                choices: file.words(&format!("{name}.choices"), Dtype::I32, Some(positions))?,
            };
            reruns.insert(name.to_owned(), rerun);
        }
        Ok(Self { digest: Digest::of(text), manifest, truth, reruns })
    }
}

/// Why a capture gave no pin: the model repeats itself.
#[derive(Debug)]
pub struct Degenerate {
    distinct: usize,
    total: usize,
}

impl fmt::Display for Degenerate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { distinct, total } = self;
        write!(
            f,
            "the model is degenerate: its outputs have {distinct} distinct tokens in {total}, \
             and a pin needs one in eight"
        )
    }
}

impl Truth {
    /// A model that repeats itself hides faults in its cache and positions.
    fn refuse_degenerate(&self) -> Result<()> {
        let outputs = self.sequences.iter().map(|sequence| &sequence.output_ids);
        let total: usize = outputs.clone().map(Vec::len).sum();
        let distinct: usize = outputs.map(|ids| BTreeSet::from_iter(ids).len()).sum();
        ensure!(total > 0 && distinct * 8 >= total, Degenerate { distinct, total });
        Ok(())
    }

    /// The pinned tokens and their log-probabilities, at some positions of one sequence.
    pub fn top(&self, request: usize, positions: Range<usize>) -> (&[u32], &[f32]) {
        let before: usize = self.sequences[..request].iter().map(|s| s.output_ids.len()).sum();
        let range = (before + positions.start) * TOP..(before + positions.end) * TOP;
        (&self.top_ids[range.clone()], &self.top_logprobs.0[range])
    }

    /// The request and output position of an index into the flat positions.
    pub fn locate(&self, mut position: usize) -> (usize, usize) {
        for (request, sequence) in self.sequences.iter().enumerate() {
            match position.checked_sub(sequence.output_ids.len()) {
                Some(rest) => position = rest,
                None => return (request, position),
            }
        }
        (self.sequences.len(), position)
    }
}

struct Tensors<'a>(SafeTensors<'a>);

impl Tensors<'_> {
    fn words(&self, name: &str, dtype: Dtype, count: Option<usize>) -> Result<Vec<u32>> {
        let tensor = self.0.tensor(name).context(OUTPUTS)?;
        let words = tensor.data().as_chunks().0;
        let fits = tensor.dtype() == dtype && count.is_none_or(|count| count == words.len());
        ensure!(fits, "the tensor `{name}` has the wrong type or size");
        Ok(words.iter().map(|word| u32::from_le_bytes(*word)).collect())
    }

    fn floats(&self, name: &str, count: usize) -> Result<Floats> {
        let words = self.words(name, Dtype::F32, Some(count))?;
        let values: Vec<f32> = words.into_iter().map(f32::from_bits).collect();
        ensure!(values.iter().all(|value| value.is_finite()), "the tensor `{name}` is not finite");
        Ok(Floats(values))
    }

    fn ragged(&self, name: &str) -> Result<Vec<Vec<u32>>> {
        let lengths = self.words(&format!("{name}_lengths"), Dtype::I32, None)?;
        let total = lengths.iter().map(|length| *length as usize).sum();
        let mut ids = self.words(&format!("{name}_ids"), Dtype::I32, Some(total))?.into_iter();
        Ok(lengths.iter().map(|length| ids.by_ref().take(*length as usize).collect()).collect())
    }
}

#[cfg(test)]
mod tests {
    use safetensors::tensor::TensorView;

    use super::*;

    fn truth(outputs: &[&[u32]]) -> Truth {
        let sequence = |ids: &&[u32]| Sequence { prompt_ids: vec![1], output_ids: ids.to_vec() };
        let sequences = outputs.iter().map(sequence).collect();
        Truth { sequences, top_ids: Vec::new(), top_logprobs: Floats::default() }
    }

    #[test]
    fn a_model_that_repeats_two_tokens_is_degenerate() {
        assert!(truth(&[&[4, 5].repeat(32)]).refuse_degenerate().is_err());
        assert!(truth(&[]).refuse_degenerate().is_err());
        assert!(truth(&[&[4, 5].repeat(8)]).refuse_degenerate().is_ok());
    }

    #[test]
    fn flat_positions_map_back_to_their_requests() {
        let truth = truth(&[&[1, 2], &[3, 4, 5]]);
        assert_eq!([0, 1, 2, 4].map(|at| truth.locate(at)), [(0, 0), (0, 1), (1, 0), (1, 2)]);
    }

    type Words = BTreeMap<&'static str, (Dtype, Vec<u32>)>;

    /// Loads a pin of two sequences, with one output token and with two.
    fn load(edit: impl FnOnce(&mut Words), edit_manifest: fn(&mut Manifest)) -> Result<Pin> {
        let floats = |by: f32| Vec::from_iter((0..60).map(|at| (by * at as f32).to_bits()));
        let mut words = Words::from([
            ("prompt_lengths", (Dtype::I32, vec![2, 1])),
            ("prompt_ids", (Dtype::I32, vec![7, 8, 9])),
            ("output_lengths", (Dtype::I32, vec![1, 2])),
            ("output_ids", (Dtype::I32, vec![4, 5, 6])),
            ("top_ids", (Dtype::I32, (0..60).collect())),
            ("top_logprobs", (Dtype::F32, floats(-1.0))),
            ("half.logprobs", (Dtype::F32, floats(-2.0))),
            ("half.choices", (Dtype::I32, vec![3, 2, 1])),
        ]);
        edit(&mut words);
        let bytes = Vec::from_iter(words.iter().map(|(name, (dtype, words))| {
            (*name, *dtype, Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())))
        }));
        let views = bytes.iter().map(|(name, dtype, bytes)| {
            (*name, TensorView::new(*dtype, vec![bytes.len() / 4], bytes).unwrap())
        });
        let outputs = safetensors::serialize(views, None)?;
        let mut manifest: Manifest = serde_json::from_value(serde_json::json!({
            "format": 1, "tool": "", "device": "", "command": "", "model_files": {},
            "workload": Digest::of(""), "outputs": Digest::of(&outputs),
        }))?;
        edit_manifest(&mut manifest);
        let folder = tempfile::tempdir()?;
        assert_eq!(Pin::load(folder.path())?, None);
        std::fs::write(folder.path().join(OUTPUTS), outputs)?;
        std::fs::write(folder.path().join(MANIFEST), serde_json::to_vec(&manifest)?)?;
        Ok(Pin::load(folder.path())?.unwrap())
    }

    #[test]
    fn a_pin_reads_back_by_sequence_and_position() {
        let pin = load(|_| {}, |_| {}).unwrap();
        assert_eq!(pin.digest, Digest::of(serde_json::to_vec(&pin.manifest).unwrap()));
        assert_eq!(pin.manifest.kv_dtype(), "bf16");
        assert_eq!(
            pin.truth.sequences[1],
            Sequence { prompt_ids: vec![9], output_ids: vec![5, 6] }
        );
        let (ids, logprobs) = pin.truth.top(1, 1..2);
        assert_eq!((ids, logprobs[19]), (&Vec::from_iter(40..60)[..], -59.0));
        assert_eq!(pin.truth.top(0, 0..1).0, Vec::from_iter(0..20));
        assert_eq!(pin.reruns["half"].choices, [3, 2, 1]);
        assert_eq!(pin.reruns["half"].logprobs.0[59], -118.0);
        assert_eq!(pin.truth.locate(4), (2, 1));
    }

    #[test]
    fn a_pin_that_is_altered_or_malformed_is_refused() {
        let refusal = |loaded: Result<Pin>| format!("{:#}", loaded.unwrap_err());
        assert!(refusal(load(|_| {}, |it| it.format = 2)).contains("newer"));
        assert!(refusal(load(|_| {}, |it| it.outputs = Digest::of(""))).contains("was changed"));
        for (name, tensor, why) in [
            ("prompt_lengths", (Dtype::I32, vec![3]), "more prompts than outputs"),
            ("output_ids", (Dtype::I32, vec![4, 5]), "wrong type or size"),
            ("half.choices", (Dtype::F32, vec![0; 3]), "wrong type or size"),
            ("top_logprobs", (Dtype::F32, vec![f32::NAN.to_bits(); 60]), "not finite"),
        ] {
            let said = refusal(load(|words| drop(words.insert(name, tensor)), |_| {}));
            assert!(said.contains(why), "{said}");
        }
    }
}
