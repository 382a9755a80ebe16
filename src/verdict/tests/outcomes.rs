use super::examples::*;
use crate::run::{CaveatKind, Effect, PaddedAnswer, Run, TargetKind};
use crate::util::{Failure, Outcome};
use crate::verdict::{JudgedRun, Policy, Reference};

#[test]
fn the_totals_count_each_case_once_and_the_worst_failure_is_first() {
    let run = |[x, y, z]: [f64; 3], last| {
        on_cpu(vec![
            answered("x", &[x, 1.0 - x]),
            answered("y", &[y, 1.0 - y]),
            answered("z", &[z, 1.0 - z]),
            refused("r"),
            last,
        ])
    };
    let (run, recorded) = (run([0.875, 0.125, 0.75], answered("s", &[1.0, 0.0])), run([0.75; 3], refused("s")));
    let host = JudgedRun::new(run, Some(&reference(recorded)), &Policy::default());
    let scores = &host.verdict().scores;
    assert_eq!(host.summary(), "cases 2/5 passed, questions 3, max |dp| 6.25e-01, argmax 2/3, errors matched 1/2");
    assert_eq!((scores.mean_abs_dp, scores.cases_not_asked), (0.25, 0));
    assert_eq!(scores.failures.iter().map(|case| &case.id).collect::<Vec<_>>(), ["s", "y", "x"]);
}

#[test]
fn cases_that_were_not_run_do_not_pass() {
    let stopped = |first: &[f64]| Run { stopped_early: true, ..on_cpu(vec![answered("x", first)]) };
    assert_eq!(plain_verdict(healthy()).exit_code, 0);
    assert_eq!(plain_verdict(stopped(&[0.75, 0.25])).problems[0].message, "1 of 2 cases were not run");
    assert_eq!(plain_verdict(stopped(&[0.25, 0.75])).exit_code, 1);
    assert_eq!(JudgedRun::new(healthy(), None, &Policy::default()).verdict().exit_code, 5);
}

#[test]
fn a_later_fact_gives_a_new_verdict_under_the_same_policy() {
    let (reference, loose) = (reference(healthy()), Policy { max_abs_dp: 0.2, ..Policy::default() });
    let with = |first: &[f64]| {
        JudgedRun::new(healthy(), Some(&reference), &loose)
            .again(Some(&reference), |run| run.results[0] = answered("x", first))
    };
    assert!(with(&[0.875, 0.125]).verdict().passed && !with(&[1.0, 0.0]).verdict().passed);
    assert_eq!(with(&[1.0, 0.0]).run().probabilities().next(), Some(1.0));
}

#[test]
fn a_run_with_different_requests_is_invalid() {
    let changes: [fn(&mut Run); 3] = [
        |run| _ = run.results.pop(),
        |run| run.results[1].request_sha256 = "other".into(),
        |run| run.results.push(refused("more")),
    ];
    for change in changes {
        let verdict = plain_verdict(changed(change));
        assert_eq!((verdict.exit_code, verdict.scores.cases, verdict.scores.questions), (4, 2, 0));
        assert!(verdict.package_problems[0].contains("different requests in 1 case ("));
    }
}

#[test]
fn a_saved_error_fails_the_run_whatever_it_claims() {
    for (claimed, exit_code) in [(Outcome::Passed, 1), (Outcome::CouldNotRun, 5)] {
        let verdict = plain_verdict(Run { error: Some(Failure::new(claimed, "it broke", "")), ..on_cpu(Vec::new()) });
        assert_eq!((verdict.exit_code, verdict.problems.len(), verdict.package_problems.len()), (exit_code, 1, 0));
    }
}

#[test]
fn a_hosts_own_failure_is_reported_only_if_nothing_else_fails() {
    let (reference, policy) = (reference(healthy()), Policy { keep_failures: true, ..Policy::default() });
    let problems =
        |run: Run| verdict(Run { own_outcome: Some(Outcome::Differs), ..run }, &reference, &policy).problems.len();
    assert_eq!(problems(healthy()), 1);
    assert_eq!(problems(changed(|run| run.results[0] = answered("x", &[0.25, 0.75]))), 0);
}

#[test]
fn each_effect_of_invariance_can_fail_a_run_whose_answers_pass() {
    let passes = |effect| plain_verdict(Run { invariance: vec![effect], ..served(Some(3)) }).passed;
    let moved = |max_abs_dp| Effect { max_abs_dp, ..Effect::default() };
    assert!(passes(moved(0.0109)) && !passes(moved(0.0111)));
    for (flips, crossings, unanswered) in [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (0, 1, 1)] {
        assert!(!passes(Effect { flips, crossings, unanswered, ..Effect::default() }));
    }
}

#[test]
fn an_answer_that_padding_moves_fails_its_own_case() {
    let reasons = |probabilities: &[f64]| {
        let padded = vec![PaddedAnswer { case: "x".into(), question: "q".into(), probabilities: probabilities.into() }];
        let failures = plain_verdict(Run { padded, ..healthy() }).scores.failures;
        failures.into_iter().map(|case| format!("{}: {}", case.id, case.reason.unwrap())).collect::<String>()
    };
    assert_eq!(reasons(&[0.75, 0.25]), "");
    assert!(reasons(&[0.875, 0.125]).starts_with("x: in a padded batch, 'q' drifts by 1.25e-01"));
    assert!(reasons(&[]).contains("is not finite"));
}

#[test]
fn compatible_needs_a_plain_local_pass_of_a_packages_own_full_conformance_file() {
    let compatible = |cases: usize, of_package, change: fn(&mut Run)| {
        let mut run = on_cpu(covering().into_iter().take(cases).collect());
        let reference = Reference::new(run.clone(), String::new(), of_package).unwrap();
        change(&mut run);
        verdict(run, &reference, &Policy::default()).compatible
    };
    assert!(compatible(40, true, |_| ()));
    assert!(!compatible(39, true, |_| ()) && !compatible(40, false, |_| ()));
    assert!(!compatible(40, true, |run| run.placement = None));
    assert!(!compatible(40, true, |run| run.caveats = run.caveats.and([no_hashes()])));
    assert!(!compatible(40, true, |run| run.runtime.target = TargetKind::Url));
    assert!(!compatible(40, true, |run| run.package.manifest_sha256 = Some("other".into())));
}

#[test]
fn rounding_is_a_caveat_once_and_is_noted() {
    let caveats = plain_verdict(served(Some(3))).caveats;
    let verdict = plain_verdict(Run { caveats: caveats.clone(), ..served(Some(3)) });
    assert_eq!(verdict.caveats.len(), 1);
    assert_eq!(
        verdict.caveats[0].message,
        "answers are rounded to 3 decimals, so the tolerance is widened by 5.00e-04"
    );
    assert_eq!(caveats[0].kind, CaveatKind::RoundedAnswers);
    assert!(caveats[0].message.contains("3 decimals"));
}

#[test]
fn different_weights_different_tokens_and_a_commands_warnings_are_reported() {
    let with = |hash: &str| {
        changed(|run| {
            run.package.files.insert("weights".into(), hash.into());
            run.results[0].answers["q"].token_hashes = vec![hash.into()];
            run.runtime.log = Some("slow".into());
        })
    };
    let verdict = verdict(with("1"), &reference(with("2")), &Policy::default());
    assert!(
        verdict.notes[0].starts_with("the weights differ") && verdict.notes[1].starts_with("1 question had different")
    );
    assert_eq!(verdict.warnings, ["the command's stderr: slow"]);
    assert!(plain_verdict(with("1")).notes.is_empty());
}
