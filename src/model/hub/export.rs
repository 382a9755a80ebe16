//! The command that exports a folder of PyTorch weights.

use std::path::Path;

use super::config::Config;
use super::layout::Layout;
use crate::task::{Output, Task};
use crate::util::{Failure, shell_line};

pub fn how_to_export(folder: &Path, given: Option<Task>) -> Failure {
    let config = Layout::of(&folder.join("model.onnx"), Some(folder)).read::<Config>("config", "config.json");
    let stated = || Some(config.ok()??.task()?.0).filter(|_| !folder.join("1_Pooling").exists());
    let task = match given.or_else(stated).map(|task| task.definition().output) {
        Some(Output::LabelLogits | Output::OneLogit) => "text-classification",
        Some(Output::LabelLogitsPerToken) => "token-classification",
        Some(Output::VocabularyLogits) => "text-generation",
        Some(Output::Embedding | Output::Declared) | None => "feature-extraction",
    };
    let (from, to) = (folder.to_string_lossy(), folder.join("onnx"));
    let words = ["optimum-cli", "export", "onnx", "--model", &from, "--task", task, "--library-name", "transformers"];
    Failure::invalid(
        format!("{} holds PyTorch weights, and no ONNX graph or GGUF to check", folder.display()),
        format!(
            "`pip install optimum-onnx`, then export it: {}",
            shell_line(words.into_iter().chain([&*to.to_string_lossy()]))
        ),
    )
}
