//! Other engines as the candidate of a gate, and as its oracle.

use proofmark_tests::project::Project;
use proofmark_tests::server::Server;
use proofmark_tests::{RELEASE, command, run};
use serde_json::json;

use crate::campaign::{amend, comparator, install, relayed, with_spec};

const GATE: &str = "gate campaign.md";

fn server(adapter: &str, fault: &str) -> Project {
    let program = env!("CARGO_BIN_EXE_replay-server");
    let keys = format!(
        r#"adapter = "{adapter}"
revision = "e126687a9a828d513c01a07cd69f025f27d63280"
command = [{program:?}, "oracles/pins/qwen3-micro.short", "{fault}"]"#
    );
    with_spec(&comparator("server", &keys, 2))
}

/// Gates the project, which must earn a receipt, and returns that.
fn receipt(project: &Project) -> String {
    let report = project.proofmark(&format!("{GATE} --json")).exits(0).json_lines().remove(0);
    report["specs"][0]["receipt"].as_str().expect("there is a receipt").into()
}

#[test]
fn a_server_that_replays_the_oracle_passes_with_no_deviation_and_its_receipt_names_corruptions() {
    for adapter in ["vllm", "sglang"] {
        let project = server(adapter, "none");
        project.proofmark(GATE).exits(0).says("3/3").says("mean 0.000, p99 0.000, max 0.000");
        let path = receipt(&project);
        let receipt = project.read(&path);
        assert!(
            receipt.contains(r#""mutant_kind": "corruptions""#)
                && receipt.contains(r#""graph": "on""#)
        );
        project.proofmark(&format!("report {}", path.trim_end_matches("/receipt.json"))).exits(0);
    }
}

#[test]
fn a_servers_own_word_on_its_capacity_prompt_version_and_graphs_is_what_counts() {
    for adapter in ["vllm", "sglang"] {
        server(adapter, "smaller").proofmark(GATE).exits(1).says("slots = 4, and the engine has 3");
        server(adapter, "bos").proofmark(GATE).exits(1).says("the server changed the prompt");
        let project = server(adapter, "eager");
        assert!(project.read(&receipt(&project)).contains(r#""graph": "off""#));
        amend(&project, "e126687a9", "f126687a9");
        project
            .proofmark(GATE)
            .exits(1)
            .says("reports 0.1.dev1+ge126687a9, and the spec pins f126");
    }
}

#[test]
fn a_server_that_is_absent_dies_or_leaves_a_worker_does_not_pass() {
    server("vllm", "worker")
        .proofmark(GATE)
        .exits(1)
        .says("the server left processes behind: sleep");
    let project = server("vllm", "dies");
    project.proofmark(GATE).exits(1).says("out of memory");
    amend(&project, "replay-server", "no-server");
    project.proofmark(GATE).exits(3).says("no-server`: No such file");
}

#[test]
fn a_serial_server_is_not_concurrent_whenever_it_opens_and_closes_its_streams() {
    for fault in ["serial", "serial-early", "serial-late", "serial-buffered"] {
        server("vllm", fault).proofmark(GATE).exits(1).says("at most 1 overlapped");
    }
}

#[test]
fn too_few_compared_positions_are_no_pass() {
    let project = with_spec(&relayed("other"));
    amend(&project, "least_positions = 20", "least_positions = 2000");
    project.proofmark(GATE).exits(1).says("of 2000 needed");
}

#[test]
fn another_engine_is_an_oracle_only_if_it_repeats_itself() {
    let exact = r#"
[runs.own]
workload = "short"
concurrency = 2
[[claim]]
id = "same"
says = "The engine gives the other's tokens."
check = { rule = "exact", compare = "tokens", runs = ["other", "own"] }
kills = ["frozen-token"]"#;
    let project = with_spec(&(relayed("other") + exact));
    project.proofmark(GATE).exits(0).says("in 3 runs");
    project.write("target/other", "unrepeatable 1");
    project.proofmark(GATE).exits(1).says("the oracle `other` does not repeat itself");
    amend(&project, r#"kills = ["frozen-token"]"#, r#"corruptions = ["swapped-token"]"#);
    project.proofmark(GATE).exits(2).says("is about an engine whose source is here");
    amend(&project, r#"["other", "own"]"#, r#"["own", "other"]"#);
    project.proofmark(GATE).exits(2).says("cannot be another engine's oracle");
}

#[test]
fn a_server_that_scores_prompts_is_checked_past_the_tokens_that_it_makes() {
    let scored = |fault| {
        let project = server("vllm", fault);
        amend(&project, "rule = \"prefix\"", "rule = \"scored\"");
        amend(&project, ", least_positions = 20", "");
        amend(&project, "concurrency = 2", "concurrency = 1");
        project.proofmark(GATE)
    };
    scored("none").exits(0).says("3/3").says("a fault of decoding");
    scored("late-scores").exits(1).says("band");
}

#[test]
fn vllm_is_given_half_of_the_device_unless_its_command_says_otherwise() {
    let project = server("vllm", "dies");
    project.proofmark(GATE).exits(1).says("--gpu-memory-utilization=0.5");
    amend(&project, "\"dies\"", "\"dies\", \"--gpu_memory_utilization=0.8\"");
    assert!(!project.proofmark(GATE).exits(1).says("=0.8").stdout.contains("=0.5"));
}

#[test]
fn a_timeout_names_its_key_and_shows_the_engines_log() {
    let project =
        with_spec(&comparator("mute", "adapter = \"protocol\"\ncommand = [\"./mute\"]", 1));
    install(&project, "mute", "#!/bin/sh\necho compiling kernels >&2\nexec sleep 600");
    amend(&project, "timeout_s = 300", "timeout_s = 3");
    project.proofmark(GATE).exits(1).says("`timeout_s`").says("compiling kernels");
}

#[test]
fn an_override_that_only_an_engines_wrapper_sets_is_recorded_and_meets_no_architecture() {
    let keys = "adapter = \"protocol\"\ncommand = [\"./posing\"]";
    let project = with_spec(&comparator("posing", keys, 1));
    let engine = proofmark_tests::RELEASE.join("proofmark-engine");
    // The CPU back end, under the handshake of a gfx1100.
    let edits = r#"s/"backend":"cpu"/"backend":"hip"/; s/"site":"cpu"/"site":"physical"/;
        s/"architecture":"[^"]*"/"architecture":"gfx1100"/"#;
    let script = format!(
        "#!/bin/sh\nshift 3\n{engine:?} protocol --backend cpu \"$@\" | sed -u '{edits}'\n"
    );
    amend(&project, "scope.backends = [\"cpu\"]", "scope.backends = [\"hip\"]");
    install(
        &project,
        "posing",
        &script.replace("shift", "export HSA_OVERRIDE_GFX_VERSION=11.0.0; shift"),
    );
    project.commit();
    project.proofmark(GATE).exits(0).says("overridden to 11.0.0");
    assert!(project.read(&receipt(&project)).contains(r#""architecture.override": "11.0.0""#));
    amend(&project, "scope.backends", "scope.architectures = [\"gfx1100\"]\nscope.backends");
    project.proofmark(GATE).exits(3).says("unset HSA_OVERRIDE_GFX_VERSION, and run on gfx1100");
}

#[test]
fn vllm_is_told_to_wait_for_a_profiler_to_write_its_trace() {
    let project = Project::empty();
    install(
        &project,
        "vllm",
        "#!/bin/sh\necho \"$* worker=$VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS\"",
    );
    let start = |flags: &str| {
        project.proofmark(&format!(
            "adapter --profile=vllm --server=./vllm {flags}protocol --backend=cpu --model=."
        ))
    };
    start("--stop-seconds=900 ").says("--shutdown-timeout=900").says("worker=900");
    assert!(!start("").says("worker=").stderr.contains("--shutdown-timeout"));
}

#[test]
fn the_openai_adapter_counts_the_tokens_that_a_server_says_were_cached() {
    let server = Server::start("");
    let request = json!({"prompt": "x".repeat(70), "max_tokens": 2});
    let job = json!({"run": {"concurrency": 1, "requests": [request]}});
    let url = format!("--url=http://{}/v1", server.address);
    let mut adapter = command(RELEASE.join("proofmark"));
    adapter.args(["adapter", "--profile=openai", &url, "protocol", "--backend=cpu", "--model=."]);
    let replies = run(&mut adapter, &format!("{job}\n{job}\n")).exits(0).json_lines();
    let counts = replies.iter().filter_map(|it| it["done"]["counters"]["cached_tokens"].as_u64());
    assert_eq!(Vec::from_iter(counts), [0, 64]);
}
