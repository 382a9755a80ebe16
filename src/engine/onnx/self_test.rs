//! The matmul self-test as three one-layer graphs: float32 weights, int8 weights, and integers throughout.

use anyhow::Result;
use ort::value::{DynValue, Tensor};
use prost::Message;

use super::session;
use super::session::Onnx;
use crate::engine::protocol::MatmulError;
use crate::engine::self_test;
use crate::engine::self_test::{COLUMNS, INNER, ROWS, WEIGHT_SCALE};
use crate::model::weights::onnx_proto as proto;
use crate::model::weights::onnx_proto::{FLOAT, INT8, INT32, UINT8};
use crate::run::{NodeRoles, Placement, Sighting, provider_device};
use crate::settings::Device;

pub fn run(onnx: &Onnx) -> Result<(Vec<MatmulError>, Placement)> {
    let activations = self_test::activations();
    let input = || Tensor::from_array(([ROWS, INNER], activations.clone())).map(Tensor::into_dyn);
    let measure = |name, output: DynValue| -> Result<MatmulError> {
        let observed = output.try_extract_tensor::<f32>()?.1.iter().map(|&value| value.into());
        Ok(self_test::measure(name, observed, &activations, self_test::scaled_weight))
    };
    let cells = || (0..INNER).flat_map(|inner| (0..COLUMNS).map(move |column| (inner, column)));
    let (constant, node) = (proto::Tensor::new, proto::Node::new);
    let floats = cells().map(|(i, c)| self_test::scaled_weight(i, c)).collect();
    let float_weights = proto::Tensor { floats, ..constant("w", FLOAT, &[INNER, COLUMNS]) };
    let integers = || cells().map(|(i, c)| self_test::weight(i, c).into()).collect();
    let int8_weights = || proto::Tensor { integers: integers(), ..constant("q", INT8, &[INNER, COLUMNS]) };
    let matmul = || node("MatMul", &["x", "w"], "y");

    // cuBLAS has kernels for every GPU, but a wheel may not. Negating twice runs one of the wheel's own kernels.
    let nodes = match onnx.setup.device {
        Device::Cuda(_) => vec![node("Neg", &["x"], "a"), node("MatMul", &["a", "w"], "b"), node("Neg", &["b"], "y")],
        _ => vec![matmul()],
    };
    let (output, sightings) = compute(onnx, nodes, vec![float_weights], input()?, (FLOAT, FLOAT))?;
    let mut matmuls = vec![measure("F32", output)?];
    // Only the CPU's kernels reduce the precision of the activations in these two graphs.
    if onnx.setup.device == Device::Cpu {
        let scales = proto::Tensor { floats: vec![WEIGHT_SCALE; COLUMNS], ..constant("s", FLOAT, &[COLUMNS]) };
        let zeros = proto::Tensor { integers: vec![0; COLUMNS], ..constant("z", INT8, &[COLUMNS]) };
        let nodes = vec![node("DequantizeLinear", &["q", "s", "z"], "w"), matmul()];
        let (output, _) = compute(onnx, nodes, vec![int8_weights(), scales, zeros], input()?, (FLOAT, FLOAT))?;
        matmuls.push(measure("INT8", output)?);

        // Without VNNI, two large u8 x s8 products overflow a 16-bit sum.
        let bytes = Tensor::from_array(([ROWS, INNER], vec![u8::MAX; ROWS * INNER]))?.into_dyn();
        let (output, _) =
            compute(onnx, vec![node("MatMulInteger", &["x", "q"], "y")], vec![int8_weights()], bytes, (UINT8, INT32))?;
        let observed = output.try_extract_tensor::<i32>()?.1.iter().map(|&value| value.into());
        matmuls
            .push(self_test::measure("U8xS8", observed, &[255.0; ROWS * INNER], |i, c| self_test::weight(i, c).into()));
    }
    Ok((matmuls, Placement::new(provider_device(&onnx.provider), &sightings)))
}

fn compute(
    onnx: &Onnx,
    nodes: Vec<proto::Node>,
    initializers: Vec<proto::Tensor>,
    input: DynValue,
    elements: (i32, i32),
) -> Result<(DynValue, Vec<Sighting>)> {
    let graph = proto::Graph {
        name: "probe".into(),
        nodes,
        initializers,
        inputs: vec![proto::ValueInfo::new("x", elements.0, [ROWS, INNER])],
        outputs: vec![proto::ValueInfo::new("y", elements.1, [ROWS, COLUMNS])],
        ..proto::Graph::default()
    };
    let opsets = vec![proto::Opset { domain: String::new(), version: 18 }];
    let model = proto::File { ir_version: 8, graph: Some(graph), opsets, ..Default::default() };
    let mut session = onnx.builder(1)?.commit_from_memory(&model.encode_to_vec())?;
    let output = session::run(&session, &[("x", input)], &["y"])?.remove(0);
    Ok((output, session::sightings(&mut session, &NodeRoles::default())?))
}
