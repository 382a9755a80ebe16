//! Each way in which a pass proves less than the gate's whole promise.

use std::borrow::Cow;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::text::scientific;

const INHERITED: &str = "from the reference, ";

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
    Quantile(f64),
    FlipRate(f64),
    /// `--weights`, by its file's name.
    OtherWeights(String),
    CpuOperators(Vec<String>),
    AutoDevice(String),
    /// A command or a server answered, with weights of its own.
    UnverifiedWeights,
    Rounded {
        decimals: u8,
        allowance: f64,
    },
    ConstantWouldPass,
    /// A token that one list of the likeliest lacks may have moved this much more.
    UnlistedTokens(f64),
    /// A server could not be asked these, or only a sample of positions was.
    Unasked {
        unasked: usize,
        all: usize,
    },
    /// A server lists only this many of the likeliest tokens.
    TopCap(usize),
    NoTokenIds,
    PromptCacheStaysOn,
    /// `--against-float32`.
    OwnReference,
    /// The same, where this kept the model from computing in float32.
    OwnReferenceNotFloat32(String),
    Inherited(Box<Narrowing>),
    /// As it was read from a file.
    Saved(String),
}

impl Narrowing {
    /// As a run that is compared with this one's run has it.
    pub fn inherited(&self) -> Self {
        if self.to_string().starts_with(INHERITED) { self.clone() } else { Self::Inherited(Box::new(self.clone())) }
    }

    /// A report also lists those that its verdict added, and the next verdict may be under another policy.
    pub fn is_of_a_verdict(&self) -> bool {
        let text = self.to_string();
        [
            "--tolerance ",
            "--tie-margin ",
            "--quantile ",
            "--max-flip-rate ",
            "--allow-cpu-op:",
            "rounded answers:",
            "a weak reference:",
            "unlisted tokens:",
            "a sample:",
            "--against-float32:",
        ]
        .iter()
        .any(|flag| text.starts_with(flag))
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
            Self::Quantile(share) => write!(f, "--quantile {share}: the other questions may move past the tolerance"),
            Self::FlipRate(share) => write!(f, "--max-flip-rate {share}: that share of the decisions may change"),
            Self::OtherWeights(file) => write!(f, "--weights {file}: not the package's own weights"),
            Self::CpuOperators(operators) => write!(f, "--allow-cpu-op: {} may run on the CPU", operators.join(", ")),
            Self::AutoDevice(device) => write!(f, "--device auto: any device would have passed, and this was {device}"),
            Self::UnverifiedWeights => {
                write!(f, "the package's hashes are unverified: nothing shows which weights answered")
            }
            Self::Rounded { decimals, allowance } => {
                write!(
                    f,
                    "rounded answers: with {decimals} decimals, {} is allowed on top of the tolerance",
                    scientific(*allowance)
                )
            }
            Self::ConstantWouldPass => write!(f, "a weak reference: an answer that ignores the request would pass it"),
            Self::UnlistedTokens(hidden) => write!(
                f,
                "unlisted tokens: one that a list of the likeliest lacks may have moved {} more than was measured",
                scientific(*hidden)
            ),
            Self::Unasked { unasked, all } => write!(
                f,
                "a sample: {} of {all} questions or positions; the others are past --positions, or cannot be asked of this server",
                all - unasked
            ),
            Self::TopCap(cap) => write!(f, "the server lists only the top {cap} tokens at each position"),
            Self::NoTokenIds => write!(f, "the server takes and gives no token ids, so its tokens were not compared"),
            Self::PromptCacheStaysOn => write!(f, "the server's prompt cache cannot be turned off"),
            Self::OwnReference => write!(
                f,
                "--against-float32: both runs use the same files, so this cannot show a faulty export, a wrong \
                 tokenizer, or what quantizing the weights lost"
            ),
            Self::OwnReferenceNotFloat32(why) => {
                write!(f, "--against-float32: the reference is not float32 throughout, since {why}")
            }
            Self::Inherited(narrowing) => write!(f, "{INHERITED}{narrowing}"),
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
