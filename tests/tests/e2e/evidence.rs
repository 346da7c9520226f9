//! An acceptance's folder: what it survives, what `verify` sees in it, and what `report` shows.

use std::fs;
use std::io::{Read, Write};

use proofmark_protocol::Digest;
use proofmark_tests::project::Project;
use proofmark_tests::{RELEASE, Ran, command, run};
use serde_json::{Value, json};

use crate::campaign::*;

pub const FIRST_LEG: &str = "target/run/00004-leg.json.gz";

/// Rewrites a record as a careful forger would, with its hash in the manifest.
pub fn forge(project: &Project, name: &str, edit: impl FnOnce(&mut Value)) {
    let (honest, mut text) = (fs::read(project.path(name)).unwrap(), String::new());
    flate2::read::GzDecoder::new(&honest[..]).read_to_string(&mut text).unwrap();
    let mut record: Value = serde_json::from_str(&text).unwrap();
    edit(&mut record);
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    write!(packed, "{record}").unwrap();
    let forged = packed.finish().unwrap();
    project.write(name, &forged);
    let [old, new] = [honest, forged].map(|bytes| Digest::of(bytes).to_string());
    project.edit("target/run/manifest.json", &old, &new);
}

/// Takes the verdict off the end, as if the run had been killed just before it.
pub fn reopen(project: &Project) {
    let mut manifest: Value =
        serde_json::from_str(&project.read("target/run/manifest.json")).unwrap();
    let verdict = manifest["files"].as_array_mut().unwrap().pop().unwrap();
    fs::remove_file(project.path("target/run").join(verdict["name"].as_str().unwrap())).unwrap();
    project.write("target/run/manifest.json", manifest.to_string());
}

fn accepted() -> Project {
    let project = project();
    project.proofmark(ACCEPT).exits(0);
    project
}

#[test]
fn verify_names_each_altered_file_and_trusts_no_recorded_verdict() {
    let project = accepted();
    let (verify, honest) =
        (|| project.proofmark("verify target/run"), fs::read(project.path(FIRST_LEG)).unwrap());
    project.write(FIRST_LEG, "x");
    fs::rename(project.path("target/run/00005-begun.json"), project.path("target/aside")).unwrap();
    verify().exits(1).says("00004-leg.json.gz was altered; 00005-begun.json is missing");
    project.proofmark("report target/run").exits(1).says("was altered");
    project.write(FIRST_LEG, honest);
    fs::rename(project.path("target/aside"), project.path("target/run/00005-begun.json")).unwrap();
    verify().exits(0);

    forge(&project, FIRST_LEG, |record| {
        record["leg"]["levels"][0]["workload"] = json!(Digest::of("v2"))
    });
    verify().exits(1).says("verdict.json was altered: its evidence gives NOT_ACCEPTED");
    reopen(&project);
    verify().exits(1).says("ran another version of the workload");
}

#[test]
fn a_leg_that_shared_its_gpu_or_its_round_with_another_boot_is_kept_and_run_again() {
    for (pointer, value, void, more_starts) in [
        ("/leg/company/intruders", json!(["python (7)"]), 1, 1),
        ("/leg/boot_id", json!("an earlier boot"), 0, 1),
        ("/leg/company/display_clients", json!(["Xorg (7)"]), 0, 0),
    ] {
        let project = accepted();
        reopen(&project);
        forge(&project, FIRST_LEG, |record| *record.pointer_mut(pointer).unwrap() = value);
        verified(&project, if more_starts > 0 { 3 } else { 0 });
        project.proofmark(ACCEPT).exits(0).says(&format!("6 of 6 rounds, with {void} legs void"));
        assert_eq!(starts(&project).len(), GATE_STARTS + 6 + more_starts);
    }
}

#[test]
fn clocks_are_folded_over_the_generate_windows_and_an_outlier_wins_nothing() {
    let project = project();
    amend(&project, "at_least = 0.0001", "at_least = 1000");
    project.proofmark(ACCEPT).exits(1);
    reopen(&project);
    forge(&project, FIRST_LEG, |record| {
        let sample = |at: u32| json!({"timestamp": at, "busy_percent": if at < 10 { 0 } else { 100 }, "sclk_mhz": 9, "rss_bytes": 1});
        record["leg"]["samples"] = (0..35).map(sample).collect();
        record["leg"]["levels"][0]["window"] = json!([10, 35]);
    });
    forge(&project, "target/run/00006-leg.json.gz", |record| {
        record["leg"]["levels"][0]["timeline"][0][0] = json!(1u64 << 50);
    });
    let ran = project.proofmark("verify target/run").exits(1).says("c1: aggregate tok/s");
    let line = ran.stdout.lines().find(|line| line.contains("% busy")).unwrap();
    assert!(
        line.contains("100.0% busy, 9 MHz (25 samples)") && line.contains("71.4% busy"),
        "{line}"
    );
}

#[test]
fn a_full_disk_loses_no_finished_leg() {
    let project = accepted();
    reopen(&project);
    let before = fs::read(project.path(FIRST_LEG)).unwrap();
    let mut cramped = command("sh");
    cramped
        .args(["-c", "trap '' XFSZ; ulimit -f 1; exec \"$@\"", "sh"])
        .arg(RELEASE.join("proofmark"));
    run(cramped.args(ACCEPT.split(' ')).current_dir(project.path("")), "")
        .exits(3)
        .says("Every finished leg is kept");
    project.proofmark(ACCEPT).exits(0);
    assert_eq!(
        (starts(&project).len(), fs::read(project.path(FIRST_LEG)).unwrap()),
        (GATE_STARTS + 6, before)
    );
}

