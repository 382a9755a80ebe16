//! The value types of flags. The same code parses them from the command line and from `driftgate.toml`.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
use jiff::{SignedDuration, Span, SpanRelativeTo};

use crate::model::is_hub_id;
use crate::run::PathName;
use crate::settings::{Api, BatchCache, Device, Optimization, Precision};
use crate::task::{Pooling, Task};
use crate::util::secrets::without_secrets;
use crate::util::some_of;
use crate::verdict::{BaselineSource, Threshold, Tolerance};

type Parsed<T> = std::result::Result<T, String>;

pub trait Scalar: Clone {
    /// Whether a higher layer's list is appended to a lower layer's instead of replacing it.
    const APPENDS: bool = false;

    fn parse(text: &str, folder: &Path) -> Parsed<Self>;

    fn write(&self) -> Written;

    /// Whether one list cannot hold both.
    fn conflicts_with(&self, _: &Self) -> bool {
        false
    }
}

pub struct Written {
    pub text: String,
    /// The text with secrets masked.
    pub shown: String,
    pub is_path: bool,
}

impl Written {
    fn plain(value: impl Display) -> Self {
        Self { text: value.to_string(), shown: value.to_string(), is_path: false }
    }
}

impl Scalar for PathBuf {
    fn parse(text: &str, folder: &Path) -> Parsed<Self> {
        Ok(if text == "-" || is_hub_id(Path::new(text)) { text.into() } else { folder.join(text) })
    }

    fn write(&self) -> Written {
        Written { is_path: !is_hub_id(self), ..Written::plain(self.display()) }
    }
}

impl Scalar for BaselineSource {
    fn parse(text: &str, folder: &Path) -> Parsed<Self> {
        Ok(if text == "cpu" { Self::Cpu } else { Self::Run(folder.join(text)) })
    }

    fn write(&self) -> Written {
        match self {
            Self::Run(path) => path.write(),
            Self::Cpu => Written::plain("cpu"),
        }
    }
}

impl FromStr for BaselineSource {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        Self::parse(text, Path::new(""))
    }
}

/// A later value replaces only the one that has the same name.
impl Scalar for Tolerance {
    const APPENDS: bool = true;

    fn conflicts_with(&self, other: &Self) -> bool {
        self.output == other.output
    }

    fn parse(text: &str, _: &Path) -> Parsed<Self> {
        text.parse().map_err(str::to_owned)
    }

    fn write(&self) -> Written {
        Written::plain(self)
    }
}

macro_rules! scalars {
    ($parse:expr => $($kind:ty),+) => {$(
        impl Scalar for $kind {
            fn parse(text: &str, _: &Path) -> Parsed<Self> { $parse(text) }

            fn write(&self) -> Written { Written::plain(self) }
        }
    )+};
}
scalars!(|text: &str| text.parse::<Self>().map_err(|why| why.to_string()) => bool, String, Device, Threshold);
scalars!(parse_choice => Api, BatchCache, Optimization, PathName, Pooling, Precision, Task);

/// Declares a value that keeps the text that it was parsed from.
macro_rules! checked_values {
    ($($name:ident($kind:ty) = $parse:expr, $advice:literal
        $(, appends = $appends:literal)? $(, shown = $shown:expr)?;)+) => {$(
        #[derive(Clone)]
        pub struct $name(pub $kind, String);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Parsed<Self> {
                let parse: fn(&str) -> Option<$kind> = $parse;
                Ok(Self(parse(text).ok_or($advice)?, text.to_owned()))
            }
        }

        impl Scalar for $name {
            $(const APPENDS: bool = $appends;)?

            fn parse(text: &str, _: &Path) -> Parsed<Self> { text.parse() }

            fn write(&self) -> Written {
                Written { $(shown: $shown(&self.1),)? ..Written::plain(&self.1) }
            }
        }
    )+};
}

checked_values! {
    Share(f64) = |text| text.parse().ok().filter(|it| (0.0..=1.0).contains(it)),
        "give a number from 0 to 1, such as 0.01 for 1%";
    Ratio(f64) = |text| text.parse().ok().filter(|it| (1.0..=100.0).contains(it)), "give a number from 1 to 100";
    Seconds(Duration) = |text| text.parse().ok().filter(|&it| it > 0.0 && it < 1e8).map(Duration::from_secs_f64),
        "give a number of seconds above 0";
    Age(SignedDuration) = age, "give a duration with a unit, such as 90m, 24h or 7d";
    Sha256(String) = |text| hex::decode(text).ok().filter(|bytes| bytes.len() == 32).map(hex::encode),
        "give 64 hexadecimal digits";
    Name(String) = |text| (!text.is_empty()).then(|| text.to_owned()), "give a name";
    ShellCommand(String) = |text| Some(text.to_owned()), "", shown = without_secrets;
    Assignment((String, String)) = |text| text.split_once('=').map(|(key, it)| (key.to_owned(), it.to_owned())),
        "write it as KEY=VALUE", appends = true;
    InputShape((String, Vec<usize>)) = input_shape, "write it as NAME=1x3x224x224", appends = true;
}

/// A scalar has no axes.
fn input_shape(text: &str) -> Option<(String, Vec<usize>)> {
    let (name, lengths) = text.rsplit_once('=')?;
    Some((name.to_owned(), lengths.split_terminator(['x', ',']).map(|it| it.parse().ok()).collect::<Option<_>>()?))
}

fn age(text: &str) -> Option<SignedDuration> {
    let duration = text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    duration.ok().filter(SignedDuration::is_positive)
}

#[derive(Clone, Copy)]
pub struct Count<const MIN: usize, const MAX: usize = { usize::MAX }>(pub usize);

impl<const MIN: usize, const MAX: usize> FromStr for Count<MIN, MAX> {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let limit = if MAX == usize::MAX { "up".to_owned() } else { format!("to {MAX}") };
        let count = text.parse().ok().filter(|count| (MIN..=MAX).contains(count));
        count.map(Self).ok_or(format!("give a whole number from {MIN} {limit}"))
    }
}

impl<const MIN: usize, const MAX: usize> Scalar for Count<MIN, MAX> {
    fn parse(text: &str, _: &Path) -> Parsed<Self> {
        text.parse()
    }

    fn write(&self) -> Written {
        Written::plain(self.0)
    }
}

fn parse_choice<T: ValueEnum + Display>(text: &str) -> Parsed<T> {
    T::from_str(text, false).map_err(|_| format!("use one of {}", some_of(T::value_variants(), 20)))
}
