//! Finds the mutants that one check catches, by switching many on at once.
//!
//! Most checks hold under most mutants that reach them, so one run can clear hundreds. A mutant is
//! caught only in a run of its own. Two faults that cancel can thus cost a kill, and never earn one.

use anyhow::Result;
use rayon::prelude::*;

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
/// those that have been caught elsewhere in the meantime. A job that has no check of its own helps with the parts.
pub fn sift<M: Copy + Send + Sync>(
    mut group: Vec<M>,
    is_open: &(impl Fn(&M) -> bool + Sync),
    run: &(impl Fn(&[M]) -> Result<Answer<M>> + Sync),
) -> Result<()> {
    group.retain(is_open);
    if group.is_empty() {
        return Ok(());
    }
    match run(&group)? {
        _ if group.len() == 1 => Ok(()),
        Answer::Holds { hidden } if hidden.len() < group.len() => sift(hidden, is_open, run),
        _ => {
            let parts = group.par_chunks(group.len().div_ceil(PARTS)).with_max_len(1);
            parts.try_for_each(|part| sift(part.to_vec(), is_open, run))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Mutex;

    use super::*;

    /// Returns those that failed alone, and the number of runs. An even mutant hides the next one.
    fn sifted(count: usize, faulty: &BTreeSet<usize>) -> (BTreeSet<usize>, usize) {
        let seen = Mutex::new((BTreeSet::new(), 0));
        let run = |group: &[usize]| {
            let (caught, runs) = &mut *seen.lock().unwrap();
            *runs += 1;
            let is_hidden = |it: &usize| it % 2 == 1 && group.contains(&(it - 1));
            let (hidden, fired): (Vec<_>, Vec<_>) = group.iter().copied().partition(is_hidden);
            if !fired.iter().any(|it| faulty.contains(it)) {
                return Ok(Answer::Holds { hidden });
            }
            caught.extend(group.first().filter(|_| group.len() == 1));
            Ok(Answer::DoesNotHold)
        };
        sift(Vec::from_iter(0..count), &|_| true, &run).unwrap();
        seen.into_inner().unwrap()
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
        let seen = Mutex::new(Vec::new());
        let run = |group: &[u8]| {
            seen.lock().unwrap().push(group.to_vec());
            Ok(Answer::Holds { hidden: group.to_vec() })
        };
        sift(vec![1, 2, 3], &|it| *it != 2, &run).unwrap();
        let mut seen = seen.into_inner().unwrap();
        seen.sort();
        assert_eq!(seen, [vec![1], vec![1, 3], vec![3]]);
    }
}
