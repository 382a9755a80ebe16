//! Finds the layer number of a node or tensor, and lists the nodes of an ONNX graph that can be traced.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::onnx_proto as proto;

const LAYER_WORDS: [&str; 6] = ["blk", "layer", "layers", "block", "blocks", "h"];
/// The metadata key in which PyTorch's exporter stores a node's module path.
const SCOPES: &str = "pkg.torch.onnx.name_scopes";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Node {
    /// Identifies the node across traces of this model.
    pub key: String,
    /// The name that the runtime uses.
    pub name: String,
    pub op: String,
    pub layer: Option<usize>,
    /// The weights that it reads.
    pub weights: Vec<String>,
    /// Its index among an ONNX graph's nodes.
    #[serde(default)]
    pub position: usize,
}

/// Which of an ONNX graph's nodes to trace.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum NodeChoice {
    #[default]
    All,
    /// The nodes that use weights or make an output. Unlike attention scores, they grow only linearly with the length.
    Main,
    /// The nodes on the way from the main ones to the node of this name.
    Feeding(String),
}

impl NodeChoice {
    pub fn of(&self, graph: &proto::Graph) -> Vec<Node> {
        let mut nodes = onnx_nodes(graph);
        let is_main = |node: &Node| !node.weights.is_empty() || graph.outputs.iter().any(|it| it.name == node.key);
        match self {
            Self::All => {}
            Self::Main => nodes.retain(is_main),
            Self::Feeding(name) => {
                let producers: HashMap<&String, &proto::Node> =
                    graph.nodes.iter().flat_map(|node| node.outputs.iter().map(move |output| (output, node))).collect();
                let mut needed = HashSet::new();
                for node in nodes.iter().rev() {
                    if node.name == *name || (needed.contains(&node.key) && !is_main(node)) {
                        needed.extend(&producers[&node.key].inputs);
                    }
                }
                nodes.retain(|node| needed.contains(&node.key) && !is_main(node));
            }
        }
        nodes
    }
}

/// Returns 2 for `blk.2.ffn_up.weight` and for `/encoder/layer.2/output/Add`.
pub fn layer_named_in(name: &str) -> Option<usize> {
    let words: Vec<&str> = name.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    words.windows(2).filter(|pair| LAYER_WORDS.contains(&pair[0])).find_map(|pair| pair[1].parse().ok())
}

/// ONNX Runtime turns Constant nodes into initializers, and names an unnamed node by its index among the rest.
pub(super) fn runtime_name(node: &proto::Node, position: usize) -> String {
    if node.name.is_empty() { format!("{}_{position}", node.op_type) } else { node.name.clone() }
}

/// Returns one node per input-dependent tensor of the main graph, in order. The key is the tensor's name.
pub fn onnx_nodes(graph: &proto::Graph) -> Vec<Node> {
    // Maps each constant tensor to the weights that it is computed from.
    let mut constants: HashMap<&str, Vec<String>> =
        graph.initializers.iter().map(|tensor| (tensor.name.as_str(), weights_named(tensor))).collect();
    let (mut nodes, mut producers): (Vec<Node>, HashMap<&str, usize>) = Default::default();
    let mut position = 0;
    for node in &graph.nodes {
        let name = runtime_name(node, position);
        position += usize::from(node.op_type != "Constant");
        let inputs = || node.inputs.iter().map(String::as_str).filter(|input| !input.is_empty());
        let outputs = node.outputs.iter().filter(|output| !output.is_empty());
        let weights: Vec<String> = inputs().filter_map(|input| constants.get(input)).flatten().cloned().collect();
        let has_body = node.attributes.iter().any(|attribute| !attribute.graph.is_empty());
        if !has_body && inputs().all(|input| constants.contains_key(input)) {
            constants.extend(outputs.map(|output| (output.as_str(), weights.clone())));
            continue;
        }
        let latest_input = inputs().filter_map(|input| producers.get(input)).max();
        let layer = layer_of(node, &weights, latest_input.and_then(|&index| nodes[index].layer));
        for output in outputs {
            producers.insert(output, nodes.len());
            let (key, op) = (output.clone(), node.op_type.clone());
            nodes.push(Node { key, name: name.clone(), op, layer, weights: weights.clone(), position: nodes.len() });
        }
    }
    nodes
}

/// Scalars and shapes do not count as weights.
fn weights_named(tensor: &proto::Tensor) -> Vec<String> {
    let is_weights = tensor.element != proto::INT64 && tensor.dimensions.iter().any(|&length| length > 1);
    is_weights.then(|| tensor.name.clone()).into_iter().collect()
}

/// Uses the best evidence available: the module path, then the node's and weights' names, then the input's layer.
fn layer_of(node: &proto::Node, weights: &[String], of_input: Option<usize>) -> Option<usize> {
    let scopes = node.metadata.iter().find(|entry| entry.key == SCOPES).map(|entry| &entry.value);
    if let Some(path) = scopes.or(Some(&node.name).filter(|name| name.starts_with('/'))) {
        return layer_named_in(path);
    }
    let named = [&node.name].into_iter().chain(weights).find_map(|name| layer_named_in(name));
    named.or(of_input.filter(|_| !weights.iter().any(|name| name.contains('.'))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_that_feed_one_end_at_the_main_nodes() {
        let node = |inputs: &[&str], output: &str| proto::Node {
            name: output.into(),
            ..proto::Node::new("Op", inputs, output)
        };
        let nodes = vec![
            node(&["x"], "before"),
            node(&["x"], "mask"),
            node(&["before", "w"], "query"),
            node(&["query", "mask"], "scores"),
            node(&["query"], "aside"),
            node(&["scores", "w"], "projected"),
            node(&["projected", "aside"], "y"),
        ];
        let (initializers, outputs) = (
            vec![proto::Tensor::new("w", proto::FLOAT, &[2, 2])],
            vec![proto::ValueInfo { name: "y".into(), kind: None }],
        );
        let graph = proto::Graph { nodes, initializers, outputs, ..Default::default() };
        let names = |choice: NodeChoice| Vec::from_iter(choice.of(&graph).into_iter().map(|node| node.name));
        assert_eq!(names(NodeChoice::Main), ["query", "projected", "y"]);
        assert_eq!(names(NodeChoice::Feeding("projected".into())), ["mask", "scores"]);
    }

    #[test]
    fn a_layer_is_read_from_each_exporters_names() {
        let named =
            ["blk.2.attn_q.weight", "/bert/encoder/layer.2/Add_7", "transformer.h.2.ln_1", "model/layers_2/Mul"];
        assert_eq!(named.map(layer_named_in), [Some(2); 4]);
        assert_eq!(["node_layer_norm_1", "onnx::MatMul_302", "output_norm.weight"].map(layer_named_in), [None; 3]);
    }
}
