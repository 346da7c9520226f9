//! The cache of compiled kernels, on the simulated runtime.

use std::collections::BTreeMap;
use std::fs;

use proofmark_tests::{command, engine, root, run};

#[test]
fn a_kernel_is_compiled_once_and_again_if_its_file_is_damaged() {
    run(&mut command(root().join("tests/hip-sim/build.sh")), "").exits(0);
    let cache = tempfile::tempdir().unwrap();
    let start = || {
        let mut engine = engine();
        engine.args("protocol --backend=hip --slots=1 --kv-tokens=32 --prefill-chunk=1".split(' '));
        engine.arg("--model=specs/fixtures/models/qwen3-micro");
        engine.env("ROCM_PATH", "target/hip-sim").env("XDG_CACHE_HOME", cache.path());
        run(engine.current_dir(root()), "").exits(0);
        let files = fs::read_dir(cache.path().join("proofmark/kernels")).into_iter().flatten();
        let written =
            |file: fs::DirEntry| (file.path(), file.metadata().unwrap().modified().unwrap());
        BTreeMap::from_iter(files.map(|file| written(file.unwrap())))
    };
    let first = start();
    assert!(first.len() > 3, "the cache of kernels has only {first:?}");
    assert_eq!(start(), first, "the cache of kernels was not used");

    let path = first.keys().next().unwrap();
    let mut damaged = fs::read(path).unwrap();
    // The last byte is one that the loader would not notice.
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(path, &damaged).unwrap();
    start();
    assert!(fs::read(path).unwrap() != damaged, "the cache of kernels keeps a damaged file");
}
