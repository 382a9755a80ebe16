//! Judging where the work ran: a GPU run must not use the CPU, nor a CPU run a GPU.

use crate::run::{CPU, NodeGroup, PathRun, Placement, Role, Run, TargetKind};
use crate::util::{Failure, ProblemKind, count, some_of};

/// The total node count, and a list such as `Sinh ×2, Asinh` with the most common operator first.
pub fn tally<'a>(groups: impl IntoIterator<Item = &'a NodeGroup>, most: usize) -> (usize, String) {
    let mut groups: Vec<&NodeGroup> = groups.into_iter().collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.count));
    let names = groups
        .iter()
        .map(|group| if group.count > 1 { format!("{} ×{}", group.op, group.count) } else { group.op.clone() });
    (groups.iter().map(|group| group.count).sum(), some_of(names, most))
}

/// ` (node_a, node_b, ...)`, if the run recorded node names.
fn some_names(groups: &[&NodeGroup]) -> String {
    let names: Vec<&str> = groups.iter().flat_map(|group| &group.names).take(5).map(String::as_str).collect();
    let more = if names.len() < groups.iter().map(|group| group.count).sum() { ", ..." } else { "" };
    if names.is_empty() { String::new() } else { format!(" ({}{more})", names.join(", ")) }
}

pub fn judge_placement(run: &Run, allowed: &[String]) -> Option<Failure> {
    // A run that computed nothing has no placement to judge, and nothing that could pass.
    let computed = run.results.iter().any(|result| result.refusal.is_none());
    let on_path = |path: &PathRun| {
        let ran = run.results.iter().any(|result| result.paths.contains_key(&path.name));
        let failure = ran.then(|| path.placement.clone().unwrap_or_default().judge(allowed))??;
        Some(failure.at(format_args!("in the {} path", path.name)))
    };
    let judge =
        || run.placement.clone().unwrap_or_default().judge(allowed).or_else(|| run.paths.iter().find_map(on_path));
    (run.runtime.target == TargetKind::Local && computed).then(judge)?
}

impl Placement {
    fn with_role(&self, role: Role, on_expected: bool) -> impl Iterator<Item = &NodeGroup> {
        self.nodes.iter().filter(move |group| {
            group.role == role && (group.device == self.expected) == on_expected && group.count > 0
        })
    }

    pub fn judge(&self, allowed: &[String]) -> Option<Failure> {
        let expected = &self.expected;
        let nothing_ran = self.with_role(Role::Work, true).next().is_none();
        let excused = |group: &NodeGroup| !nothing_ran && group.device == CPU && allowed.contains(&group.op);
        let bookkeeping = |group: &NodeGroup| {
            group.device == CPU && matches!(group.role, Role::Shape | Role::Lookup | Role::Transfer)
        };
        let in_place = |device: &str| if nothing_ran { device == expected } else { self.is_expected(device) };
        let astray = self.nodes.iter().filter(|group| !in_place(&group.device) && !bookkeeping(group));
        let (weights, nodes): (Vec<_>, Vec<_>) = astray
            .filter(|group| group.role == Role::Weights || !excused(group))
            .partition(|group| group.role == Role::Weights);
        let (total, ops) = tally(nodes.iter().copied(), 40);
        let (total, doctor) = (count(total, "node"), "run `driftgate doctor` to see what this host can run");
        let (message, next) = match (nodes.first(), weights.first()) {
            (Some(NodeGroup { device, .. }), _) if nothing_ran => {
                (format!("nothing ran on {expected}: all {total} ran on the {device}: {ops}"), doctor)
            }
            (_, Some(NodeGroup { device, .. })) => {
                let (total, ops) = tally(weights.iter().copied(), 6);
                let total = count(total, "weight tensor");
                let message =
                    format!("some layers were not offloaded to {expected}: {total} stayed on the {device}, for {ops}");
                let next = "offload every layer (for a GGUF, --set gpu_layers=-1) to a device with enough memory. If you did, \
                            this backend cannot run those operators at this model's sizes or types";
                (message, next)
            }
            (Some(NodeGroup { device, .. }), _) => (
                format!("work fell back from {expected}: {total} ran on the {device}: {ops}{}", some_names(&nodes)),
                "export the model without these operators, upgrade the runtime, or accept one with --allow-cpu-op OP",
            ),
            (None, None) if self.computes_nothing && expected == CPU => return None,
            (None, None) if self.computes_nothing => (
                format!("nothing ran on {expected}: the graph only gives shapes or constants"),
                "check it with --device cpu",
            ),
            (None, None) if nothing_ran => ("there is no evidence of where the work ran".to_owned(), doctor),
            (None, None) => return None,
        };
        Some(Failure::not_as_asked(message, next).of_kind(ProblemKind::Placement))
    }
}

