use std::collections::BTreeSet;

use proofmark_mutations::Weave;

use super::*;

fn project() -> Project {
    Project::open(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()).unwrap()
}

fn compile_edited(edit: impl Fn(String) -> String) -> Result<Plan> {
    let project = project();
    let text = files::read_text(&project.root.join("specs/models/qwen3-seeded.md")).unwrap();
    compile_text(&project.root, &project.catalogue, "spec.md", &edit(text), None)
}

/// The edit is refused with `message`, and the error shows the line that holds `line`.
#[track_caller]
fn refused(from: &str, to: &str, line: &str, message: &str) {
    let edit = |text: String| text.replacen(from, to, 1);
    let error = compile_edited(edit).map(drop).unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
    let number: usize = error.split(':').nth(1).unwrap().parse().unwrap();
    let text =
        edit(files::read_text(&project().root.join("specs/models/qwen3-seeded.md")).unwrap());
    assert!(text.lines().nth(number - 1).unwrap().contains(line), "{error}");
}

#[test]
fn an_unknown_key_gets_a_suggestion() {
    refused("kills = [", "kils = [", "kils", "did you mean `kills`?");
    refused("slots = 8", "slot = 8", "slot", "did you mean `slots`?");
    refused("rule = \"ops\"", "rule = \"opts\"", "opts", "did you mean `ops`?");
}

#[test]
fn a_hand_typed_tolerance_is_refused() {
    refused("rule = \"ops\"", "rule = \"ops\", atol = 0.5", "atol", "hand-typed tolerance");
    refused("id = \"ops\"", "id = \"ops\"\nmax_gap = 0.5", "max_gap", "hand-typed tolerance");
}

#[test]
fn whatever_is_named_must_be_declared() {
    refused(
        "oracle = \"transformers\"",
        "oracle = \"vllm\"",
        "vllm",
        "oracle `vllm` is named but not declared",
    );
    refused("[\"f32-c6\"]", "[\"f32-c7\"]", "f32-c7", "did you mean `f32-c6`?");
    refused("\"frozen-slot\"", "\"frozen-slots\"", "frozen-slots", "did you mean `frozen-slot`?");
    refused("workloads/mixed", "workloads/gone", "gone", "cannot read");
}

