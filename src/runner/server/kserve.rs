//! The Open Inference Protocol, as Triton, KServe, MLServer and OpenVINO Model Server speak it.

use std::collections::BTreeSet;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::dialect::{DeviceClaim, Dialect, Route, ServerAnswer};
use super::http::{Http, HttpResult, Stop};
use crate::run::{CaseResult, PathRun};
use crate::runner::tensor_paths::TensorPaths;
use crate::settings::Device;
use crate::task::arrays::{Array, Arrays, DType, Dimension, Interface, TensorSpec};
use crate::task::vision::Vision;
use crate::task::{ArrayModel, Case, Task};
use crate::util::{Failure, Result, note, private, some_of};

const DATATYPES: [(&str, DType); 14] = [
    ("BOOL", DType::Bool),
    ("UINT8", DType::Uint8),
    ("UINT16", DType::Uint16),
    ("UINT32", DType::Uint32),
    ("UINT64", DType::Uint64),
    ("INT8", DType::Int8),
    ("INT16", DType::Int16),
    ("INT32", DType::Int32),
    ("INT64", DType::Int64),
    ("FP16", DType::Float16),
    ("BF16", DType::Bfloat16),
    ("FP32", DType::Float32),
    ("FP64", DType::Float64),
    ("BYTES", DType::String),
];
const IN_A_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Kserve<'a> {
    http: Http<'a>,
    /// `/v2/models/NAME`, with the version if the URL has one.
    route: String,
    server: Value,
    metadata: Value,
    /// Only Triton has this.
    config: Value,
    /// Empty if the server does not describe the model's inputs.
    interface: Interface,
    vision: Option<&'a Vision>,
}

fn dtype_of(tensor: &Value) -> Option<DType> {
    DATATYPES.into_iter().find(|(name, _)| tensor["datatype"] == *name).map(|(_, dtype)| dtype)
}

fn specs_of(tensors: &Value, has_batch_axis: bool) -> Option<Vec<TensorSpec>> {
    let dimension = |(axis, length): (usize, &Value)| match length.as_u64() {
        Some(length) => Dimension::Fixed(length as usize),
        None => Dimension::Varying((axis == 0 && has_batch_axis).then(|| "batch".into())),
    };
    let spec = |tensor: &Value| {
        let shape = tensor["shape"].as_array().map(|shape| shape.iter().enumerate().map(dimension).collect());
        Some(TensorSpec { name: tensor["name"].as_str()?.to_owned(), dtype: dtype_of(tensor)?, shape })
    };
    tensors.as_array()?.iter().map(spec).collect()
}

fn only_model(http: &Http) -> Result<String> {
    let index = http.post("/v2/repository/index", &json!({})).unwrap_or_default();
    let names = BTreeSet::from_iter(index.as_array().into_iter().flatten().filter_map(|model| model["name"].as_str()));
    match Vec::from_iter(names)[..] {
        [only] => Ok(only.to_owned()),
        [] => Err(Failure::usage("the server does not list its models", "name one with --model")),
        ref several => Err(Failure::usage(
            format!("the server has several models: {}", some_of(several, 12)),
            "choose one with --model",
        )),
    }
}

impl<'a> Kserve<'a> {
    pub fn routes(task: Task, has_images: bool) -> [Route<Self>; 1] {
        [Route { task: if has_images { task } else { Task::Tensors }, one: Self::answer, list: None }]
    }

    pub fn start(http: Http<'a>, vision: Option<&'a Vision>) -> Result<Self> {
        let server = http.page("/v2")?;
        let name = http.server.model.clone().map_or_else(|| only_model(&http), Ok)?;
        let (name, version) = name.split_once("/versions/").map_or((&*name, None), |(name, it)| (name, Some(it)));
        let version = version.map(|it| format!("/versions/{}", utf8_percent_encode(it, IN_A_NAME))).unwrap_or_default();
        let route = format!("/v2/models/{}{version}", utf8_percent_encode(name, IN_A_NAME));
        http.server
            .wait
            .map_or(Ok(()), |longest| http.wait_for(&format!("{route}/ready"), |status| status == 200, longest))?;
        let (metadata, config) = (http.page(&route)?, http.page(&format!("{route}/config"))?);
        if !metadata.is_object() {
            let message = format!("the server has no model at {route}, or it is not ready");
            return Err(Failure::could_not_run(message, "check the URL and --model, or pass --wait"));
        }
        let specs =
            |side: &str| specs_of(&metadata[side], config["max_batch_size"].as_u64() > Some(0)).unwrap_or_default();
        let interface = Interface { inputs: specs("inputs"), outputs: specs("outputs") };
        Ok(Self { http, route, server, metadata, config, interface, vision })
    }

