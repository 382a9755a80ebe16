use jiff::SignedDuration;

use super::examples::{changed, healthy};
use crate::run::placement::Hardware::{Cpu, Gpu, Software};
use crate::run::{Hardware, Run};
use crate::settings::Precision;
use crate::util::Outcome;
use crate::verdict::{MaxAge, Policy};

fn unmet(policy: &Policy, run: &Run) -> String {
    policy.unmet_by(run).into_iter().map(|failure| failure.message).collect()
}

#[test]
fn only_a_looser_policy_is_a_caveat() {
    let caveats = |max_abs_dp, tie_margin| Policy { max_abs_dp, tie_margin, ..Policy::default() }.caveats().len();
    assert_eq!([caveats(0.01, 0.001), caveats(0.001, 0.0), caveats(0.02, 0.001), caveats(0.02, 0.002)], [0, 0, 1, 2]);
    assert_eq!(Policy { allowed_cpu_ops: vec!["Erf".into()], ..Policy::default() }.caveats().len(), 1);
}

#[test]
fn a_saved_run_must_match_the_requested_device() {
    let said = |asked: &str, device: &str, hardware: Hardware, gpus, allow_software_device| {
        let policy = Policy { device: asked.parse().ok(), allow_software_device, ..Policy::default() };
        let run = changed(|run| {
            (run.runtime.device, run.runtime.hardware, run.runtime.cards) = (device.into(), Some(hardware), gpus)
        });
        unmet(&policy, &run).split_once("but the run ").map_or(String::new(), |(_, how)| how.to_owned())
    };
    for (asked, device, hardware, gpus, how) in [
        ("cuda", "cuda:0", Gpu, None, ""),
        ("cuda", "cuda:1", Gpu, None, "was made on cuda:1"),
        ("cuda", "cuda:1", Gpu, Some(2), ""),
        ("cuda:2", "cuda:1", Gpu, Some(2), "was made on cuda:1"),
        ("cuda:all", "cuda:1", Gpu, None, ""),
        ("cuda:all", "cpu", Cpu, None, "was made on cpu"),
        ("cuda", "", Gpu, None, "does not say where it ran"),
        ("gpu", "openvino", Gpu, None, ""),
        ("gpu", "openvino", Cpu, None, "was made on openvino"),
        ("vulkan", "vulkan:0", Software, None, "was made on a software device"),
    ] {
        assert_eq!(said(asked, device, hardware, gpus, false), how, "{asked} and {device}");
    }
    assert_eq!(said("vulkan", "vulkan:0", Software, None, true), "");
}

#[test]
fn a_saved_run_must_match_the_requested_precision_and_model() {
    let policy = Policy { precision: Some(Precision::Exact), expected_sha256: Some("AB".into()), ..Policy::default() };
    let run = |precision, hash: &str| {
        changed(|run| (run.runtime.precision, run.package.manifest_sha256) = (precision, Some(hash.into())))
    };
    assert_eq!(unmet(&policy, &run(Some(Precision::Exact), "ab")), "");
    assert!(unmet(&policy, &run(Some(Precision::Fast), "ab")).ends_with("was made at fast"));
    assert!(unmet(&policy, &run(None, "ab")).ends_with("does not state its precision"));
    assert!(unmet(&policy, &run(Some(Precision::Exact), "cd")).ends_with("is cd, expected AB"));
}

#[test]
fn a_run_may_be_as_old_as_the_limit_and_ten_minutes_ahead() {
    let max_age = MaxAge { most: SignedDuration::from_hours(1), now: "2026-01-01T12:00:00Z".parse().unwrap() };
    let policy = Policy { max_age: Some(max_age), ..Policy::default() };
    let at = |time: &str| unmet(&policy, &Run { checked_at: format!("2026-01-01T{time}Z"), ..healthy() });
    assert_eq!([at("11:00:00"), at("12:00:00"), at("12:10:00")], ["", "", ""]);
    assert!(at("10:59:59").contains("stale") && at("12:10:01").contains("future") && at("noon").contains("no date"));
}

#[test]
fn a_hosts_own_failure_counts_only_on_request() {
    let counts = |keep_failures, outcome| {
        Policy { keep_failures, ..Policy::default() }
            .own_failure(&Run { own_outcome: Some(outcome), ..healthy() })
            .is_some()
    };
    assert!(counts(true, Outcome::Differs) && !counts(true, Outcome::Passed) && !counts(false, Outcome::Differs));
}
