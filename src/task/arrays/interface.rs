//! What a graph says of its inputs and outputs, and how a request is fitted to that.

use std::collections::BTreeSet;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::array::{Array, Arrays};
use super::dtype::DType;
use crate::util::{Failure, Result, private, some_of};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Interface {
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TensorSpec {
    pub name: String,
    pub dtype: DType,
    /// Null if not even the rank is declared.
    pub shape: Option<Vec<Dimension>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Dimension {
    Fixed(usize),
    /// A dynamic axis, with its symbolic name if it has one.
    Varying(Option<String>),
}

impl Dimension {
    pub fn fixed(&self) -> Option<usize> {
        if let Self::Fixed(length) = self { Some(*length) } else { None }
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let length = |dimension: &Dimension| match dimension {
            Dimension::Fixed(length) => length.to_string(),
            Dimension::Varying(name) => name.clone().unwrap_or("?".into()),
        };
        let shape =
            self.shape.as_ref().map(|shape| format!(" [{}]", Vec::from_iter(shape.iter().map(length)).join(", ")));
        write!(f, "{}: {}{}", self.name, self.dtype, shape.unwrap_or_default())
    }
}

impl TensorSpec {
    pub fn fits(&self, shape: &[usize]) -> bool {
        let fits = |(wanted, length): (&Dimension, &usize)| !matches!(wanted, Dimension::Fixed(it) if it != length);
        self.shape.as_ref().is_none_or(|wanted| wanted.len() == shape.len() && wanted.iter().zip(shape).all(fits))
    }

    fn mismatch(&self, Array { dtype, shape, .. }: &Array) -> Failure {
        let next = match () {
            () if self.fits(shape) => format!("save it as {}", self.dtype),
            () if !shape.is_empty() && (self.fits(&shape[1..]) || self.fits(&[&[1], &shape[1..]].concat())) => {
                "if each row of its first axis is a request, pass --split".to_owned()
            }
            () if self.fits(&[&[1], &shape[..]].concat()) => "add a batch axis of length 1".to_owned(),
            () => "save it with that type and shape".to_owned(),
        };
        Failure::invalid(format!("the input {} is {dtype} {shape:?}, but the graph wants {self}", self.name), next)
    }
}

impl Interface {
    pub fn describe_inputs(&self) -> String {
        Vec::from_iter(self.inputs.iter().map(TensorSpec::to_string)).join("; ")
    }

    /// The request as the graph takes it. Each cast is added to `casts`.
    pub fn fit(&self, request: Arrays, casts: &mut BTreeSet<String>) -> Result<Arrays> {
        self.cast_each(request, casts, |_, wanted| wanted)
    }

    /// The request as a reference keeps it: floats are never rounded to 16 bits, so that it suits the graph's variants.
    pub fn fit_to_record(&self, request: Arrays, casts: &mut BTreeSet<String>) -> Result<Arrays> {
        self.cast_each(request, casts, |given, wanted| match (given, wanted) {
            (DType::Float64 | DType::Float32, DType::Float16 | DType::Bfloat16) => DType::Float32,
            _ => wanted,
        })
    }

    fn cast_each(
        &self,
        mut request: Arrays,
        casts: &mut BTreeSet<String>,
        choose: fn(DType, DType) -> DType,
    ) -> Result<Arrays> {
        if request.len() != self.inputs.len() || self.inputs.iter().any(|input| !request.contains_key(&input.name)) {
            let (given, wanted) = (private(some_of(request.keys(), 12)), self.describe_inputs());
            let message = format!("the request has the arrays [{given}], but the graph wants {wanted}");
            return Err(Failure::invalid(message, "save one array for each input, under that input's name"));
        }
        let mut fitted = Arrays::new();
        for input in &self.inputs {
            let array = request.swap_remove(&input.name).expect("every name is there");
            let dtype = choose(array.dtype, input.dtype);
            if !input.fits(&array.shape) {
                return Err(input.mismatch(&array));
            }
            if dtype == array.dtype {
                fitted.insert(input.name.clone(), array);
                continue;
            }
            casts.insert(format!("the input {} is cast from {} to {dtype}", input.name, array.dtype));
            fitted.insert(input.name.clone(), array.cast(dtype).ok_or_else(|| input.mismatch(&array))?);
        }
        Ok(fitted)
    }
}
