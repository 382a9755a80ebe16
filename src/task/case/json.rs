//! JSON values that print byte for byte as Python's `json.dumps` prints them, since that text is the prompt.

use indexmap::IndexMap;
use serde_json::value::RawValue;

use crate::util::{Failure, Result, limits};

#[derive(Clone, Debug)]
pub enum Json {
    Null,
    Bool(bool),
    /// Formatted as Python would. `serde_json::Number` would round big integers.
    Number(String),
    String(String),
    Array(Vec<Json>),
    Object(IndexMap<String, Json>),
}

impl Json {
    pub fn parse(raw: &RawValue) -> Result<Self> {
        Self::parse_nested(raw.get(), 1)
    }

    fn parse_nested(text: &str, depth: usize) -> Result<Self> {
        limits::NESTING.admit(depth)?;
        let invalid = |error: serde_json::Error| Failure::invalid(error.to_string(), "correct the request");
        let inner = |raw: &RawValue| Self::parse_nested(raw.get(), depth + 1);
        Ok(match text.as_bytes().first() {
            Some(b'{') => {
                let members: IndexMap<String, &RawValue> = serde_json::from_str(text).map_err(invalid)?;
                Self::Object(members.into_iter().map(|(key, raw)| Ok((key, inner(raw)?))).collect::<Result<_>>()?)
            }
            Some(b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(invalid)?;
                Self::Array(items.into_iter().map(inner).collect::<Result<_>>()?)
            }
            Some(b'"') => Self::String(serde_json::from_str(text).map_err(invalid)?),
            Some(b't' | b'f') => Self::Bool(text == "true"),
            Some(b'n') => Self::Null,
            _ if text.contains(['.', 'e', 'E']) => {
                Self::Number(python_float(text.parse().expect("a JSON number parses as f64")))
            }
            _ => Self::Number(if text == "-0" { "0" } else { text }.to_owned()),
        })
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.as_object()?.get(key)
    }

