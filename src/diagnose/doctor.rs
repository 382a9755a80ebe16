//! `doctor`: which runtimes and devices work on this host, and how precise they are.

use std::time::Duration;

use crate::diagnose::Examination;
use crate::engine::protocol::{Cuda, MatmulError, Setup, Started, VulkanDevice};
use crate::run::{Hardware, Machine};
use crate::runner::LocalOptions;
use crate::runner::worker::{Worker, survey_cuda, survey_vulkan};
use crate::settings;
use crate::settings::{Device, EXACT_ERROR, Engine, ModelDefaults, Precision};
use crate::util::{Failure, ProblemKind, Result, Table, scientific, some_of};

fn measure(mut worker: Worker) -> Result<Vec<MatmulError>> {
    let (matmuls, placement) = worker.self_test()?;
    placement.judge(&[]).map_or(Ok(matmuls), Err)
}

fn interpret(matmul: &MatmulError) -> &'static str {
    match (matmul.error <= EXACT_ERROR, matmul.weights.as_str()) {
        (true, _) => "exact",
        (_, "F32") => "reduced precision: TF32 or 16 bits",
        (_, "F32 cache") => "attention in TF32 or 16 bits",
        (_, "INT8") => "activations rounded to int8",
        (_, "U8xS8") => "saturates",
        _ => "activations rounded to 16 bits",
    }
}

/// If a device is `requested`, at least one runtime must start on it, and all that do must pass the self-test.
pub fn examine_host(options: &LocalOptions, requested: Option<&Device>, timeout: Duration) -> Examination {
    let machine = Machine::this();
    let mut found = Examination { subject: machine.host.clone(), ..Examination::default() };
    found.fact("system", format!("{}, {}", machine.platform, machine.machine));
    found.fact("CPU", format!("{}, {} cores; {}", machine.processor, machine.cpus, machine.cpu_flags.join(" ")));
    let gpus = survey_nvidia(&mut found, options, timeout);
    let vulkan = survey_vulkan_devices(&mut found, options, timeout);
    let variables = settings::inherited_variables().into_iter().map(|(name, value)| format!("{name}={value}"));
    found
        .warnings
        .extend(variables.map(|variable| format!("{variable} is set in the environment, and can change the results")));
    found.warnings.extend(options.ort_library().clashing_wheels());

    let devices = match requested {
        Some(Device::CudaAll) => (0..gpus.max(1)).map(Device::Cuda).collect(),
        Some(device) => vec![device.clone()],
        None if cfg!(target_os = "macos") => vec![Device::Cpu, Device::Gpu],
        None => [vec![Device::Cpu], (0..gpus).map(Device::Cuda).collect(), vulkan].concat(),
    };
    let mut rows = Vec::new();
    for device in devices {
        let options = LocalOptions { device: device.clone(), ..options.clone() };
        let any_engine = matches!(device, Device::Gpu | Device::Auto);
        let engines: Vec<Engine> = Engine::NATIVE
            .into_iter()
            .chain(options.python.as_ref().map(|_| Engine::Torch))
            .filter(|&engine| any_engine || device.backend_in(engine).is_some())
            .collect();
        let mut unable = Vec::new();
        for &engine in &engines {
            if let Err(failure) = try_engine(&mut found, &mut rows, &options, engine, timeout) {
                unable.push(failure.at(format_args!("{} on {device}", engine.name())));
            }
        }
        if requested.is_some() && unable.len() == engines.len() {
            found.problems.append(&mut unable);
        }
        found.warnings.extend(unable.into_iter().map(|failure| format!("{}. Next: {}", failure.message, failure.next)));
    }
    if requested.is_none() {
        found.warnings.extend(found.problems.drain(..).map(|failure| failure.message));
    }
    let header = ["runtime", "device", "precision", "weights", "error", "result"];
    found.tables.push(Table::new("Matmul self-test: error against float64", &header, rows));
    found
}

/// Records the NVIDIA GPUs and their libraries, and returns the number of GPUs.
fn survey_nvidia(found: &mut Examination, options: &LocalOptions, timeout: Duration) -> usize {
    let cuda =
        survey_cuda(timeout).unwrap_or_else(|failure| Cuda { problem: Some(failure.message), ..Cuda::default() });
    let gpus = cuda.cards.iter().enumerate().map(|(index, gpu)| format!("cuda:{index} {}", gpu.name));
    let summary = cuda.problem.as_ref().map_or_else(|| some_of(gpus, 16), |problem| format!("none: {problem}"));
    found.fact("NVIDIA GPUs", summary);
    if let Some((major, minor)) = cuda.version {
        let driver = cuda.driver.as_deref().unwrap_or("version unknown");
        found.fact("NVIDIA driver", format!("{driver}, for CUDA up to {major}.{minor}"));
    }
    let folders = options.ort_library().cuda_folders();
    if !folders.is_empty() && cuda.toolkits.is_empty() {
        let folders = some_of(folders.iter().map(|folder| folder.display()), 4);
        found.warnings.push(format!(
            "CUDA libraries are installed by pip but not on the loader's path: {folders}. driftgate uses them; \
             a server must call onnxruntime.preload_dlls() or add them to LD_LIBRARY_PATH"
        ));
    }
    cuda.cards.len()
}

