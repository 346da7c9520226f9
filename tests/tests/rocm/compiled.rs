//! Real hiprtc.

use proofmark_tests::{Ran, engine, root, run, run_unguarded};

const TARGETS: [&str; 3] = ["gfx1100", "gfx1151", "gfx1200"];
const SIBLINGS: [&str; 5] = ["gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1201"];
const LDS_BYTES: u64 = 64 << 10;
/// The upper half of the first word of V_WMMA_F32_16X16X16_BF16: the VOP3P encoding, and opcode 65.
const WMMA: u32 = 0xcc41;
/// The widest of the global loads, whose opcodes start at 16.
const GLOBAL_LOAD_B128: u32 = 23;

fn kernels(arguments: &[&str]) -> Ran {
    crate::needs_rocm(run(
        engine().args(["kernels", "--json"]).args(arguments).current_dir(root()),
        "",
    ))
}

#[test]
fn every_kernel_fits_every_target() {
    let small = ["llama-tiny", "gguf/llama.gguf", "gguf/qwen35.gguf"];
    for model in ["qwen3-4b-shape", "qwen35-4b-shape", "qwen3-4b-q4km"].iter().chain(&small) {
        // Between them, these two models have every kernel.
        let has_all = ["qwen35-4b-shape", "qwen3-4b-q4km"].contains(model);
        for target in TARGETS.into_iter().chain(SIBLINGS.into_iter().filter(|_| has_all)) {
            let ran =
                kernels(&["--arch", target, "--model", &format!("specs/fixtures/models/{model}")]);
            assert!(!ran.stderr.contains("takes arguments"), "an unfit kernel: {}", ran.stderr);
            let lines = ran.exits(0).json_lines();
            assert!(lines.len() > 20);
            for kernel in lines {
                let within = kernel["shared_bytes"].as_u64().unwrap() <= LDS_BYTES;
                let fits = within && kernel["spills"] == 0 && kernel["scratch_bytes"] == 0;
                assert!(fits, "an unfit kernel on {target}: {kernel}");
            }
        }
    }
}

/// Each kernel's name, and the words of its code object.
fn code(target: &str) -> Vec<(String, Vec<u32>)> {
    let folder = tempfile::tempdir().unwrap();
    let ran = kernels(&["--arch", target, "--out", folder.path().to_str().unwrap()]).exits(0);
    let read = |kernel: &serde_json::Value| {
        let name = kernel["name"].as_str().unwrap();
        let bytes = std::fs::read(folder.path().join(name)).unwrap();
        (name.into(), bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect())
    };
    let all = Vec::from_iter(ran.json_lines().iter().map(read));
    assert!(all.len() > 20);
    all
}

#[test]
fn matrix_kernels_use_the_matrix_unit() {
    for target in TARGETS {
        for (name, words) in code(target) {
            let count = words.iter().filter(|word| *word >> 16 == WMMA).count();
            // The other kernels show that the pattern does not turn up by chance.
            let multiplies = name.starts_with("linear") || name.starts_with("attend");
            assert_eq!(count >= 2, multiplies, "{count} WMMA instructions in {name} on {target}");
        }
    }
}

/// The opcode of a global load, and whether it is non-temporal.
fn global_load(target: &str, words: &[u32]) -> Option<(u32, bool)> {
    let (is_global, opcode, once) = match target {
        "gfx1200" => (words[0] >> 24 == 0xee, words[0] >> 14 & 0xff, words[1] >> 20 & 7 == 1),
        _ => {
            (words[0] & 0xfc03_0000 == 0xdc02_0000, words[0] >> 18 & 0x7f, words[0] >> 15 & 1 == 1)
        }
    };
    (is_global && (16..=GLOBAL_LOAD_B128).contains(&opcode)).then_some((opcode, once))
}

#[test]
fn weights_load_128_bits_at_a_time() {
    for target in TARGETS {
        for (name, words) in code(target).iter().filter(|(name, _)| name.starts_with("linear")) {
            // Of a direct product's loads, only those of weights are non-temporal. A staged one
            // copies weights and operand alike, and loads nothing else but norms and residuals.
            let loads = words.windows(2).filter_map(|words| global_load(target, words));
            let direct = name.starts_with("linear_direct");
            let weights = loads.filter(|&(opcode, once)| {
                if direct { once } else { name.contains("finish=2") || opcode == GLOBAL_LOAD_B128 }
            });
            let opcodes = Vec::from_iter(weights.map(|(opcode, _)| opcode));
            let wide = opcodes.len() >= 4 && opcodes.iter().all(|it| *it == GLOBAL_LOAD_B128);
            assert!(wide, "the loads of weights in {name} on {target} are {opcodes:?}");
        }
    }
}

#[test]
fn an_architecture_that_hiprtc_does_not_know_is_refused() {
    // The fault is a crash inside hiprtc, so the same verb must first get through a small model.
    kernels(&["--arch", TARGETS[0], "--model", "specs/fixtures/models/qwen3-micro"]).exits(0);
    let ran = run_unguarded(engine().args(["kernels", "--json", "--arch", "gfx1199"]), "");
    assert!(ran.code == Some(3) && ran.stderr.contains("does not know"), "not refused: {ran:?}");
}
