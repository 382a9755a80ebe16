//! What the files of a vision model say of it: its task, its labels and the transform of its images.

mod description;
mod processor;
mod reader;
mod timm;
mod ultralytics;

use std::path::{Path, PathBuf};

use description::Description;
pub use processor::FILE as PROCESSOR_FILE;
pub use reader::ModelOutput;
use serde_json::Value;

use super::detection::{DetectedConfig, OpenOptions, Stated};
use super::hub::Layout;
use crate::run::Run;
use crate::settings::Assignments;
use crate::task::arrays::TensorSpec;
use crate::task::detect::MIN_SCORE;
use crate::task::images::{ImageForm, Transform};
use crate::task::vision::{ImageInput, Vision};
use crate::task::{Source, Task, value_of};
use crate::util::{Failure, Result};

pub struct VisionFiles {
    input: ImageInput,
    described: Description,
    pub opened: Vec<(String, PathBuf)>,
}

impl VisionFiles {
    /// `None` unless the inputs are images. `metadata` is a graph's own.
    pub fn open(
        path: &Path,
        named: Option<&Path>,
        inputs: &[TensorSpec],
        metadata: &Assignments,
    ) -> Result<Option<Self>> {
        let Some(input) = ImageInput::find(inputs) else { return Ok(None) };
        let mut layout = Layout::of_vision_graph(path, named);
        let described = match ultralytics::describe(metadata) {
            Some(described) => described,
            None => {
                let config: Value = layout.read("config", "config.json")?.unwrap_or_default();
                match layout.read::<Value>("image processor", processor::FILE)? {
                    file if config["pretrained_cfg"].is_object() && file.is_none() => timm::describe(&config),
                    file => processor::describe(&config, file.as_ref()),
                }
            }
        };
        Ok(Some(Self { input, described, opened: layout.opened }))
    }

    pub fn task(&self) -> Option<Stated<Task>> {
        self.described.task.clone()
    }

    pub fn has_transform(&self, options: &OpenOptions) -> bool {
        self.described.transform.is_some() || !options.image.is_empty()
    }

    /// The model's own transform, or else the reference's, with the flags over it.
    fn transform(&self, options: &OpenOptions, reference: Option<&Run>) -> Result<(Source, Stated<Transform>)> {
        let mut recorded = reference.and_then(|run| run.preprocessing.image.clone());
        // A file that was once understood, and no longer is, has changed.
        recorded.take_if(|it| it.source == Source::Model && self.described.transform.is_some());
        let (source, stated, from) = match (self.described.transform.clone(), recorded) {
            (Some((Ok(keys), file)), _) => (Source::Model, keys, file),
            (_, Some(recorded)) => (Source::Reference, recorded.value, "the reference".to_owned()),
            _ if !options.image.is_empty() => (Source::Flag, Assignments::new(), String::new()),
            (Some((Err(what), file)), None) => {
                let message = format!("the image transform in {file} is not one that driftgate knows: {what}");
                return Err(Failure::invalid(message, Transform::HOW_TO_STATE));
            }
            (None, None) => {
                let message = "the model's files do not say how an image is resized and normalized";
                return Err(Failure::invalid(
                    message,
                    format!("copy its {} beside it, or {}", processor::FILE, Transform::HOW_TO_STATE),
                ));
            }
        };
        let flag = (!options.image.is_empty()).then_some("--image");
        let from = Vec::from_iter([&*from].into_iter().filter(|it| !it.is_empty()).chain(flag)).join(" and ");
        let transform = Transform::new(Transform::merge(stated, &options.image)?)
            .and_then(|transform| self.input.check_fit(&transform).map(|()| transform))
            .map_err(|failure| failure.at(&from))?;
        Ok((flag.map_or(source, |_| Source::Flag), (transform, from)))
    }

    pub fn form(&self, task: Task, options: &OpenOptions, reference: Option<&Run>) -> Result<ImageForm> {
        let recorded = reference.and_then(|run| value_of(&run.preprocessing.min_score));
        let min_score = (task == Task::Detect).then(|| options.min_score.or(recorded).unwrap_or(MIN_SCORE));
        self.transform(options, reference).map(|(source, (transform, _))| ImageForm { transform, source, min_score })
    }

    pub fn load(&self, task: Task, outputs: &[ModelOutput], detected: &mut DetectedConfig) -> Result<Vision> {
        let (source, (transform, from)) = self.transform(detected.options, detected.reference)?;
        detected.note("image resizing", (transform.resizing(), from.clone()));
        detected.note("image normalization", (transform.normalization(), from));
        detected.preprocessing.image = source.gave(Some(transform.keys.clone()));
        let reader = reader::choose(task, outputs, &self.described, detected)?;
        Ok(Vision { transform, input: self.input.clone(), reader, min_score: detected.options.min_score })
    }
}
