//! The Hugging Face folders and GGUF files in fixtures/models, and PyTorch's answers for them.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::*;

/// Each folder, and its task.
pub const ALL: [(&str, &str); 6] = [
    ("classify", "classify"),
    ("multi-label", "classify"),
    ("tag", "tag"),
    ("rerank", "rerank"),
    ("embed", "embed"),
    ("next-token", "next-token"),
];

pub fn model(name: &str) -> PathBuf {
    Path::new(ROOT).join("fixtures/models").join(name)
}

/// The checkpoint that a small model was exported from. `vision-classify` is that of fixtures/vision/classify.
pub fn checkpoint(name: &str) -> Folder {
    let of_vision = name.strip_prefix("vision-").map(|task| Path::new(ROOT).join("fixtures/vision").join(task));
    let folder = Folder::copy_of(of_vision.unwrap_or(model(name)));
    std::fs::remove_file(folder.join("model.onnx")).or_else(|_| std::fs::remove_dir_all(folder.join("onnx"))).unwrap();
    std::fs::copy(format!("{ROOT}/fixtures/checkpoints/{name}.safetensors"), folder.join("model.safetensors")).unwrap();
    folder
}

/// The Python that has PyTorch.
pub fn torch_python() -> PathBuf {
    tools().with_file_name("torch").join("bin/python")
}

pub fn reference(name: &str) -> PathBuf {
    model(&format!("{name}.jsonl.gz"))
}

pub fn reference_text(name: &str) -> String {
    let mut text = String::new();
    flate2::read::GzDecoder::new(std::fs::File::open(reference(name)).unwrap()).read_to_string(&mut text).unwrap();
    text
}

/// A copy of a reference, with a change to each line.
pub fn changed_reference(folder: &Folder, name: &str, mut change: impl FnMut(&mut Value)) -> PathBuf {
    let line = |line: &str| {
        let mut case: Value = serde_json::from_str(line).unwrap();
        change(&mut case);
        format!("{case}\n")
    };
    folder.write("changed.jsonl", reference_text(name).lines().map(line).collect::<String>())
}

/// A check of `path` against PyTorch's answers for `name`.
pub fn check(path: &(impl AsRef<std::ffi::OsStr> + ?Sized), name: &str) -> Invocation {
    gate!("check", path, "--reference", reference(name))
}

/// See `scripts/plant-fault --list`.
pub fn change(kind: &str, file: impl AsRef<Path>) {
    succeed(tool("python").arg(format!("{ROOT}/scripts/plant-fault")).args(["--in-place", kind]).arg(file.as_ref()));
}

pub fn changed_folder(kind: &str, name: &str) -> Folder {
    let folder = Folder::copy_of(model(name));
    change(kind, folder.join(if name == "embed" { "onnx/model.onnx" } else { "model.onnx" }));
    folder
}

pub fn with_context(tokens: usize) -> Folder {
    let folder = Folder::copy_of(model("next-token"));
    folder.edit("config.json", |config| config["max_position_embeddings"] = tokens.into());
    folder
}

/// A folder that holds `model.gguf`, or its shards.
pub fn changed_gguf(kind: &str) -> Folder {
    changed_gguf_of(kind, "next-token")
}

pub fn changed_gguf_of(kind: &str, name: &str) -> Folder {
    let folder = Folder::new();
    change(kind, folder.write("model.gguf", std::fs::read(model(&format!("{name}.gguf"))).unwrap()));
    folder
}

/// A `--command` that returns PyTorch's answers, modified by a Python statement.
pub fn answering(name: &str, statement: &str) -> String {
    let (script, reference) = (format!("{ROOT}/tests/tools/replay_answers.py"), reference(name));
    shlex::try_join(["python3", &script, reference.to_str().unwrap(), statement]).unwrap()
}
