use std::process::Command;

use super::*;

const MAIN: &str = r#"fn main() {
    let mut total = (1 + 2) * 10;
    total += 5;
    if total > 1000 { total = 7 - 1; }
    print!("{total} {}", include_str!("../text/word.txt"));
}"#;

fn sources() -> Sources {
    [("src/main.rs".into(), MAIN.into()), ("text/word.txt".into(), "a \"cat\"".into())].into()
}

fn mutant(id: &str, file: &str, anchor: &str, replacement: &str) -> Mutant {
    let [id, file, anchor, replacement] = [id, file, anchor, replacement].map(String::from);
    Mutant {
        id,
        fault: String::new(),
        backends: Vec::new(),
        file,
        anchor,
        replacement,
        alone: false,
        defined_in: String::new(),
    }
}

fn written(weave: &Weave) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in sources().into_iter().chain(weave.edited.clone()) {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    folder
}

#[test]
fn one_build_holds_nested_statement_and_text_mutants() {
    let mutants = [
        mutant("inner", "src/main.rs", "1 + 2", "1 + 3"),
        mutant("outer", "src/main.rs", "(1 + 2) * 10", "0"),
        mutant("deleted", "src/main.rs", "total += 5;", ""),
        mutant("doubled", "src/main.rs", "total += 5;", "total += 10;"),
        mutant("unreached", "src/main.rs", "7 - 1", "8"),
        mutant("text", "text/word.txt", "cat", "dog"),
        mutant("article", "text/word.txt", "a \"", "the \""),
        mutant("overlapping", "text/word.txt", "at\"", "ow\""),
    ];
    let weave = Weave::new(&sources(), &mutants);
    let folder = written(&weave);
    let mut rustc = Command::new("rustc");
    assert!(
        rustc.args(["-Awarnings", "src/main.rs"]).current_dir(&folder).status().unwrap().success()
    );
    for (id, printed, fired) in [
        ("", "35 a \"cat\"", false),
        ("inner", "45 a \"cat\"", true),
        ("outer", "5 a \"cat\"", true),
        ("deleted", "30 a \"cat\"", true),
        ("doubled", "40 a \"cat\"", true),
        ("unreached", "35 a \"cat\"", false),
        ("text", "35 a \"dog\"", true),
        ("inner,doubled,text", "50 a \"dog\"", true),
        ("text,article", "35 the \"dog\"", true),
        ("text,overlapping", "35 a \"cow\"", true),
        (SURVEY, "35 a \"cat\"", true),
    ] {
        let marker = folder.path().join(format!("fired-{id}"));
        let output = Command::new(folder.path().join("main"))
            .env(ACTIVE_VARIABLE, id)
            .env(FIRED_VARIABLE, &marker)
            .output()
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), printed, "{id}");
        assert_eq!(marker.exists(), fired, "{id}");
    }
    let fired = |ids| std::fs::read_to_string(folder.path().join(format!("fired-{ids}"))).unwrap();
    assert_eq!(fired(SURVEY), "outer\ninner\ndeleted\ndoubled\noverlapping\ntext\narticle\n");
    assert_eq!(fired("text,overlapping"), "overlapping\n");
}

#[test]
fn edits_that_cannot_count_are_invalid() {
    for (anchor, replacement, why) in [
        ("1 + 2", "1+2", "changes nothing"),
        ("total", "sum", "more than once"),
        ("total += 6;", "", "nearest is line 3: total += 5;"),
    ] {
        let weave = Weave::new(&sources(), &[mutant("m", "src/main.rs", anchor, replacement)]);
        assert!(weave.invalid["m"].contains(why), "{weave:?}");
        assert!(weave.edited.is_empty());
    }
}

#[test]
fn a_compile_error_is_traced_to_its_mutant() {
    let mutants =
        [mutant("a", "src/main.rs", "1 + 2", "3"), mutant("b", "src/main.rs", "7 - 1", "no")];
    let weave = Weave::new(&sources(), &mutants);
    let blame = |place: &str| weave.blame(&format!("error: --> {place} | ...")).map(String::as_str);
    let places = ["src/main.rs:1:1", "src/main.rs:2:99", "src/main.rs:4:99", "src/other.rs:4:99"];
    assert_eq!(places.map(blame), [None, Some("a"), Some("b"), None]);
}

#[test]
fn an_error_in_a_changed_operator_is_told_from_one_beside_it() {
    let change = |id: &str, old: &str, new: &str| {
        let start = MAIN.find(old).unwrap();
        let range = start..start + old.len();
        Change { id: id.into(), file: "src/main.rs".into(), range, replacement: new.into() }
    };
    let changes = [change("fits", "+", "*"), change("unfit", "*", "&&"), change("late", ">", "<")];
    let weave = Weave::of_changes(&sources(), &changes).unwrap();
    let folder = written(&weave);
    let log = Command::new("rustc").arg("src/main.rs").current_dir(&folder).output().unwrap();
    let mut culprits = weave.culprits(&String::from_utf8_lossy(&log.stderr));
    culprits.retain(|culprit| culprit.is_unviable);
    culprits.dedup();
    assert_eq!(culprits, [Culprit { id: "unfit".into(), is_unviable: true }]);
    let beside =
        weave.culprits("warning: x\n --> src/main.rs:2:99\nerror: y\n --> src/main.rs:5:9");
    assert_eq!(beside, [Culprit { id: "late".into(), is_unviable: false }]);
}

#[test]
fn a_straddling_edit_builds_alone() {
    let mutants =
        [mutant("a", "src/main.rs", "1 + 2", "3"), mutant("b", "src/main.rs", "2) * 10", "2) * 9")];
    let weave = Weave::new(&sources(), &mutants);
    assert_eq!(weave.woven, ["a"]);
    assert!(weave.alone["b"]["src/main.rs"].contains("(1 + 2) * 9;"));
}
