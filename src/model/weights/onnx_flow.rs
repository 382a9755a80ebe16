//! Tracks weights through an ONNX graph, to separate real compute from nodes that only prepare masks and shapes.

use std::collections::HashMap;

use super::layers::runtime_name;
use super::onnx_proto as proto;
use crate::run::placement::flow;
use crate::run::placement::flow::{Operation, Source};
use crate::run::{NodeRoles, is_matmul};

/// A longer vector may be a matrix that the graph reshapes.
const MAX_VECTOR_LENGTH: i64 = 16_384;

/// A node that gets no role here is classified at run time, by the types of its tensors.
pub fn node_roles(model: &proto::File) -> NodeRoles {
    walk(model, |_| false).0
}

/// For a graph of arrays, where whatever is computed from the data is work, with or without weights. An input of
/// indexes or flags may still only give masks and shapes, unless an output depends on nothing else.
pub fn node_roles_with_data(model: &proto::File) -> NodeRoles {
    match walk(model, |input| ![proto::INT64, proto::INT32, proto::BOOL].contains(&input.element())) {
        (roles, true) => roles,
        (_, false) => walk(model, |_| true).0,
    }
}

/// Also returns whether every output comes from weights or data.
fn walk(model: &proto::File, is_data: fn(&proto::ValueInfo) -> bool) -> (NodeRoles, bool) {
    let mut walk = Walk::default();
    // The runtime inlines functions under new names, so the file does not show the graph that runs.
    let (Some(graph), []) = (&model.graph, &model.functions[..]) else { return (walk.roles, true) };
    let source = |input| if is_data(input) { Source::Weights } else { Source::Inputs };
    walk.sources.extend(graph.inputs.iter().map(|input| (input.name.as_str(), source(input))));
    walk.graph(graph);
    let is_all_work = graph.outputs.iter().all(|output| walk.source(&output.name) == Source::Weights);
    (walk.roles, is_all_work)
}

#[derive(Default)]
struct Walk<'a> {
    sources: HashMap<&'a str, Source>,
    roles: NodeRoles,
}

impl<'a> Walk<'a> {
    /// Returns the source of the graph's outputs.
    fn graph(&mut self, graph: &'a proto::Graph) -> Source {
        self.sources.extend(graph.initializers.iter().map(|tensor| (tensor.name.as_str(), constant_source(tensor))));
        let mut index = 0;
        for node in &graph.nodes {
            let (role, source) = flow::classify(operation(&node.op_type), self.inputs(node));
            self.sources.extend(node.outputs.iter().map(|output| (output.as_str(), source)));
            if node.op_type != "Constant" {
                self.roles.insert(&node.op_type, runtime_name(node, index), role);
                index += 1;
            }
        }
        graph.outputs.iter().map(|output| self.source(&output.name)).max().unwrap_or(Source::Weights)
    }

    fn inputs(&mut self, node: &'a proto::Node) -> Vec<Source> {
        // `CastLike` takes only a type from its second input.
        let read = if node.op_type == "CastLike" { 1 } else { node.inputs.len() };
        let names = node.inputs.iter().take(read).filter(|name| !name.is_empty());
        let mut sources: Vec<Source> = names.map(|name| self.source(name)).collect();
        for attribute in &node.attributes {
            sources.extend(attribute.tensor.iter().map(constant_source));
            sources.extend(attribute.sparse_tensor.iter().map(|_| Source::Weights));
            for body in attribute.graph.iter().chain(&attribute.graphs) {
                // A loop feeds its outputs back in, so one walk would not show what reaches its nodes.
                sources.push(if node.op_type == "If" { self.graph(body) } else { Source::Weights });
            }
        }
        sources
    }

    /// A tensor of unknown origin counts as weights.
    fn source(&self, tensor: &str) -> Source {
        self.sources.get(tensor).copied().unwrap_or(Source::Weights)
    }
}

fn operation(op: &str) -> Operation {
    match op {
        "Shape" | "Size" => Operation::ReadsShape,
        _ if is_matmul(op) => Operation::Matmul,
        _ => Operation::Other,
    }
}

