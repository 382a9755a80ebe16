//! Evidence of where a model's nodes really ran.

pub mod flow;
mod profile;

use std::collections::{BTreeMap, BTreeSet};

pub use profile::{NodeRoles, ProfileEvent, is_matmul};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const CPU: &str = "CPU";
/// The maximum number of node names saved for a group.
const MAX_NAMES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Must run on the requested device.
    Work,
    /// Only prepares inputs: shapes, masks and positions.
    Shape,
    /// llama.cpp's embedding lookup, with its scaling and padding.
    Lookup,
    /// A copy between the CPU and a device.
    Transfer,
    /// Not a node: a layer's weights, listed to show which device stores them.
    Weights,
}

/// The kind of hardware behind a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Hardware {
    Cpu,
    Gpu,
    /// A program on the CPU that presents itself as a GPU, such as Mesa's llvmpipe.
    Software,
    /// The provider chooses the hardware, possibly the CPU, and does not report its choice.
    #[default]
    Unobserved,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeGroup {
    pub device: String,
    pub role: Role,
    pub op: String,
    pub count: usize,
    /// The first few node names, for work that did not run on the requested device.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Placement {
    /// The requested device, named as it is in `nodes`.
    pub expected: String,
    pub nodes: Vec<NodeGroup>,
    /// A graph of arrays ran, and its profile has no compute node: it only gives shapes or constants.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub computes_nothing: bool,
}

/// One observed node or weight tensor. The name makes a node count once, however many times it ran.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Sighting {
    pub device: String,
    pub role: Role,
    pub op: String,
    pub name: String,
}

impl Placement {
    pub fn new<'a>(expected: &str, sightings: impl IntoIterator<Item = &'a Sighting>) -> Self {
        let mut groups: BTreeMap<_, BTreeSet<&String>> = BTreeMap::new();
        for seen in sightings {
            groups.entry((&seen.device, seen.role, &seen.op)).or_default().insert(&seen.name);
        }
        let mut nodes = Vec::new();
        for ((device, role, op), names) in groups {
            let named = if role == Role::Work && device != expected { MAX_NAMES } else { 0 };
            let (count, names) = (names.len(), names.into_iter().take(named).cloned().collect());
            nodes.push(NodeGroup { device: device.clone(), role, op: op.clone(), count, names });
        }
        Self { expected: expected.to_owned(), nodes, computes_nothing: false }
    }

    /// The evidence of two passes together.
    pub fn and(mut self, other: Self) -> Self {
        for group in other.nodes {
            match self
                .nodes
                .iter_mut()
                .find(|it| (&it.device, it.role, &it.op) == (&group.device, group.role, &group.op))
            {
                Some(known) => known.count = known.count.max(group.count),
                None => self.nodes.push(group),
            }
        }
        Self { computes_nothing: self.computes_nothing && other.computes_nothing, ..self }
    }

    /// Whether `device` is the requested hardware. Nodes that TensorRT does not support run with CUDA on the same GPU.
    pub fn is_expected(&self, device: &str) -> bool {
        device == self.expected || (self.expected == "Tensorrt" && device == "CUDA")
    }

    /// Also false if no work was observed.
    pub fn all_work_is_on_device(&self) -> bool {
        let mut work = self.nodes.iter().filter(|group| group.role == Role::Work).peekable();
        work.peek().is_some() && work.all(|group| group.device == self.expected)
    }
}

pub fn provider_device(provider: &str) -> &str {
    provider.strip_suffix("ExecutionProvider").unwrap_or(provider)
}

/// The device of a llama.cpp buffer. `CUDA_Host` is pinned host memory, so it counts as the CPU.
pub fn buffer_device(buffer: &str) -> &str {
    let on_cpu = buffer.starts_with(CPU) || buffer.ends_with("_Host") || buffer == "AMX";
    if on_cpu { CPU } else { buffer.split('_').next().unwrap_or(buffer) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pinned_host_memory_is_the_cpu() {
        let devices =
            ["CUDA_Host", "CPU_Mapped", "CPU_REPACK", "Vulkan_Host", "CUDA1", "MTL0_Mapped"].map(buffer_device);
        assert_eq!(devices, [CPU, CPU, CPU, CPU, "CUDA1", "MTL0"]);
    }
}
