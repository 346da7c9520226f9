//! Mutants of a program in C, which `make` builds.

use proofmark_tests::project::Project;

const MUTANTS: &str = r#"format = 1
[[mutant]]
id = "subtracts"
fault = "It subtracts."
backends = ["cpu"]
file = "add.c"
anchor = "a + b"
replacement = "(PROOFMARK_FIRED(), a - b)"
[[mutant]]
id = "multiplies"
fault = "It multiplies."
backends = ["cpu"]
file = "add.c"
anchor = "a + b"
replacement = "a * b"
[[mutant]]
id = "unreached"
fault = "A negative number gives one."
backends = ["cpu"]
file = "add.c"
anchor = "return 0"
replacement = "return PROOFMARK_FIRED(), 1"
"#;

const SPEC: &str = r#"```toml
format = 1
scope.backends = ["cpu"]
[[claim]]
id = "adds"
says = "Two and three make five."
check = { rule = "command", run = ["sh", "check.sh"], passes = "right", fails = "wrong", files = ["check.sh"] }
kills = ["subtracts", "multiplies"]
```
"#;

/// Each compilation adds a line to `target/compiled`.
fn project() -> Project {
    let project = Project::empty();
    let log = project.path("target/compiled");
    project.write("target/compiled", "");
    project.write(".gitignore", "/target\n/adder\n*.o\n");
    let rules = "adder: main.o add.o\n\tcc -o $@ $^\n%.o: %.c\n\tcc -c $<";
    project.write("Makefile", format!("{rules}\n\techo $< >> '{}'\n", log.display()));
    project.write("add.c", "int add(int a, int b) { if (a < 0) return 0; return a + b; }\n");
    let main = "int add(int, int);\nint main(void) { printf(\"%d\\n\", add(2, 3)); }\n";
    project.write("main.c", format!("#include <stdio.h>\n{main}"));
    let check = "sum=$(\"$PROOFMARK_ENGINE\") || exit\n[ \"$sum\" = 5 ] && echo right && exit";
    project.write("check.sh", format!("{check}\necho wrong; exit 1\n"));
    project.write("mutants/all.toml", MUTANTS);
    project.write("adds.md", SPEC);
    project.write(
        "proofmark.toml",
        r#"format = 1
catalogue = "mutants"
engine = { build = ["make"], binary = "adder", inputs = ["Makefile", "add.c", "main.c"] }
suites.default = ["adds.md"]"#,
    );
    project.commit();
    project
}

#[test]
fn the_scratch_copy_compiles_an_unchanged_file_once_for_all_mutants() {
    let project = project();
    project.proofmark("gate").exits(0).says("2/2").says("  receipt: ");
    let compiled = |name| project.read("target/compiled").lines().filter(|it| *it == name).count();
    // Both counts include the working tree's own build, and that of `add.c` the control's.
    assert_eq!([compiled("main.c"), compiled("add.c")], [2, 4]);
}

#[test]
fn a_mutant_whose_line_does_not_run_is_told_from_one_that_survives() {
    let project = project();
    project.edit("adds.md", "\"multiplies\"", "\"unreached\"");
    project.proofmark("gate").exits(1).says("never fired");
    project.edit("mutants/all.toml", "(PROOFMARK_FIRED(), a - b)", "(PROOFMARK_FIRED(), b + a)");
    project.proofmark("gate").exits(1).says("`subtracts` survived");
}
