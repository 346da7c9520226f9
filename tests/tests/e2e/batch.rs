//! One bad request among good ones.

use std::path::Path;

use proofmark_tests::checkpoint::SEEDED_LLAMA;

use crate::generate::generate;

#[test]
fn a_bad_request_gets_its_own_error_and_the_others_their_answers() {
    let good = r#"{"prompt_ids": [5, 6, 7], "max_tokens": 9}"#;
    let run =
        |lines: &[&str]| generate(Path::new(SEEDED_LLAMA), &lines.join("\n"), "--concurrency 2");
    let alone = run(&[good]).exits(0).json_lines().remove(0);
    let ran =
        run(&[r#"{"prompt_ids": [1001]}"#, good, "", "{not json", good, r#"{"prompt_ids": []}"#])
            .exits(2);
    let lines = ran.json_lines();
    assert_eq!(lines.len(), 5, "good requests were lost");
    for (index, cause) in [(0, "outside the vocabulary"), (2, ":4: "), (4, "prompt is empty")] {
        let (line, error) = (&lines[index], lines[index]["error"].as_str().unwrap());
        assert!(line["index"] == index && line["finish_reason"] == "error", "{line}");
        assert!(error.contains(cause) && ran.stderr.contains(cause), "{error}");
    }
    for index in [1, 3] {
        assert_eq!(lines[index]["logprobs"], alone["logprobs"], "good requests were lost");
    }
}
