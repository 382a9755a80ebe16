//! Reading ONNX Runtime's profile, which names each node that ran and its provider.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::{Role, Sighting, provider_device};

/// Substrings of operator names, so that `MatMulNBits` and `FusedConv` match too.
const MATMUL_OPS: [&str; 8] = ["MatMul", "Gemm", "Conv", "Einsum", "Attention", "LSTM", "GRU", "RNN"];

pub fn is_matmul(op: &str) -> bool {
    MATMUL_OPS.iter().any(|name| op.contains(name))
}

/// The roles of a graph's nodes, by operator and name. An optimizer may reuse a name for another operator.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NodeRoles(HashMap<String, HashMap<String, Role>>);

impl NodeRoles {
    /// Two branches may use the same name. The name then counts as work if either node does.
    pub fn insert(&mut self, op: &str, name: String, role: Role) {
        let known = self.0.entry(op.to_owned()).or_default().entry(name).or_insert(role);
        if role == Role::Work {
            *known = role;
        }
    }

    pub fn get(&self, op: &str, name: &str) -> Option<Role> {
        self.0.get(op)?.get(name).copied()
    }

    /// Work on integers or scalars looks like work on shapes once the runtime has fused or inlined it. So if no node
    /// that ran seems to be work, the nodes that the runtime made are.
    pub fn find_fused_work(&self, sightings: HashSet<Sighting>) -> HashSet<Sighting> {
        let has_work = sightings.iter().any(|sighting| sighting.role == Role::Work);
        let is_fused = |it: &Sighting| {
            it.role == Role::Shape && self.get(&it.op, &it.name).is_none() && !["Shape", "Size"].contains(&&*it.op)
        };
        let judged = |it| if !has_work && is_fused(&it) { Sighting { role: Role::Work, ..it } } else { it };
        sightings.into_iter().map(judged).collect()
    }
}

#[derive(Deserialize)]
pub struct ProfileEvent {
    name: String,
    #[serde(default)]
    args: EventArgs,
}

/// Each tensor is `{"type": [dimensions]}`.
type Tensors = Vec<HashMap<String, Vec<u64>>>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct EventArgs {
    provider: String,
    op_name: String,
    output_size: String,
    input_type_shape: Tensors,
    output_type_shape: Tensors,
}

impl ProfileEvent {
    /// The node's name, and the size of all its outputs.
    pub fn output_bytes(&self) -> Option<(String, usize)> {
        Some((self.name.strip_suffix("_kernel_time")?.to_owned(), self.args.output_size.parse().ok()?))
    }

    pub fn sighting(&self, roles: &NodeRoles) -> Option<Sighting> {
        let (name, args) = (self.name.strip_suffix("_kernel_time")?, &self.args);
        Some(Sighting {
            device: provider_device(&args.provider).to_owned(),
            role: roles.get(&args.op_name, name).unwrap_or_else(|| args.role_by_types()),
            op: args.op_name.clone(),
            name: name.to_owned(),
        })
    }
}

impl EventArgs {
    /// The fallback for a node that ONNX Runtime created, since the profile does not show where its inputs come from.
    fn role_by_types(&self) -> Role {
        let mut tensors = self.input_type_shape.iter().chain(&self.output_type_shape).flatten();
        match self.op_name.as_str() {
            "MemcpyToHost" | "MemcpyFromHost" => Role::Transfer,
            "Shape" | "Size" => Role::Shape,
            op if is_matmul(op) || self.output_type_shape.is_empty() => Role::Work,
            _ if tensors.all(|(element, dimensions)| cannot_be_activations(element, dimensions)) => Role::Shape,
            _ => Role::Work,
        }
    }
}

/// This must not depend on a request's length, or placement would depend on which request was profiled.
fn cannot_be_activations(element: &str, dimensions: &[u64]) -> bool {
    match element {
        "int64" | "bool" => true,
        // Quantized matmuls output int32 matrices.
        "int32" => dimensions.len() <= 1,
        _ => matches!(dimensions, [] | [1]),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn role(op: &str, element: &str, dimensions: &[u64], roles: &NodeRoles) -> Role {
        let tensors = json!([{element: dimensions}]);
        let args = json!({"op_name": op, "input_type_shape": tensors, "output_type_shape": tensors});
        let event: ProfileEvent = serde_json::from_value(json!({"name": "n_kernel_time", "args": args})).unwrap();
        event.sighting(roles).unwrap().role
    }

    #[test]
    fn a_node_that_the_runtime_made_is_judged_by_its_types_at_any_length() {
        let unknown = NodeRoles::default();
        for tokens in [4, 512] {
            assert_eq!(role("Gather", "int64", &[1, tokens], &unknown), Role::Shape);
            assert_eq!(role("Sinh", "float", &[1, tokens], &unknown), Role::Work);
            assert_eq!(role("Add", "int32", &[1, tokens], &unknown), Role::Work);
        }
        assert_eq!(role("Sqrt", "float", &[1], &unknown), Role::Shape);
        assert_eq!(role("MatMul", "int64", &[2, 2], &unknown), Role::Work);
    }

    #[test]
    fn a_fused_node_of_integers_is_work_only_if_nothing_else_is() {
        let node = |op: &str, role| Sighting { device: "OpenVINO".into(), role, op: op.into(), name: "n".into() };
        let found = |nodes: [Sighting; 2]| NodeRoles::default().find_fused_work(nodes.into());
        let alone = found([node("subgraph", Role::Shape), node("Size", Role::Shape)]);
        assert!(alone == [node("subgraph", Role::Work), node("Size", Role::Shape)].into());
        assert!(
            found([node("subgraph", Role::Shape), node("Conv", Role::Work)]).contains(&node("subgraph", Role::Shape))
        );
    }

    #[test]
    fn the_graph_overrides_the_types_only_for_the_same_operator_and_name() {
        let mut roles = NodeRoles::default();
        roles.insert("Cast", "n".into(), Role::Shape);
        roles.insert("Gather", "n".into(), Role::Work);
        roles.insert("Gather", "n".into(), Role::Shape);
        assert_eq!(role("Cast", "float", &[1, 512], &roles), Role::Shape);
        assert_eq!(role("Gather", "int64", &[4], &roles), Role::Work);
        assert_eq!(role("BiasGelu", "float", &[1, 512], &roles), Role::Work);
    }
}
