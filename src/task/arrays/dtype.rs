//! The element types of ONNX's tensors, and what their bits mean.

use half::{bf16, f16};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Numbered as in ONNX. The names are NumPy's and ml_dtypes'.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
    strum::FromRepr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(i32)]
pub enum DType {
    Float32 = 1,
    Uint8,
    Int8,
    Uint16,
    Int16,
    Int32,
    Int64,
    String,
    Bool,
    Float16,
    Float64,
    Uint32,
    Uint64,
    Bfloat16 = 16,
    Float8E4m3fn,
    Float8E4m3fnuz,
    Float8E5m2,
    Float8E5m2fnuz,
    Uint4,
    Int4,
    Float4E2m1fn,
    Float8E8m0fnu,
    Uint2,
    Int2,
}

/// Two arrays can be compared if their types are of the same class.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Float,
    Integer,
    Bool,
    String,
}

use DType::*;

impl DType {
    pub fn class(self) -> Class {
        match self {
            Float64 | Float32 | Float16 | Bfloat16 | Float4E2m1fn => Class::Float,
            Float8E4m3fn | Float8E4m3fnuz | Float8E5m2 | Float8E5m2fnuz | Float8E8m0fnu => Class::Float,
            Int2 | Int4 | Int8 | Int16 | Int32 | Int64 => Class::Integer,
            Uint2 | Uint4 | Uint8 | Uint16 | Uint32 | Uint64 => Class::Integer,
            Bool => Class::Bool,
            String => Class::String,
        }
    }

    pub fn is_float(self) -> bool {
        self.class() == Class::Float
    }

    /// Whether a float can be cast to this type. The smaller floats are only read.
    pub fn is_plain_float(self) -> bool {
        self.is_float() && self.bits() >= 16
    }

    /// 0 for a string.
    pub fn bits(self) -> usize {
        match self {
            String => 0,
            Int2 | Uint2 => 2,
            Int4 | Uint4 | Float4E2m1fn => 4,
            Int8 | Uint8 | Bool | Float8E4m3fn | Float8E4m3fnuz | Float8E5m2 | Float8E5m2fnuz | Float8E8m0fnu => 8,
            Int16 | Uint16 | Float16 | Bfloat16 => 16,
            Int32 | Uint32 | Float32 => 32,
            Int64 | Uint64 | Float64 => 64,
        }
    }

    pub(super) fn integer_of(self, code: u64) -> i128 {
        let unused = 64 - self.bits();
        match self {
            Int2 | Int4 | Int8 | Int16 | Int32 | Int64 => (((code << unused) as i64) >> unused).into(),
            Bool => (code != 0).into(),
            _ => code.into(),
        }
    }

    /// `None` if the type cannot hold the integer.
    pub(super) fn code_of_integer(self, integer: i128) -> Option<u64> {
        let code = integer as u64 & (u64::MAX >> (64 - self.bits()));
        (self.integer_of(code) == integer).then_some(code)
    }

    pub(super) fn float_of(self, code: u64) -> f64 {
        match self {
            Float32 => f32::from_bits(code as u32).into(),
            Float64 => f64::from_bits(code),
            Float16 => f16::from_bits(code as u16).into(),
            Bfloat16 => bf16::from_bits(code as u16).into(),
            Float8E5m2 => f16::from_bits((code as u16) << 8).into(),
            Float8E4m3fn if code & 0x7f == 0x7f => f64::NAN,
            Float8E4m3fnuz | Float8E5m2fnuz if code == 0x80 => f64::NAN,
            Float8E8m0fnu if code == 0xff => f64::NAN,
            Float8E4m3fn => minifloat(code, 4, 3, 7),
            Float8E4m3fnuz => minifloat(code, 4, 3, 8),
            Float8E5m2fnuz => minifloat(code, 5, 2, 16),
            Float4E2m1fn => minifloat(code, 2, 1, 1),
            Float8E8m0fnu => 2f64.powi(code as i32 - 127),
            _ => self.integer_of(code) as f64,
        }
    }

    /// Only for a plain float.
    pub fn code_of_float(self, float: f64) -> u64 {
        match self {
            Float16 => f16::from_f64(float).to_bits().into(),
            Bfloat16 => bf16::from_f64(float).to_bits().into(),
            Float32 => (float as f32).to_bits().into(),
            _ => float.to_bits(),
        }
    }
}

fn minifloat(code: u64, exponent_bits: u32, mantissa_bits: u32, bias: i32) -> f64 {
    let fraction = (code & ((1 << mantissa_bits) - 1)) as f64 / f64::from(1 << mantissa_bits);
    let magnitude = match ((code >> mantissa_bits) & ((1 << exponent_bits) - 1)) as i32 {
        0 => fraction * 2f64.powi(1 - bias),
        exponent => (1.0 + fraction) * 2f64.powi(exponent - bias),
    };
    if code >> (exponent_bits + mantissa_bits) == 0 { magnitude } else { -magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_small_float_has_its_published_range() {
        for (dtype, smallest, largest) in [
            (Float8E4m3fn, 2f64.powi(-9), 448.0),
            (Float8E4m3fnuz, 2f64.powi(-10), 240.0),
            (Float8E5m2, 2f64.powi(-16), 57344.0),
            (Float8E5m2fnuz, 2f64.powi(-17), 57344.0),
            (Float4E2m1fn, 0.5, 6.0),
            (Float8E8m0fnu, 2f64.powi(-127), 2f64.powi(127)),
        ] {
            let all = (0..1 << dtype.bits()).map(|code| dtype.float_of(code)).filter(|it| it.is_finite() && *it > 0.0);
            assert_eq!((all.clone().fold(f64::MAX, f64::min), all.fold(0.0, f64::max)), (smallest, largest), "{dtype}");
        }
    }

    #[test]
    fn an_integer_is_encoded_only_if_it_fits() {
        let fits = |dtype: DType, integer| dtype.code_of_integer(integer).is_some();
        assert!(fits(Int4, -8) && fits(Uint64, u64::MAX.into()) && fits(Int64, i64::MIN.into()) && fits(Bool, 1));
        assert!(!fits(Int4, 8) && !fits(Uint8, -1) && !fits(Int32, 1 << 31) && !fits(Bool, 2));
    }
}
