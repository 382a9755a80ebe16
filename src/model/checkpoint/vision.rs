//! How a vision model's checkpoint is loaded, and which outputs its architecture has.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::model::Head;
use crate::model::detection::{DetectedConfig, OpenOptions, Stated, by_flag};
use crate::model::hub::Layout;
use crate::model::vision::{ModelOutput, PROCESSOR_FILE, VisionFiles};
use crate::model::weights::{CheckpointLoader, Library, Padding};
use crate::task::Task;
use crate::task::arrays::{DType, Dimension, Interface, TensorSpec};
use crate::util::{Failure, Result};

pub struct VisionCheckpoint {
    pub files: VisionFiles,
    /// It lists no outputs, since only running the model shows them all.
    pub interface: Interface,
    library: Library,
    architecture: String,
}

impl VisionCheckpoint {
    /// `None` unless the model takes images, and no text.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let folder = path.with_file_name("");
        let mut layout = Layout::of(path, Some(&folder));
        let config: Value = layout.read("config", "config.json")?.unwrap_or_default();
        let has_text = ["vocab_size", "text_config"].iter().any(|key| !config[key].is_null());
        let has_images = ["num_channels", "image_size"].iter().any(|key| !config[key].is_null())
            || layout.read::<Value>("image processor", PROCESSOR_FILE)?.is_some_and(|it| !it["size"].is_null());
        let library = match config["pretrained_cfg"].is_object() {
            true => Library::Timm,
            false if has_images && !has_text => Library::Transformers,
            false => return Ok(None),
        };
        let channels = config["num_channels"].as_u64().or(config["pretrained_cfg"]["input_size"][0].as_u64());
        let [batch, height, width] = ["batch", "height", "width"].map(|name| Dimension::Varying(Some(name.into())));
        let shape = Some(vec![batch, Dimension::Fixed(channels.unwrap_or(3) as usize), height, width]);
        let inputs = vec![TensorSpec { name: "pixel_values".into(), dtype: DType::Float32, shape }];
        let files = VisionFiles::open(path, Some(&folder), &inputs, &Default::default())?;
        let (interface, architecture) =
            (Interface { inputs, outputs: Vec::new() }, config["architectures"][0].as_str().unwrap_or_default().into());
        Ok(files.map(|files| Self { files, interface, library, architecture }))
    }

    pub fn task(&self, options: &OpenOptions) -> Result<Stated<Task>> {
        let unknown = || (Task::Tensors, format!("config.json: {}", self.architecture));
        let (task, from) = by_flag(options.task, "--task").or(self.files.task()).unwrap_or_else(unknown);
        if !task.takes_tensors() && !task.can_take_images() {
            return Err(Failure::invalid(
                format!("the task {task} takes text, and this model images"),
                "remove --task",
            ));
        }
        match options.max_length {
            Some(_) => {
                Err(Failure::usage("--max-length is for text, which this model does not take", "remove the flag"))
            }
            None => Ok((task, from)),
        }
    }

    /// Those that a task may read.
    fn outputs(&self) -> Vec<ModelOutput> {
        let ranks: &[(&str, usize)] = match self.architecture.as_str() {
            name if name.ends_with("ForObjectDetection") => &[("logits", 3), ("pred_boxes", 3)],
            name if name.ends_with("WithProjection") => &[("image_embeds", 2)],
            name if name.ends_with("Model") => &[("last_hidden_state", 3), ("pooler_output", 2)],
            _ => &[("logits", 2)],
        };
        ranks.iter().map(|&(name, rank)| ModelOutput { name: name.into(), rank, activation: None }).collect()
    }

    pub fn load(&self, folder: PathBuf, task: Task, detected: &mut DetectedConfig) -> Result<(Head, CheckpointLoader)> {
        let vision = self.files.load(task, &self.outputs(), detected)?;
        // An export may keep fewer outputs than its checkpoint has.
        detected.outputs.clear();
        let loader = CheckpointLoader { folder, library: self.library, class: None, padding: Padding::default() };
        Ok((Head::Arrays { task, interface: self.interface.clone(), vision: Some(vision.into()) }, loader))
    }
}
