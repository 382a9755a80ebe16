use super::examples::*;
use crate::run::{CaveatKind, Run, TargetKind};
use crate::settings::Precision;
use crate::settings::Precision::{Exact, Fast, Float32};
use crate::verdict::{Policy, Reference, ReferenceKind, weakness};

fn at(precision: Precision, mut run: Run) -> Run {
    run.runtime.precision = Some(precision);
    run
}

#[test]
fn a_run_that_broke_stopped_or_answered_nothing_is_not_a_reference() {
    for (run, why) in [
        (changed(|run| run.placement = None), "no evidence"),
        (changed(|run| run.runtime.decimals = Some(3)), "never rounded"),
        (changed(|run| run.results[1].fault = Some("NaN".into())), "case 'y': NaN"),
        (changed(|run| run.stopped_early = true), "stopped it early"),
        (on_cpu(vec![refused("x")]), "has no answers"),
    ] {
        assert!(Reference::new(run, String::new(), false).err().unwrap().message.contains(why), "{why}");
    }
}

#[test]
fn each_kind_says_what_a_pass_against_it_shows() {
    let partly = changed(|run| run.runtime.partly_exact = Some("the cache".into()));
    for (run, kind, trust) in [
        (changed(|run| run.runtime.target = TargetKind::Imported), ReferenceKind::File, "a file of answers"),
        (at(Float32, healthy()), ReferenceKind::Float32Run, "a float32 run"),
        (at(Float32, partly), ReferenceKind::Run, "the run 'web-1', at float32 on cpu; recorded with"),
        (served(None), ReferenceKind::Run, "the run 'web-1', answered by a"),
    ] {
        let origin = reference(run).origin;
        assert!(origin.kind == kind && origin.trust.starts_with(trust), "{}", origin.trust);
    }
    assert_eq!(
        Reference::new(healthy(), String::new(), true).unwrap().origin.trust,
        "the package's own conformance file"
    );
}

#[test]
fn reduced_precision_shows_in_the_settings_or_the_provenance() {
    let is_low_precision = |run| reference(run).reduced_precision().is_some();
    let weights = |kind: &str| changed(|run| run.package.weight_types = vec![kind.into()]);
    let cache = |kind: &str| changed(|run| _ = run.runtime.settings.insert("kv_cache".into(), kind.into()));
    assert!([weights("Q8_0"), cache("f16"), on_cuda()].into_iter().all(|run| is_low_precision(at(Fast, run))));
    assert!(
        ![at(Fast, weights("F32")), at(Fast, cache("f32")), at(Exact, weights("Q8_0"))]
            .into_iter()
            .any(is_low_precision)
    );
    for (name, value, is_reduced) in [
        ("dtype", "bfloat16", true),
        ("dtype", "float32", false),
        ("torch", "2.9", false),
        ("llama_cpp", "0.3", true),
        ("llama.cpp", "b1", true),
        ("quantization", "q4", true),
    ] {
        let mut run = served(None);
        run.runtime.libraries.insert(name.into(), value.into());
        assert_eq!(reference(run).reduced_precision(), is_reduced.then(|| format!("{name} {value}")));
    }
}

#[test]
fn weights_differ_only_where_both_runs_name_theirs() {
    let with = |hash: &str| changed(|run| _ = run.package.files.insert("weights".into(), hash.into()));
    assert!(reference(with("1")).has_other_weights(&with("2")));
    assert!(!reference(with("1")).has_other_weights(&with("1")) && !reference(healthy()).has_other_weights(&with("1")));
}

#[test]
fn thin_coverage_of_a_package_and_mostly_refusals_are_warnings() {
    let warnings =
        |cases, of_package| Reference::new(on_cpu(cases), String::new(), of_package).unwrap().warnings().concat();
    assert_eq!(warnings(covering(), true) + &warnings(healthy().results, false), "");
    assert!(warnings(healthy().results, true).starts_with("coverage is below"));
    let refusals = |count| [healthy().results, vec![refused("r"); count]].concat();
    assert_eq!(warnings(refusals(1), false) + &warnings(refusals(2), false), "");
    assert!(warnings(refusals(3), false).starts_with("3 of the reference's 5 requests"));
}

#[test]
fn a_references_caveats_are_inherited() {
    let run = Run { caveats: [no_hashes()].into_iter().collect(), allowed_cpu_ops: vec!["Erf".into()], ..healthy() };
    let caveats = reference(run).caveats(&Policy::default());
    let kinds: Vec<_> = caveats.iter().map(|caveat| (caveat.kind, caveat.inherited)).collect();
    assert_eq!(kinds, [(CaveatKind::NoHashes, true), (CaveatKind::CpuOperators, true)]);
}

#[test]
fn a_reference_is_weak_if_one_answer_would_pass_it_under_the_standards_policy() {
    let pair = |x: f64, y: f64| on_cpu(vec![answered("x", &[x, 1.0 - x]), answered("y", &[y, 1.0 - y])]);
    let loose = Policy { max_abs_dp: 1.0, tie_margin: 1.0, ..Policy::default() };
    let is_weak = |run| reference(run).caveats(&loose).iter().map(|it| it.kind).eq([CaveatKind::WeakReference]);
    assert!(is_weak(pair(0.75, 0.769)) && !is_weak(pair(0.75, 0.771)) && !is_weak(pair(0.495, 0.505)));
    let strict = Policy { max_abs_dp: 0.001, ..Policy::default() };
    assert_eq!(reference(pair(0.75, 0.769)).caveats(&strict), []);
    assert!(weakness(&on_cpu(vec![answered("x", &[0.75, 0.25])]), &loose).is_none());
}
