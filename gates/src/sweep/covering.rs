//! The covering set: a few draws, among which every pair of choices meets.
//!
//! It is committed, so its files must be small. A large model can only be a seeded one here, and the
//! pairs of a large size with a real file are left to the sweep.

use std::collections::BTreeSet;

use proofmark_protocol::Dice;

use super::case::{cost, within};
use super::choices::{
    ALL_BLOCK_TYPES, AXES, Axis, Choice, Choices, EXPERTS, Excluded, HEAVY_TRAFFIC, HYBRID, SEEDED,
    parse,
};
use super::draw::{Draw, Scale};
use super::model::Shape;

const MOST_SAVED_BYTES: usize = 130_000;
/// In the units of [`cost`]. A case goes beyond it only for a pair that needs more.
const BUDGET: usize = 1_500_000_000;
/// How many times each case is built, for the one that covers most to be taken.
const TRIES: usize = 8;
/// How many whole sets are built, for the smallest to be taken.
const SETS: usize = 32;
/// About how large a case's pin, spec and workloads are.
const CASE_BYTES: usize = 28_000;
/// About how much a tokenizer, the requests to a server and their pin add to that.
const SERVED_BYTES: usize = 28_000;

/// Two choices that must meet. An unpaired choice stands twice, and need only occur.
pub type Pair = [Choice; 2];

/// There is no room to pair every axis with every other. These are the choices that the code of an
/// unpaired one depends on.
const FURTHER_PAIRS: [Pair; 16] = [
    [EXPERTS, ("wide-hidden", "thousands")],
    [EXPERTS, ("context", "splits")],
    [EXPERTS, ("kernels", "others")],
    [("experts", "few"), ("batch", "wide")],
    [("prefix-cache", "on"), HYBRID],
    [("prefix-cache", "on"), ("prefill-chunk", "odd")],
    [HEAVY_TRAFFIC, HYBRID],
    [HEAVY_TRAFFIC, ("family", "llama")],
    [("routing", "skewed"), ("prefill-chunk", "usual")],
    [("type-changes", "by-tensor"), ALL_BLOCK_TYPES],
    [("type-changes", "by-tensor"), ("layers", "many")],
    [("served", "no-defaults"), ("relative", "mistral")],
    [("served", "sampling-defaults"), ("prefix-cache", "on")],
    [("tokenizer", "gpt2"), ("family", "qwen3.5")],
    [("tokenizer", "llama"), ("family", "qwen3")],
    [("tokenizer", "qwen"), ("family", "qwen3")],
];

fn pairs(choices: &Choices) -> Vec<Pair> {
    let made = Vec::from_iter(choices.made());
    let mut pairs = Vec::from(FURTHER_PAIRS);
    pairs.retain(|pair| pair.iter().all(|choice| choices.has(*choice)));
    for (index, (axis, first)) in made.iter().enumerate() {
        let later = made[index + 1..].iter().filter(|(other, _)| axis.is_paired && other.is_paired);
        pairs.extend(later.map(|(_, second)| [*first, *second]).chain([[*first; 2]]));
    }
    pairs
}

fn smallest(choices: &Choices) -> Draw {
    Draw { choices: choices.clone(), seed: 0, scale: Scale::Smallest }
}

fn can_be_committed(choices: &Choices) -> bool {
    let draw = smallest(choices);
    // The oracle's own noise would leave such a case with no sound band.
    let is_noisy = choices.has(HYBRID)
        && choices.has(("kv-dtype", "fp8"))
        && !choices.has(("layers", "fewest"));
    !is_noisy && choices.can_meet() && Shape::of(&draw).saved_bytes(&draw) <= MOST_SAVED_BYTES
}

/// Returns the simplest choices among which the pair meets, if any can be committed.
pub fn simplest_with(pair: Pair) -> Option<Choices> {
    let simplest = Choices::simplest(&Excluded::new()).expect("nothing is left out");
    let bare = simplest.with(pair[0]).with(pair[1]);
    // An axis may need one other choice in order to mean something, and that one another.
    let needs = || AXES.iter().flat_map(|axis| axis.needs);
    let once = needs().map(|need| bare.with(*need));
    let twice = once.clone().flat_map(|it| needs().map(move |need| it.with(*need)));
    let mut candidates = [bare.clone()].into_iter().chain(once).chain(twice);
    candidates.find(|it| pair.iter().all(|choice| it.has(*choice)) && can_be_committed(it))
}

