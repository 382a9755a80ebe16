//! An ONNX graph's inputs, outputs, external data and weight types, and the properties that affect its precision.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use prost::Message;
use serde::{Deserialize, Serialize};

use super::onnx_dequantize::can_bypass_quantization;
use super::{Tensor, damaged, onnx_flow, onnx_proto as proto};
use crate::run::NodeRoles;
use crate::settings::Assignments;
use crate::task::Activation;
use crate::task::arrays::{DType, Dimension, Interface, TensorSpec};
use crate::util::{Failure, Result, files, limits};

/// An input or an output of a graph.
#[derive(Clone, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub element: i32,
    pub dimensions: Vec<Dimension>,
    pub form: Form,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Form {
    #[default]
    Tensor,
    /// Not even its rank is declared.
    Unshaped,
    /// A sequence of maps, which is how scikit-learn's converter gives probabilities.
    #[strum(to_string = "sequence of maps")]
    Maps,
    Sequence,
    Map,
    #[strum(to_string = "value of an optional type")]
    Optional,
    #[strum(to_string = "sparse or untyped value")]
    Other,
}

impl Port {
    fn of(value: &proto::ValueInfo) -> Self {
        let dimension = |it: &proto::Dimension| match usize::try_from(it.length) {
            Ok(length @ 1..) => Dimension::Fixed(length),
            _ => Dimension::Varying(it.name.clone()),
        };
        let dimensions = value.dimensions().iter().map(dimension).collect();
        let form = match &value.kind {
            Some(proto::Type { tensor: Some(tensor), .. }) if tensor.shape.is_none() => Form::Unshaped,
            Some(proto::Type { tensor: Some(_), .. }) => Form::Tensor,
            Some(proto::Type { sequence: Some(it), .. }) if it.item.as_ref().is_some_and(|it| it.map.is_some()) => {
                Form::Maps
            }
            Some(proto::Type { sequence: Some(_), .. }) => Form::Sequence,
            Some(proto::Type { map: Some(_), .. }) => Form::Map,
            Some(proto::Type { optional: Some(_), .. }) => Form::Optional,
            _ => Form::Other,
        };
        Self { name: value.name.clone(), element: value.element(), dimensions, form }
    }

    fn spec(&self, side: &str) -> Result<TensorSpec> {
        let (dtype, shape) = match self.form {
            Form::Tensor => (DType::from_repr(self.element), Some(self.dimensions.clone())),
            Form::Unshaped => (DType::from_repr(self.element), None),
            Form::Maps if side == "output" => (Some(DType::Float32), None),
            _ => (None, None),
        };
        let what = match (self.form, self.element) {
            (Form::Tensor | Form::Unshaped, proto::COMPLEX64 | proto::COMPLEX128) => "tensor of complex numbers".into(),
            (Form::Tensor | Form::Unshaped, element) => format!("tensor of the element type {element}"),
            (form, _) => form.to_string(),
        };
        let message = format!("the graph's {side} {} is a {what}, which is not supported", self.name);
        let next = "export it with plain tensors only, or run it through --command and --task tensors";
        Ok(TensorSpec { name: self.name.clone(), dtype: dtype.ok_or(Failure::invalid(message, next))?, shape })
    }

    pub fn fixed_length(&self, axis: usize) -> Option<usize> {
        self.dimensions.get(axis)?.fixed()
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.name, proto::element_name(self.element))
    }
}

