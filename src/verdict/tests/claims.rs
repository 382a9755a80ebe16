use super::examples::{changed, on_cuda, placement, plain_verdict, served};
use crate::run::{Role, Run};
use crate::settings::{EXACT_ERROR, Precision};

fn exit_code(run: Run) -> u8 {
    plain_verdict(run).exit_code
}

#[test]
fn only_answers_that_are_rounded_may_claim_to_be() {
    assert_eq!([None, Some(2), Some(3), Some(4)].map(|decimals| exit_code(served(decimals))), [0, 4, 0, 0]);
    assert_eq!(exit_code(changed(|run| run.runtime.decimals = Some(3))), 4);
}

#[test]
fn the_device_must_be_the_one_in_the_evidence_by_either_runtimes_name() {
    let on = |device: &str, evidence: &str| {
        exit_code(changed(|run| {
            run.runtime.device = device.into();
            run.placement = Some(placement(evidence, &[(evidence, Role::Work, "MatMul", 1)]));
        }))
    };
    assert_eq!([on("cuda:1", "CUDA"), on("cuda:1", "CUDA1")], [0, 0]);
    assert_eq!([on("cuda:1", "CUDA0"), on("cuda:0", "CPU"), on("", "CPU")], [3, 3, 3]);
}

#[test]
fn exact_on_an_accelerator_needs_a_passing_self_test() {
    let with = |precision, probe_error| {
        let mut run = on_cuda();
        (run.runtime.precision, run.runtime.probe_error) = (Some(precision), probe_error);
        exit_code(run)
    };
    let probes = [Some(1e-6), Some(EXACT_ERROR), Some(1e-3), None];
    assert_eq!(probes.map(|error| with(Precision::Exact, error)), [0, 0, 3, 3]);
    assert_eq!(with(Precision::Fast, None), 0);
    assert_eq!(exit_code(changed(|run| run.runtime.precision = Some(Precision::Exact))), 0);
}