pub fn describe_placement(placement: &Placement) -> String {
    let on_device = placement
        .nodes
        .iter()
        .filter(|group| group.device == placement.expected && !matches!(group.role, Role::Weights | Role::Transfer));
    let mut parts = vec![format!("{} on {}", count(tally(on_device, 0).0, "node"), placement.expected)];
    let elsewhere = [
        (Role::Shape, "on the CPU for shapes, masks and positions"),
        (Role::Lookup, "on the CPU for the embedding lookup"),
        (Role::Work, "compute nodes off that device"),
    ];
    for (role, what) in elsewhere {
        if let (total @ 1.., ops) = tally(placement.with_role(role, false), 5) {
            parts.push(format!("{total} {what} ({ops})"));
        }
    }
    if let (total @ 1.., _) = tally(placement.with_role(Role::Transfer, true), 0) {
        parts.push(format!("{total} copying between them"));
    }
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde::de::DeserializeOwned;

    use super::*;
    use crate::model::weights::Graph;
    use crate::run::placement::{NodeRoles, ProfileEvent, Sighting};

    fn fixture<T: DeserializeOwned>(name: &str) -> T {
        let path = format!("{}/fixtures/placement/{name}.json", env!("CARGO_MANIFEST_DIR"));
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }

    fn from_profile_and_roles(name: &str, expected: &str, roles: &NodeRoles) -> Placement {
        let events: Vec<ProfileEvent> = fixture(name);
        Placement::new(expected, &events.iter().filter_map(|event| event.sighting(roles)).collect::<Vec<_>>())
    }

    /// Without a graph, every node is treated as one that the runtime inserted.
    fn from_profile(name: &str, expected: &str) -> Placement {
        from_profile_and_roles(name, expected, &NodeRoles::default())
    }

    fn on_webgpu(name: &str) -> Placement {
        let graph = Path::new(env!("CARGO_MANIFEST_DIR")).join("packages/triage-encoder/model.onnx");
        from_profile_and_roles(name, "WebGpu", &Graph::read(&graph).unwrap().roles)
    }

    #[test]
    fn masks_and_positions_on_the_cpu_are_listed_and_pass() {
        let placement = on_webgpu("ort-webgpu-sound");
        assert_eq!(placement.judge(&[]), None);
        assert!(describe_placement(&placement).contains("on the CPU for shapes, masks and positions ("));
        // Their operator types alone would not allow these nodes on the CPU.
        assert!(from_profile("ort-webgpu-sound", "WebGpu").judge(&[]).is_some());
    }

    #[test]
    fn one_matmul_or_a_test_of_attention_weights_on_the_cpu_fails_by_name() {
        let message = |name| on_webgpu(name).judge(&[]).unwrap().message;
        assert!(message("ort-webgpu-matmul-on-cpu").ends_with("1 node ran on the CPU: MatMul (node_matmul_3)"));
        assert!(message("ort-webgpu-isnan-on-cpu").ends_with("1 node ran on the CPU: IsNaN (nan_guard_test)"));
    }

    #[test]
    fn a_lookup_and_a_fused_graph_pass_and_no_flag_excuses_a_layer_on_the_cpu() {
        for name in ["run-vulkan-sound", "run-vulkan-scaled-lookup", "run-openvino-sound"] {
            assert_eq!(fixture::<Placement>(name).judge(&[]), None, "{name}");
        }
        let partial: Placement = fixture("run-vulkan-layer-on-cpu");
        let every_op: Vec<String> = partial.nodes.iter().map(|group| group.op.clone()).collect();
        assert!(partial.judge(&every_op).unwrap().message.starts_with("some layers were not offloaded to Vulkan0"));
    }

    #[test]
    fn a_healthy_cuda_run_keeps_its_shape_nodes_on_the_cpu() {
        let placement = from_profile("ort-cuda-sound", "CUDA");
        assert_eq!(placement.judge(&[]), None);
        assert!(
            describe_placement(&placement)
                .contains("35 on the CPU for shapes, masks and positions (Concat ×18, Slice ×15, Squeeze ×2)")
        );
    }

    #[test]
    fn two_float_nodes_on_the_cpu_fail_until_both_are_allowed() {
        let placement = from_profile("ort-cuda-two-nodes-on-cpu", "CUDA");
        assert_eq!(
            placement.judge(&[]).unwrap().message,
            "work fell back from CUDA: 2 nodes ran on the CPU: Asinh, Sinh (planted_asinh, planted_sinh)"
        );
        assert!(placement.judge(&["Sinh".into()]).unwrap().message.contains("CPU: Asinh ("));
        assert_eq!(placement.judge(&["Sinh".into(), "Asinh".into()]), None);
    }

    #[test]
    fn work_on_a_gpu_fails_a_cpu_run() {
        assert!(
            from_profile("ort-cuda-two-nodes-on-cpu", CPU)
                .judge(&["MatMul".into()])
                .unwrap()
                .message
                .contains("ran on the CUDA: ")
        );
    }

    #[test]
    fn cuda_may_take_what_tensorrt_leaves_but_not_everything() {
        let work =
            |device: &str| Sighting { device: device.into(), role: Role::Work, op: "Add".into(), name: "a".into() };
        let judge = |seen: &[Sighting]| Placement::new("Tensorrt", seen).judge(&[]).map(|failure| failure.message);
        assert_eq!(judge(&[work("Tensorrt"), work("CUDA")]), None);
        assert!(judge(&[work("CUDA")]).unwrap().starts_with("nothing ran on Tensorrt"));
        assert!(judge(&[work("Tensorrt"), work("CUDA"), work(CPU)]).unwrap().contains("1 node ran on the CPU"));
    }

    #[test]
    fn no_evidence_fails_both() {
        for expected in [CPU, "CUDA"] {
            assert!(Placement::new(expected, []).judge(&[]).unwrap().message.contains("no evidence"));
        }
    }
}