    pub fn as_object(&self) -> Option<&IndexMap<String, Self>> {
        if let Self::Object(members) = self { Some(members) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    /// A string is returned unchanged, and anything else as `json.dumps(value, ensure_ascii=False)`.
    pub fn to_text(&self) -> String {
        self.as_str().map_or_else(|| self.dumps(), str::to_owned)
    }

    pub fn dumps(&self) -> String {
        self.print(Spacing::Default, 0)
    }

    pub fn dumps_indented(&self) -> String {
        self.print(Spacing::Indented, 0)
    }

    pub fn dumps_compact(&self) -> String {
        self.print(Spacing::Compact, 0)
    }

    /// This cannot use serde_json, which cannot write `Infinity`.
    fn print(&self, spacing: Spacing, depth: usize) -> String {
        let quoted = |text: &str| serde_json::to_string(text).expect("a string is JSON");
        let colon = if spacing == Spacing::Compact { ":" } else { ": " };
        let (open, items, close): (_, Vec<String>, _) = match self {
            Self::Null => return "null".into(),
            Self::Bool(value) => return value.to_string(),
            Self::Number(digits) => return digits.clone(),
            Self::String(text) => return quoted(text),
            Self::Array(items) => ('[', items.iter().map(|item| item.print(spacing, depth + 1)).collect(), ']'),
            Self::Object(members) => {
                let member = |(key, value): (&String, &Self)| quoted(key) + colon + &value.print(spacing, depth + 1);
                ('{', members.iter().map(member).collect(), '}')
            }
        };
        match spacing {
            Spacing::Indented if !items.is_empty() => {
                let (outer, inner) = ("  ".repeat(depth), "  ".repeat(depth + 1));
                format!("{open}\n{inner}{}\n{outer}{close}", items.join(&format!(",\n{inner}")))
            }
            Spacing::Compact => format!("{open}{}{close}", items.join(",")),
            _ => format!("{open}{}{close}", items.join(", ")),
        }
    }
}

/// `json.dumps` with its default separators, with `indent=2`, or with no spaces.
#[derive(Clone, Copy, PartialEq)]
enum Spacing {
    Default,
    Indented,
    Compact,
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

/// `repr(value)`. serde_json finds the digits, since it breaks a tie between two shortest forms as Python does.
fn python_float(value: f64) -> String {
    // Python reads a number past the range of a float, such as 1e400, as infinite.
    if value.is_infinite() {
        return if value > 0.0 { "Infinity" } else { "-Infinity" }.into();
    }
    let shortest = serde_json::Value::from(value).to_string();
    let mantissa = shortest.split('e').next().unwrap_or_default();
    let digits: String = mantissa.chars().filter(char::is_ascii_digit).collect();
    let digits = digits.trim_matches('0');
    let sign = if value.is_sign_negative() { "-" } else { "" };
    let exponent: i32 = format!("{value:e}").rsplit('e').next().and_then(|text| text.parse().ok()).unwrap_or(0);
    let whole = exponent.unsigned_abs() as usize + 1;
    match exponent {
        -4..0 => format!("{sign}0.{}{digits}", "0".repeat(whole - 2)),
        0..16 if digits.len() <= whole => format!("{sign}{digits:0<whole$}.0"),
        0..16 => format!("{sign}{}.{}", &digits[..whole], &digits[whole..]),
        _ if digits.len() == 1 => format!("{sign}{digits}e{exponent:+03}"),
        _ => format!("{sign}{}.{}e{exponent:+03}", &digits[..1], &digits[1..]),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::strategy::ValueTree;
    use proptest::test_runner::TestRunner;

    use super::*;

    fn parse(text: &str) -> Result<Json> {
        Json::parse(serde_json::from_str(text).unwrap())
    }

    fn any_json() -> impl Strategy<Value = String> {
        let string = || "(?s).{0,6}".prop_map(|text| serde_json::to_string(&text).unwrap());
        let leaf = prop_oneof![
            (prop::num::f64::NORMAL | prop::num::f64::SUBNORMAL | prop::num::f64::ZERO).prop_map(|x| format!("{x:e}")),
            (any::<i64>(), 0..8).prop_map(|(n, shift)| format!("{:e}", (n >> 10) as f64 / f64::from(1 << shift))),
            "-?(0|[1-9][0-9]{0,30})(\\.[0-9]{1,20})?([eE][-+]?[01]?[0-9])?",
            "true|false|null|-?1e400",
            string(),
        ];
        leaf.prop_recursive(3, 20, 4, move |inner| {
            let member = (string(), inner.clone()).prop_map(|(key, value)| format!("{key} :{value}"));
            prop_oneof![
                prop::collection::vec(inner, 0..4).prop_map(|items| format!("[ {}]", items.join(","))),
                prop::collection::vec(member, 0..4).prop_map(|members| format!("{{{} }}", members.join(","))),
            ]
        })
    }

    #[test]
    fn generated_values_print_as_cpython_prints_them() {
        let (strategy, mut seeded) = (any_json(), TestRunner::deterministic());
        let sources: Vec<String> = (0..4000).map(|_| strategy.new_tree(&mut seeded).unwrap().current()).collect();
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(&serde_json::to_vec(&sources).unwrap()).unwrap();
        input.rewind().unwrap();
        let script = "import json, sys; print(json.dumps([[json.dumps(json.loads(s), ensure_ascii=False, indent=i) \
                      for i in (None, 2)] for s in json.load(sys.stdin.buffer)]))";
        let output = Command::new("python3").args(["-c", script]).stdin(input).output().unwrap();
        let printed: Vec<[String; 2]> = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(printed.len(), sources.len());
        for (source, python) in sources.iter().zip(printed) {
            let value = parse(source).unwrap();
            assert_eq!([value.dumps(), value.dumps_indented()], python, "{source}");
        }
    }

    #[test]
    fn floats_change_form_where_python_does() {
        let value = parse("[0.00001,0.0001,1e16,1e15,1.50,-0.0,-0,123456789012345678901234567890]").unwrap();
        let python = "[1e-05, 0.0001, 1e+16, 1000000000000000.0, 1.5, -0.0, 0, 123456789012345678901234567890]";
        assert_eq!(value.dumps(), python);
    }

    #[test]
    fn nesting_past_the_limit_is_refused() {
        let deep = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
        assert!(parse(&deep).unwrap_err().message.contains("100 levels of nesting"));
    }
}
