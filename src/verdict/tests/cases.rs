use super::examples::{answered, choice, refused, served};
use crate::run::CaseResult;
use crate::task::{Answer, Neighbours};
use crate::verdict::case::QuestionVerdict;
use crate::verdict::{CaseVerdict, Policy, Rounding, Rules};

const EXACT: Rounding = Rounding { expected: 0.0, observed: 0.0 };

fn policy(max_abs_dp: f64, tie_margin: f64, thresholds: &[f64]) -> Policy {
    Policy { max_abs_dp, tie_margin, thresholds: thresholds.to_vec(), ..Policy::default() }
}

fn judge_question(was: &Answer, now: &Answer, policy: &Policy, rounding: Rounding) -> Option<QuestionVerdict> {
    Rules::new(policy, rounding, Neighbours::NONE).judge_question(Default::default(), was, now)
}

fn judge_case(was: &CaseResult, now: &CaseResult, policy: &Policy, rounding: Rounding) -> CaseVerdict {
    Rules::new(policy, rounding, Neighbours::NONE).judge_case(was, now)
}

/// Judges an answer with two options, given the first option's probability.
fn judge(was: f64, now: f64, policy: &Policy, rounding: Rounding) -> QuestionVerdict {
    judge_question(&choice(&[was, 1.0 - was]), &choice(&[now, 1.0 - now]), policy, rounding).unwrap()
}

#[test]
fn a_nan_never_passes() {
    assert!(!judge(0.3, f64::NAN, &Policy::default(), EXACT).ok);
}

#[test]
fn the_tolerance_is_inclusive_and_grows_by_both_sides_rounding() {
    assert!((Rounding::of(&served(Some(2)), &served(Some(3))).allowance() - 0.0055).abs() < 1e-12);
    let (policy, rounding) = (policy(0.0625, 0.0, &[]), Rounding { expected: 0.03125, observed: 0.03125 });
    let within = |now, rounding| {
        let verdict = judge(0.75, now, &policy, rounding);
        assert_ne!(verdict.ok, verdict.over_tolerance);
        verdict.ok
    };
    assert!(within(0.8125, EXACT) && !within(0.8126, EXACT));
    assert!(within(0.875, rounding) && !within(0.8751, rounding));
}

#[test]
fn a_flip_is_forgiven_only_within_the_tie_margin_and_is_still_a_flip() {
    let policy = policy(1.0, 0.125, &[]);
    let [kept, tie, flip] =
        [(0.5625, 0.75), (0.5625, 0.25), (0.563, 0.25)].map(|(was, now)| judge(was, now, &policy, EXACT));
    let describe = |verdict: QuestionVerdict| (verdict.ok, verdict.flipped(), verdict.tie_forgiven);
    assert_eq!([kept, tie, flip].map(describe), [(true, false, false), (true, true, true), (false, true, false)]);
}

#[test]
fn a_tie_margin_of_zero_forgives_not_even_an_exact_tie() {
    assert!(!judge(0.5, 0.4999, &policy(0.01, 0.0, &[]), EXACT).ok);
    assert!(judge(0.5, 0.4999, &Policy::default(), EXACT).ok);
}

#[test]
fn rounding_forgives_a_tie_that_it_made_but_no_flip() {
    let (policy, rounding) = (policy(1.0, 0.0625, &[]), Rounding { expected: 0.0, observed: 0.03125 });
    assert!(judge(0.4375, 0.5, &policy, rounding).tie_forgiven);
    assert!(!judge(0.437, 0.5, &policy, rounding).ok);
    assert!(!judge(0.4375, 0.5625, &policy, rounding).ok);
}

