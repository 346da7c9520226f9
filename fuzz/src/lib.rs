//! Every parser that this project wrote. Each has a folder of inputs that it accepts, in `samples/`.

use proofmark::parsers::Parser;

pub fn parsers() -> impl Iterator<Item = Parser> {
    proofmark::parsers::ALL.iter().chain(proofmark_engine::parsers::ALL).copied()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::path::Path;

    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    /// What parsers trip over, apart at spaces.
    const TEXTS: &str = "0 -1 1 3 65536 4294967296 18446744073709551615 1e999 nan null true [] {} \
        \"\" \" , = \n \r\n ``` [[ é \u{feff} .. * \0";
    /// Binary files keep their structure within this many bytes.
    const HEAD: usize = 8000;

    #[derive(Clone, Debug)]
    enum Edit {
        Cut,
        Set(u8),
        Insert(&'static str),
        /// In place of the next number.
        Renumber(&'static str),
        DropLine,
        RepeatLine,
    }

    fn edits() -> impl Strategy<Value = Vec<(Index, Edit)>> {
        let text = || select(Vec::from_iter(TEXTS.split(' ')));
        let edit = prop_oneof![
            1 => Just(Edit::Cut),
            3 => any::<u8>().prop_map(Edit::Set),
            2 => text().prop_map(Edit::Insert),
            6 => text().prop_map(Edit::Renumber),
            2 => Just(Edit::DropLine),
            1 => Just(Edit::RepeatLine),
        ];
        prop::collection::vec((any::<Index>(), edit), 1..3)
    }

    fn apply(mut bytes: Vec<u8>, (place, edit): (Index, Edit)) -> Vec<u8> {
        let at = place.index(bytes.len().min(HEAD) + 1);
        let next = |from: usize, is_it: fn(&u8) -> bool| {
            bytes[from..].iter().position(is_it).map_or(bytes.len(), |offset| from + offset)
        };
        let line = next(at, |byte| *byte == b'\n');
        let line = line..next(bytes.len().min(line + 1), |byte| *byte == b'\n');
        let number = next(at, u8::is_ascii_digit);
        let (range, new) = match edit {
            Edit::Cut => (at..bytes.len(), Vec::new()),
            Edit::Set(byte) => (at..bytes.len().min(at + 1), vec![byte]),
            Edit::Insert(text) => (at..at, text.into()),
            Edit::Renumber(text) => {
                (number..next(number, |byte| !byte.is_ascii_digit()), text.into())
            }
            Edit::DropLine => (line, Vec::new()),
            Edit::RepeatLine => (line.clone(), bytes[line].repeat(2)),
        };
        bytes.splice(range, new);
        bytes
    }

    #[test]
    fn a_released_launch_plan_opens() {
        let stored = include_bytes!("../../tests/released/0.1.0/launch-plan.jsonl");
        let (_, parse) = super::parsers().find(|(name, _)| *name == "plan").unwrap();
        assert!(parse(stored));
    }

    #[test]
    fn every_parser_accepts_its_samples_and_answers_damaged_ones_without_a_panic() {
        for (name, parse) in super::parsers() {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples").join(name);
            let mut paths = Vec::from_iter(folder.read_dir().unwrap().map(|it| it.unwrap().path()));
            paths.sort();
            let samples = Vec::from_iter(paths.iter().map(|path| std::fs::read(path).unwrap()));
            assert!(samples.iter().all(|sample| parse(sample)), "{name} refuses a sample");
            let config = Config {
                rng_seed: RngSeed::Fixed(1),
                failure_persistence: None,
                ..Config::default()
            };
            let (cases, refused) = ((any::<Index>(), edits()), Cell::new(0));
            let outcome = TestRunner::new(config).run(&cases, |(which, edits)| {
                let damaged = edits.into_iter().fold(which.get(&samples).clone(), apply);
                refused.set(refused.get() + usize::from(!parse(&damaged)));
                Ok(())
            });
            assert!(
                outcome.is_ok() && refused.get() > 20,
                "{name}: {refused:?} refused; {outcome:?}"
            );
        }
    }
}
