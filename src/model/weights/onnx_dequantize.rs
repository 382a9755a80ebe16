//! Replaces a graph's quantized matmuls with plain operators that dequantize their weights, and a float32 matmul. A
//! reference then owes nothing to the kernels that a check tests.

use std::collections::HashMap;

use anyhow::{Context, Result};
use prost::encoding::{DecodeContext, WireType};
use prost::{Message, encoding};

use super::onnx_proto::{Attribute, FLOAT, INT32, INT64, Node, UINT8};
use super::{Tensor, onnx_proto as proto};

/// Protobuf field numbers: a model's graph, a graph's nodes and the types of its values, a node's attributes, and an
/// attribute's subgraph.
const GRAPH: u32 = 7;
const NODE: u32 = 1;
const VALUE_TYPES: u32 = 13;
const ATTRIBUTE: u32 = 5;
const SUBGRAPH: u32 = 6;

type Replacement<'a> = &'a dyn Fn(&[u8]) -> Result<Vec<Vec<u8>>>;
/// The nodes that replace a node, or `None` to keep it.
type Expansion<'a> = &'a dyn Fn(&Node) -> Option<Vec<Node>>;

/// Edits the bytes, because we decode too few of the file's fields to serialize it again.
fn replace_field(mut message: &[u8], number: u32, replace: Replacement) -> Result<Vec<u8>> {
    let mut edited = Vec::with_capacity(message.len());
    while !message.is_empty() {
        let whole = message;
        let (field, kind) = encoding::decode_key(&mut message)?;
        if (field, kind) != (number, WireType::LengthDelimited) {
            encoding::skip_field(kind, field, &mut message, DecodeContext::default())?;
            edited.extend(&whole[..whole.len() - message.len()]);
            continue;
        }
        let length = encoding::decode_varint(&mut message)? as usize;
        let value = message.split_off(..length).context("the graph is truncated")?;
        replace(value)?.iter().for_each(|value| encoding::bytes::encode(number, value, &mut edited));
    }
    Ok(edited)
}

/// `tensors` are the graph's initializers.
pub fn with_dequantized_weights(file: &[u8], tensors: &[Tensor]) -> Result<Vec<u8>> {
    let types = tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.element.as_str())).collect();
    replace_field(file, GRAPH, &|graph| Ok(vec![expand_graph(graph, &|node| expand_blocks(node, &types))?]))
}

/// Bypasses dynamic quantization, in a graph for which `can_bypass_quantization` holds.
pub fn with_unquantized_activations(file: &[u8]) -> Result<Vec<u8>> {
    replace_field(file, GRAPH, &|graph| Ok(vec![expand_graph(graph, &expand_dynamic)?]))
}

/// Whether all quantized activations go from `DynamicQuantizeLinear` straight through `MatMulInteger` to a `Cast`.
pub(super) fn can_bypass_quantization(graph: &proto::Graph) -> bool {
    fn nodes_of(graph: &proto::Graph) -> Vec<&Node> {
        let branches = graph.nodes.iter().flat_map(|node| &node.attributes).flat_map(|it| &it.graph);
        graph.nodes.iter().chain(branches.flat_map(nodes_of)).collect()
    }
    let (nodes, mut only_reader) = (nodes_of(graph), HashMap::new());
    for node in &nodes {
        match (node.op_type.as_str(), &node.outputs[..]) {
            ("DynamicQuantizeLinear", [values, _, zero]) => {
                only_reader.extend([(values, "MatMulInteger"), (zero, "MatMulInteger")]);
            }
            ("MatMulInteger", [sums]) => _ = only_reader.insert(sums, "Cast"),
            _ if node.quantizes_activations() => return false,
            _ => {}
        }
    }
    let reads_as_expected =
        |node: &&Node| node.inputs.iter().all(|input| only_reader.get(input).is_none_or(|op| *op == node.op_type));
    !only_reader.is_empty() && nodes.iter().all(reads_as_expected)
}

fn expand_graph(graph: &[u8], expand: Expansion) -> Result<Vec<u8>> {
    let in_attribute =
        |attribute: &[u8]| Ok(vec![replace_field(attribute, SUBGRAPH, &|it| Ok(vec![expand_graph(it, expand)?]))?]);
    // Some values change their type, and ONNX Runtime infers them all again.
    let graph = replace_field(graph, VALUE_TYPES, &|_| Ok(Vec::new()))?;
    replace_field(&graph, NODE, &|node| match expand(&Node::decode(node)?) {
        Some(nodes) => Ok(nodes.iter().map(Node::encode_to_vec).collect()),
        None => Ok(vec![replace_field(node, ATTRIBUTE, &in_attribute)?]),
    })
}

/// Each method adds a node, and returns the name of its output.
struct Nodes {
    prefix: String,
    list: Vec<Node>,
}

impl Nodes {
    fn add(&mut self, op: &str, inputs: &[&str], attributes: Vec<Attribute>) -> String {
        let name = format!("{}/dequantized_{}", self.prefix, self.list.len());
        self.list.push(Node { name: name.clone(), attributes, ..Node::new(op, inputs, &name) });
        name
    }

    fn integers(&mut self, element: i32, values: &[i64]) -> String {
        let mut tensor = proto::Tensor::new("", element, &[values.len()]);
        match element {
            INT64 => tensor.long_integers = values.to_vec(),
            _ => tensor.integers = values.iter().map(|&value| value as i32).collect(),
        }
        self.constant(tensor)
    }

    fn name_last(&mut self, output: &str) {
        self.list.last_mut().expect("a node was added").outputs = vec![output.to_owned()];
    }

