//! The few fields of ONNX's protobuf that we read or write. The rest, weights included, is skipped.

use prost::Message;

pub const FLOAT: i32 = 1;
pub const UINT8: i32 = 2;
pub const INT8: i32 = 3;
pub const INT32: i32 = 6;
pub const INT64: i32 = 7;
pub const BOOL: i32 = 9;
pub const FLOAT16: i32 = 10;
pub const DOUBLE: i32 = 11;
pub const COMPLEX64: i32 = 14;
pub const COMPLEX128: i32 = 15;
pub const BFLOAT16: i32 = 16;

pub fn element_name(element: i32) -> String {
    let name = match element {
        FLOAT => "F32",
        UINT8 => "UINT8",
        INT8 => "INT8",
        4 => "UINT16",
        5 => "INT16",
        INT32 => "INT32",
        INT64 => "INT64",
        BOOL => "BOOL",
        FLOAT16 => "F16",
        DOUBLE => "F64",
        BFLOAT16 => "BF16",
        17..=20 => "F8",
        21 => "UINT4",
        22 => "INT4",
        23 => "F4",
        _ => "OTHER",
    };
    name.to_owned()
}

#[derive(Message)]
pub struct File {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub opsets: Vec<Opset>,
    #[prost(message, repeated, tag = "14")]
    pub metadata: Vec<Entry>,
    #[prost(message, repeated, tag = "25")]
    pub functions: Vec<Function>,
}

#[derive(Message)]
pub struct Opset {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Message)]
pub struct Function {
    #[prost(message, repeated, tag = "7")]
    pub nodes: Vec<Node>,
    #[prost(message, repeated, tag = "11")]
    pub default_attributes: Vec<Attribute>,
}

#[derive(Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Node>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, repeated, tag = "5")]
    pub initializers: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    pub inputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "12")]
    pub outputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "15")]
    pub sparse_initializers: Vec<SparseTensor>,
}

#[derive(Message)]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub outputs: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attributes: Vec<Attribute>,
    #[prost(message, repeated, tag = "9")]
    pub metadata: Vec<Entry>,
}

#[derive(Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, tag = "2")]
    pub float: f32,
    #[prost(int64, tag = "3")]
    pub integer: i64,
    #[prost(message, repeated, tag = "5")]
    pub tensor: Vec<Tensor>,
    #[prost(message, repeated, tag = "6")]
    pub graph: Vec<Graph>,
    #[prost(message, repeated, tag = "10")]
    pub tensors: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    pub graphs: Vec<Graph>,
    #[prost(int32, tag = "20")]
    pub kind: i32,
    #[prost(message, repeated, tag = "22")]
    pub sparse_tensor: Vec<SparseTensor>,
    #[prost(message, repeated, tag = "23")]
    pub sparse_tensors: Vec<SparseTensor>,
}

#[derive(Message)]
pub struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    pub dimensions: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub element: i32,
    /// These three hold the small tensors that we write. Real weights are in `raw_data`, which is not decoded.
    #[prost(float, repeated, tag = "4")]
    pub floats: Vec<f32>,
    #[prost(int32, repeated, tag = "5")]
    pub integers: Vec<i32>,
    #[prost(int64, repeated, tag = "7")]
    pub long_integers: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<Entry>,
}

/// A tensor with its values, as a file of test data has it.
#[derive(Message)]
pub struct TensorData {
    #[prost(int64, repeated, tag = "1")]
    pub dimensions: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub element: i32,
    #[prost(float, repeated, tag = "4")]
    pub floats: Vec<f32>,
    /// Also the bits of the types that are smaller.
    #[prost(int32, repeated, tag = "5")]
    pub integers: Vec<i32>,
    #[prost(bytes, repeated, tag = "6")]
    pub strings: Vec<Vec<u8>>,
    #[prost(int64, repeated, tag = "7")]
    pub long_integers: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes, optional, tag = "9")]
    pub raw: Option<Vec<u8>>,
    #[prost(double, repeated, tag = "10")]
    pub doubles: Vec<f64>,
    #[prost(uint64, repeated, tag = "11")]
    pub unsigned_integers: Vec<u64>,
}

#[derive(Message)]
pub struct SparseTensor {
    #[prost(message, optional, tag = "1")]
    pub values: Option<Tensor>,
    #[prost(message, optional, tag = "2")]
    pub indices: Option<Tensor>,
}

#[derive(Message)]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub kind: Option<Type>,
}

#[derive(Message)]
pub struct Type {
    #[prost(message, optional, tag = "1")]
    pub tensor: Option<TensorType>,
    #[prost(message, optional, boxed, tag = "4")]
    pub sequence: Option<Box<SequenceType>>,
    #[prost(message, optional, tag = "5")]
    pub map: Option<Unread>,
    #[prost(message, optional, tag = "9")]
    pub optional: Option<Unread>,
}

#[derive(Message)]
pub struct SequenceType {
    #[prost(message, optional, tag = "1")]
    pub item: Option<Type>,
}

#[derive(Message)]
pub struct Unread {}

#[derive(Message)]
pub struct TensorType {
    #[prost(int32, tag = "1")]
    pub element: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<Shape>,
}

#[derive(Message)]
pub struct Shape {
    #[prost(message, repeated, tag = "1")]
    pub dimensions: Vec<Dimension>,
}

#[derive(Message)]
pub struct Dimension {
    #[prost(int64, tag = "1")]
    pub length: i64,
    /// The symbolic name of a dynamic axis.
    #[prost(string, optional, tag = "2")]
    pub name: Option<String>,
}

impl Attribute {
    /// Values of `kind`.
    pub const FLOAT: i32 = 1;
    pub const INTEGER: i32 = 2;
    pub const TENSOR: i32 = 4;
}

impl Node {
    pub fn new(op: &str, inputs: &[&str], output: &str) -> Self {
        let inputs = inputs.iter().map(|&name| name.into()).collect();
        Self { inputs, outputs: vec![output.into()], op_type: op.into(), ..Self::default() }
    }

    pub fn quantizes_activations(&self) -> bool {
        ["Quantize", "DynamicQuantize", "QLinear"].iter().any(|start| self.op_type.starts_with(start))
    }
}

impl Tensor {
    /// Creates a tensor with no data.
    pub fn new(name: &str, element: i32, lengths: &[usize]) -> Self {
        let dimensions = lengths.iter().map(|&length| length as i64).collect();
        Self { name: name.into(), element, dimensions, ..Self::default() }
    }
}

impl ValueInfo {
    pub fn new(name: &str, element: i32, lengths: [usize; 2]) -> Self {
        let shape =
            Some(Shape { dimensions: lengths.map(|length| Dimension { length: length as i64, name: None }).into() });
        Self {
            name: name.to_owned(),
            kind: Some(Type { tensor: Some(TensorType { element, shape }), ..Type::default() }),
        }
    }

    pub fn dimensions(&self) -> &[Dimension] {
        let shape = self.kind.as_ref().and_then(|kind| kind.tensor.as_ref()?.shape.as_ref());
        shape.map_or(&[], |shape| &shape.dimensions)
    }

    pub fn element(&self) -> i32 {
        self.kind.as_ref().and_then(|kind| kind.tensor.as_ref()).map_or(0, |tensor| tensor.element)
    }
}
