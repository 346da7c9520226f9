//! The manual against the tree.

use std::io::Read;

use proofmark_protocol::list_files;
use proofmark_tests::{RELEASE, command, root, run};

#[test]
fn every_path_and_link_in_the_manual_exists() {
    let folders = [
        "docs/",
        "engine/",
        "examples/",
        "fuzz/",
        "gates/",
        "mutations/",
        "oracles/",
        "protocol/",
        "specs/",
        "tests/",
        "xtask/",
        ".c",
        ".g",
    ];
    let mut checked = 0;
    for page in list_files(root(), &["README.md", "docs"]).unwrap() {
        let text = std::fs::read_to_string(root().join(&page)).unwrap();
        let quoted =
            text.split('`').filter(|span| folders.iter().any(|folder| span.starts_with(folder)));
        let paths = quoted.map(|span| root().join(span.split('*').next().unwrap()));
        let links = text
            .split("](")
            .skip(1)
            .map(|rest| root().join(&page).with_file_name(rest.split([')', '#']).next().unwrap()));
        for path in paths.chain(links) {
            assert!(path.exists(), "{page} names {}", path.display());
            checked += 1;
        }
    }
    assert!(checked > 20);
}

/// Returns the numbers in a text, with their thousands joined, apart from those within names.
fn numbers(text: &str) -> Vec<String> {
    let words =
        text.split([' ', '\n', '|']).map(|word| word.trim_matches(['.', ',', '(', ')', ':', '%']));
    let numbers =
        words.map(|word| word.replace(',', "")).filter(|word| word.parse::<f64>().is_ok());
    numbers.collect()
}

#[test]
fn every_speed_figure_in_the_readme_is_that_of_committed_and_accepted_evidence() {
    let readme = std::fs::read_to_string(root().join("README.md")).unwrap();
    let (before, rest) = readme.split_once("## Speed\n").unwrap();
    let (section, after) = rest.split_once("\n## ").unwrap();
    for words in ["tok/s", "times as fast", "faster"] {
        assert!(!before.contains(words) && !after.contains(words), "`{words}` is outside Speed");
    }
    let folder = section.split('`').find(|span| span.starts_with("examples/")).unwrap();
    let mut verify = command(RELEASE.join("proofmark"));
    let verified = run(verify.args(["verify", folder, "--json"]).current_dir(root()), "");
    let verified = verified.exits(0).json_lines().remove(0);
    assert_eq!(verified["verdict"], "ACCEPTED");

    let mut start = String::new();
    let packed = std::fs::File::open(root().join(folder).join("00001-start.json.gz")).unwrap();
    flate2::read::GzDecoder::new(packed).read_to_string(&mut start).unwrap();
    let start: serde_json::Value = serde_json::from_str(&start).unwrap();
    let plan = &start["start"]["plan"];

    let figures = verified["figures"].as_array().unwrap();
    let comparisons = verified["comparisons"].as_array().unwrap().iter();
    let mut expected = Vec::new();
    for comparison in comparisons.filter(|comparison| comparison["metric"] == "aggregate") {
        let (workload, _) = comparison["level"].as_str().unwrap().split_once(" at ").unwrap();
        let request = &plan["workloads"][workload]["requests"][0];
        let prompt_length = request["prompt_ids"].as_array().unwrap().len();
        expected.push(comparison["concurrency"].to_string());
        expected.extend([prompt_length.to_string(), request["max_tokens"].to_string()]);
        let arms = figures.iter().filter(|figures| figures["level"] == comparison["level"]);
        expected.extend(
            arms.map(|arm| format!("{:.0}", arm["rates"]["aggregate_tok_s"].as_f64().unwrap())),
        );
        expected.push(format!("{:.2}", comparison["interval"]["median"].as_f64().unwrap()));
    }
    assert_eq!(numbers(section), expected);
    let version = plan["comparators"]["vllm"]["version"].as_str().unwrap();
    assert!(section.contains(&format!("vLLM {version}")));

    // A seeded model is a config alone.
    let is_seeded = plan["model"]["files"].as_object().unwrap().keys().eq(["config.json"]);
    assert_eq!(section.contains("seeded weights"), is_seeded);
    assert_eq!(section.contains("predates"), verified["predates"] != serde_json::json!([]));
}
