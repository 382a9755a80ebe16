//! The settings worth trying on a failing run. `check` accepts all of them.

use crate::model::{Model, Weights};
use crate::run::Run;
use crate::runner::LocalOptions;
use crate::settings::{
    Assignments, CUDA_OWN_KERNEL_TOKENS, Device, Key, Optimization, Precision, Settings, is_temperature,
};

/// Arguments to add to a `check`.
#[derive(Clone, Default)]
pub struct Change {
    pub device: Option<Device>,
    pub precision: Option<Precision>,
    pub assignments: Assignments,
}

impl Change {
    pub fn set(key: Key, value: impl ToString) -> Self {
        Self { assignments: [(key.name().to_owned(), value.to_string())].into(), ..Self::default() }
    }

    pub fn and(mut self, assignments: &Assignments) -> Self {
        self.assignments.extend(assignments.clone());
        self
    }

    /// The setting that this changes, if there is exactly one apart from temperatures.
    pub fn only_key(&self) -> Option<Key> {
        let mut keys = self.assignments.keys().filter(|key| !is_temperature(key));
        keys.next().filter(|_| keys.next().is_none() && self.precision.is_none()).and_then(|name| Key::named(name))
    }

    pub fn args(&self) -> Vec<String> {
        let device = self.device.iter().map(|device| ("--device", device.to_string()));
        let precision = self.precision.iter().map(|precision| ("--precision", precision.to_string()));
        let assignments = self.assignments.iter().map(|(key, value)| ("--set", format!("{key}={value}")));
        device.chain(precision).chain(assignments).flat_map(|(flag, value)| [flag.to_owned(), value]).collect()
    }

    pub fn apply(&self, options: &LocalOptions) -> LocalOptions {
        let mut options = options.clone();
        options.device = self.device.clone().unwrap_or(options.device);
        options.precision = self.precision.unwrap_or(options.precision);
        options.assignments.extend(self.assignments.clone());
        options
    }
}

pub struct Plan {
    pub changes: Vec<Change>,
    /// `None` if the run was already float32 on the CPU.
    pub float32_on_cpu: Option<Change>,
}

/// The settings that can affect this model's output on this device.
fn effective_keys(model: &Model, device: &Device) -> Vec<Key> {
    let is_effective = |key: &Key| match (key, &model.weights) {
        (Key::GpuLayers | Key::DisabledPasses, _) => false,
        (Key::Shapes | Key::Batch, _) if model.arrays().is_some() => false,
        (Key::Context, weights) => weights.has_long_rope(),
        (Key::Activations, weights) => weights.can_bypass_quantization(),
        (Key::Weights, Weights::Onnx { graph, .. }) => graph.asks_for_int8,
        (Key::FastMath | Key::Kleidiai, _) if !cfg!(target_arch = "aarch64") => false,
        (Key::Weights, weights) => weights.tensors().iter().any(|tensor| tensor.is_low_precision()),
        (Key::Int8Activations, Weights::Onnx { graph, .. }) => graph.dequantizes_weights && *device == Device::Cpu,
        (Key::Int8Saturation, Weights::Onnx { graph, .. }) => graph.quantizes_activations && *device == Device::Cpu,
        (Key::Repack, weights) => *device == Device::Cpu && weights.tensors().iter().any(|it| it.is_low_precision()),
        _ => device.uses(*key),
    };
    model.weights.engine().keys().iter().copied().filter(is_effective).collect()
}

pub fn plan(options: &LocalOptions, model: &Model, device: &Device, reference: &Run) -> Plan {
    let defaults = model.weights.defaults();
    let keys = effective_keys(model, device);
    let at = |precision| Settings::new(precision, defaults, device).assignments(&keys);
    let outcome = |change: &Change| {
        let settings = change.apply(options).settings(defaults, device).ok()?;
        Some((change.device.clone(), settings.assignments(&keys)))
    };
    // The user's --set overrides --precision, so it has to be reset explicitly.
    let precision = |precision: Precision, moved_to: Option<Device>| {
        let device = moved_to.as_ref().unwrap_or(device);
        let mut assignments = Settings::new(precision, defaults, device).assignments(model.weights.engine().keys());
        assignments.retain(|key, value| options.assignments.get(key).is_some_and(|given| given != value));
        Change { device: moved_to, precision: Some(precision), assignments }
    };
    let mut recorded = reference.runtime.settings.clone();
    recorded.retain(|name, _| Key::named(name).is_some_and(|key| keys.contains(&key)));

    let values = [at(options.precision), at(Precision::Float32), recorded.clone()].into_iter().flatten();
    let mut changes: Vec<Change> = values.map(|assignment| Change::default().and(&[assignment].into())).collect();
    if matches!(model.weights, Weights::Onnx { .. }) {
        changes.push(Change::set(Key::Optimization, Optimization::Basic));
    }
    // Metal has no exact mode.
    let on_device = |wanted| (*device != Device::Metal).then(|| precision(wanted, None));
    changes.extend(on_device(Precision::Exact));
    let is_f16_gguf = matches!(model.weights, Weights::Gguf { .. }) && model.info.weight_types.contains(&"F16".into());
    if device.is_cuda() && model.profile().is_some() && is_f16_gguf {
        let through_cublas = Change::set(Key::LogitRows, 2 * CUDA_OWN_KERNEL_TOKENS);
        changes.push(precision(Precision::Exact, None).and(&through_cublas.assignments));
    }
    changes.extend(on_device(Precision::Float32).into_iter().chain([Change::default().and(&recorded)]));
    if *device != Device::Cpu {
        changes.push(Change { device: Some(Device::Cpu), ..Change::default() });
    }
    let mut seen = vec![None, outcome(&Change::default())];
    changes.retain(|change| {
        let is_new = !seen.contains(&outcome(change));
        seen.push(outcome(change));
        is_new
    });
    let float32 = precision(Precision::Float32, (*device != Device::Cpu).then_some(Device::Cpu));
    let float32_on_cpu = Some(float32).filter(|change| outcome(change) != outcome(&Change::default()));
    Plan { float32_on_cpu, changes }
}
