//! Feeds an image to a graph, and reads the task's answer from its outputs.

use indexmap::IndexMap;

use super::images::{ImageRequest, Transform};
use crate::task::arrays::{Array, Arrays, DType, TensorSpec, nan_in};
use crate::task::detect::{self, DetectorHead};
use crate::task::tensors::reply_of;
use crate::task::{Activation, Answers, Labelling, Pooling, Reply, classify, embed, length};
use crate::util::{Failure, Outcome, Result};

pub struct Vision {
    pub transform: Transform,
    pub input: ImageInput,
    pub reader: Reader,
    /// The value of `--min-score`.
    pub min_score: Option<f64>,
}

/// A graph's input for a batch of images.
#[derive(Clone)]
pub struct ImageInput {
    pub spec: TensorSpec,
    channels: usize,
    is_channels_last: bool,
    /// DETR's input for which pixels are not padding.
    mask: Option<TensorSpec>,
}

pub enum Reader {
    /// If the graph has its own softmax or sigmoid, a second one would flatten every drift.
    Labels {
        output: String,
        labelling: Labelling,
        is_activated: bool,
    },
    Embedding {
        output: String,
        pooling: Option<Pooling>,
        normalize: bool,
    },
    Detections(DetectorHead, Vec<String>),
    EveryOutput,
}

fn fixed_length(spec: &TensorSpec, axis: usize) -> Option<usize> {
    spec.shape.as_ref()?.get(axis)?.fixed()
}

impl ImageInput {
    /// `None` unless the inputs are one batch of images, with or without a mask.
    pub fn find(inputs: &[TensorSpec]) -> Option<Self> {
        let (masks, others): (Vec<_>, Vec<_>) = inputs.iter().partition(|input| input.name == "pixel_mask");
        let [spec] = others[..] else { return None };
        let is_pixels = spec.shape.as_ref()?.len() == 4 && (spec.dtype.is_float() || spec.dtype == DType::Uint8);
        let (channels, is_channels_last) = match [1, 3].map(|axis| fixed_length(spec, axis)) {
            [Some(channels @ (1 | 3)), _] => (channels, false),
            [_, Some(channels @ (1 | 3))] => (channels, true),
            [None, _] if spec.name == "pixel_values" => (3, false),
            _ => return None,
        };
        is_pixels.then(|| Self {
            spec: spec.clone(),
            channels,
            is_channels_last,
            mask: masks.first().copied().cloned(),
        })
    }

    /// The shape of each input, for one image of this size.
    pub fn shapes(&self, [height, width]: [usize; 2]) -> IndexMap<String, Vec<usize>> {
        let pixels =
            if self.is_channels_last { [1, height, width, self.channels] } else { [1, self.channels, height, width] };
        let of_mask = |mask: &TensorSpec| {
            (
                mask.name.clone(),
                vec![1, fixed_length(mask, 1).unwrap_or(height), fixed_length(mask, 2).unwrap_or(width)],
            )
        };
        [(self.spec.name.clone(), pixels.to_vec())].into_iter().chain(self.mask.iter().map(of_mask)).collect()
    }

    pub fn check_fit(&self, transform: &Transform) -> Result<()> {
        let spec = &self.spec;
        let unfit = |gives: String, next| {
            Err(Failure::invalid(format!("the image transform gives {gives}, but the graph wants {spec}"), next))
        };
        let is_unscaled = (0..3).all(|channel| {
            transform.levels(channel).into_iter().zip(0..=u8::MAX).all(|(value, level)| value == f32::from(level))
        });
        match transform.fixed_size() {
            _ if fixed_length(spec, 0).is_some_and(|rows| rows > 1) => {
                unfit("one image".into(), "export it with a dynamic batch axis, or give it arrays with --task tensors")
            }
            Some([height, width]) if !spec.fits(&self.shapes([height as usize, width as usize])[0]) => unfit(
                format!("{height}x{width} pixels"),
                "export it at that size, or pass its own with --image size=HxW",
            ),
            _ if spec.dtype == DType::Uint8 && !is_unscaled => {
                unfit("floats".into(), "pass --image rescale=1 --image mean=0 --image std=1")
            }
            _ => Ok(()),
        }
    }
}

/// Pillow's weights for a grey image.
fn luma(&[red, green, blue]: &[u8; 3]) -> u8 {
    ((u32::from(red) * 19_595 + u32::from(green) * 38_470 + u32::from(blue) * 7471 + 0x8000) >> 16) as u8
}

