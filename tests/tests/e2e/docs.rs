//! The manual against the tree.

use proofmark_protocol::list_files;
use proofmark_tests::root;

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
            .map(|rest| root().join(&page).with_file_name(rest.split(')').next().unwrap()));
        for path in paths.chain(links) {
            assert!(path.exists(), "{page} names {}", path.display());
            checked += 1;
        }
    }
    assert!(checked > 20);
}
