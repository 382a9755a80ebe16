//! Which layer a node or a tensor is of, as its file counts them, and the nodes of an ONNX graph that can be traced.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::onnx_proto as proto;

const LAYER_WORDS: [&str; 6] = ["blk", "layer", "layers", "block", "blocks", "h"];
/// Where PyTorch's exporter keeps the modules that a node came from.
const SCOPES: &str = "pkg.torch.onnx.name_scopes";

#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    /// The same in every trace of this model.
    pub key: String,
    /// The runtime's own.
    pub name: String,
    pub op: String,
    pub layer: Option<usize>,
    /// The weights that it reads.
    pub weights: Vec<String>,
}

/// 2 for `blk.2.ffn_up.weight` and for `/encoder/layer.2/output/Add`.
pub fn layer_named_in(name: &str) -> Option<usize> {
    let words: Vec<&str> = name.split(|c: char| !c.is_ascii_alphanumeric()).collect();
    words.windows(2).filter(|pair| LAYER_WORDS.contains(&pair[0])).find_map(|pair| pair[1].parse().ok())
}

/// The runtime turns constants into initializers, and names a nameless node by its place among the rest.
pub(super) fn runtime_name(node: &proto::Node, place: usize) -> String {
    if node.name.is_empty() { format!("{}_{place}", node.op_type) } else { node.name.clone() }
}

/// One for each tensor of the main graph that depends on its inputs, in order. A tensor's name is its key.
pub fn onnx_nodes(graph: &proto::Graph) -> Vec<Node> {
    // For a tensor that is the same in every pass, the weights that it is made from.
    let mut constants: HashMap<&str, Vec<String>> =
        graph.initializers.iter().map(|tensor| (tensor.name.as_str(), weights_named(tensor))).collect();
    let (mut nodes, mut places): (Vec<Node>, HashMap<&str, usize>) = Default::default();
    let mut place = 0;
    for node in &graph.nodes {
        let name = runtime_name(node, place);
        place += usize::from(node.op_type != "Constant");
        let inputs = || node.inputs.iter().map(String::as_str).filter(|input| !input.is_empty());
        let outputs = node.outputs.iter().filter(|output| !output.is_empty());
        let weights: Vec<String> = inputs().filter_map(|input| constants.get(input)).flatten().cloned().collect();
        let has_body = node.attributes.iter().any(|attribute| !attribute.graph.is_empty());
        if !has_body && inputs().all(|input| constants.contains_key(input)) {
            constants.extend(outputs.map(|output| (output.as_str(), weights.clone())));
            continue;
        }
        let latest_input = inputs().filter_map(|input| places.get(input)).max();
        let layer = layer_of(node, &weights, latest_input.and_then(|&index| nodes[index].layer));
        for output in outputs {
            places.insert(output, nodes.len());
            let (key, op) = (output.clone(), node.op_type.clone());
            nodes.push(Node { key, name: name.clone(), op, layer, weights: weights.clone() });
        }
    }
    nodes
}

/// Scalars and shapes are no weights.
fn weights_named(tensor: &proto::Tensor) -> Vec<String> {
    let is_weights = tensor.element != proto::INT64 && tensor.dimensions.iter().any(|&length| length > 1);
    is_weights.then(|| tensor.name.clone()).into_iter().collect()
}

/// By the best witness that the exporter left: a path of modules, else the weights' names, else what it follows.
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
    use super::layer_named_in;

    #[test]
    fn a_layer_is_read_from_each_exporters_names() {
        let named =
            ["blk.2.attn_q.weight", "/bert/encoder/layer.2/Add_7", "transformer.h.2.ln_1", "model/layers_2/Mul"];
        assert_eq!(named.map(layer_named_in), [Some(2); 4]);
        assert_eq!(["node_layer_norm_1", "onnx::MatMul_302", "output_norm.weight"].map(layer_named_in), [None; 3]);
    }
}