    fn constant(&mut self, tensor: proto::Tensor) -> String {
        self.add(
            "Constant",
            &[],
            vec![Attribute {
                name: "value".into(),
                tensor: vec![tensor],
                kind: Attribute::TENSOR,
                ..Attribute::default()
            }],
        )
    }

    fn with(&mut self, op: &str, input: &str, element: i32, operand: &[i64]) -> String {
        let operand = self.integers(element, operand);
        self.add(op, &[input, &operand], Vec::new())
    }

    fn cast(&mut self, input: &str, element: i32) -> String {
        self.add(
            "Cast",
            &[input],
            vec![Attribute {
                name: "to".into(),
                integer: element.into(),
                kind: Attribute::INTEGER,
                ..Attribute::default()
            }],
        )
    }

    fn first_columns(&mut self, input: &str, count: i64) -> String {
        let [start, end, axis] = [0, count, 1].map(|value| self.integers(INT64, &[value]));
        self.add("Slice", &[input, &start, &end, &axis], Vec::new())
    }

    /// The first `count` values of each row of bytes, lowest bits first, as floats.
    fn unpack(&mut self, packed: &str, rows: i64, bits: i64, count: i64) -> String {
        let bytes = self.cast(packed, INT32);
        let bytes = self.with("Reshape", &bytes, INT64, &[rows, -1, 1]);
        let shifted = self.with("Div", &bytes, INT32, &Vec::from_iter((0..8 / bits).map(|place| 1 << (bits * place))));
        let values = self.with("Mod", &shifted, INT32, &[1 << bits]);
        let values = self.with("Reshape", &values, INT64, &[rows, -1]);
        let values = self.first_columns(&values, count);
        self.cast(&values, FLOAT)
    }
}

/// `None` for any other node, and for the deprecated form that has a group index for each column.
fn expand_blocks(node: &Node, types: &HashMap<&str, &str>) -> Option<Vec<Node>> {
    let input = |index: usize| node.inputs.get(index).map(String::as_str).filter(|name| !name.is_empty());
    let number =
        |name: &str| node.attributes.iter().find(|it| it.name == name).map(|it| it.integer).filter(|&it| it > 0);
    if node.op_type != "MatMulNBits" || input(4).is_some() {
        return None;
    }
    let (columns, rows, block) = (number("K")?, number("N")?, number("block_size")?);
    let (bits, blocks) = (Some(number("bits").unwrap_or(4)).filter(|bits| 8 % bits == 0)?, (columns - 1) / block + 1);
    let type_of = |name: &str| {
        [FLOAT, proto::FLOAT16, proto::BFLOAT16, UINT8]
            .into_iter()
            .find(|&it| types.get(name) == Some(&&*proto::element_name(it)))
    };
    let (scales, output) = (input(2)?, node.outputs.first()?);
    let mut nodes = Nodes { prefix: output.clone(), list: Vec::new() };

    let zero_points = match input(3) {
        Some(packed) if type_of(packed)? == UINT8 => nodes.unpack(packed, rows, bits, blocks),
        Some(floats) => nodes.cast(floats, FLOAT),
        None => {
            let middle = nodes.integers(INT32, &[1 << (bits - 1)]);
            let middle = nodes.with("Expand", &middle, INT64, &[rows, blocks]);
            nodes.cast(&middle, FLOAT)
        }
    };
    let parts =
        [nodes.unpack(input(1)?, rows, bits, blocks.checked_mul(block)?), zero_points, nodes.cast(scales, FLOAT)];
    let [values, zero_points, by_block] = parts.map(|part| nodes.with("Reshape", &part, INT64, &[rows, blocks, -1]));
    let weights = nodes.add("Sub", &[&values, &zero_points], Vec::new());
    let weights = nodes.add("Mul", &[&weights, &by_block], Vec::new());
    let weights = nodes.with("Reshape", &weights, INT64, &[rows, -1]);
    let weights = nodes.first_columns(&weights, columns);
    let (weights, activations) = (nodes.add("Transpose", &[&weights], Vec::new()), nodes.cast(input(0)?, FLOAT));
    let mut result = nodes.add("MatMul", &[&activations, &weights], Vec::new());
    if let Some(bias) = input(5) {
        let bias = nodes.cast(bias, FLOAT);
        result = nodes.add("Add", &[&result, &bias], Vec::new());
    }
    nodes.cast(&result, type_of(scales)?);
    nodes.name_last(output);
    Some(nodes.list)
}

/// The activations stay float32, with a scale of 1 and a zero point of 0.
fn expand_dynamic(node: &Node) -> Option<Vec<Node>> {
    let input = |index: usize| node.inputs.get(index).map(String::as_str).filter(|name| !name.is_empty());
    let mut nodes = Nodes { prefix: node.outputs.first()?.clone(), list: Vec::new() };
    match (node.op_type.as_str(), &node.outputs[..]) {
        ("DynamicQuantizeLinear", [values, scale, zero_point]) => {
            nodes.cast(input(0)?, FLOAT);
            nodes.name_last(values);
            for (value, output) in [(1.0, scale), (0.0, zero_point)] {
                nodes.constant(proto::Tensor { floats: vec![value], ..proto::Tensor::new("", FLOAT, &[]) });
                nodes.name_last(output);
            }
        }
        ("MatMulInteger", [sums]) => {
            let [left, right] = [(input(0)?, input(2)), (input(1)?, input(3))].map(|(values, zero_point)| {
                let values = nodes.cast(values, FLOAT);
                let Some(zero_point) = zero_point.map(|it| nodes.cast(it, FLOAT)) else { return values };
                nodes.add("Sub", &[&values, &zero_point], Vec::new())
            });
            nodes.add("MatMul", &[&left, &right], Vec::new());
            nodes.name_last(sums);
        }
        _ => return None,
    }
    Some(nodes.list)
}