#[test]
fn a_threshold_is_crossed_unless_the_reference_sat_on_it_or_rounding_explains_it() {
    let passes = |was, now, tie_margin, rounding| judge(was, now, &policy(1.0, tie_margin, &[0.75]), rounding).ok;
    assert!(!passes(0.75, 0.749, 0.0, EXACT) && !passes(0.749, 0.75, 0.0, EXACT));
    assert!(passes(0.75, 0.875, 0.0, EXACT) && passes(0.625, 0.749, 0.0, EXACT));
    assert!(passes(0.8125, 0.625, 0.0625, EXACT) && !passes(0.813, 0.625, 0.0625, EXACT));
    let rounding = Rounding { expected: 0.0, observed: 0.125 };
    assert!(passes(0.8125, 0.6875, 0.0, rounding) && !passes(0.8125, 0.687, 0.0, rounding));
}

#[test]
fn the_option_that_is_shown_is_the_first_that_moved_most() {
    let shown = |was: &[f64], now: &[f64]| {
        judge_question(&choice(was), &choice(now), &Policy::default(), EXACT).unwrap().option
    };
    assert_eq!(shown(&[0.625, 0.125, 0.25], &[0.5625, 0.25, 0.1875]), "b");
    assert_eq!(shown(&[0.125, 0.625, 0.25], &[0.25, 0.5625, 0.1875]), "a");
    // The second of two options moves as far as the first, apart from floating-point rounding.
    assert_eq!(shown(&[0.1, 0.9], &[0.3, 0.7]), "a");
}

#[test]
fn tokens_differ_only_where_both_sides_hashed_them() {
    let differ = |was: &[&str], now: &[&str]| {
        let [mut expected, mut observed] = [choice(&[1.0, 0.0]), choice(&[1.0, 0.0])];
        expected.token_hashes = was.iter().map(|&hash| hash.into()).collect();
        observed.token_hashes = now.iter().map(|&hash| hash.into()).collect();
        judge_question(&expected, &observed, &Policy::default(), EXACT).unwrap().why("flipped", str::to_owned)
    };
    assert_eq!(
        [differ(&["1"], &["2"]), differ(&["1"], &["1"]), differ(&[], &["1"]), differ(&["1"], &[])],
        ["tokenized differently", "", "", ""]
    );
}

#[test]
fn a_changed_prediction_is_more_severe_than_any_drift_and_has_a_reason() {
    let policy = policy(0.01, 0.0, &[0.875]);
    let describe = |now| {
        let verdict = judge(0.625, now, &policy, EXACT);
        (verdict.gravity(), verdict.why("flipped", str::to_owned))
    };
    assert_eq!(describe(0.75), (0.125, "over tolerance".into()));
    assert_eq!(describe(0.875), (1.25, "a crossed 0.875; over tolerance".into()));
    assert_eq!(describe(0.25), (1.375, "flipped from a to b; over tolerance".into()));
}

#[test]
fn a_case_passes_only_with_every_answer_or_the_same_refusal() {
    let answer = || answered("x", &[0.75, 0.25]);
    let judge =
        |expected: CaseResult, observed: CaseResult| judge_case(&expected, &observed, &Policy::default(), EXACT);
    assert!(judge(answer(), answer()).ok && judge(refused("x"), refused("x")).ok);
    let moved = judge(answer(), answered("x", &[0.875, 0.125]));
    assert_eq!((moved.id.as_str(), moved.ok, moved.max_dp, moved.gravity()), ("x", false, 0.125, 0.125));
    assert!(!judge(answer(), CaseResult::default()).ok);
    let elsewhere = CaseResult {
        answers: crate::task::Answers::from([("other".into(), choice(&[0.75, 0.25]))]).into(),
        ..answer()
    };
    for (expected, observed, reason) in [
        (refused("x"), answer(), "the reference refused"),
        (answer(), refused("x"), "the reference has an answer: too long"),
        (answer(), CaseResult { fault: Some("NaN".into()), ..CaseResult::default() }, "NaN"),
        (answer(), answered("x", &[0.75, 0.25, 0.0]), "option order"),
        (answer(), elsewhere, "no answer for 'q'"),
    ] {
        let verdict = judge(expected, observed);
        assert_eq!((verdict.ok, verdict.gravity()), (false, f64::MAX));
        assert!(verdict.reason.unwrap().contains(reason), "{reason}");
    }
}