/// Stands in for rocprofv3: it writes a launch for every 50 us of the engine's life.
const PROFILER: &str = r#"#!/bin/sh
traced=$2
while [ "$1" != -- ]; do out=$1; shift; done; shift
now() { echo $(($(cut -d' ' -f1 /proc/uptime | tr -d . | sed 's/^0*//') * 10000000)); }
start=$(now); "$@" || exit; end=$(($(now) + 20000000))
columns=Dispatch_Id,Correlation_Id,Start_Timestamp,End_Timestamp
rows() { echo "$1,$columns"; seq "$start" 50000 "$end" | awk "{ print \"$2,\" NR, \$1, \$1, \$1 }" OFS=,; }
[ "$traced" != --hip-trace ] || rows Function hipGraphLaunch >"$out/1_hip_api_trace.csv"
rows Kernel_Name '<b>gemm' >"$out/1_kernel_trace.csv"
"#;

pub fn profile(project: &Project) -> Ran {
    profile_with(project, "--profile")
}

fn profile_with(project: &Project, flags: &str) -> Ran {
    install(project, "target/bin/rocprofv3", PROFILER);
    let path =
        format!("{}:{}", project.path("target/bin").display(), std::env::var("PATH").unwrap());
    run(project.verifier(&format!("{ACCEPT} {flags}")).env("PATH", path), "")
}

#[test]
fn a_profiled_leg_gives_no_throughput_and_the_report_keeps_text_as_text() {
    let project = project();
    stage(&project, "markup", 1);
    project.proofmark(ACCEPT).exits(0);
    let timed = verified(&project, 0);
    profile(&project).exits(0);
    let profiled = verified(&project, 0);
    assert_eq!(
        [&timed["figures"], &timed["comparisons"]],
        [&profiled["figures"], &profiled["comparisons"]]
    );
    project
        .proofmark("trace target/run/trace-13 target/run/trace-14")
        .exits(0)
        .says("matrix product");

    project.proofmark("report target/run").exits(0);
    let page = project.read("target/run/report.html");
    for part in
        ["Kill matrix", "Paired throughput", "Latency", "&lt;script&gt;alert", "&lt;b&gt;gemm"]
    {
        assert!(page.contains(part), "the page has no {part}");
    }
    assert!(["<script", "<b>", "src=", "href="].iter().all(|markup| !page.contains(markup)));
    verified(&project, 0);
}

#[test]
fn a_file_of_clock_samples_is_folded_however_it_was_saved() {
    let project = Project::empty();
    let line = |at: u32| {
        let (time, raw) = (format!("2026-01-01T01:00:{at:02}+01:00"), "0: 600Mhz\n1: 2873Mhz *");
        json!({"timestamp": time, "boot_id": "a", "busy_percent": if at < 10 { 0 } else { 100 }, "sclk_raw": raw})
    };
    let text = Vec::from_iter((0..35).map(|at| line(at).to_string())).join("\r\n\r\n");
    project.write("s.jsonl", format!("\u{feff}{text}"));
    let fold =
        |window: &str| project.proofmark(&format!("clocks s.jsonl --window 1767225610..{window}"));
    fold("2026-01-01T00:01:00Z")
        .exits(0)
        .says("100.0% busy, 2873 MHz (25 samples)")
        .says("including load: 71.4%");
    fold("1767225612").exits(3).says("no figure: 3 samples");
    project.edit("s.jsonl", "\"a\"", "\"b\"");
    fold("1767225699").exits(2).says("s.jsonl:3: this sample is of another boot");
}

#[test]
fn the_committed_example_verifies_on_any_machine() {
    let mut verify = command(RELEASE.join("proofmark"));
    verify.args(["verify", "examples/h100-balanced"]).current_dir(proofmark_tests::root());
    run(&mut verify, "").exits(0).says("ACCEPTED. every obligation is met").says("1980 MHz");
}

#[test]
fn output_that_cannot_be_written_is_an_error_and_no_panic() {
    let full = || fs::File::options().write(true).open("/dev/full").unwrap();
    let verifier = |arguments: &str| {
        let mut verifier = command(RELEASE.join("proofmark"));
        verifier.args(arguments.split(' ')).current_dir(proofmark_tests::root());
        verifier
    };
    let verify = "verify examples/h100-balanced";
    for arguments in [verify, "completions bash", "--help", "--version", "verify nowhere --json"] {
        for arguments in [arguments.into(), arguments.replace(" --json", "") + " --json"] {
            let ran = verifier(&arguments).stdout(full()).output().unwrap();
            let said = String::from_utf8(ran.stderr).unwrap();
            assert_eq!(ran.status.code(), Some(2), "{arguments}: {said}");
            assert!(said.contains("cannot write to standard output: No space"), "{said}");
        }
    }
    for arguments in [verify, "verify nowhere", "no-such-verb"] {
        let ran = verifier(arguments).stderr(full()).output().unwrap();
        assert_eq!(ran.status.code(), Some(2), "{arguments}");
    }
}

#[test]
fn a_profile_of_kernels_alone_gives_totals() {
    let project = project();
    profile_with(&project, "--profile --kernels-only").exits(0);
    let traced = project.proofmark("trace target/run/trace-13").exits(0);
    traced.says("matrix product").says("us in all").says("cannot show steps");
    project.proofmark("report target/run").exits(0);
    assert!(project.read("target/run/report.html").contains("us in all"));
}