#[test]
fn a_claim_needs_a_check_and_a_mutant_on_each_back_end() {
    refused("check = { rule = \"ops\" }", "", "ops", "has no check");
    let kills = r#"kills = ["free-token-flipped", "late-free-token-flipped"]"#;
    refused(kills, "", "free-running", "has no mutant on cpu");
    refused(kills, r#"kills = ["cpu-kv-slot-lost"]"#, "free-running", "has no mutant on hip");
}

#[test]
fn a_check_that_cannot_fail_is_refused() {
    refused("[\"f32-c6\"]", "[]", "runs = []", "too few runs");
    refused(
        "[\"eager-c1\", \"eager-c6\"]",
        "[\"eager-c1\", \"eager-c1\"]",
        "eager-c1",
        "all different",
    );
    refused("[\"f32-c6\"]", "[\"eager-c6\"]", "precise", "needs F32");
}

#[test]
fn a_comparator_declares_nothing_that_cannot_be_checked_or_must_not_be_stored() {
    let url = "url = \"http://127.0.0.1:8000/v1\"";
    for (adapter, keys, what) in [
        ("vllm", "graphs = true".into(), "is unpinned"),
        ("openai", format!("{url}\nversion = \"1\""), "reports no version"),
        ("vllm", format!("{url}\ngraphs = true"), "does not show its graph mode"),
        ("protocol", url.into(), "is no server"),
        ("openai", format!("{url}\ncommand = [\"serve\"]"), "is running already"),
        ("openai", url.replace("//", "//me:secret@"), "has no usable `url`"),
        ("openai", String::new(), "has no program"),
    ] {
        let table = format!("[comparators.theirs]\nadapter = \"{adapter}\"\n{keys}\n[runs]");
        refused("[runs]", &table, "theirs", what);
    }
}

#[test]
fn the_arms_of_a_bench_are_gated_and_differ_only_in_its_switches() {
    refused("candidate = \"graph-c1\"", "candidate = \"graph-c6\"", "[[bench]]", "different work");
    refused(
        "candidate = \"graph-c1\"",
        "candidate = \"eager-c1\"",
        "[[bench]]",
        "the arms must differ",
    );
    let unchecked = compile_edited(|text| {
        let run = "loose = { workload = \"mixed\", concurrency = 1, settings = { slots = 7 } }";
        let text = text.replacen("[runs]", &format!("[runs]\n{run}"), 1);
        text.replacen("candidate = \"graph-c1\"", "candidate = \"loose\"", 1)
    });
    let error = unchecked.unwrap_err().to_string();
    assert!(error.contains("the arm `loose`"), "{error}");
    refused(
        "switches = [\"graph\"]",
        "switches = [\"slots\"]",
        "[[bench]]",
        "but the switches are `slots`",
    );
}

#[test]
fn line_ends_and_other_code_blocks_do_not_matter() {
    let claims = |plan: Result<Plan>| format!("{:?}", plan.unwrap().claims);
    let edited = compile_edited(|text| {
        format!("````text\n```toml\nx\n```\n````\n{}", text.trim()).replace('\n', "\r\n")
    });
    assert_eq!(claims(edited), claims(compile_edited(|text| text)));
}

#[test]
fn every_mutant_applies_and_some_spec_must_kill_it() {
    let project = project();
    let weave = Weave::new(
        &crate::project::builds::sources(&project).unwrap(),
        project.catalogue.mutants.values(),
    );
    assert!(weave.invalid.is_empty(), "{:#?}", weave.invalid);
    let mut named = BTreeSet::new();
    for spec in project.all_specs() {
        for plan in
            BACKENDS.iter().filter_map(|backend| compile(&project, &spec, Some(backend)).ok())
        {
            named.extend(
                plan.claims.into_iter().flat_map(|claim| claim.kills).map(|kill| kill.mutant),
            );
        }
        compile(&project, &spec, None).unwrap();
    }
    assert_eq!(named, project.catalogue.mutants.into_keys().collect());
}

#[test]
fn an_acceptance_times_only_what_its_claims_have_qualified() {
    let project = project();
    let text = files::read_text(&project.root.join("specs/acceptance/h100-balanced.md")).unwrap();
    for (from, to, message) in [
        ("run = \"pytorch\"", "run = \"wide-c1\"", "not checked on every timed prompt"),
        ("rule = \"prefix\"", "rule = \"prefix\", gap = 1", "hand-typed tolerance"),
        (", least_positions = 24", "", "missing field `least_positions`"),
        (
            "rule = \"distributional\", oracle = \"transformers\", runs = [\"proofmark\"]",
            "rule = \"ops\"",
            "no claim ties the arm `proofmark` to an oracle",
        ),
        ("[1, 4, 32]", "[1, 4, 33]", "no claim checks the candidate at concurrency 33"),
        ("[1, 4, 32]", "[4, 1, 32]", "do not rise"),
        ("[1, 4, 32]", "[1, 4, 32]\nlevels = []", "unclear what is timed"),
        ("[1, 4, 32]", "[1, 4]", "a positive ratio for each level"),
        ("pairs = 6", "pairs = 4", "cannot give a 95% interval"),
        ("run = \"pytorch\"", "run = \"eager\"", "but the switches are nothing"),
        ("graphs = true", "", "runs eager"),
        ("run = \"pytorch\"", "run = \"proofmark\"", "nothing to compare"),
        ("[\"swapped-token\", \"shifted-row\", ", "[", "which no mutant can change"),
        ("adapter = \"pytorch\"", "", "has no adapter"),
    ] {
        let edited = text.replacen(from, to, 1);
        let plan = compile_text(&project.root, &project.catalogue, "spec.md", &edited, None);
        let error = plan.map(drop).expect_err(to).to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn the_standard_workloads_are_as_their_versions_define_them() {
    let load = |name| {
        workload::load(&project().root, &format!("specs/fixtures/workloads/{name}.toml")).unwrap()
    };
    for (six, balanced) in [("six-request", "balanced"), ("six-request-ids", "balanced-ids")] {
        assert_eq!(load(balanced).requests, vec![load(six).requests; 16].concat());
    }
    let ragged = load("ragged-128");
    let mut prompts = BTreeSet::new();
    for concurrency in [2, 4, 8, 16] {
        let cohort = ragged.at(concurrency).iter().flat_map(|request| &request.prompt_ids);
        assert_eq!(cohort.clone().map(Vec::len).sum::<usize>(), 470 * concurrency);
        prompts.extend(cohort.map(|ids| &ids[..4]));
    }
    assert!(prompts.len() == 30 && ragged.at(3).is_empty());
    // A workload whose requests change needs a new version.
    let names =
        ["six-request", "six-request-ids", "balanced", "balanced-ids", "ragged-128", "ragged-256"];
    let versions = names.map(load).map(|w| format!("{} {}", w.version.unwrap(), w.digest.short()));
    assert_eq!(
        versions,
        [
            "1 a47e670c8764",
            "1 2ebc7525cc00",
            "1 9c06d798ba0d",
            "1 b7f7c50044b0",
            "1 0fd1dd130ecc",
            "1 c563d7d2eaa4"
        ]
    );
}

#[test]
fn a_claim_outside_a_toml_block_is_not_left_out() {
    for fence in ["```", "```toml,ignore", "```sh\n```toml"] {
        let hidden = |text| format!("{text}\n{fence}\n[[claim]]\n```\n");
        assert!(compile_edited(hidden).unwrap_err().to_string().contains("would be left out"));
    }
}

#[test]
fn a_block_that_a_reviewer_would_not_see_does_not_count() {
    refused("```toml", "<!--\n```toml", "format", "does not see this in a toml block");
}

#[test]
fn an_error_marks_its_word_and_shows_a_users_text_as_text() {
    let Project { root, catalogue, .. } = project();
    let text = "# A\n```toml\nformat = 1\nscope.backends = [\"é\\u001b[2J\\n{0}\"]\n```";
    let error = compile_text(&root, &catalogue, "a\u{1b}.md", text, None).unwrap_err().to_string();
    let shown = r#"a .md:4: unknown back end `é [2J {0}`
  |
4 | scope.backends = ["é\u001b[2J\n{0}"]
  |                   ^^^^^^^^^^^^^^^^^
  |
  = help: the choices are cpu, hip, cuda"#;
    assert_eq!(error, shown);
}

#[test]
fn a_mutant_with_a_misspelt_back_end_is_not_left_out() {
    let mut project = project();
    let path = "specs/models/qwen3-seeded.md";
    project.catalogue.mutants.get_mut("frozen-slot").unwrap().backends = vec!["cuad".into()];
    assert!(compile(&project, path, None).unwrap_err().to_string().contains("would never run"));
}

#[test]
fn commands_alone_cannot_claim_an_architecture() {
    let Project { root, catalogue, .. } = project();
    let text = files::read_text(&root.join("specs/interface/generate.md")).unwrap();
    let text = text.replace("[scope]", "[scope]\narchitectures = [\"gfx1151\"]");
    let error = compile_text(&root, &catalogue, "spec.md", &text, None).unwrap_err();
    assert!(error.to_string().contains("which architecture"));
}

#[test]
fn a_served_run_is_only_for_the_rules_that_a_server_can_answer() {
    refused("f32-c6 = {", "f32-c6 = { served = true,", "f32-c6", "cannot be forced");
}

#[test]
fn a_spec_and_its_workloads_compile_alike_however_they_were_saved() {
    let project = project();
    let saved = tempfile::tempdir().unwrap();
    let plan = compile(&project, "specs/models/smollm2.md", None).unwrap();
    let resave = |path: &str| {
        let text = files::read_text(&project.root.join(path)).unwrap();
        let text = format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n\r\n"));
        files::write(&saved.path().join(path), text.as_bytes()).unwrap();
    };
    [&plan.spec, &plan.workloads["six"].path].map(String::as_str).into_iter().for_each(resave);
    let mut project = project;
    project.root = saved.path().into();
    let again = compile(&project, &plan.spec, None).unwrap();
    let again = Plan { digest: plan.digest.clone(), ..again };
    assert_eq!(serde_json::json!(again), serde_json::json!(plan));
}

#[test]
fn every_spec_example_in_the_manual_compiles() {
    let Project { root, catalogue, .. } = project();
    let mut examples = 0;
    for page in proofmark_protocol::list_files(&root, &["README.md", "docs"]).unwrap() {
        for rest in files::read_text(&root.join(&page)).unwrap().split("```toml").skip(1) {
            let example = format!("```toml{}```", rest.split("```").next().unwrap());
            // The end-to-end tests use the examples of a project file and a catalogue.
            if example.contains("[suites]") || example.contains("[[mutant]]") {
                continue;
            }
            let plan = compile_text(&root, &catalogue, &page, &example, None).unwrap();
            let model = Some(plan.model.source.clone()).filter(|_| plan.model.revision.is_none());
            for path in plan.sources().into_iter().chain(model) {
                assert!(root.join(&path).exists(), "{page} names {path}");
            }
            examples += 1;
        }
    }
    assert!(examples >= 2);
}
