//! An ONNX graph for the task `tensors`. It needs no other file.

use std::path::{Path, PathBuf};

use super::detection::{DetectedConfig, OpenOptions};
use super::hub::external_data;
use super::weights::{Graph, Padding, Signature};
use super::{Head, Weights};
use crate::task::tensors::Interface;
use crate::util::{Failure, Result, files, some_of};

pub struct BareGraph {
    path: PathBuf,
    graph: Graph,
}

impl BareGraph {
    pub fn open(path: &Path) -> Result<Self> {
        files::check_present(path)?;
        Ok(Self { path: path.to_owned(), graph: Graph::read(path)? })
    }

    pub fn takes_tokens(&self) -> bool {
        self.graph.takes_tokens()
    }

    pub fn check_flags(options: &OpenOptions) -> Result<()> {
        match options.max_length.map(|_| "--max-length").or(options.tokenizer.as_ref().map(|_| "--tokenizer")) {
            Some(flag) => {
                Err(Failure::usage(format!("{flag} is for text, but this model's task is tensors"), "remove the flag"))
            }
            None => Ok(()),
        }
    }

    pub fn external_data(&self) -> Result<Vec<(String, PathBuf)>> {
        external_data("weights", &self.path, &self.graph)
    }

    pub fn interface(&self) -> Result<Interface> {
        self.graph.interface().map_err(|failure| failure.at(self.path.display()))
    }

    pub fn load(&self, detected: &mut DetectedConfig) -> Result<(Head, Weights)> {
        let interface = self.interface()?;
        detected.note("inputs", (some_of(&interface.inputs, 8), "the graph".into()));
        detected.note("outputs", (some_of(&interface.outputs, 8), "the graph".into()));
        let graph = Graph { roles: self.graph.roles_with_data.clone(), ..self.graph.clone() };
        let (signature, padding) = (Signature::of_tensors(&graph), Padding::default());
        Ok((Head::Tensors(interface), Weights::Onnx { graph: graph.into(), signature, padding, with_past: None }))
    }
}
