use super::examples::{answered, changed as sound_but, healthy, on_cpu, served};
use crate::run::{FactKind, Run};
use crate::task::Neighbours;
use crate::verdict::{changed, differences, distance};

#[test]
fn a_fact_that_one_run_leaves_out_differs_only_if_it_is_a_gpu_or_a_variable() {
    let other = sound_but(|run| {
        run.runtime.device = "cuda:0".into();
        run.runtime.device_name = Some("L4".into());
        run.runtime.backend = "onnxruntime 1.27".into();
        run.runtime.inherited.insert("NVIDIA_TF32_OVERRIDE".into(), "1".into());
    });
    let found = differences(&[&healthy(), &other]);
    assert_eq!(found.keys().collect::<Vec<_>>(), ["device", "GPU", "NVIDIA_TF32_OVERRIDE"]);
    assert_eq!(changed(&healthy(), &other, |kind| kind == FactKind::Other).unwrap(), "device cpu → cuda:0");
    assert_eq!(changed(&other, &other, |_| true), None);
}

#[test]
fn a_hash_that_is_only_claimed_is_still_the_same_hash() {
    let of = |hash: &str, mut run: Run| {
        run.package.weights_sha256 = Some(hash.into());
        run
    };
    let differs = |hash| differences(&[&of("a", healthy()), &of(hash, served(None))]).contains_key("weights file");
    assert!(!differs("a") && differs("b"));
}

#[test]
fn the_distance_is_the_max_drift_and_every_flip() {
    let run =
        |ps: [f64; 3]| on_cpu(["x", "y", "z"].iter().zip(ps).map(|(id, p)| answered(id, &[p, 1.0 - p])).collect());
    assert_eq!(distance(&run([0.75; 3]), &run([0.25, 0.125, 0.75]), Neighbours::NONE), Some((0.625, 2)));
    assert_eq!(distance(&healthy(), &on_cpu(Vec::new()), Neighbours::NONE), None);
}
