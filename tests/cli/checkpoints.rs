//! PyTorch checkpoints, as references and as the model that is checked. Each start of PyTorch takes seconds.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::small_models::*;
use crate::support::*;

fn with_torch(invocation: Invocation) -> Invocation {
    invocation.arg("--python").arg(&torch_python())
}

fn changed(kind: &str, name: &str) -> Folder {
    let folder = checkpoint(name);
    succeed(Command::new(torch_python()).arg(format!("{ROOT}/tests/tools/checkpoints.py")).arg(kind).arg(&folder));
    folder
}

fn paths(report: &Value, passed: bool) -> Vec<&str> {
    let all = report["paths"].as_array().unwrap().iter();
    all.filter(|path| path["passed"] == passed).map(|path| path["name"].as_str().unwrap()).collect()
}

#[test]
fn each_text_task_gives_pytorchs_own_answers_on_every_path() {
    for name in ["multi-label", "tag", "rerank", "embed", "next-token"] {
        let folder = checkpoint(name);
        let report = with_torch(check(&folder, name)).args(&["--tolerance", "1e-5"]).report(0);
        assert_eq!(paths(&report, true), ["single", "batch", "decode"][..2 + usize::from(name == "next-token")]);
        assert_eq!(report["placement"]["expected"], "CPU");
    }
}

#[test]
fn shards_of_pickles_and_a_bare_vocabulary_are_a_checkpoint_too() {
    let folder = changed("older-layout", "classify");
    let report = with_torch(check(&folder, "classify")).args(&["--tolerance", "1e-5"]).report(0);
    assert!(["weights shard 2", "vocab.txt"].iter().all(|role| report["package"]["files"][role].is_string()));
    fs::remove_file(folder.join("vocab.txt")).unwrap();
    with_torch(check(&folder, "classify")).exits(4).says("the checkpoint");
}

#[test]
fn an_export_is_held_to_its_checkpoint_in_one_command() {
    let (weights, flags) = (checkpoint("next-token"), ["--tolerance", "1e-4", "--precision", "float32", "-v"]);
    let gguf = with_torch(gate!("check", model("next-token.gguf"), "--reference", weights)).args(&flags);
    gguf.exits(0).says("a float32 run of the PyTorch checkpoint").never_says("--against-float32").never_says("differ");

    let (weights, faulty) = (checkpoint("classify"), changed_folder("noisy-weights", "classify"));
    with_torch(gate!("explain", faulty, "--reference", weights)).exits(1).says("the export is faulty");
    gate!("diff", weights, reference("classify")).exits(2).says("driftgate record");
}

#[test]
fn a_wrong_flag_is_not_applied_to_the_checkpoint_too() {
    let weights = checkpoint("embed");
    with_torch(gate!("check", model("embed"), "--reference", weights, "--pooling", "cls")).exits(1);
}

#[test]
fn vision_checkpoints_answer_as_their_exports_do() {
    for task in ["classify", "embed"] {
        let (export, weights) = (format!("{ROOT}/fixtures/vision/{task}"), checkpoint(&format!("vision-{task}")));
        with_torch(gate!("check", export, "--reference", weights, "--tolerance", "1e-4")).exits(0);
    }
    let recorded = format!("{ROOT}/fixtures/vision/detect.json");
    let weights = checkpoint("vision-detect");
    let report = with_torch(gate!("check", weights, "--reference", recorded, "--tolerance", "1e-4")).report(0);
    assert_eq!(paths(&report, true), ["single", "batch", "repeat"]);
}

#[test]
fn bfloat16_drifts_and_is_explained_down_to_its_module() {
    let folder = checkpoint("classify");
    let explain = gate!("explain", folder, "--reference", reference("classify"), "--precision", "exact", "--layers");
    let report = with_torch(explain).args(&["--set", "dtype=bf16", "--tolerance", "1e-3"]).report(1);
    assert!(report["runtime"]["partly_exact"].as_str().unwrap().contains("bfloat16"));
    assert_eq!(report["cure"]["args"], serde_json::json!(["--set", "dtype=f32"]));
    assert_eq!(report["layers"]["first"]["name"], "bert.embeddings.word_embeddings");
}

#[test]
fn a_module_with_weights_runs_in_sentence_transformers() {
    let (folder, adapter) = (changed("dense", "embed"), format!("{ROOT}/scripts/adapters/transformers_adapter.py"));
    let own = shlex::try_join([torch_python().to_str().unwrap(), &adapter, folder.to_str().unwrap()]).unwrap();
    let saved = folder.save("own.json", 0, gate!("record", "--task", "embed", "--command", own));
    let report = with_torch(gate!("check", folder, "--reference", saved, "--tolerance", "1e-5")).report(0);
    assert!(report["package"]["files"]["2_Dense/model.safetensors"].is_string());
}

#[test]
fn its_own_code_runs_only_on_request_and_each_fault_in_it_is_caught() {
    let folder = changed("own-code", "next-token");
    let (mark, home) = (folder.join("ran"), Folder::new());
    let run = |fault: &str| {
        with_torch(check(&folder, "next-token")).env("FAULT", fault).env("MARK", &mark).env("HF_HOME", &home)
    };
    let untrusted = run("decode").report(0);
    assert!(!mark.exists() && untrusted["narrowed"][0].as_str().unwrap().contains("--trust-remote-code"));
    for path in ["decode", "batch"] {
        assert_eq!(paths(&run(path).arg("--trust-remote-code").report(1), false), [path]);
    }
    run("device").arg("--trust-remote-code").exits(3).says("in the decode path").says("Identity (aside)");

    let folder = changed("hostile-pickle", "tag");
    with_torch(check(&folder, "tag")).exits(4).says("cannot load the checkpoint");
    assert!(!folder.join("ran").exists());

    let folder = checkpoint("embed");
    folder.edit("modules.json", |modules| modules[2]["type"] = "own.Module".into());
    with_torch(check(&folder, "embed")).exits(4).says("the module own.Module");
}

#[test]
fn what_cannot_run_says_why_and_what_to_do() {
    let folder = checkpoint("embed");
    check(&folder, "embed").exits(5).says("needs torch, which").says("-m pip install torch`");
    check(&folder, "embed").args(&["--python", "missing"]).exits(5).says("cannot start missing");
    with_torch(check(&folder, "embed")).args(&["--device", "cuda"]).exits(3).says("cannot run on cuda:0");
    with_torch(gate!("check", folder, "--against-float32", "--task", "tag")).exits(4).says("classifier.bias");
    check(&folder, "embed").args(&["--set", "optimization=all"]).exits(2).says("not a setting of PyTorch");
    check(&model("embed"), "embed").args(&["--set", "dtype=bf16"]).exits(2).says("not a setting of ONNX Runtime");

    let weights = folder.join("model.safetensors");
    gate!("record", model("embed"), "--output", weights, "--force").exits(2).says("is a checkpoint");
    folder.write("model.safetensors", &fs::read(&weights).unwrap()[..50_000]);
    gate!("validate", folder).exits(4).says("is not a valid safetensors file");
}
