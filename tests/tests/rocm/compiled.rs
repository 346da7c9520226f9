//! Real hiprtc.

use proofmark_tests::{Ran, engine, root, run};

const TARGETS: [&str; 3] = ["gfx1100", "gfx1151", "gfx1200"];
const LDS_BYTES: u64 = 64 << 10;
/// The upper half of the first word of V_WMMA_F32_16X16X16_BF16: the VOP3P encoding, and opcode 65.
const WMMA: [u8; 2] = [0x41, 0xcc];

fn kernels(arguments: &[&str]) -> Ran {
    crate::needs_rocm(run(
        engine().args(["kernels", "--json"]).args(arguments).current_dir(root()),
        "",
    ))
}

#[test]
fn every_kernel_fits_every_target() {
    for model in [&[][..], &["--model", "specs/models/llama-tiny"]] {
        for target in TARGETS {
            let ran = kernels(&[&["--arch", target], model].concat());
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

#[test]
fn matrix_kernels_use_the_matrix_unit() {
    for target in TARGETS {
        let folder = tempfile::tempdir().unwrap();
        let lines = kernels(&["--arch", target, "--out", folder.path().to_str().unwrap()])
            .exits(0)
            .json_lines();
        assert!(lines.len() > 20);
        for name in lines.iter().map(|kernel| kernel["name"].as_str().unwrap()) {
            let code = std::fs::read(folder.path().join(name)).unwrap();
            let count = code.chunks_exact(4).filter(|word| word[2..] == WMMA).count();
            // The other kernels show that the pattern does not turn up by chance.
            let multiplies = name.starts_with("linear") || name.starts_with("attend");
            assert_eq!(count >= 2, multiplies, "{count} WMMA instructions in {name} on {target}");
        }
    }
}

#[test]
fn an_architecture_that_hiprtc_does_not_know_is_refused() {
    let ran = kernels(&["--arch", "gfx1199"]);
    assert!(ran.code == Some(3) && ran.stderr.contains("does not know"), "not refused: {ran:?}");
}
