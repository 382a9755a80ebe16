//! Describes a started local runtime: its settings, and how to match them on a server.

use indexmap::IndexSet;

use super::options::LocalOptions;
use crate::engine::protocol::{Setup, Started};
use crate::model::{Model, Weights};
use crate::run::{Caveat, CaveatKind, Hardware, Runtime};
use crate::settings;
use crate::settings::{Device, Switch};

fn hardware_caveat(device: &Device, hardware: Hardware) -> Option<Caveat> {
    match hardware {
        Hardware::Cpu | Hardware::Gpu => None,
        Hardware::Software => {
            Some(CaveatKind::SoftwareDevice.because(format!(
                "--allow-software-device: {device} is a software device, so a real GPU was not tested"
            )))
        }
        Hardware::Unobserved => Some(
            CaveatKind::UnobservedHardware
                .because(format!("the hardware behind {device} cannot be observed, and may be the CPU")),
        ),
    }
}

pub fn temperature_caveats(options: &LocalOptions) -> Vec<Caveat> {
    let message = |(key, value)| format!("--set {key}={value}: this overrides the package's calibration");
    options.temperatures().map(|it| CaveatKind::Temperature.because(message(it))).collect()
}

pub fn caveats(options: &LocalOptions, model: &Model, setup: &Setup, hardware: Hardware) -> Vec<Caveat> {
    let auto = format!("--device auto: any device would have passed, and {} was used", setup.device);
    let auto = (options.device == Device::Auto).then(|| CaveatKind::AutoDevice.because(auto));
    let skips_code = matches!(&model.weights, Weights::Torch(it) if it.has_own_code) && !options.trusts_code;
    let message = "the checkpoint has code of its own, but transformers' ran in its place; if you serve with that code, pass --trust-remote-code";
    let other_code = skips_code.then(|| CaveatKind::OtherCode.because(message));
    temperature_caveats(options)
        .into_iter()
        .chain(auto)
        .chain(other_code)
        .chain(hardware_caveat(&setup.device, hardware))
        .collect()
}

pub fn describe(options: &LocalOptions, model: &Model, setup: &Setup, started: Started) -> Runtime {
    let Setup { engine, device, settings, .. } = setup;
    // A set, because the worker and the settings may both set the same variable.
    let mut serve_with: IndexSet<String> =
        options.temperatures().map(|(key, value)| format!("calibration: {key} = {value}")).collect();
    serve_with.extend(settings::library_path_line(&options.cuda_folders(setup)));
    serve_with.extend(started.variables.iter().map(|(name, value)| settings::variable_line(name, Some(value))));
    serve_with.extend(setup.plugin.iter().map(|file| format!("register the plugin {}", file.display())));
    let mut relevant = settings.clone();
    if !model.weights.may_compute_in_int8() {
        (relevant.int8_activations, relevant.int8_saturation) = (Switch::On, Switch::On);
    }
    serve_with.extend(relevant.server_lines(*engine, device, &setup.provider_options));
    serve_with.extend(model.preprocessing.left_to_clients());
    let (overridden, mut inherited) = (settings.environment(*engine, device), settings::inherited_variables());
    inherited.retain(|name, _| {
        overridden.iter().all(|(set, _)| set != name)
            && !started.variables.contains_key(name)
            && device.reads_variable(name)
    });
    let temperatures = options.temperatures().map(|(key, value)| (key.clone(), value.clone()));
    Runtime {
        backend: started.backend,
        address: started.library,
        device: device.to_string(),
        device_name: started.device_name,
        hardware: Some(started.hardware),
        provider_options: setup.provider_options.clone(),
        precision: Some(options.precision),
        threads: Some(setup.threads),
        libraries: started.libraries,
        settings: temperatures.chain(settings.assignments(engine.keys())).collect(),
        server_settings: serve_with.into_iter().collect(),
        inherited,
        ..Runtime::default()
    }
}
