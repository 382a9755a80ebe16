//! ONNX's own layout for inputs and expected outputs: `test_data_set_N/input_K.pb` and `output_K.pb`, beside the graph.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use prost::Message;

use super::weights::onnx_proto::TensorData;
use crate::run::{CaseResult, ModelInfo, Observed, Run, RunContext, Runtime, TargetKind};
use crate::task::arrays::{Array, Arrays, DType, Interface, TensorSpec};
use crate::task::tensors::{reply_of, request_of};
use crate::task::{Case, Reply, Task};
use crate::util::{Failure, Result, count, files, limits};

const NEXT: &str = "download the test data again, or record a reference with `driftgate record --requests`";

/// The entries of a folder that are named PREFIX, a number and SUFFIX, in the order of their numbers.
fn numbered(folder: &Path, prefix: &str, suffix: &str) -> Vec<PathBuf> {
    let number =
        |path: &Path| path.file_name()?.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?.parse::<u64>().ok();
    let entries = files::entries(&folder.join(".")).unwrap_or_default().into_iter();
    BTreeMap::from_iter(entries.filter_map(|path| Some(((number(&path)?, path.clone()), path)))).into_values().collect()
}

pub fn test_data_sets(folder: &Path) -> Vec<PathBuf> {
    numbered(folder, "test_data_set_", "")
}

/// The folder's test data as a reference, if it has any.
pub fn read(folder: &Path, interface: &Interface) -> Result<Option<Run>> {
    let (mut results, mut hashes) = (Vec::new(), String::new());
    for set in test_data_sets(folder) {
        let id = set.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let result = read_set(&set, id.clone(), interface, &mut hashes);
        results.push(result.map_err(|failure| failure.at(folder.join(id).display()))?);
    }
    if results.is_empty() {
        return Ok(None);
    }
    let package = ModelInfo { conformance_sha256: Some(files::sha256(hashes)), ..ModelInfo::default() };
    let context = RunContext { task: Task::Tensors, package, ..RunContext::named("test_data_set_N") };
    let runtime = Runtime { target: TargetKind::Imported, ..Runtime::default() };
    Ok(Some(Run::new(context, Observed { runtime, results, ..Observed::default() })))
}

fn read_set(set: &Path, id: String, interface: &Interface, hashes: &mut String) -> Result<CaseResult> {
    let inputs = read_side(set, "input", &interface.inputs, hashes)?;
    let outputs = read_side(set, "output", &interface.outputs, hashes)?;
    // Older exporters saved bfloat16 and float8 as integers.
    if let Some(output) = interface.outputs.iter().find(|it| it.dtype.class() != outputs[&it.name].dtype.class()) {
        let message = format!("the expected output is {}, but the graph gives {output}", outputs[&output.name].dtype);
        return Err(Failure::invalid(message, NEXT));
    }
    let case =
        Case { id, tags: Vec::new(), request: request_of(interface.fit_to_record(inputs, &mut BTreeSet::new())?)? };
    match reply_of(outputs)? {
        Reply::Fault(fault) => {
            Err(Failure::invalid(format!("NaN matches nothing, and in the test data {fault}"), NEXT))
        }
        reply => Ok(CaseResult::new(&case, reply)),
    }
}

/// The files are matched by their tensors' names if those are the graph's, and otherwise by their order.
fn read_side(set: &Path, side: &str, specs: &[TensorSpec], hashes: &mut String) -> Result<Arrays> {
    let mut named = Vec::new();
    for path in numbered(set, &format!("{side}_"), ".pb") {
        let bytes = files::read_bytes(&path, &limits::ARRAY_FILE)?;
        hashes.push_str(&files::sha256(&bytes));
        named.push(decode(&bytes).map_err(|it| it.at(path.file_name().unwrap_or_default().display()))?);
    }
    if named.len() != specs.len() {
        let message = format!(
            "it has {}, but the graph has {}",
            count(named.len(), &format!("{side} file")),
            count(specs.len(), side)
        );
        return Err(Failure::invalid(message, NEXT));
    }
    if specs.iter().all(|spec| named.iter().any(|(name, _)| *name == spec.name)) {
        return Ok(named.into_iter().collect());
    }
    Ok(specs.iter().zip(named).map(|(spec, (_, array))| (spec.name.clone(), array)).collect())
}

fn decode(bytes: &[u8]) -> Result<(String, Array)> {
    let invalid = |message: String| Failure::invalid(message, NEXT);
    let data = TensorData::decode(bytes).map_err(|error| invalid(format!("not a valid ONNX tensor ({error})")))?;
    let dtype = DType::from_repr(data.element)
        .ok_or_else(|| invalid(format!("the element type {} is not supported", data.element)))?;
    let shape = Vec::from_iter(data.dimensions.iter().map(|&length| length as usize));
    let array = match (data.raw, dtype) {
        (_, DType::String) => Array::of_strings(shape, data.strings),
        (Some(raw), _) => Array::new(dtype, shape, raw),
        (_, DType::Float32) => Array::of_floats(dtype, shape, data.floats.into_iter().map(f64::from)),
        (_, DType::Float64) => Array::of_floats(dtype, shape, data.doubles),
        (_, DType::Int64) => Array::of_codes(dtype, shape, data.long_integers.into_iter().map(|it| it as u64)),
        (_, DType::Uint32 | DType::Uint64) => Array::of_codes(dtype, shape, data.unsigned_integers),
        _ if dtype.bits() < 8 => {
            Array::new(dtype, shape, data.integers.into_iter().map(|packed| packed as u8).collect())
        }
        _ => Array::of_codes(dtype, shape, data.integers.into_iter().map(|it| it as u64)),
    };
    Ok((data.name, array.map_err(|failure| invalid(failure.message))?))
}
