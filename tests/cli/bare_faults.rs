//! Faults planted in Hugging Face folders and GGUF files. Each must be caught and named.

use std::fs;

use serde_json::json;

use crate::small_models::*;
use crate::support::*;

/// Compares with a run of the healthy model, which holds its hashes and its detected config.
fn causes(faulty: &Folder, name: &str) -> (String, String) {
    let folder = Folder::new();
    let recorded = folder.save("recorded.json", 0, gate!("record", model(name)));
    let cause = &gate!("explain", faulty, "--reference", recorded).report(1)["causes"][0];
    (cause["kind"].as_str().unwrap().into(), cause["evidence"].as_str().unwrap().into())
}

#[test]
fn other_pooling() {
    let folder = Folder::copy_of(model("embed"));
    folder.write("1_Pooling/config.json", r#"{"pooling_mode": "cls"}"#);
    check(&folder, "embed").exits(1).says("Nearest neighbours that changed").says("cosine similarity min 0.");
    let (kind, evidence) = causes(&folder, "embed");
    assert!(kind == "pooling" && evidence.contains("pooling mean → cls"), "{evidence}");
    check(&folder, "embed").args(&["--pooling", "mean"]).exits(0);
}

#[test]
fn lost_normalizing() {
    let folder = Folder::copy_of(model("embed"));
    folder.edit("modules.json", |modules| _ = modules.as_array_mut().unwrap().pop());
    check(&folder, "embed").exits(1).says("only in length");

    // Quantized weights turn the vectors a little as well.
    folder.run("record . --output reference.json").exits(0);
    folder.run("check . --reference reference.json --report noisy.json").exits(0);
    folder.edit("noisy.json", |run| {
        let results = run["results"].as_array_mut().unwrap().iter_mut();
        for vector in results.filter_map(|it| it.pointer_mut("/answers/embedding/embedding")?.as_array_mut()) {
            vector.iter_mut().zip([48.0, 52.0].iter().cycle()).for_each(|(it, gain)| *it = (number(it) * gain).into());
        }
    });
    folder.run("diff reference.json noisy.json").exits(1).says("only in length");
}

#[test]
fn lost_lower_casing() {
    for name in ["embed", "classify", "rerank", "tag"] {
        let folder = Folder::copy_of(model(name));
        folder.edit("tokenizer.json", |tokenizer| tokenizer["normalizer"]["lowercase"] = false.into());
        folder.edit("tokenizer_config.json", |config| config["do_lower_case"] = false.into());
        check(&folder, name).args(&["--tag", "case"]).exits(1);
        let (kind, evidence) = causes(&folder, name);
        assert!(kind == "tokens" && evidence.contains("tokenizer file"), "{name}: {evidence}");
    }
}

#[test]
fn another_truncation_length() {
    let folder = Folder::copy_of(model("embed"));
    folder.write("sentence_bert_config.json", r#"{"max_seq_length": 64}"#);
    check(&folder, "embed").args(&["--tag", "short"]).exits(0);
    check(&folder, "embed").exits(1).says("past-the-limit");
    assert!(causes(&folder, "embed").1.contains("max length 48 → 64"));
    for name in ["tag", "next-token", "next-token.gguf"] {
        let shorter = check(&model(name), name.trim_end_matches(".gguf")).args(&["--max-length", "60"]);
        shorter.exits(1).says("60 tokens, expected 64");
    }
    check(&model("tag"), "tag").args(&["--max-length", "65"]).exits(4).says("exceeds the model's 64 positions");
    check(&model("tag"), "tag").args(&["--max-length", "2"]).exits(4).says("leaves no room");
}

#[test]
fn a_changed_tensor_or_a_nan() {
    for (name, _) in ALL {
        let changed = changed_folder("changed-tensor", name);
        check(&changed, name).exits(1).says("over tolerance");
        assert_eq!(causes(&changed, name).0, "weights", "{name}");
        // The language model's attention turns a NaN into 0.
        let words = if name == "next-token" { "over tolerance" } else { "non-finite" };
        check(&changed_folder("nan", name), name).exits(1).says(words);
    }
    check(&changed_gguf("changed-tensor"), "next-token")
        .exits(1)
        .says("KL divergence mean")
        .says("the largest drift is in");
}

#[test]
fn a_vocabulary_that_tokenizes_differently() {
    let folder = changed_gguf("other-merges");
    check(&folder, "next-token").exits(1).says("tokenized differently: token ");
    let recorded = folder.save("reference.json", 0, gate!("record", model("next-token.gguf")));
    gate!("check", folder.join("model.gguf"), "--reference", recorded)
        .exits(1)
        .says("; got \"")
        .says("; the reference has \"");
    assert_eq!(
        gate!("explain", folder, "--reference", reference("next-token")).report(1)["causes"][0]["kind"],
        "tokens"
    );
}

#[test]
fn a_sharded_gguf_is_loaded_whole_and_a_missing_shard_is_named() {
    let (folder, whole) = (changed_gguf("split"), changed_gguf("f16"));
    let shard = |number: u32| folder.join(format!("model-{number:05}-of-00003.gguf"));
    let recorded = whole.save("recorded.json", 0, gate!("record", whole.join("model.gguf")));
    let upcast =
        gate!("check", shard(1), "--reference", recorded, "--precision", "float32", "--tolerance", "1e-5").report(0);
    assert_eq!((number(&upcast["max_abs_dp"]), upcast["package"]["files"].as_object().unwrap().len()), (0.0, 3));
    check(&folder, "next-token").arg("--verbose").exits(0).says("over 3 files");

    check(&shard(2), "next-token").exits(4).says("is not the first shard").says("model-00001-of-00003.gguf");
    check(&folder.write("blob.gguf", fs::read(shard(1)).unwrap()), "next-token")
        .exits(4)
        .says("without resolving symlinks");
    fs::remove_file(folder.join("blob.gguf")).unwrap();
    fs::copy(shard(2), shard(3)).unwrap();
    check(&shard(1), "next-token").exits(4).says("is not shard 3");
    fs::remove_file(shard(3)).unwrap();
    for path in [shard(1), folder.to_path_buf()] {
        check(&path, "next-token").exits(4).says("shard 3 of 3 is missing").says("model-00003-of-00003.gguf");
    }
}

#[test]
fn a_provider_that_takes_no_node() {
    for (name, _) in ALL {
        let on_nothing = gate!("check", model(name), "--against-float32", "--device", "AzureExecutionProvider");
        on_nothing.exits(3).says("nothing ran on Azure");
    }
}

#[test]
fn a_graph_that_ignores_its_mask() {
    for name in ["embed", "classify", "rerank", "tag"] {
        let folder = changed_folder("ignores-mask", name);
        check(&folder, name).exits(1).says("in a padded batch");
        check(&folder, name).args(&["--set", "batch=row"]).exits(0);
        let crowded = &check(&folder, name).args(&["--set", "batch=row", "--invariance"]).report(1)["invariance"][2];
        assert_eq!((&crowded["name"], &crowded["passed"]), (&json!("among others and padding"), &json!(false)));
    }
}

#[test]
fn any_changed_file_changes_the_digest() {
    let folder = changed_folder("external-data", "embed");
    let report = check(&folder, "embed").report(0);
    let digest = report["package"]["manifest_sha256"].as_str().unwrap();
    let pinned = |folder: &Folder| check(folder, "embed").args(&["--expect-sha256", digest]);
    pinned(&Folder::copy_of(&*folder)).arg("--verbose").exits(0).says(digest);
    let files = ["onnx/model.onnx_data", "config.json", "tokenizer.json", "tokenizer_config.json", "modules.json"];
    for name in files.into_iter().chain(["1_Pooling/config.json", "sentence_bert_config.json"]) {
        let copy = Folder::copy_of(&*folder);
        copy.write(name, [fs::read(copy.join(name)).unwrap(), b" ".into()].concat());
        pinned(&copy).exits(4).says("not the expected model");
    }
}
