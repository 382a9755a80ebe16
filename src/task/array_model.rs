//! A graph that takes arrays: either those of a request, or those made from a request's image.

use indexmap::IndexMap;

use super::arrays::{Arrays, BatchLayout, Interface};
use super::images::{ImageForm, ImageRequest, is_image};
use super::tensors::{inputs_of, load_inputs, reply_of};
use super::vision::{Reader, Vision};
use super::{Answers, Reply, Request};
use crate::util::{Failure, Result};

#[derive(Clone, Copy)]
pub struct ArrayModel<'a> {
    pub interface: &'a Interface,
    pub vision: Option<&'a Vision>,
}

/// What is needed to make requests from a user's files.
#[derive(Default)]
pub struct RequestForm {
    pub interface: Option<Interface>,
    /// For a model that can take images. It is an error if their transform is not known.
    pub images: Option<Result<ImageForm>>,
}

/// Requests with equal keys can share a batch.
pub type BatchKey = (BatchLayout, Vec<String>);

impl ArrayModel<'_> {
    fn image_of(&self, request: &Request) -> Result<Option<(&Vision, ImageRequest)>> {
        match (self.vision, is_image(request)) {
            (None | Some(Vision { reader: Reader::EveryOutput, .. }), false) => Ok(None),
            (Some(vision), _) => Ok(Some((vision, ImageRequest::of(request)?))),
            (None, true) => Err(Failure::invalid(
                "the request is an image, but there is no graph here that takes one",
                "pass the model that the reference was recorded from",
            )),
        }
    }

    pub fn inputs(&self, request: &Request) -> Result<Arrays> {
        self.image_of(request)?.map_or_else(|| load_inputs(request), |(vision, image)| vision.inputs(&image))
    }

    pub fn reply(&self, request: &Request, outputs: Arrays) -> Result<Reply> {
        match self.image_of(request)? {
            Some((vision, image)) => vision.reply(&image, outputs),
            None => reply_of(outputs),
        }
    }

    /// `answers` are the request's when it ran alone. The inner error says why it cannot be batched.
    pub fn batch_key(&self, request: &Request, answers: &Answers) -> Result<Result<BatchKey, String>> {
        let image = self.image_of(request)?;
        let arrays = if image.is_some() { IndexMap::new() } else { inputs_of(request)? };
        let shapes = match image {
            Some((vision, image)) => vision.input.shapes(image.size()),
            None => arrays.iter().map(|(name, array)| (name.clone(), array.shape.clone())).collect(),
        };
        let outputs = answers.iter().filter_map(|(name, it)| Some((name.as_str(), it.tensor()?))).collect();
        let describe = |(name, axis): &(String, Option<usize>)| match (arrays.get(name), axis) {
            (Some(shared), None) => serde_json::to_string(shared).unwrap_or_default(),
            (array, _) => format!("{:?} {:?}", array.map(|it| it.dtype), shapes.get(name)),
        };
        Ok(self.interface.batch_layout(&shapes, &outputs).map(|layout| {
            let inputs = layout.inputs.iter().map(describe).collect();
            (layout, inputs)
        }))
    }
}
