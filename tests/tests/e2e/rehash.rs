//! `proofmark rehash`.

use crate::campaign::{SPEC, relayed, with_spec};

#[test]
fn a_wrong_hash_is_mended_and_every_other_byte_of_the_spec_stays() {
    let project = with_spec(&format!("# A comment.\n{}", relayed("other")));
    let right = format!("Some prose.\n\n{}", project.read(SPEC));
    project.write(SPEC, right.replace("706f4a44", "00000000"));
    project.proofmark("rehash campaign.md").exits(0).says("Wrote campaign.md");
    assert_eq!(project.read(SPEC), right);
    project.proofmark("rehash campaign.md").exits(0).says("has these already");
}

#[test]
fn a_model_that_is_absent_leaves_the_spec_as_it_was() {
    let project = with_spec(&relayed("other"));
    project.edit(SPEC, "models/qwen3-micro", "models/none");
    let before = project.read(SPEC);
    project.proofmark("rehash campaign.md").exits(3).says("models/none");
    assert_eq!(project.read(SPEC), before);
}

#[test]
fn the_index_of_an_earlier_save_in_shards_is_left_out() {
    const INDEX: &str = "model.safetensors.index.json";
    const SINGLE: &str = "specs/fixtures/models/qwen3-micro/model.safetensors";
    let project = with_spec(&relayed("other"));
    project.write(&format!("specs/fixtures/models/qwen3-micro/{INDEX}"), "{}");
    project.write(SINGLE, "");
    project.proofmark("rehash campaign.md").exits(0);
    assert!(!project.read(SPEC).contains(INDEX));
    std::fs::remove_file(project.path(SINGLE)).unwrap();
    project.proofmark("rehash campaign.md").exits(0);
    assert!(project.read(SPEC).contains(INDEX));
}