/// Position tables and fixed masks are int64 or bool. Any other matrix is assumed to be weights.
fn constant_source(tensor: &proto::Tensor) -> Source {
    let lengths: Vec<i64> = tensor.dimensions.iter().copied().filter(|&length| length > 1).collect();
    let is_matrix = lengths.len() >= 2 || lengths.iter().any(|&length| length > MAX_VECTOR_LENGTH);
    if is_matrix && ![proto::INT64, proto::BOOL].contains(&tensor.element) { Source::Weights } else { Source::Inputs }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::placement::Role;

    /// Named after its output.
    fn node(op: &str, inputs: &[&str], output: &str) -> proto::Node {
        proto::Node { name: output.into(), ..proto::Node::new(op, inputs, output) }
    }

    fn graph(nodes: Vec<proto::Node>) -> proto::Graph {
        let outputs = vec![proto::ValueInfo::new(&nodes.last().unwrap().outputs[0], proto::FLOAT, [1, 1])];
        proto::Graph { nodes, outputs, ..proto::Graph::default() }
    }

    fn with_bodies(node: proto::Node, bodies: Vec<proto::Graph>) -> proto::Node {
        proto::Node { attributes: vec![proto::Attribute { graph: bodies, ..proto::Attribute::default() }], ..node }
    }

    fn roles(nodes: Vec<proto::Node>) -> NodeRoles {
        let initializers = vec![
            proto::Tensor::new("table", proto::FLOAT, &[100, 8]),
            proto::Tensor::new("flat", proto::FLOAT, &[100_000]),
            proto::Tensor::new("frequencies", proto::FLOAT, &[1, 32, 1]),
            proto::Tensor::new("causal", proto::BOOL, &[512, 512]),
        ];
        let inputs = vec![proto::ValueInfo::new("ids", proto::INT64, [1, 9])];
        let graph = Some(proto::Graph { initializers, inputs, ..graph(nodes) });
        node_roles(&proto::File { graph, ..proto::File::default() })
    }

    #[test]
    fn masks_and_positions_are_harmless_and_all_downstream_of_weights_is_work() {
        let expected = [
            (node("And", &["ids", "causal"], "mask"), Role::Shape),
            (node("MatMul", &["frequencies", "ids"], "angles"), Role::Work),
            (node("Cos", &["angles"], "cos"), Role::Shape),
            (node("Gather", &["table", "ids"], "hidden"), Role::Work),
            (node("ArgMax", &["hidden"], "best"), Role::Work),
            (node("Add", &["best", "ids"], "index"), Role::Work),
            (node("Shape", &["hidden"], "shape"), Role::Shape),
            (node("Slice", &["shape", "", "ids"], "length"), Role::Shape),
            (node("CastLike", &["mask", "hidden"], "float_mask"), Role::Shape),
            (node("Reshape", &["flat", "shape"], "matrix"), Role::Work),
            (node("Relu", &["untraced"], "other"), Role::Work),
        ];
        let keys: Vec<_> =
            expected.iter().map(|(node, role)| (node.op_type.clone(), node.name.clone(), *role)).collect();
        let roles = roles(expected.into_iter().map(|(node, _)| node).collect());
        for (op, name, role) in keys {
            assert_eq!(roles.get(&op, &name), Some(role), "{name}");
        }
    }

    #[test]
    fn weights_flow_through_either_branch_and_a_loop_is_work() {
        let (harmless, lookup) = (|| node("Not", &["ids"], "not"), || node("Gather", &["table", "ids"], "rows"));
        let roles = roles(vec![
            with_bodies(node("If", &["ids"], "masks"), vec![graph(vec![harmless()]), graph(vec![harmless()])]),
            with_bodies(node("If", &["ids"], "mixed"), vec![graph(vec![harmless()]), graph(vec![lookup()])]),
            with_bodies(node("Loop", &["ids"], "looped"), vec![graph(vec![node("Neg", &["ids"], "inner")])]),
        ]);
        let found = [("If", "masks"), ("Not", "not"), ("If", "mixed"), ("Loop", "looped"), ("Neg", "inner")];
        let (shape, work) = (Some(Role::Shape), Some(Role::Work));
        assert_eq!(found.map(|(op, name)| roles.get(op, name)), [shape, shape, work, work, None]);
    }
}
