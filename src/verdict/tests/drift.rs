use serde_json::json;

use super::examples::{answered, on_cpu, reference, verdict};
use crate::run::{CaseResult, Run};
use crate::verdict::{Drift, Policy};

/// Cases of 98 characters or more. `v` and `w` are the same request.
fn run(first_options: [f64; 5]) -> Run {
    let case = |((id, p), characters): ((&str, f64), usize)| CaseResult {
        characters,
        request_sha256: id.replace('w', "v"),
        tags: vec!["all".into()],
        ..answered(id, &[p, 1.0 - p])
    };
    on_cpu(["v", "w", "x", "y", "z"].into_iter().zip(first_options).zip(98..).map(case).collect())
}

fn drift() -> Drift {
    let policy = Policy { thresholds: vec![0.8], ..Policy::default() };
    verdict(run([0.25, 0.375, 0.875, 0.625, 0.75]), &reference(run([0.75; 5])), &policy).scores.drift.unwrap()
}

#[test]
fn a_repeated_request_flips_once() {
    let drift = drift();
    assert_eq!((drift.flips, drift.questions, drift.flip_rate, drift.threshold_crossings), (1, 4, Some(0.25), 1));
    assert_eq!((drift.flips, drift.questions, drift.flip_bound().unwrap().as_str()), (1, 4, "up to 75.1%"));
    assert_eq!([drift.p50, drift.p90, drift.p99], [0.125, 0.5, 0.5]);
    assert_eq!(drift.nearest_to_flipping.iter().map(|near| &near.case).collect::<Vec<_>>(), ["y", "z", "x"]);
}

#[test]
fn groups_have_their_own_totals() {
    let drift = drift();
    assert_eq!(
        json!(drift.by_length[0]),
        json!({"name": "under 100", "questions": 2, "max_abs_dp": 0.5, "mean_abs_dp": 0.4375, "flips": 2})
    );
    assert_eq!((drift.by_tag[0].questions, drift.by_option_count[0].name.as_str()), (5, "2"));
}

#[test]
fn a_small_bound_keeps_two_digits() {
    let shown = |bound| Drift { flip_rate_upper_bound: Some(bound), ..drift() }.flip_bound().unwrap();
    assert_eq!([0.032, 0.005, 0.00003].map(shown), ["up to 3.2%", "up to 0.50%", "up to 0.0030%"]);
}
