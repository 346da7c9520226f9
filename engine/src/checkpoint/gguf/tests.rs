//! The reader, on the files that `tests/gguf/make.py` wrote with llama.cpp's own tools.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use memmap2::MmapMut;
use proofmark_protocol::Digest;
use proptest::prelude::*;

use super::header::Header;
use super::*;

fn open(map: Arc<Mmap>, path: &Path) -> Result<(Config, TensorIndex, Metadata), String> {
    index(vec![Part { path: path.into(), header: Header::read(&map)?, map }])
}

fn read(name: &str) -> Vec<u8> {
    std::fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../specs/fixtures/models/gguf").join(name),
    )
    .unwrap()
}

fn map(bytes: &[u8]) -> Arc<Mmap> {
    let mut map = MmapMut::map_anon(bytes.len()).unwrap();
    map.copy_from_slice(bytes);
    Arc::new(map.make_read_only().unwrap())
}

/// Overwrites the bytes that follow the first `anchor`, from `skip` bytes on.
fn patched(anchor: &str, skip: isize, bytes: &[u8]) -> Result<Config, String> {
    let mut file = read("qwen35.gguf");
    let at = file.windows(anchor.len()).position(|window| window == anchor.as_bytes()).unwrap();
    file[(at + anchor.len()).wrapping_add_signed(skip)..][..bytes.len()].copy_from_slice(bytes);
    open(map(&file), Path::new("")).map(|(config, ..)| config)
}

#[test]
fn every_type_unpacks_to_the_bits_that_the_gguf_package_gives() {
    let digests: BTreeMap<String, Digest> = serde_json::from_slice(&read("unpacked.json")).unwrap();
    let mut types = BTreeSet::new();
    for (key, digest) in &digests {
        let [file, name, kind] = key.split(' ').collect::<Vec<_>>()[..] else { panic!("{key}") };
        let file = map(&read(file));
        let listed = Header::read(&file).unwrap().tensors.into_iter().find(|it| it.name == name);
        let values = locate(&file, &listed.unwrap()).unwrap().values();
        assert_eq!(&Digest::of(bytemuck::cast_slice::<f32, u8>(&values)), digest, "{key}");
        types.insert(kind);
    }
    assert_eq!(types, TYPES.iter().map(|it| it.name).chain(["BF16", "F16", "F32"]).collect());
}

#[test]
fn what_cannot_be_read_is_refused_by_name() {
    assert_eq!(patched("GGUF", 0, &[]).unwrap().stop_tokens[0], 0);
    let embedding = "token_embd.weight";
    for (anchor, skip, bytes, why) in [
        (embedding, 20, &[16][..], "`token_embd.weight` has type IQ2_XXS"),
        (embedding, 20, &[42], "has type Q2_0"),
        (embedding, 20, &[99], "has type 99"),
        (embedding, 4, &[32], "not whole blocks"),
        (embedding, 24, &[255; 8], "cut off"),
        ("blk.0.ffn_up", 1, b"bias..", "`blk.0.ffn_up.bias..` is not one"),
        ("general.architecture", 12, b"gemma3", "`gemma3`, not llama"),
        ("qwen35.block_count", -1, b"x", "`qwen35.block_count` is missing"),
        ("tokenizer.ggml.tokens", 8, &[255; 8], "over 8388608 values"),
        ("qwen35.block_count", 4, &[1], "lies behind the last layer"),
        ("qwen35.rope.freq_base", 4, &[255; 4], "`qwen35.rope.freq_base` is not a finite"),
        ("GGUF", 0, &[1], "version is 1"),
        ("GGUF", 4, &[255; 8], "the limit is"),
        ("GGUF", -4, b"PK", "not a GGUF file"),
    ] {
        let said = patched(anchor, skip, bytes).unwrap_err();
        assert!(said.contains(why), "{said}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_file_that_is_cut_anywhere_says_so(length in prop_oneof![4..8000usize, 4..600_000usize]) {
        let said = open(map(&read("qwen35.gguf")[..length]), Path::new("")).map(drop).unwrap_err();
        prop_assert!(said.contains("cut off"), "{}", said);
    }

    #[test]
    fn a_damaged_header_is_refused_or_leads_only_to_tensors_within_the_file(
        edits in prop::collection::vec((prop_oneof![0..1500usize, 0..8000usize], any::<u8>()), 1..4),
    ) {
        let mut file = read("llama.gguf");
        edits.into_iter().for_each(|(at, byte)| file[at] = byte);
        if let Ok((_, tensors, metadata)) = open(map(&file), Path::new("")) {
            _ = tokenizer(&metadata);
            for tensor in tensors.entries.values().flat_map(|entry| &entry.tensor) {
                prop_assert!(tensor.rows * tensor.columns <= 4 * file.len());
            }
        }
    }
}
