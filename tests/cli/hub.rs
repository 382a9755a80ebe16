//! `hf:` ids, against a hub on loopback. The README's quick start uses the real one.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::small_models::*;
use crate::support::*;

const OLD: &str = "1111111111111111111111111111111111111111";
const NEW: &str = "2222222222222222222222222222222222222222";

struct Hub {
    root: Folder,
    /// The cache, and the folder that commands run in.
    home: Folder,
    url: String,
    process: Child,
}

impl Hub {
    fn start() -> Self {
        let (root, mut python) = (Folder::new(), tool("python"));
        python.arg(format!("{ROOT}/tests/tools/servers/hub.py")).arg(&root).stdout(Stdio::piped());
        let mut process = python.spawn().unwrap();
        let url = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { root, home: Folder::new(), url, process }
    }

    /// Makes a copy of `files` the main branch.
    fn push(&self, repository: &str, commit: &str, files: impl AsRef<Path>) -> PathBuf {
        let (folder, main) = (self.root.join(repository).join(commit), self.root.join(repository).join("main"));
        fs::create_dir_all(&folder).unwrap();
        succeed(Command::new("cp").arg("-R").arg(files.as_ref().join(".")).arg(&folder));
        let _ = fs::remove_file(&main);
        symlink(commit, main).unwrap();
        folder
    }

    fn run(&self, words: &str) -> Invocation {
        let mut invocation = self.home.run(words).env("HF_HOME", &self.home).env("HF_ENDPOINT", &self.url);
        for name in ["HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY"] {
            invocation.0.env_remove(name).env_remove(name.to_lowercase());
        }
        invocation
    }

    /// The requests since the last call.
    fn log(&self) -> String {
        let log = fs::read_to_string(self.root.join("log")).unwrap_or_default();
        self.root.write("log", "");
        log
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[test]
fn only_the_models_own_files_are_fetched_and_they_hash_as_a_folder_does() {
    let hub = Hub::start();
    let folder = hub.push("a/embed", OLD, model("embed"));
    for other in ["README.md", "onnx/model_quantized.onnx", "tf_model.h5"] {
        fs::write(folder.join(other), "not needed").unwrap();
    }
    hub.run("validate hf:a/embed")
        .exits(4)
        .says("onnx/model.onnx, onnx/model_quantized.onnx")
        .says("hf:a/embed/onnx/model.onnx");
    let report = hub.run("check hf:a/embed/onnx/model.onnx --reference").arg(&reference("embed")).report(0);
    assert_eq!(report["package"]["hub"], format!("hf:a/embed@{OLD}/onnx/model.onnx"));
    let local = check(&model("embed"), "embed").report(0);
    assert_eq!(report["package"]["manifest_sha256"], local["package"]["manifest_sha256"]);
    let log = hub.log();
    assert!(["README", "quantized", "tf_model"].iter().all(|name| !log.contains(name)), "{log}");
}

#[test]
fn a_checkpoint_a_package_external_data_and_shards_come_whole() {
    let hub = Hub::start();
    let weights = checkpoint("tag");
    fs::copy(model("tag/model.onnx"), hub.push("a/tag", OLD, &*weights).join("model.onnx")).unwrap();
    hub.run("validate hf:a/tag").exits(0).says("is its PyTorch checkpoint");
    assert!(!hub.log().contains("model.onnx"));
    hub.run("check hf:a/tag/model.onnx --reference hf:a/tag --python").arg(&torch_python()).exits(0);

    hub.push("a/package", OLD, ENCODER);
    hub.run("check hf:a/package").exits(0);
    hub.run("check hf:a/tag/model.onnx --reference hf:a/package").exits(4).says("no PyTorch checkpoint");
    hub.push("a/external", OLD, &*changed_folder("external-data", "classify"));
    hub.run("check hf:a/external --reference").arg(&reference("classify")).exits(0);
    hub.push("a/shards", OLD, &*changed_gguf("split"));
    hub.run("check hf:a/shards --reference").arg(&reference("next-token")).exits(0);
}

#[test]
fn a_gate_keeps_its_commit_and_needs_no_network() {
    let hub = Hub::start();
    hub.push("a/b", OLD, model("classify"));
    hub.run("init hf:a/b").exits(0);
    assert!(read(hub.home.join("driftgate.toml")).contains(&format!("[gate.b]\nmodel = \"hf:a/b@{OLD}\"")));
    hub.push("a/b", NEW, &*changed_folder("noisy-weights", "classify"));
    hub.log();
    hub.run("check").exits(0).says(OLD);
    assert_eq!(hub.log(), "");

    let of_main = || hub.run("check hf:a/b --reference references/b.json");
    of_main().exits(1).says(NEW);
    hub.log();
    of_main().env("HF_HUB_OFFLINE", "1").exits(1).says(NEW);
    assert_eq!(hub.log(), "");
    of_main().env("HF_ENDPOINT", format!("{}/a/gone", hub.url)).exits(1).says("may have moved past its cached commit");
    hub.run("validate hf:a/other").env("HF_HUB_OFFLINE", "1").exits(5).says("is not in the cache");
}

#[test]
fn huggingface_hub_and_driftgate_read_each_others_cache() {
    let hub = Hub::start();
    for repository in ["a/theirs", "a/ours"] {
        hub.push(repository, OLD, model("classify"));
    }
    let theirs = |statement: &str, offline: &str| {
        let mut python = tool("python");
        python.env("HF_HOME", &hub.home).env("HF_ENDPOINT", &hub.url).env("HF_HUB_OFFLINE", offline);
        succeed(python.args(["-c", &format!("from huggingface_hub import *; {statement}")]))
    };
    hub.run("validate hf:a/ours").exits(0);
    let path = theirs("print(hf_hub_download('a/ours', 'model.onnx')); assert not scan_cache_dir().warnings", "1");
    assert_eq!(fs::read(path.trim()).unwrap(), fs::read(model("classify/model.onnx")).unwrap());
    theirs("[hf_hub_download('a/theirs', it) for it in ['model.onnx', 'config.json', 'tokenizer.json']]", "0");
    hub.run("validate hf:a/theirs").env("HF_HUB_OFFLINE", "1").exits(0);
}

#[test]
fn the_token_goes_to_the_hub_alone_and_a_damaged_download_is_not_kept() {
    let hub = Hub::start();
    hub.push("a/private", OLD, model("classify"));
    hub.run("validate hf:a/private").exits(4).says("HTTP 401").says("HF_TOKEN");
    let corrupt = hub.root.write("corrupt", "");
    let with_token = || hub.run("validate hf:a/private").env("HF_TOKEN", "secret");
    with_token().exits(5).says("does not have the hub's SHA-256").never_says("secret");
    fs::remove_file(corrupt).unwrap();
    with_token().exits(0);
    let log = hub.log();
    assert!(log.contains("/cdn/") && log.lines().all(|it| !it.contains("/cdn/") || it.ends_with("None")), "{log}");
    hub.run("validate hf:gpt2").exits(2).says("hf:OWNER/NAME");
    hub.run("validate a/private").exits(4).says("write hf:a/private");
}
