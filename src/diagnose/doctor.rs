//! `doctor`: what this host can really run, and how exactly.

use std::time::Duration;

use crate::diagnose::Examination;
use crate::engine::protocol::{Cuda, MatmulError, Setup, Started, VulkanDevice};
use crate::run::{Hardware, Machine};
use crate::runner::LocalOptions;
use crate::runner::worker::{Worker, survey_cuda, survey_vulkan};
use crate::settings;
use crate::settings::{Baseline, Device, EXACT_ERROR, Engine, Precision};
use crate::util::{Failure, ProblemKind, Result, Table, scientific, some_of};

fn measure(mut worker: Worker) -> Result<Vec<MatmulError>> {
    let (products, placement) = worker.self_test()?;
    placement.judge(&[]).map_or(Ok(products), Err)
}

fn reading(product: &MatmulError) -> &'static str {
    match (product.error <= EXACT_ERROR, product.weights.as_str()) {
        (true, _) => "exact",
        (_, "F32") => "narrowed: TF32 or 16 bits",
        (_, "F32 cache") => "attention in TF32 or 16 bits",
        (_, "INT8") => "activations rounded to int8",
        (_, "U8xS8") => "saturates",
        _ => "activations rounded to 16 bits",
    }
}

/// With `asked`, the host fails unless some runtime computes there, and every one that does passes the probe of exact.
pub fn examine_host(options: &LocalOptions, asked: Option<&Device>, timeout: Duration) -> Examination {
    let machine = Machine::this();
    let mut found = Examination { subject: machine.host.clone(), ..Examination::default() };
    found.fact("system", format!("{}, {}", machine.platform, machine.machine));
    found.fact("CPU", format!("{}, {} cores; {}", machine.processor, machine.cpus, machine.cpu_flags.join(" ")));
    let cards = survey_nvidia(&mut found, options, timeout);
    let vulkan = survey_vulkan_devices(&mut found, options, timeout);
    let variables = settings::inherited_variables().into_iter().map(|(name, value)| format!("{name}={value}"));
    found.warnings.extend(variables.map(|variable| format!("{variable} is inherited, and can change the numbers")));
    found.warnings.extend(options.ort_library().clashing_wheels());

    let devices = match asked {
        Some(Device::CudaAll) => (0..cards.max(1)).map(Device::Cuda).collect(),
        Some(device) => vec![device.clone()],
        None if cfg!(target_os = "macos") => vec![Device::Cpu, Device::Gpu],
        None => [vec![Device::Cpu], (0..cards).map(Device::Cuda).collect(), vulkan].concat(),
    };
    let mut rows = Vec::new();
    for device in devices {
        let options = LocalOptions { device: device.clone(), ..options.clone() };
        let any_engine = matches!(device, Device::Gpu | Device::Auto);
        let engines: Vec<Engine> =
            Engine::ALL.into_iter().filter(|&engine| any_engine || device.backend_in(engine).is_some()).collect();
        let mut unable = Vec::new();
        for &engine in &engines {
            if let Err(failure) = try_engine(&mut found, &mut rows, &options, engine, timeout) {
                unable.push(failure.at(format_args!("{} on {device}", engine.name())));
            }
        }
        if asked.is_some() && unable.len() == engines.len() {
            found.problems.append(&mut unable);
        }
        found.warnings.extend(unable.into_iter().map(|failure| format!("{}. Next: {}", failure.message, failure.next)));
    }
    if asked.is_none() {
        found.warnings.extend(found.problems.drain(..).map(|failure| failure.message));
    }
    let header = ["runtime", "device", "precision", "weights", "error", "so"];
    found.tables.push(Table::new("A small product, measured against float64", &header, rows));
    found
}

/// Notes NVIDIA's GPUs and their libraries, and counts the cards.
fn survey_nvidia(found: &mut Examination, options: &LocalOptions, timeout: Duration) -> usize {
    let cuda =
        survey_cuda(timeout).unwrap_or_else(|failure| Cuda { problem: Some(failure.message), ..Cuda::default() });
    let cards = cuda.cards.iter().enumerate().map(|(index, card)| format!("cuda:{index} {}", card.name));
    let gpus = cuda.problem.as_ref().map_or_else(|| some_of(cards, 16), |problem| format!("none: {problem}"));
    found.fact("NVIDIA GPUs", gpus);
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

/// Notes Vulkan's devices, and gives the values of `--device` that are worth trying on them.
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
    // If it does not start, trying it again will say why.
    let count =
        first.start(Engine::Llama, Baseline::default(), timeout).map_or(1, |(.., started)| started.discrete.len());
    (0..count).map(Device::Vulkan).chain([Device::WebGpu]).collect()
}

/// An error is a runtime that does not start on the device. One that starts and then misbehaves is a problem.
fn try_engine(
    found: &mut Examination,
    rows: &mut Vec<Vec<String>>,
    options: &LocalOptions,
    engine: Engine,
    timeout: Duration,
) -> Result<()> {
    for precision in [Precision::Fast, Precision::Exact] {
        let (worker, Setup { device, .. }, started) =
            LocalOptions { precision, ..options.clone() }.start(engine, Baseline::default(), timeout)?;
        found.fact(engine.name(), describe(engine, &started, options));
        if device != Device::Cpu {
            found.fact(&device.to_string(), describe_hardware(&started));
        }
        let place = format!("{} on {device}", engine.name());
        let products = match measure(worker) {
            Ok(products) => products,
            Err(failure) => {
                found.problems.push(failure.at(place));
                break;
            }
        };
        for product in &products {
            let (weights, error) = (product.weights.clone(), scientific(product.error));
            let meaning = reading(product).into();
            rows.push(vec![engine.name().into(), device.to_string(), precision.to_string(), weights, error, meaning]);
        }
        if device == Device::Metal {
            break;
        }
        if precision == Precision::Exact && products.first().is_none_or(|float32| float32.error > EXACT_ERROR) {
            let next = "gate this device at --precision fast, and let the numbers decide";
            let failure = Failure::not_as_asked(format!("{place} failed the probe of exact"), next);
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
    if engine == Engine::Llama {
        let variant = started.libraries.get("CPU variant").map_or("", String::as_str);
        return format!("{backend}; CPU variant {variant}; backends: {offers}");
    }
    let (library, path) = (options.ort_library(), started.library.as_deref().unwrap_or_default());
    let cuda = library.built_for_cuda().map_or(String::new(), |major| format!(", built for CUDA {major}"));
    format!("{backend}{cuda}, from {}: {path}; providers: {offers}", library.source)
}