/// Records the Vulkan devices, and returns the `--device` values that are worth trying on them.
fn survey_vulkan_devices(found: &mut Examination, options: &LocalOptions, timeout: Duration) -> Vec<Device> {
    let devices = match survey_vulkan(timeout) {
        Ok(devices) => devices,
        Err(failure) => {
            found.fact("Vulkan", format!("none: {failure}"));
            return Vec::new();
        }
    };
    let describe = |device: &VulkanDevice| {
        format!("{}, {}driver {}", device.name, if device.software { "a software device, " } else { "" }, device.driver)
    };
    found.fact("Vulkan", devices.iter().map(describe).collect::<Vec<_>>().join("; "));
    if devices.iter().all(|device| device.software) && !options.allow_software_device {
        return Vec::new();
    }
    let first = LocalOptions { device: Device::Vulkan(0), ..options.clone() };
    // If Vulkan does not start, still try one device, so that the error is reported.
    let count =
        first.start(Engine::Llama, ModelDefaults::default(), timeout).map_or(1, |(.., started)| started.discrete.len());
    (0..count).map(Device::Vulkan).chain([Device::WebGpu]).collect()
}

/// Returns an error if the runtime does not start on the device. Later failures are added to `found.problems`.
fn try_engine(
    found: &mut Examination,
    rows: &mut Vec<Vec<String>>,
    options: &LocalOptions,
    engine: Engine,
    timeout: Duration,
) -> Result<()> {
    for precision in [Precision::Fast, Precision::Exact] {
        let (worker, Setup { device, .. }, started) =
            LocalOptions { precision, ..options.clone() }.start(engine, ModelDefaults::default(), timeout)?;
        found.fact(engine.name(), describe(engine, &started, options));
        if device != Device::Cpu {
            found.fact(&device.to_string(), describe_hardware(&started));
        }
        let place = format!("{} on {device}", engine.name());
        let matmuls = match measure(worker) {
            Ok(matmuls) => matmuls,
            Err(failure) => {
                found.problems.push(failure.at(place));
                break;
            }
        };
        for matmul in &matmuls {
            let (weights, error) = (matmul.weights.clone(), scientific(matmul.error));
            let meaning = interpret(matmul).into();
            rows.push(vec![engine.name().into(), device.to_string(), precision.to_string(), weights, error, meaning]);
        }
        if device == Device::Metal {
            break;
        }
        if precision == Precision::Exact && matmuls.first().is_none_or(|float32| float32.error > EXACT_ERROR) {
            let next = "check this device with --precision fast, and see whether the drift is within tolerance";
            let failure = Failure::not_as_asked(format!("{place} failed the float32 matmul self-test"), next);
            found.problems.push(failure.of_kind(ProblemKind::SelfTest));
        }
    }
    Ok(())
}

fn describe_hardware(started: &Started) -> String {
    let kind = match started.hardware {
        Hardware::Cpu => "the CPU",
        Hardware::Gpu => "a GPU",
        Hardware::Software => "a software device",
        Hardware::Unobserved => "hardware that cannot be observed, perhaps the CPU",
    };
    started.device_name.as_ref().map_or(kind.to_owned(), |name| format!("{kind}: {name}"))
}

fn describe(engine: Engine, started: &Started, options: &LocalOptions) -> String {
    let (backend, offers) = (&started.backend, started.offers.join(", "));
    if engine == Engine::Torch {
        return format!("{backend}, in {}", started.library.as_deref().unwrap_or_default());
    }
    if engine == Engine::Llama {
        let variant = started.libraries.get("CPU variant").map_or("", String::as_str);
        return format!("{backend}; CPU variant {variant}; backends: {offers}");
    }
    let (library, path) = (options.ort_library(), started.library.as_deref().unwrap_or_default());
    let cuda = library.built_for_cuda().map_or(String::new(), |major| format!(", built for CUDA {major}"));
    format!("{backend}{cuda}, from {}: {path}; providers: {offers}", library.source)
}