impl Vision {
    pub fn inputs(&self, request: &ImageRequest) -> Result<Arrays> {
        self.check_settings(request)?;
        let (ImageInput { spec, channels, is_channels_last, mask }, image) = (&self.input, request.image.load()?);
        let (pixels, mut shapes) = (image.bytes.as_chunks::<3>().0, self.input.shapes(request.size()));
        let mut values = vec![0_f32; pixels.len() * channels];
        for channel in 0..*channels {
            let (levels, source) =
                (self.transform.levels(channel), if self.transform.is_bgr { 2 - channel } else { channel });
            let (first, step) = if *is_channels_last { (channel, *channels) } else { (channel * pixels.len(), 1) };
            for (value, pixel) in values[first..].iter_mut().step_by(step).zip(pixels) {
                *value = levels[usize::from(if *channels == 1 { luma(pixel) } else { pixel[source] })];
            }
        }
        let mut shape_of = |spec: &TensorSpec| shapes.swap_remove(&spec.name).expect("each input has a shape");
        let array = match spec.dtype {
            DType::Uint8 => Array::new(DType::Uint8, shape_of(spec), values.iter().map(|&it| it as u8).collect())?,
            _ => Array::new(DType::Float32, shape_of(spec), values.iter().flat_map(|it| it.to_le_bytes()).collect())?,
        };
        let mut inputs = Arrays::from([(spec.name.clone(), array)]);
        if let Some(mask) = mask {
            let (shape, one) =
                (shape_of(mask), if mask.dtype.is_plain_float() { mask.dtype.code_of_float(1.0) } else { 1 });
            let ones = std::iter::repeat_n(one, shape.iter().product());
            inputs.insert(mask.name.clone(), Array::of_codes(mask.dtype, shape, ones)?);
        }
        Ok(inputs)
    }

    /// The recorded pixels would hide a change of the model's own resizing, which alone can flip a fifth of its labels.
    fn check_settings(&self, ImageRequest { resized, min_score, .. }: &ImageRequest) -> Result<()> {
        let own = self.transform.resizing();
        if own != *resized {
            let message = format!("the model's images are resized as \"{own}\", but the reference's as \"{resized}\"");
            let next =
                "restore its files or the --image flags, or if the change is meant, record again from the images";
            return Err(Failure::new(Outcome::Differs, message, next));
        }
        match self.min_score.zip(*min_score).filter(|(given, recorded)| given != recorded) {
            Some((given, recorded)) => Err(Failure::usage(
                format!("--min-score is {given}, but the reference was recorded with {recorded}"),
                "remove the flag, or record again from the image files",
            )),
            None => Ok(()),
        }
    }

    pub fn reply(&self, request: &ImageRequest, outputs: Arrays) -> Result<Reply> {
        if let Some(fault) = outputs.iter().find_map(|(name, output)| nan_in(name, output)) {
            return Ok(Reply::Fault(fault));
        }
        let answers = match &self.reader {
            Reader::EveryOutput => return reply_of(outputs),
            Reader::Labels { output, labelling, is_activated } => {
                row_of(&outputs, output).and_then(|(_, values)| labels(values, labelling, *is_activated))
            }
            Reader::Embedding { output, pooling, normalize } => {
                row_of(&outputs, output).and_then(|(shape, values)| embedding(shape, &values, *pooling, *normalize))
            }
            Reader::Detections(head, names) => {
                head.read(|name| row_of(&outputs, name), names, request).map(|found| detect::answers(request, found))
            }
        };
        Ok(answers.map_or_else(Reply::Fault, Reply::Answers))
    }
}

/// One image's part of an output: its shape without the batch axis, and its values.
fn row_of<'a>(outputs: &'a Arrays, name: &str) -> Result<(&'a [usize], Vec<f64>), String> {
    let output = outputs.get(name).filter(|it| it.shape.first() == Some(&1) && it.dtype.is_float());
    let output =
        output.ok_or_else(|| format!("the output {name} is missing, or is not one row of floats for each image"))?;
    let values = Vec::from_iter(output.floats());
    match values.iter().find(|value| !value.is_finite()) {
        Some(value) => Err(format!("the output {name} has a non-finite number ({value})")),
        None => Ok((&output.shape[1..], values)),
    }
}

fn labels(values: Vec<f64>, stated: &Labelling, is_activated: bool) -> Result<Answers, String> {
    let numbered =
        || Labelling { names: (0..values.len()).map(|it| format!("LABEL_{it}")).collect(), ..stated.clone() };
    let labelling = if stated.names.is_empty() { &numbered() } else { stated };
    // A softmax may be spelled out, or inside a function. Logits never look like this.
    let is_distribution =
        values.len() > 2 && values.iter().all(|&it| it >= 0.0) && (values.iter().sum::<f64>() - 1.0).abs() < 1e-3;
    if !is_activated && !is_distribution {
        return classify::of_logits(labelling, values, None);
    }
    // A float16 softmax does not quite sum to 1.
    let sum = if labelling.activation == Activation::Softmax { values.iter().sum() } else { 1.0 };
    if (sum - 1.0_f64).abs() > 0.1 || values.iter().any(|value| !(0.0..=1.0).contains(value)) {
        return Err("the graph's probabilities are outside 0 to 1, or do not sum to 1".into());
    }
    classify::of_values(labelling, values.iter().map(|value| value / sum).collect(), None)
}

fn embedding(shape: &[usize], values: &[f64], pooling: Option<Pooling>, normalize: bool) -> Result<Answers, String> {
    let values = Vec::from_iter(values.iter().map(|&value| value as f32));
    let vector = match (pooling, shape) {
        _ if values.is_empty() => return Err("the embedding is empty".into()),
        (Some(pooling), &[_, width]) => pooling.apply(&values, width),
        (Some(_), _) => return Err(format!("the embeddings have the shape {shape:?}, and not one row for each patch")),
        (None, _) => values,
    };
    let scale = if normalize { length(&vector).max(embed::SHORTEST) } else { 1.0 };
    Ok(embed::answers(vector.iter().map(|&value| f64::from(value) / scale), None))
}
