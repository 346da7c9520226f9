//! The first things that someone does with the two binaries.

use std::fs;

use proofmark_tests::project::Project;
use proofmark_tests::{RELEASE, command, root, run};

#[test]
fn init_then_gate_gates_the_engine_that_is_installed_beside_the_verifier() {
    let project = Project::empty();
    project.proofmark("doctor").exits(0).says("Next: proofmark init");
    project.proofmark("init").exits(0);
    project.commit();
    project.proofmark("gate").exits(0).says("engine.md on cpu").says("same logit bits").says("3/3");
    project.proofmark("verify target/proofmark/evidence/engine.cpu").exits(0);
    project.proofmark("mutate").exits(0).says("comparison-reversed");
    project.proofmark("oracle calibrate smollm2").exits(0);
    project.edit("proofmark/engine.md", "version = \"", "version = \"9");
    project.proofmark("gate").exits(1).says("the spec pins 9");
}

#[test]
fn corruptions_do_not_stand_in_for_mutants_where_the_source_is_at_hand() {
    let (starter, workspace) = (Project::empty(), Project::workspace());
    starter.proofmark("init").exits(0);
    fs::rename(starter.path("proofmark"), workspace.path("proofmark")).unwrap();
    workspace.proofmark("gate proofmark/engine.md").exits(1).says("mutants must check it");
}

#[test]
fn doctor_gives_the_command_for_each_thing_that_a_spec_lacks() {
    let project = Project::workspace();
    let mut doctor = project.verifier("doctor --json");
    let report =
        run(doctor.env("HF_HUB_CACHE", project.path("none")), "").exits(0).json_lines().remove(0);
    for item in report["machine"].as_array().unwrap() {
        assert_eq!(item["usable"], item["supply"].is_null(), "{item}");
    }
    let spec = |name: &str| {
        let mut specs = report["specs"].as_array().unwrap().iter();
        specs.find(|spec| spec["spec"].as_str().unwrap().ends_with(&format!("/{name}.md"))).unwrap()
    };
    assert_eq!(spec("qwen3-seeded")["runs_on"][0], "cpu");
    for (name, remedy) in [
        ("smollm2", "`hf download HuggingFaceTB/SmolLM2-135M-Instruct --revision 12fd"),
        ("other-engines", "llama-server: run `.ci/engines`"),
        ("strix-campaign", "`cargo xtask oracle capture specs/acceptance/strix-campaign.md`"),
    ] {
        assert!(spec(name)["missing"].to_string().contains(remedy), "{}", spec(name));
    }
    fs::remove_file(project.path("target/release")).unwrap();
    project.proofmark("doctor").exits(3).says("run `cargo build --release");
}

#[test]
fn both_binaries_give_their_build_their_completions_and_colour_only_when_it_is_wanted() {
    let inputs = ["Cargo.toml", "Cargo.lock", "engine", "protocol"];
    let build = proofmark_protocol::Digest::of_tree(root(), &inputs).unwrap();
    for (name, verb) in [("proofmark", "doctor"), ("proofmark-engine", "serve")] {
        let binary = || command(RELEASE.join(name));
        let version = run(binary().arg("--version"), "").exits(0).stdout;
        let digest = version.split(['(', ')']).nth(1).unwrap().trim_start_matches("build ");
        assert!(digest.len() == 64 && (digest == build.to_string()) == (verb == "serve"));
        for shell in ["bash", "zsh", "fish"] {
            run(binary().args(["completions", shell]), "").exits(0).says(verb);
        }
        let failing = if verb == "serve" {
            "generate --model=no/such/path --prompt=x"
        } else {
            "verify none"
        };
        let coloured = |variables: &[&str]| {
            let mut binary = binary();
            binary
                .args(failing.split(' '))
                .env_clear()
                .envs(variables.iter().map(|name| (name, "1")));
            run(&mut binary, "").exits(2).stderr.contains('\x1b')
        };
        let (forced, refused) = (["CLICOLOR_FORCE"], ["CLICOLOR_FORCE", "NO_COLOR"]);
        assert_eq!([coloured(&[]), coloured(&forced), coloured(&refused)], [false, true, false]);
    }
}

#[test]
fn a_suite_leaves_out_what_claims_nothing_on_the_back_end_but_never_everything() {
    let project = Project::empty();
    project.proofmark("init").exits(0);
    let on_gpu =
        |specs: &str| project.proofmark(&format!("gate{specs} --backend cuda --device 999"));
    on_gpu("").exits(3).says("left out: proofmark/starter.md").says("PENDING");
    on_gpu(" engine starter").exits(2).says("holds on cpu");
    project.edit("proofmark.toml", "\"proofmark/engine.md\", ", "");
    on_gpu("").exits(2).says("holds on cpu");
}