/// Returns every pair that some case within the limits has.
fn possible_pairs() -> BTreeSet<Pair> {
    let mut all = BTreeSet::from(FURTHER_PAIRS);
    for (index, axis) in AXES.iter().enumerate() {
        let later = AXES[index + 1..].iter().filter(|other| axis.is_paired && other.is_paired);
        for first in axis.choices() {
            let seconds = later.clone().flat_map(Axis::choices).chain([first]);
            all.extend(seconds.map(|second| [first, second]));
        }
    }
    all.retain(|pair| simplest_with(*pair).is_some());
    all
}

/// Returns the pairs that meet in none of these specs, each of which lists its choices.
pub fn open_pairs(specs: &[String]) -> Result<BTreeSet<Pair>, String> {
    let mut open = possible_pairs();
    for text in specs {
        let mut listed = text.lines().filter_map(|line| line.strip_prefix("- "));
        let simplest = Choices::simplest(&Excluded::new())?;
        let choices =
            listed.try_fold(simplest, |all, it| parse(it).map(|choice| all.with(choice)))?;
        pairs(&choices).iter().for_each(|pair| _ = open.remove(pair));
    }
    Ok(open)
}

pub fn draws(seed: u64, open: &BTreeSet<Pair>) -> Vec<Draw> {
    let mut dice = Dice::new(seed, "covering");
    let bytes = |draw: &Draw| {
        CASE_BYTES
            + usize::from(draw.is_served()) * SERVED_BYTES
            + Shape::of(draw).saved_bytes(draw)
    };
    let is_saved = |pair: &Pair| simplest_with(*pair).is_some_and(|it| !it.has(SEEDED));
    let saved = open.iter().copied().filter(is_saved).collect();
    let sets = (0..SETS).map(|_| cover(open.clone(), &saved, &mut dice));
    sets.min_by_key(|set| set.iter().map(bytes).sum::<usize>()).expect("there is a set")
}

/// `saved` has the pairs that need a real file.
fn cover(mut open: BTreeSet<Pair>, saved: &BTreeSet<Pair>, dice: &mut Dice) -> Vec<Draw> {
    let mut draws = Vec::new();
    while !open.is_empty() {
        // Real files have the least room, so their pairs go first.
        let hardest = Vec::from_iter(open.intersection(saved).copied());
        let starts =
            if hardest.is_empty() { Vec::from_iter(open.iter().copied()) } else { hardest };
        let gain = |choices: &Choices| gain(choices, &open, saved);
        let tries = (0..TRIES).map(|_| grow(dice.pick(&starts), gain, dice));
        let choices = tries.max_by_key(gain).expect("there is a try");
        pairs(&choices).iter().for_each(|pair| _ = open.remove(pair));
        let scale = if choices.has(SEEDED) { Scale::Modest } else { Scale::Smallest };
        draws.push(within(Draw { choices, seed: dice.roll(), scale }, BUDGET));
    }
    draws
}

/// Counts the open pairs that the choices have. Room in real files is scarce, so a pair that needs
/// one counts for more.
fn gain(choices: &Choices, open: &BTreeSet<Pair>, saved: &BTreeSet<Pair>) -> usize {
    let weight = |pair: &Pair| match pair {
        _ if saved.contains(pair) => 40,
        [first, second] if first == second => 10,
        _ => 1,
    };
    pairs(choices).iter().filter(|pair| open.contains(*pair)).map(weight).sum()
}

/// Starts from one pair, and changes an axis or two at a time for as long as that covers more.
fn grow(start: Pair, gain: impl Fn(&Choices) -> usize, dice: &mut Dice) -> Choices {
    let mut best = simplest_with(start).expect("an open pair is possible");
    let budget = BUDGET.max(cost(&smallest(&best)) * 5 / 4);
    let is_seeded = best.has(SEEDED);
    let alone = AXES.iter().flat_map(Axis::choices).map(|choice| [choice; 2]);
    let mut all = Vec::from_iter(alone.chain(FURTHER_PAIRS));
    all.sort_by_cached_key(|_| dice.roll());
    let mut most = gain(&best);
    for [first, second] in all.iter().chain(&all) {
        let changed = best.with(*first).with(*second);
        let is_allowed = start.iter().all(|choice| changed.has(*choice))
            && changed.has(SEEDED) == is_seeded
            && can_be_committed(&changed)
            && cost(&smallest(&changed)) <= budget;
        if is_allowed && gain(&changed) > most {
            most = gain(&changed);
            best = changed;
        }
    }
    best
}
