use proofmark_protocol::{Digest, Site};

use crate::evidence::Evidence;
use crate::judge::fixtures::Wanted::{Guard, Holds, Pending};
use crate::judge::fixtures::{check, claimed};
use crate::plan::{Adapter, Comparator, Compare, Rule};

fn built() -> Evidence {
    claimed(Rule::Exact(Compare::Tokens), &["a", "b"])
}

fn installed(adapter: Adapter) -> Evidence {
    let mut evidence = built();
    evidence.install("a", "x", adapter);
    evidence.install("b", "x", adapter);
    evidence
}

fn ask(evidence: &mut Evidence, setting: &str, value: &str) {
    evidence.trial_mut("b").settings.insert(setting.into(), value.into());
}

fn comparator(evidence: &mut Evidence) -> &mut Comparator {
    evidence.plan.comparators.get_mut("x").unwrap()
}

fn eager_on_a_gpu(evidence: &mut Evidence) {
    evidence.shipped.backend = "hip".into();
    evidence.resolve("a", "backend", "hip");
    evidence.resolve("b", "backend", "hip");
    evidence.resolve("b", "graph", "off");
    evidence.answer_mut("b").summary.counters = [("eager_steps".into(), 3)].into();
}

#[test]
fn every_engine_has_the_asked_settings_the_pinned_model_and_one_device_of_the_right_kind() {
    let engines: [fn() -> Evidence; 3] =
        [built, || installed(Adapter::Proofmark), || installed(Adapter::Protocol)];
    for engine in engines {
        check(
            engine,
            &[
                (|e| ask(e, "slots", "2"), Holds("")),
                (|e| ask(e, "graph", "auto"), Holds("")),
                (|e| ask(e, "kv-tokens", "64"), Holds("")),
                (|e| ask(e, "kv-tokens", "33"), Holds("")),
                (
                    |e| ask(e, "kv-tokens", "65"),
                    Guard("asked for kv-tokens = 65, and the engine has 64"),
                ),
                (|e| ask(e, "slots", "1"), Guard("asked for slots = 1, and the engine has 2")),
                (|e| ask(e, "overlap", "auto"), Guard("has no such setting")),
                (|e| e.resolve("b", "backend", "hip"), Guard("asked for backend = cpu")),
                (
                    |e| e.identity_mut("b").model_files.clear(),
                    Guard("config.json, which the engine did not read"),
                ),
                (
                    |e| {
                        drop(e.identity_mut("b").model_files.insert("extra".into(), Digest::of("")))
                    },
                    Guard("extra has SHA-256"),
                ),
                (|e| e.plan.architectures = vec!["gfx1151".into(), "x86_64".into()], Holds("")),
                (
                    |e| e.plan.architectures = vec!["gfx1151".into()],
                    Pending("this device is x86_64: run on gfx1151"),
                ),
                (|e| e.hello_mut("b").device.name.clear(), Guard("other trials ran elsewhere")),
            ],
        );
    }
}

#[test]
fn an_engine_with_the_full_interface_takes_its_cache_and_revision_as_given() {
    let engines: [fn() -> Evidence; 2] = [built, || installed(Adapter::Proofmark)];
    for engine in engines {
        check(
            engine,
            &[
                (|e| ask(e, "kv-tokens", "32"), Guard("asked for kv-tokens = 32")),
                (
                    |e| e.hello_mut("b").model.revision = Some("abc".into()),
                    Guard("is at abc, and the spec pins no revision"),
                ),
                (eager_on_a_gpu, Holds("")),
            ],
        );
    }
    check(
        || installed(Adapter::Protocol),
        &[
            (|e| ask(e, "kv-tokens", "32"), Holds("")),
            (|e| e.hello_mut("b").model.revision = Some("abc".into()), Holds("")),
            (eager_on_a_gpu, Guard("`b` runs eager")),
            (
                |e| {
                    eager_on_a_gpu(e);
                    e.plan.claims[0].trials[1] = e.plan.claims[0].trials[0].clone()
                },
                Holds(""),
            ),
        ],
    );
}

#[test]
fn a_built_engine_is_known_by_its_source_and_an_installed_one_by_its_version() {
    check(
        built,
        &[(|e| e.hello_mut("b").build = Digest::of("old"), Pending("the engine is stale"))],
    );
    check(
        || installed(Adapter::Protocol),
        &[
            (|e| e.resolve("b", "version", "1.0+rocm7"), Holds("")),
            (
                |e| {
                    comparator(e).version = Some("1.0+a".into());
                    e.resolve("a", "version", "1.0+a");
                    e.resolve("b", "version", "1.0+a")
                },
                Holds(""),
            ),
            (|e| e.resolve("b", "version", "1.01"), Guard("reports 1.01, and the spec pins 1.0")),
            (|e| drop(e.hello_mut("b").settings.remove("version")), Guard("reports no version")),
            (|e| comparator(e).revision = Some("a".repeat(40)), Guard("and the spec pins aaaa")),
            (|e| e.hello_mut("b").build = e.shipped.build.clone(), Holds("")),
        ],
    );
    check(
        || installed(Adapter::Proofmark),
        &[(
            |e| e.hello_mut("b").build = e.shipped.build.clone(),
            Guard("so mutants must check it"),
        )],
    );
}

#[test]
fn engines_may_name_one_device_differently() {
    check(
        built,
        &[(
            |e| {
                e.install("a", "x", Adapter::Protocol);
                e.hello_mut("a").device.name.clear()
            },
            Holds(""),
        )],
    );
}

#[test]
fn released_evidence_holds_only_a_built_engine_to_the_architecture() {
    let released = |evidence: &mut Evidence| {
        evidence.plan.safeguards.clear();
        evidence.plan.architectures = vec!["gfx1151".into()];
    };
    check(built, &[(released, Pending("run on gfx1151"))]);
    check(|| installed(Adapter::Protocol), &[(released, Holds(""))]);
}

#[test]
fn an_overridden_chip_meets_no_architecture_whatever_it_calls_itself() {
    for mut evidence in [built(), installed(Adapter::Protocol)] {
        for trial in ["a", "b"] {
            evidence.hello_mut(trial).device.site = Site::Physical;
            evidence.hello_mut(trial).device.architecture = "gfx1100".into();
            evidence.resolve(trial, "architecture.override", "11.0.0");
        }
        Holds("").assert(&evidence.finding());
        evidence.plan.architectures = vec!["gfx1100".into()];
        Pending("unset HSA_OVERRIDE_GFX_VERSION, and run on gfx1100").assert(&evidence.finding());
    }
}
