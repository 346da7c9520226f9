//! The figures of a series, and the bounds on memory.

use proofmark_protocol::capability;

use super::*;

/// Gives the first leg samples of these times and sizes, after one of 100 bytes on the device.
fn sample(journal: &mut Journal, sizes: &[(f64, u64)]) {
    let sample = |&(timestamp, bytes): &(f64, u64)| Sample {
        timestamp,
        device_bytes: Some(100 + bytes),
        rss_bytes: bytes,
        ..Sample::default()
    };
    journal.legs[0].samples = [(0.0, 0)].iter().chain(sizes).map(sample).collect();
}

/// Returns the candidate's peaks on the device and on the host, at each level.
fn peaks(journal: &Journal) -> [[u64; 2]; 2] {
    let figures = journal.assessment().figures;
    [0, 2].map(|at| [figures[at].peak_device_bytes, figures[at].peak_rss_bytes].map(Option::unwrap))
}

#[test]
fn each_arm_has_its_figures_at_each_level() {
    let mut journal = accepted();
    let Assessment { figures, comparisons, .. } = journal.assessment();
    let rows = figures
        .iter()
        .map(|it| (&*it.arm, it.concurrency, it.rates.aggregate_tok_s, it.peak_kv_tokens));
    assert_eq!(
        Vec::from_iter(rows),
        [("a", 1, 2.0, 6), ("b", 1, 1.0, 6), ("a", 2, 4.0, 11), ("b", 2, 2.0, 11)]
    );
    assert_eq!((figures[0].rounds.len(), figures[0].peak_device_bytes), (6, None));
    assert_eq!((comparisons[1].concurrency, &comparisons[1].ratios[..]), (2, &[2.0; 6][..]));

    // A request that streams holds only the tokens that it has made.
    for leg in journal.legs.iter_mut().filter(|leg| leg.turn.arm == id("a")) {
        leg.hello().capabilities.insert(capability::TOKEN_STREAM.into());
        leg.levels[0].timeline = timeline("f0 t0 t0 t0 e0 f1 t1 t1 t1 e1");
        leg.levels[1].timeline = timeline("f0,1 t0,1 t0 t0 e0 t1 t1 e1");
    }
    assert_eq!(journal.assessment().figures[2].peak_kv_tokens, 9);
    journal.keep_legs(11);
    assert!(journal.assessment().figures.is_empty());
}

#[test]
fn a_peak_counts_the_load_and_all_up_to_its_level() {
    for (sizes, whole, windowed) in [
        (&[(5.0, 9), (15.0, 1), (21.0, 2), (35.0, 3)][..], [9, 9], [2, 3]),
        (&[(10.0, 4), (21.0, 1), (25.0, 7), (35.0, 2)], [4, 7], [4, 2]),
        (&[(20.0, 1), (21.0, 5), (41.0, 6), (45.0, 8)], [1, 8], [1, 6]),
    ] {
        let mut journal = accepted();
        sample(&mut journal, sizes);
        assert_eq!(peaks(&journal), whole.map(|bytes| [bytes; 2]));
        journal.predate(Safeguard::WholeLegMemory);
        assert_eq!(peaks(&journal), windowed.map(|bytes| [bytes; 2]));
    }
}

#[test]
fn a_high_water_mark_counts_where_it_is_above_the_samples() {
    let mut journal = accepted();
    sample(&mut journal, &[(21.0, 5), (41.0, 50)]);
    let marked = &mut journal.legs[0].samples[1];
    marked.peak_device_bytes = Some(20);
    marked.peak_rss_bytes = Some(30);
    assert_eq!(peaks(&journal), [[20, 30], [50, 50]]);
}

#[test]
fn a_peak_may_reach_its_bound_and_an_unknown_one_meets_none() {
    fn bound(journal: &mut Journal, device: u64, host: u64) {
        sample(journal, &[(15.0, 5)]);
        journal.accept().most_device_bytes = Some(device);
        journal.accept().most_rss_bytes = Some(host);
    }
    check(
        "nothing",
        &[
            (|it| bound(it, 5, 5), Accepted, ""),
            (
                |it| bound(it, 4, 5),
                NotAccepted,
                "peak device memory is 5 bytes, and must be at most 4",
            ),
            (|it| bound(it, 5, 4), NotAccepted, "peak host RSS is 5 bytes"),
            (|it| it.accept().most_device_bytes = Some(9), NotAccepted, "device memory is unknown"),
        ],
    );
}
