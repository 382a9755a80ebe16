//! Everything that could make two runs differ. The names are keys of `diff`'s JSON.

use std::fmt;

use indexmap::IndexMap;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use super::{Hardware, Run, TargetKind};
use crate::settings::{Assignments, Key};

#[derive(Clone, Copy, PartialEq)]
pub enum FactKind {
    Gpu,
    /// The runtime, a library or driver, or what a command or a server reports about itself.
    Software,
    /// An inherited environment variable.
    Variable,
    /// A file that decides which tokens the model gets.
    InputFile,
    /// The length that texts are truncated to.
    MaxLength,
    /// How token vectors become one embedding.
    Pooling,
    Other,
}

#[derive(Clone)]
pub struct Fact {
    pub kind: FactKind,
    pub value: String,
    /// The value is the hash of a local file, but a command or a server gave the answers.
    pub is_unverified: bool,
}

impl fmt::Display for Fact {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.value, if self.is_unverified { " (unverified)" } else { "" })
    }
}

impl Serialize for Fact {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl FactKind {
    /// `inferred`, a command's provenance and a server's claims share these keys.
    fn of_key(key: &str, default: Self) -> Self {
        match key {
            "max length" => Self::MaxLength,
            "pooling" | "normalize" => Self::Pooling,
            _ => default,
        }
    }

    fn of_file(role: &str) -> Self {
        if role.starts_with("weights") || role == "calibration" { Self::Other } else { Self::InputFile }
    }
}

impl Run {
    pub fn facts(&self) -> IndexMap<String, Fact> {
        use FactKind::*;
        let Self { runtime, machine, package, .. } = self;
        let is_remote = matches!(runtime.target, TargetKind::Command | TargetKind::Url);
        let fact = |name: &str, kind, value: &str| {
            (name.to_owned(), Fact { kind, value: value.to_owned(), is_unverified: false })
        };
        let file = |(role, hash): (&str, &String)| {
            let value = hash.chars().take(12).collect();
            (format!("{role} file"), Fact { kind: FactKind::of_file(role), value, is_unverified: is_remote })
        };
        let gpu = runtime.device_name.as_deref().filter(|_| runtime.hardware != Some(Hardware::Cpu));
        let mut facts = vec![
            fact("class", Other, self.host_class.as_deref().unwrap_or_default()),
            fact("device", Other, &runtime.device),
            fact("GPU", Gpu, gpu.unwrap_or_default()),
            fact("precision", Other, &runtime.precision.map(|precision| precision.to_string()).unwrap_or_default()),
            fact("hub", Other, package.hub.as_deref().unwrap_or_default()),
            fact("weight types", Other, &package.weight_types.join(", ")),
        ];
        let weights = package.weights_sha256.iter().map(|hash| ("weights", hash));
        facts.extend(weights.chain(package.files.iter().map(|(role, hash)| (role.as_str(), hash))).map(file));
        facts.extend(package.inferred.iter().map(|(key, it)| fact(key, FactKind::of_key(key, Other), &it.value)));
        facts.extend([
            fact("runtime", Software, &runtime.backend),
            fact("CPU", Other, &machine.processor),
            fact("CPU flags", Other, &machine.cpu_flags.join(" ")),
            fact("system", Other, &machine.platform),
        ]);
        let provider_options = runtime.provider_options.iter();
        facts.extend(provider_options.map(|(key, value)| fact(&format!("provider option {key}"), Other, value)));
        facts.extend(runtime.libraries.iter().map(|(key, value)| fact(key, FactKind::of_key(key, Software), value)));
        let device = runtime.device();
        let applies = |key: &str| device.as_ref().zip(Key::named(key)).is_none_or(|(device, key)| device.uses(key));
        facts.extend(runtime.settings.iter().filter(|(key, _)| applies(key)).map(|(key, it)| fact(key, Other, it)));
        facts.extend(runtime.inherited.iter().map(|(name, value)| fact(name, Variable, value)));
        facts.into_iter().filter(|(_, fact)| !fact.value.is_empty()).collect()
    }
}

/// Flattens nested provenance into names and string values.
pub fn flatten_provenance(provenance: &Map<String, Value>) -> Assignments {
    let mut flat = Assignments::new();
    for (name, value) in provenance {
        match value {
            Value::Object(inner) => flat.extend(flatten_provenance(inner)),
            Value::String(text) => _ = flat.insert(name.clone(), text.clone()),
            other => _ = flat.insert(name.clone(), other.to_string()),
        }
    }
    flat
}
