//! Evidence of where a model's nodes really ran, and the rules that sort work from bookkeeping.

use std::collections::{BTreeMap, HashMap, HashSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const CPU: &str = "CPU";

/// ONNX Runtime keeps a node on the CPU on purpose only while its constants are no larger than this.
const SMALL_TENSOR: u64 = 100;
const PRODUCTS: [&str; 5] = ["MatMul", "Gemm", "Conv", "Einsum", "Attention"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Must run on the device that was asked for.
    Work,
    /// Arithmetic on shapes and small constants.
    Shape,
    /// llama.cpp's embedding lookup.
    Lookup,
    /// A copy between the CPU and a device.
    Transfer,
    /// Not a node: a layer's weights, and where they are held.
    Weights,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeGroup {
    pub device: String,
    pub role: Role,
    pub op: String,
    pub count: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Placement {
    /// The device that was asked for, by the name that the evidence uses.
    pub expected: String,
    pub nodes: Vec<NodeGroup>,
}

/// One node or weight tensor. A name makes a node that ran many times count once.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Sighting {
    pub device: String,
    pub role: Role,
    pub op: String,
    pub name: String,
}

impl Placement {
    pub fn new<'a>(expected: &str, sightings: impl IntoIterator<Item = &'a Sighting>) -> Self {
        let mut counts = BTreeMap::new();
        for seen in sightings.into_iter().collect::<HashSet<_>>() {
            *counts.entry((&seen.device, seen.role, &seen.op)).or_default() += 1;
        }
        let group = |((device, role, op), count): ((&String, Role, &String), usize)| NodeGroup {
            device: device.clone(),
            role,
            op: op.clone(),
            count,
        };
        Self { expected: expected.to_owned(), nodes: counts.into_iter().map(group).collect() }
    }
}

pub fn provider_device(provider: &str) -> &str {
    provider.strip_suffix("ExecutionProvider").unwrap_or(provider)
}

/// The device behind one of llama.cpp's buffers. `CUDA_Host` is pinned memory, and so the CPU.
pub fn buffer_device(buffer: &str) -> &str {
    let on_cpu = buffer.starts_with(CPU) || buffer.ends_with("_Host") || buffer == "AMX";
    if on_cpu { CPU } else { buffer.split('_').next().unwrap_or(buffer) }
}

/// One event of an ONNX Runtime profile.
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
    node_index: String,
    input_type_shape: Tensors,
    output_type_shape: Tensors,
}

impl ProfileEvent {
    /// `shape_only` names the graph's nodes that depend on no input's values.
    pub fn sighting(&self, shape_only: &HashSet<String>) -> Option<Sighting> {
        let node = self.name.strip_suffix("_kernel_time")?;
        let args = &self.args;
        Some(Sighting {
            device: provider_device(&args.provider).to_owned(),
            role: args.role(shape_only.contains(node)),
            op: args.op_name.clone(),
            name: format!("{node}#{}", args.node_index),
        })
    }
}

impl EventArgs {
    /// Judged by the tensors, not the operator: Gather picks a dimension, and it also looks up embeddings.
    fn role(&self, shape_only: bool) -> Role {
        let op = self.op_name.as_str();
        let small = |(element, dimensions): (&String, &Vec<u64>)| {
            let elements = dimensions.iter().fold(1, |product: u64, &length| product.saturating_mul(length));
            let counts = ["int64", "int32", "bool"].contains(&element.as_str());
            elements <= if counts || shape_only { SMALL_TENSOR } else { 1 }
        };
        let mut tensors = self.input_type_shape.iter().chain(&self.output_type_shape).flatten();
        match op {
            "MemcpyToHost" | "MemcpyFromHost" => Role::Transfer,
            "Shape" | "Size" => Role::Shape,
            _ if PRODUCTS.iter().any(|product| op.contains(product)) || self.output_type_shape.is_empty() => Role::Work,
            _ if tensors.all(small) => Role::Shape,
            _ => Role::Work,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn role(op: &str, element: &str, dimensions: &[u64], shape_only: bool) -> Role {
        let tensors = json!([{element: dimensions}]);
        let args = json!({"op_name": op, "input_type_shape": tensors, "output_type_shape": tensors});
        serde_json::from_value::<EventArgs>(args).unwrap().role(shape_only)
    }

    #[test]
    fn small_does_not_excuse_a_product_or_a_request_s_floats() {
        assert_eq!(role("Gather", "int64", &[4], false), Role::Shape);
        assert_eq!(role("Sqrt", "float", &[1], false), Role::Shape);
        assert_eq!(role("Mul", "float", &[32], true), Role::Shape);
        assert_eq!(role("Sinh", "float", &[1, 4], false), Role::Work);
        assert_eq!(role("MatMulInteger", "int32", &[2, 2], true), Role::Work);
        assert_eq!(role("Gather", "int64", &[1, 512], false), Role::Work);
    }

    #[test]
    fn pinned_host_memory_is_the_cpu() {
        let devices = ["CUDA_Host", "CPU_Mapped", "CPU_REPACK", "CUDA1", "MTL0_Mapped"].map(buffer_device);
        assert_eq!(devices, [CPU, CPU, CPU, "CUDA1", "MTL0"]);
    }
}