#[derive(Clone, Default)]
pub struct Graph {
    pub opset: i64,
    pub tensors: Vec<Tensor>,
    /// The location and minimum size of each external data file.
    pub external: BTreeMap<String, u64>,
    /// The graph quantizes activations itself, regardless of session options.
    pub quantizes_activations: bool,
    /// It does so only in a way that `--set activations=f32` can bypass.
    pub can_bypass_quantization: bool,
    /// A `MatMulNBits` node has `accuracy_level` 4, which requests int8 activations.
    pub asks_for_int8: bool,
    /// The graph has `DequantizeLinear` nodes, which ONNX Runtime may fuse into matmuls with int8 activations.
    pub dequantizes_weights: bool,
    /// An activation is cast to a 16-bit float, or a matmul has 16-bit weights.
    pub computes_in_half: bool,
    /// The same for float16 alone, whose range is small.
    pub computes_in_float16: bool,
    /// Which nodes run depends on the input.
    pub has_branches: bool,
    pub has_group_query_attention: bool,
    pub has_block_matmuls: bool,
    /// The numeric attributes of the named nodes, as `NODE.ATTRIBUTE`.
    pub attributes: Assignments,
    /// What its exporter wrote about the model.
    pub metadata: Assignments,
    /// The softmax or sigmoid that an output has already been through.
    pub activations: HashMap<String, Activation>,
    pub roles: NodeRoles,
    /// The roles if the inputs are data, and not tokens.
    pub roles_with_data: NodeRoles,
    /// The required inputs, which excludes those that have an initializer.
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

/// A graph has thousands of these, and does not run if one of their attributes is wrong.
const SHAPE_OPERATORS: [&str; 5] = ["Concat", "Gather", "Reshape", "Shape", "Split"];

impl Graph {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = files::read_bytes(path, &limits::ONNX_FILE)?;
        let model = proto::File::decode(bytes.as_slice())
            .map_err(|error| damaged(path, format_args!("is not a valid ONNX graph ({error})")))?;
        let main = model.graph.as_ref().ok_or_else(|| damaged(path, "contains no ONNX graph"))?;
        let opset = model.opsets.iter().find(|opset| matches!(opset.domain.as_str(), "" | "ai.onnx"));
        // A graph of classical models may use only their own domain.
        let opset = opset.or(model.opsets.first()).ok_or_else(|| damaged(path, "declares no opset"))?.version;
        let (roles, roles_with_data) = (onnx_flow::node_roles(&model), onnx_flow::node_roles_with_data(&model));
        let mut graph = Self { opset, roles, roles_with_data, ..Self::default() };
        let constants: HashSet<&String> = main.initializers.iter().map(|tensor| &tensor.name).collect();
        graph.inputs = main.inputs.iter().filter(|input| !constants.contains(&input.name)).map(Port::of).collect();
        graph.outputs = main.outputs.iter().map(Port::of).collect();
        graph.metadata = model.metadata.iter().map(|it| (it.key.clone(), it.value.clone())).collect();
        graph.activations =
            main.outputs.iter().filter_map(|it| Some((it.name.clone(), last_activation(main, &it.name)?))).collect();
        graph.visit_graph(main);
        graph.computes_in_float16 = computes_in(proto::FLOAT16, main);
        graph.computes_in_half = graph.computes_in_float16 || computes_in(proto::BFLOAT16, main);
        graph.can_bypass_quantization =
            graph.quantizes_activations && model.functions.is_empty() && can_bypass_quantization(main);
        for function in &model.functions {
            function.nodes.iter().for_each(|node| graph.visit_node(node));
            function.default_attributes.iter().for_each(|attribute| graph.visit_attribute(attribute));
        }
        Ok(graph)
    }

    pub fn interface(&self) -> Result<Interface> {
        if self.outputs.is_empty() {
            return Err(Failure::invalid("the graph has no outputs", "export it again"));
        }
        let specs = |ports: &[Port], side| ports.iter().map(|port| port.spec(side)).collect::<Result<_>>();
        Ok(Interface { inputs: specs(&self.inputs, "input")?, outputs: specs(&self.outputs, "output")? })
    }

    /// The external data files of the graph at `path`.
    pub fn external_files(&self, path: &Path) -> Vec<PathBuf> {
        self.external.keys().map(|location| path.with_file_name("").join(location)).collect()
    }

    /// Checks that each external data file is listed in `named` and is not truncated.
    pub fn check_external(&self, path: &Path, named: &[PathBuf]) -> Result<()> {
        let significant = |path: &Path| path.components().filter(|part| part.as_os_str() != ".").collect::<PathBuf>();
        for ((location, &needed), data) in self.external.iter().zip(self.external_files(path)) {
            if !named.iter().any(|named| significant(named) == significant(&data)) {
                return Err(Failure::invalid(
                    format!("{} has external data '{location}', which the package does not list", path.display()),
                    "list the file with its sha256 under weights.data in the manifest",
                ));
            }
            let size = fs::metadata(&data).map_err(|error| files::unreadable(&data, &error))?.len();
            if size < needed {
                return Err(damaged(&data, format_args!("has {size} bytes, but the graph reads up to byte {needed}")));
            }
        }
        Ok(())
    }

    fn visit_graph(&mut self, graph: &proto::Graph) {
        for tensor in &graph.initializers {
            let dimensions = tensor.dimensions.iter().map(|length| length.unsigned_abs()).collect();
            let element = proto::element_name(tensor.element);
            self.tensors.push(Tensor { name: tensor.name.clone(), element, dimensions });
            self.visit_tensor(tensor);
        }
        graph.sparse_initializers.iter().for_each(|sparse| self.visit_sparse(sparse));
        graph.nodes.iter().for_each(|node| self.visit_node(node));
    }

