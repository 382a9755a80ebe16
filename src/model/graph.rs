//! An ONNX graph that takes arrays or images, and no tokens.

use std::path::{Path, PathBuf};

use super::detection::{DetectedConfig, OpenOptions, Stated};
use super::hub::external_data;
use super::vision::{ModelOutput, VisionFiles};
use super::weights::{Graph, Padding, Port, Signature};
use super::{Head, Weights};
use crate::run::Run;
use crate::task::Task;
use crate::task::arrays::Interface;
use crate::util::{Failure, Result, files, some_of};

pub struct BareGraph {
    path: PathBuf,
    graph: Graph,
    pub vision: Option<VisionFiles>,
}

impl BareGraph {
    /// `named` is the folder that the user gave, if any.
    pub fn open(path: &Path, named: Option<&Path>) -> Result<Self> {
        files::check_present(path)?;
        let graph = Graph::read(path)?;
        let inputs = graph.interface().map(|it| it.inputs).unwrap_or_default();
        Ok(Self { path: path.to_owned(), vision: VisionFiles::open(path, named, &inputs, &graph.metadata)?, graph })
    }

    pub fn takes_tokens(&self) -> bool {
        self.graph.takes_tokens()
    }

    pub fn task(&self, options: &OpenOptions) -> Result<Stated<Task>> {
        let has_test_data = self.path.with_file_name("test_data_set_0").exists();
        let stated = self.vision.as_ref().and_then(VisionFiles::task).filter(|_| !has_test_data);
        let (task, from) = options
            .task
            .map(|task| (task, "--task".into()))
            .or(stated)
            .unwrap_or((Task::Tensors, "no input is input_ids".into()));
        if !task.takes_tensors() && (self.vision.is_none() || !task.can_take_images()) {
            let message =
                format!("the task {task} cannot feed this graph, which takes {}", self.interface()?.describe_inputs());
            return Err(Failure::invalid(message, "remove --task, or pass --task tensors"));
        }
        match options.max_length.map(|_| "--max-length").or(options.tokenizer.as_ref().map(|_| "--tokenizer")) {
            Some(flag) => {
                Err(Failure::usage(format!("{flag} is for text, which this graph does not take"), "remove the flag"))
            }
            None => Ok((task, from)),
        }
    }

    pub fn files(&self) -> Vec<(String, PathBuf)> {
        let others = self.vision.iter().flat_map(|vision| vision.opened.clone());
        [("weights".to_owned(), self.path.clone())].into_iter().chain(others).collect()
    }

    pub fn external_data(&self) -> Result<Vec<(String, PathBuf)>> {
        external_data("weights", &self.path, &self.graph)
    }

    pub fn interface(&self) -> Result<Interface> {
        self.graph.interface().map_err(|failure| failure.at(self.path.display()))
    }

    pub fn load(&self, task: Task, detected: &mut DetectedConfig) -> Result<(Head, Weights)> {
        let interface = self.interface()?;
        detected.note("inputs", (some_of(&interface.inputs, 8), "the graph".into()));
        detected.note("outputs", (some_of(&interface.outputs, 8), "the graph".into()));
        // Requests of arrays need no transform, so an unknown one is an error only once there are images.
        let has_images = !task.takes_tensors()
            || !detected.options.image.is_empty()
            || detected.reference.is_some_and(Run::takes_images);
        let output = |Port { name, dimensions, .. }: &Port| ModelOutput {
            name: name.clone(),
            rank: dimensions.len(),
            activation: self.graph.activations.get(name).copied(),
        };
        let outputs = Vec::from_iter(self.graph.outputs.iter().map(output));
        let vision = match self.vision.as_ref().map(|vision| vision.load(task, &outputs, detected)) {
            Some(Err(failure)) if has_images => return Err(failure),
            vision => vision.and_then(Result::ok).map(Box::new),
        };
        let graph = Graph { roles: self.graph.roles_with_data.clone(), ..self.graph.clone() };
        let (signature, padding) = (Signature::of_tensors(&graph), Padding::default());
        Ok((
            Head::Arrays { task, interface, vision },
            Weights::Onnx { graph: graph.into(), signature, padding, with_past: None },
        ))
    }
}
