//! Each way in which a pass proves less than the gate's whole promise.

use std::borrow::Cow;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A file holds it as its text.
#[derive(Clone, Debug, PartialEq)]
pub enum Narrowing {
    SomeCases {
        flags: String,
        chosen: usize,
        all: usize,
    },
    NoHashes,
    Temperature {
        key: String,
        value: String,
    },
    SoftwareDevice(String),
    UnobservedHardware(String),
    HiddenCards {
        visible: usize,
        attached: usize,
    },
    Tolerance {
        given: f64,
        standard: f64,
    },
    TieMargin {
        given: f64,
        standard: f64,
    },
    CpuOperators(Vec<String>),
    /// As it was read from a file.
    Saved(String),
}

impl Narrowing {
    /// A report also lists those of the policy that judged it, and the next policy may be another.
    pub fn is_of_a_policy(&self) -> bool {
        let text = self.to_string();
        ["--tolerance ", "--tie-margin ", "--allow-cpu-op:"].iter().any(|flag| text.starts_with(flag))
    }
}

impl fmt::Display for Narrowing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SomeCases { flags, chosen, all } => write!(f, "{flags}: {chosen} of {all} cases"),
            Self::NoHashes => write!(f, "--no-hashes: the package's files were not verified"),
            Self::Temperature { key, value } => write!(f, "--set {key}={value}: not the package's own calibration"),
            Self::SoftwareDevice(device) => {
                write!(f, "--allow-software-device: {device} is a software device, so this shows nothing of a real GPU")
            }
            Self::UnobservedHardware(device) => {
                write!(f, "the hardware behind {device} cannot be observed, and may be the CPU")
            }
            Self::HiddenCards { visible, attached } => {
                write!(f, "CUDA_VISIBLE_DEVICES: {visible} of this host's {attached} cards")
            }
            Self::Tolerance { given, standard } => {
                write!(f, "--tolerance {given}: looser than the standard's {standard}")
            }
            Self::TieMargin { given, standard } => {
                write!(f, "--tie-margin {given}: looser than the standard's {standard}")
            }
            Self::CpuOperators(operators) => write!(f, "--allow-cpu-op: {} may run on the CPU", operators.join(", ")),
            Self::Saved(text) => f.write_str(text),
        }
    }
}

impl Serialize for Narrowing {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Narrowing {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::Saved)
    }
}

impl JsonSchema for Narrowing {
    fn schema_name() -> Cow<'static, str> {
        "Narrowing".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        String::json_schema(generator)
    }
}