    fn visit_node(&mut self, node: &proto::Node) {
        let op = node.op_type.as_str();
        self.asks_for_int8 |= node.attributes.iter().any(|it| it.name == "accuracy_level" && it.integer == 4);
        self.quantizes_activations |= node.quantizes_activations();
        self.has_group_query_attention |= op == "GroupQueryAttention";
        for attribute in node.attributes.iter().filter(|_| !node.name.is_empty() && !SHAPE_OPERATORS.contains(&op)) {
            let value = match attribute.kind {
                proto::Attribute::FLOAT => attribute.float.to_string(),
                proto::Attribute::INTEGER => attribute.integer.to_string(),
                _ => continue,
            };
            self.attributes.insert(format!("{}.{}", node.name, attribute.name), value);
        }
        self.has_block_matmuls |= op == "MatMulNBits";
        self.dequantizes_weights |= op == "DequantizeLinear";
        node.attributes.iter().for_each(|attribute| self.visit_attribute(attribute));
    }

    fn visit_attribute(&mut self, attribute: &proto::Attribute) {
        attribute.tensor.iter().chain(&attribute.tensors).for_each(|tensor| self.visit_tensor(tensor));
        attribute.sparse_tensor.iter().chain(&attribute.sparse_tensors).for_each(|sparse| self.visit_sparse(sparse));
        for branch in attribute.graph.iter().chain(&attribute.graphs) {
            self.has_branches = true;
            self.visit_graph(branch);
        }
    }

    fn visit_sparse(&mut self, sparse: &proto::SparseTensor) {
        sparse.values.iter().chain(&sparse.indices).for_each(|tensor| self.visit_tensor(tensor));
    }

    fn visit_tensor(&mut self, tensor: &proto::Tensor) {
        let values =
            |key: &'static str| tensor.external_data.iter().filter(move |it| it.key == key).map(|it| &it.value);
        let number = |key| values(key).find_map(|value| value.parse::<u64>().ok()).unwrap_or(0);
        for location in values("location") {
            let needed = self.external.entry(location.clone()).or_default();
            *needed = number("offset").saturating_add(number("length")).max(*needed);
        }
    }
}

/// Changes each `accuracy_level` of 4 to 1, which no session option can do. The bytes are patched in place,
/// because we decode too few of the file's fields to serialize it again.
pub fn with_float_activations(mut file: Vec<u8>) -> Vec<u8> {
    /// Protobuf field 1 (the attribute's name), followed by field 3 (its integer value).
    const LEVEL_4: &[u8] = b"\x0a\x0eaccuracy_level\x18\x04";
    let mut start = 0;
    while let Some(found) = file[start..].windows(LEVEL_4.len()).position(|window| window == LEVEL_4) {
        start += found + LEVEL_4.len();
        file[start - 1] = 1;
    }
    file
}

fn last_activation<'a>(graph: &'a proto::Graph, mut tensor: &'a String) -> Option<Activation> {
    const KEEP_VALUES: [&str; 7] =
        ["Cast", "DequantizeLinear", "Flatten", "Identity", "QuantizeLinear", "Reshape", "Squeeze"];
    for node in graph.nodes.iter().rev() {
        match node.op_type.as_str() {
            _ if !node.outputs.contains(tensor) => {}
            "Softmax" | "QLinearSoftmax" => return Some(Activation::Softmax),
            "Sigmoid" | "QLinearSigmoid" => return Some(Activation::Sigmoid),
            op if KEEP_VALUES.contains(&op) => tensor = node.inputs.first()?,
            _ => return None,
        }
    }
    None
}

/// Weights that are stored in 16 bits and cast to float32 before use do not count.
fn computes_in(half: i32, graph: &proto::Graph) -> bool {
    let is_half = |element: i64| i64::from(half) == element;
    let halves: HashSet<&String> =
        graph.initializers.iter().filter(|tensor| is_half(tensor.element.into())).map(|tensor| &tensor.name).collect();
    graph.inputs.iter().any(|input| {
        is_half(input.element().into()) && !halves.contains(&input.name) && !input.name.starts_with("past")
    }) || graph.nodes.iter().any(|node| match node.op_type.as_str() {
        "Cast" => node.attributes.iter().any(|attribute| attribute.name == "to" && is_half(attribute.integer)),
        "MatMul" | "Gemm" | "Conv" => node.inputs.iter().any(|input| halves.contains(input)),
        _ => false,
    })
}
