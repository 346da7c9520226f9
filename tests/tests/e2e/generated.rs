//! `mutate --generated` and `--faults`, on a program of a few lines that rustc builds.

use proofmark_tests::project::Project;
use proofmark_tests::{command, run};
use serde_json::Value;

const PROJECT: &str = r#"format = 1
catalogue = "catalogue"
red_records = "red"
suites = { default = ["spec.md"] }

[engine]
build = ["rustc", "--edition=2021", "--out-dir=target", "src/main.rs"]
binary = "target/main"
inputs = ["src"]

[generated]
sources = { cpu = ["src/formula.txt"] }
equivalent = "equivalent.toml"
unviable = "no such operator"
"#;
/// It reads its formula at run time, as an engine compiles its kernels.
const MAIN: &str = r#"fn main() {
    let words = Vec::from_iter(include_str!("formula.txt").split_whitespace());
    let number = |at: usize| words[at].parse::<u32>().unwrap();
    if words[1] != "*" {
        eprintln!("no such operator");
        std::process::exit(1);
    }
    let product = number(0) * number(2);
    if product > 1000 {
        return drop(product - 1000);
    }
    println!("{product}");
}
"#;
const SPEC: &str = r#"```toml
format = 1
scope = { backends = ["cpu"] }

[[claim]]
id = "product"
says = "It prints the product."
kills = ["sum"]
check = { rule = "command", run = ["sh", "check.sh"], files = ["check.sh"], passes = "right", fails = "wrong" }
```
"#;
const CHECK: &str = r#"said=$("$PROOFMARK_ENGINE") || exit 2
[ -n "$said" ] || exit 2
[ "$said" = 42 ] && echo right || { echo wrong; exit 1; }
"#;

fn catalogue(mutants: &[[&str; 3]]) -> String {
    let entries = mutants.iter().map(|[id, anchor, replacement]| {
        format!(
            "[[mutant]]\nid = '{id}'\nfault = 'A fault.'\nbackends = ['cpu']\nfile = 'src/main.rs'\n\
             anchor = '{anchor}'\nreplacement = '{replacement}'\n"
        )
    });
    format!("format = 1\n{}", String::from_iter(entries))
}

const SUM: [&str; 3] = ["sum", "number(0) * number(2)", "number(0) + number(2)"];

fn project() -> Project {
    let project = Project::empty();
    project.write("proofmark.toml", PROJECT);
    project.write("src/main.rs", MAIN);
    project.write("src/formula.txt", "6 * 7\n0\n");
    project.write("spec.md", SPEC);
    project.write("check.sh", CHECK);
    project.write("catalogue/all.toml", catalogue(&[SUM]));
    project.write("equivalent.toml", "format = 1\n");
    project.commit();
    project
}

fn outcomes(report: &Value) -> Vec<&str> {
    let rows = report["mutants"].as_array().unwrap();
    rows.iter().map(|row| row["outcome"].as_str().unwrap()).collect()
}

#[test]
fn a_survivor_fails_the_run_until_it_is_set_aside_with_a_reason() {
    let project = project();
    let report = project.proofmark("mutate --generated --json").exits(1).json_lines().remove(0);
    assert_eq!(outcomes(&report), ["killed", "unviable", "killed", "survived"]);
    let survivor = &report["mutants"][3]["id"];
    let set_aside = |reason: &str| {
        let entry = format!("[[equivalent]]\nreason = '{reason}'\nmutants = [{survivor}]\n");
        project.write("equivalent.toml", format!("format = 1\n{entry}"));
    };
    set_aside(" ");
    project.proofmark("mutate --generated").exits(2).says("give a reason");
    set_aside("Nothing reads it.");
    project.write("src/formula.txt", "\n6 * 7\n0\n");
    project.proofmark("mutate --generated").exits(0).says("caught 2 of 2 mutants");
}

#[test]
fn each_fault_of_a_file_gets_its_own_outcome_and_shards_merge() {
    let project = project();
    let faults = [
        SUM,
        ["a-type-error", "product > 1000", "product > true"],
        ["b-too-late", "product > 1000", "product > 2000"],
        ["c-unreached", "product - 1000", "product"],
        ["d-no-expression", "let product", "let mut product"],
    ];
    project.write("faults.toml", catalogue(&faults));
    let whole = project.proofmark("mutate --faults faults.toml --json").exits(1);
    let expected = ["unviable", "survived", "unreached", "survived", "killed"];
    assert_eq!(outcomes(&whole.json_lines()[0]), expected);
    for shard in [1, 2] {
        let part =
            project.proofmark(&format!("mutate --faults faults.toml --shard {shard}/2 --json"));
        project.write(&format!("target/{shard}.json"), part.exits(0).stdout);
    }
    project.proofmark("mutate --generated --merge target/1.json").exits(2).says("each of 2 shards");
    let merged = project.proofmark("mutate --generated --merge target/1.json target/2.json");
    merged.exits(1).says("caught 1 of 4 mutants").says("src/main.rs: 10").says("b-too-late");
}

#[test]
fn a_check_that_fails_with_no_mutant_kills_nothing() {
    let project = project();
    project.write("src/formula.txt", "6 * 8\n");
    project.proofmark("mutate --generated").exits(1).says("does not hold with no mutant");
}

#[test]
fn a_slow_start_is_a_hang_on_a_cpu_and_not_where_kernels_are_compiled() {
    let project = project();
    let slow = "({ std::thread::sleep(std::time::Duration::from_secs(6)); number(0) })";
    for (backend, outcome) in [("cpu", "timed_out"), ("hip", "survived")] {
        project.write("spec.md", SPEC.replace("cpu", backend));
        project.write("catalogue/all.toml", catalogue(&[SUM]).replace("cpu", backend));
        project.write(
            "faults.toml",
            catalogue(&[["slow", "number(0)", slow]]).replace("cpu", backend),
        );
        let report = project.proofmark("mutate --faults faults.toml --json").json_lines().remove(0);
        assert_eq!(outcomes(&report), [outcome]);
    }
}

#[test]
fn a_bundle_runs_the_generated_mutants_that_were_built_into_it() {
    let project = project();
    project.write(".gitignore", "target\n");
    project.commit();
    let mutate = |flags: &str| {
        let mut mutate = command(project.path("target/bundle/bin/proofmark"));
        mutate.arg("mutate").args(flags.split(' ')).current_dir(project.path("target/bundle"));
        run(&mut mutate, "")
    };
    project.proofmark("bundle").exits(0);
    mutate("--generated").exits(2).says("bundle --generated cpu");
    std::fs::remove_dir_all(project.path("target/bundle")).unwrap();
    project.proofmark("bundle --generated cpu").exits(0);
    let report = mutate("--generated --json").exits(1).json_lines().remove(0);
    assert_eq!(outcomes(&report), ["killed", "unviable", "killed", "survived"]);
    mutate("--faults catalogue/all.toml").exits(2).says("a bundle has none");
}

#[test]
fn another_check_can_take_up_what_a_run_has_missed() {
    let project = project();
    let noisy = ["talks", "number(2)", "dbg!(number(2))"];
    let faults = [SUM, noisy, ["unseen", "product - 1000", "0"]];
    project.write("faults.toml", catalogue(&faults));
    let first = project.proofmark("mutate --faults faults.toml --json").exits(1);
    assert_eq!(outcomes(&first.json_lines()[0]), ["killed", "survived", "unreached"]);
    project.write("target/first.json", first.stdout);

    // This check cannot see the sum, so only the first report can say that it was killed.
    let quiet = r#"[ "$("$PROOFMARK_ENGINE" 2>&1 | wc -l)" = 1 ]"#;
    project.write("check.sh", CHECK.replace(r#"[ "$said" = 42 ]"#, quiet));
    let again = "mutate --faults faults.toml --missed-in target/first.json";
    let second = project.proofmark(&format!("{again} --json")).exits(1);
    assert_eq!(outcomes(&second.json_lines()[0]), ["killed", "killed", "unreached"]);
    project.write("target/second.json", second.stdout);
    project.write("check.sh", CHECK);
    let both = "--missed-in target/second.json --missed-in target/first.json";
    project
        .proofmark(&format!("mutate --faults faults.toml {both}"))
        .exits(1)
        .says("caught 2 of 3");

    let shard = project.proofmark("mutate --faults faults.toml --shard 1/2 --json");
    project.write("target/shard.json", shard.stdout);
    let unlike = "--missed-in target/shard.json --missed-in target/first.json";
    project
        .proofmark(&format!("mutate --faults faults.toml {unlike}"))
        .exits(2)
        .says("with --merge");

    project.write("faults.toml", catalogue(&[["sum", SUM[1], "42"]]));
    project.proofmark(again).exits(2).says("of other mutants");
    project.write("faults.toml", catalogue(&faults));
    project.write("src/formula.txt", "7 * 6\n0\n");
    project.proofmark(again).exits(2).says("of another build");
}

#[test]
fn a_mutant_that_finds_something_absent_is_caught_where_the_control_finds_it_present() {
    let project = project();
    project.write("check.sh", CHECK.replacen("exit 2", "exit 3", 1));
    project.write(
        "faults.toml",
        catalogue(&[["gives-up", "number(0)", "std::process::exit(1) as u32"]]),
    );
    let report = project.proofmark("mutate --faults faults.toml --json").exits(0);
    assert_eq!(outcomes(&report.json_lines()[0]), ["crashed"]);
}

#[test]
fn what_a_stand_in_cannot_run_is_not_caught() {
    let project = project();
    let stops = r#"({ eprintln!("no such opcode"); std::process::exit(1) as u32 })"#;
    project.write("faults.toml", catalogue(&[["stops", "number(0)", stops]]));
    for (setting, outcome) in [("", "crashed"), ("unsupported = 'no such opcode'", "survived")] {
        project.write("proofmark.toml", format!("{PROJECT}{setting}\n"));
        let report = project.proofmark("mutate --faults faults.toml --json").json_lines().remove(0);
        assert_eq!(outcomes(&report), [outcome]);
    }
}
