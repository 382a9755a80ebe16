//! Seeded noise, for a graph that comes with no requests.

use crate::task::Case;
use crate::task::arrays::{Array, Arrays, Class, DType, Dimension, Interface, TensorSpec, element_count};
use crate::task::tensors::{RANDOM_TAG, request_of};
use crate::util::{Failure, Result};

const CASES: u64 = 8;

/// `shapes` are those of `--shape`.
pub fn random_cases(interface: &Interface, shapes: &[(String, Vec<usize>)]) -> Result<Vec<Case>> {
    for (name, shape) in shapes {
        if !interface.inputs.iter().any(|input| input.name == *name && input.fits(shape)) {
            let message =
                format!("--shape {name}={shape:?} fits no input; the graph wants {}", interface.describe_inputs());
            return Err(Failure::usage(message, "give an input's name, and the length of each of its axes"));
        }
    }
    let case = |seed: u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        let array = |input: &TensorSpec| Ok((input.name.clone(), noise(input, shape_of(input, shapes)?, &mut random)?));
        let request = request_of(interface.inputs.iter().map(array).collect::<Result<Arrays>>()?)?;
        Ok(Case { id: format!("random-{seed}"), tags: vec![RANDOM_TAG.into()], request })
    };
    (1..=if interface.inputs.is_empty() { 1 } else { CASES }).map(case).collect()
}

fn shape_of(input: &TensorSpec, shapes: &[(String, Vec<usize>)]) -> Result<Vec<usize>> {
    let batch_axis = input.named_batch_axis().or(input.likely_batch_axis().filter(|&axis| axis == 0));
    let length = |(axis, dimension): (usize, &Dimension)| match dimension {
        Dimension::Fixed(length) => Some(*length),
        Dimension::Varying(_) => (Some(axis) == batch_axis).then_some(1),
    };
    let given = shapes.iter().rfind(|(name, _)| *name == input.name).map(|(_, shape)| shape.clone());
    given.or_else(|| input.shape.as_ref()?.iter().enumerate().map(length).collect()).ok_or_else(|| {
        let next =
            format!("pass real inputs with --requests, or a shape for random ones with --shape {}=AxBxC", input.name);
        Failure::invalid(format!("there are no requests, and the input {input} has no fixed shape"), next)
    })
}

/// Floats are from 0 to 1, and integers are 0 or 1, so that they are valid as indexes and under a root.
fn noise(input: &TensorSpec, shape: Vec<usize>, random: &mut fastrand::Rng) -> Result<Array> {
    let elements = 0..element_count(&shape)?;
    match (input.dtype, input.dtype.class()) {
        (dtype, _) if dtype.is_plain_float() => Array::of_floats(DType::Float32, shape, elements.map(|_| random.f64())),
        (DType::Uint8, _) => Array::of_codes(DType::Uint8, shape, elements.map(|_| random.u64(..256))),
        (dtype, Class::Integer | Class::Bool) => Array::of_codes(dtype, shape, elements.map(|_| random.u64(..2))),
        _ => Err(Failure::invalid(
            format!("there are no requests, and noise cannot be made for {input}"),
            "pass real inputs with --requests",
        )),
    }
}