    fn model(&self) -> ArrayModel<'_> {
        ArrayModel { interface: &self.interface, vision: self.vision }
    }

    fn answer(&self, case: &Case) -> HttpResult<ServerAnswer> {
        Ok(self.model().reply(&case.request, self.infer(self.model().inputs(&case.request)?)?)?.into())
    }

    fn infer(&self, mut inputs: Arrays) -> HttpResult<Arrays> {
        if !self.interface.inputs.is_empty() {
            let mut casts = BTreeSet::new();
            // The server is given a wrong name or shape too, since its refusal is what a client gets.
            inputs = self.interface.fit(inputs.clone(), &mut casts).unwrap_or(inputs);
            casts.iter().for_each(note);
        }
        // JSON has no infinity, and Triton takes no 16-bit floats in it.
        let is_binary =
            self.server["extensions"].as_array().is_some_and(|all| all.contains(&json!("binary_tensor_data")));
        let (mut described, mut bytes) = (Vec::new(), Vec::<u8>::new());
        for (name, array) in &inputs {
            let Some((datatype, _)) = DATATYPES.iter().find(|(_, dtype)| *dtype == array.dtype) else {
                let message = format!("the input {name} is {}, which the Open Inference Protocol lacks", array.dtype);
                return Err(Failure::invalid(message, "check this model locally").into());
            };
            let (key, value) = match is_binary {
                true => ("parameters", json!({"binary_data_size": array.bytes.len()})),
                false => ("data", array.values().into()),
            };
            described.push(json!({"name": name, "shape": array.shape, "datatype": datatype, key: value}));
            bytes.extend(if is_binary { &array.bytes[..] } else { &[] });
        }
        let mut body = json!({"inputs": described});
        if is_binary {
            body["parameters"] = json!({"binary_data_output": true});
        }
        let (reply, bytes) =
            self.http.post_arrays(&format!("{}/infer", self.route), &body, is_binary.then_some(&bytes))?;
        self.read_outputs(&reply, &bytes)
    }

    fn read_outputs(&self, reply: &Value, mut bytes: &[u8]) -> HttpResult<Arrays> {
        let mut outputs = Arrays::new();
        for output in reply["outputs"].as_array().ok_or_else(|| self.http.malformed("has no list of outputs", reply))? {
            let shape = serde_json::from_value::<Vec<usize>>(output["shape"].clone()).ok();
            let (Some(name), Some(dtype), Some(shape)) = (output["name"].as_str(), dtype_of(output), shape) else {
                return Err(self.http.malformed("has an output with no valid name, datatype or shape", output));
            };
            let array = match output["parameters"]["binary_data_size"].as_u64() {
                Some(size) => Array::new(dtype, shape, bytes.split_off(..size as usize).unwrap_or_default().to_vec()),
                None => Array::of_values(dtype, shape, &output["data"]),
            };
            let array = array.map_err(|failure| Stop::Fault(format!("the output {name} is malformed: {failure}")))?;
            if outputs.insert(name.to_owned(), array).is_some() {
                return Err(Stop::Fault(format!("the server returned the output {name} twice")));
            }
        }
        Ok(outputs)
    }
}

impl Dialect for Kserve<'_> {
    fn claims(&self) -> Vec<(&'static str, Value)> {
        let (server, model) = (&self.server, &self.metadata);
        let versions = model["versions"].as_array().map(|all| some_of(all.iter().filter_map(Value::as_str), 8));
        vec![
            ("server", server["name"].clone()),
            ("server version", server["version"].clone()),
            ("model", model["name"].clone()),
            ("model versions", versions.into()),
            ("platform", model["platform"].clone()),
        ]
    }

    fn tensor_paths(&self, results: &mut [CaseResult]) -> Result<Option<Vec<PathRun>>> {
        let run = &mut |_: &str, inputs| match self.infer(inputs) {
            Ok(outputs) => Ok((Ok(outputs), None)),
            Err(Stop::Fault(why)) => Ok((Err(why), None)),
            Err(Stop::Refused(why)) => Ok((Err(format!("the server refused the request: {}", private(why))), None)),
            Err(Stop::Failed(failure)) => Err(failure),
        };
        let most_rows =
            self.config["max_batch_size"].as_u64().filter(|&rows| rows > 0).map_or(usize::MAX, |it| it as usize);
        TensorPaths { model: self.model(), most_rows, run }.run_each(&self.http.server.paths, None, results).map(Some)
    }

    /// A request may go to any instance, so all of them must be of the requested kind.
    fn device_claim(&self, _: &Http, requested: Option<&Device>, has_answered: bool) -> Result<Option<DeviceClaim>> {
        let groups = self.config["instance_group"].as_array().into_iter().flatten();
        let kinds = Vec::from_iter(BTreeSet::from_iter(groups.map(|group| group["kind"].as_str().unwrap_or_default())));
        let device = match kinds[..] {
            ["KIND_CPU"] => "cpu",
            ["KIND_GPU"] => "gpu",
            ["KIND_CPU", "KIND_GPU"] => "gpu and cpu",
            _ => "",
        };
        let reported = match kinds.is_empty() {
            true => "the server does not report where the model runs".to_owned(),
            false => format!("the model's instances are {}", self.http.without_token(&kinds.join(" and "))),
        };
        let next = "set the kind in the model's instance_group, or omit --device to check only its answers";
        Ok((!has_answered).then(|| DeviceClaim::of_kind(device, requested, &reported, next)))
    }
}
