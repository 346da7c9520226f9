//! Finds the mutants that one check catches, by switching many on at once.
//!
//! Most checks hold under most mutants that reach them, so one run can clear hundreds. A mutant is
//! caught only in a run of its own. Two faults that cancel can thus cost a kill, and never earn one.

use anyhow::Result;

/// A group that fails is split into this many. That costs little more than the best choice both
/// when one of its mutants is at fault, and when all are.
const PARTS: usize = 4;

/// What a check made of a group.
pub enum Answer<M> {
    /// `hidden` are those that did not fire, since another had replaced their code or skipped it.
    Holds {
        hidden: Vec<M>,
    },
    DoesNotHold,
}

/// Runs groups until each mutant has fired in one that holds, or has run alone. `is_open` drops
/// those that have been caught elsewhere in the meantime.
pub fn sift<M: Copy>(
    mutants: Vec<M>,
    is_open: impl Fn(&M) -> bool,
    mut run: impl FnMut(&[M]) -> Result<Answer<M>>,
) -> Result<()> {
    let mut groups = vec![mutants];
    while let Some(mut group) = groups.pop() {
        group.retain(&is_open);
        if group.is_empty() {
            continue;
        }
        match run(&group)? {
            _ if group.len() == 1 => {}
            Answer::Holds { hidden } if hidden.len() < group.len() => groups.push(hidden),
            _ => groups.extend(group.chunks(group.len().div_ceil(PARTS)).map(Vec::from)),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Returns those that failed alone, and the number of runs. An even mutant hides the next one.
    fn sifted(count: usize, faulty: &BTreeSet<usize>) -> (BTreeSet<usize>, usize) {
        let mut caught = BTreeSet::new();
        let mut runs = 0;
        let run = |group: &[usize]| {
            runs += 1;
            let is_hidden = |it: &usize| it % 2 == 1 && group.contains(&(it - 1));
            let (hidden, fired): (Vec<_>, Vec<_>) = group.iter().copied().partition(is_hidden);
            if !fired.iter().any(|it| faulty.contains(it)) {
                return Ok(Answer::Holds { hidden });
            }
            caught.extend(group.first().filter(|_| group.len() == 1));
            Ok(Answer::DoesNotHold)
        };
        sift(Vec::from_iter(0..count), |_| true, run).unwrap();
        (caught, runs)
    }

    #[test]
    fn every_faulty_mutant_fails_alone_even_if_another_hides_it() {
        for pattern in 0..1 << 9 {
            let faulty = BTreeSet::from_iter((0..9).filter(|bit| pattern >> bit & 1 == 1));
            assert_eq!(sifted(9, &faulty).0, faulty);
        }
    }

    #[test]
    fn survivors_share_their_runs() {
        assert_eq!(sifted(256, &BTreeSet::new()).1, 2);
        assert!(sifted(256, &[77].into()).1 < 30);
        assert!(sifted(256, &BTreeSet::from_iter(0..256)).1 < 256 * 3 / 2);
    }

    #[test]
    fn a_group_in_which_none_fires_is_split_and_a_caught_mutant_is_not_run() {
        let mut seen = Vec::new();
        let run = |group: &[u8]| {
            seen.push(group.to_vec());
            Ok(Answer::Holds { hidden: group.to_vec() })
        };
        sift(vec![1, 2, 3], |it| *it != 2, run).unwrap();
        assert_eq!(seen, [vec![1, 3], vec![3], vec![1]]);
    }
}
