use super::examples::{changed, on_cpu, placement, refused};
use crate::run::Role;
use crate::run::placement::Role::{Lookup, Shape, Transfer, Weights, Work};
use crate::verdict::{describe_placement, judge_placement};

const ON_GPU: (&str, Role, &str, usize) = ("CUDA", Work, "MatMul", 3);

fn complaint(nodes: &[(&str, Role, &str, usize)], allowed: &[&str]) -> String {
    let allowed: Vec<String> = allowed.iter().map(|&op| op.into()).collect();
    placement("CUDA", nodes).judge(&allowed).map(|failure| failure.message).unwrap_or_default()
}

#[test]
fn only_a_run_that_computed_nothing_needs_no_evidence() {
    let mut run = changed(|run| run.placement = None);
    assert_eq!(judge_placement(&run, &[]).unwrap().message, "there is no evidence of where the work ran");
    run.results = on_cpu(vec![refused("x")]).results;
    assert_eq!(judge_placement(&run, &[]), None);
    assert!(complaint(&[("CUDA", Work, "MatMul", 0)], &[]).starts_with("there is no evidence"));
}

#[test]
fn an_operator_is_excused_only_on_the_cpu_and_only_beside_work_on_the_device() {
    let erf = ("CPU", Work, "Erf", 2);
    assert_eq!(complaint(&[ON_GPU, erf], &["Erf"]), "");
    assert_eq!(
        complaint(&[ON_GPU, ("CPU", Work, "Sin", 1), erf], &[]),
        "work fell back from CUDA: 3 nodes ran on the CPU: Erf ×2, Sin"
    );
    assert_eq!(complaint(&[erf], &["Erf"]), "nothing ran on CUDA: all 2 nodes ran on the CPU: Erf ×2");
    assert!(complaint(&[ON_GPU, ("ROCM", Work, "Erf", 1)], &["Erf"]).contains("ran on the ROCM"));
    assert!(complaint(&[ON_GPU, ("ROCM", Shape, "Shape", 1)], &[]).contains("ran on the ROCM"));
    assert_eq!(
        complaint(&[ON_GPU, ("CPU", Weights, "SSM_SCAN", 9)], &["SSM_SCAN"]),
        "some layers were not offloaded to CUDA: 9 weight tensors stayed on the CPU, for SSM_SCAN ×9"
    );
}

#[test]
fn nodes_that_fell_back_are_named_as_far_as_the_run_knows_them() {
    for (count, names) in [(1, " (gelu)"), (2, " (gelu, ...)")] {
        let mut placement = placement("CUDA", &[ON_GPU, ("CPU", Work, "Erf", count)]);
        placement.nodes[1].names = vec!["gelu".into()];
        assert!(placement.judge(&[]).unwrap().message.ends_with(names));
    }
}

#[test]
fn the_description_counts_nodes_and_not_weights() {
    let others = [("CUDA", Weights, "blk", 9), ("CUDA", Transfer, "Memcpy", 2), ("CPU", Lookup, "GET_ROWS", 1)];
    assert_eq!(
        describe_placement(&placement("CUDA", &[&[ON_GPU], &others[..]].concat())),
        "3 nodes on CUDA; 1 on the CPU for the embedding lookup (GET_ROWS); 2 copying between them"
    );
}
