//! Folders as they appear on the Hugging Face Hub, and the flags that are required when their files are ambiguous.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::small_models::*;
use crate::support::*;

#[test]
fn a_graph_is_fed_by_its_own_names_and_types() {
    for (kind, name) in [
        ("other-types", "rerank"),
        ("no-token-types", "embed"),
        ("takes-positions", "classify"),
        ("takes-positions", "multi-label"),
        ("fixed-length", "embed"),
    ] {
        check(&changed_folder(kind, name), name).args(&["--tolerance", "1e-5", "--invariance"]).exits(0);
    }
    check(&changed_folder("half-output", "embed"), "embed")
        .args(&["--tolerance", "1e-3"])
        .arg("-v")
        .exits(0)
        .says("half (F16)");
    check(&changed_folder("unknown-input", "tag"), "tag").exits(4).says("pixel_values");
    check(&model("embed"), "classify")
        .args(&["--task", "classify"])
        .exits(4)
        .says("but this task needs classification logits");
    check(&model("classify"), "rerank").args(&["--task", "rerank"]).exits(4).says("has 3 values");
}

#[test]
fn the_hubs_cache_is_read_through_its_links() {
    let (source, cache) = (changed_folder("external-data", "embed"), Folder::new());
    let snapshot = cache.join("models--team--finder/snapshots/0123abc");
    let files = succeed(std::process::Command::new("find").args([".", "-type", "f"]).current_dir(&*source));
    for name in files.lines() {
        let bytes = fs::read(source.join(name)).unwrap();
        fs::create_dir_all(snapshot.join(name).parent().unwrap()).unwrap();
        symlink(cache.write(&sha256(&bytes), bytes), snapshot.join(name)).unwrap();
    }
    check(&snapshot, "embed").exits(0).says("PASS  finder:");
    check(&snapshot.join("onnx/model.onnx"), "embed").exits(0).says("PASS  finder/model.onnx:");
    fs::remove_file(fs::read_link(snapshot.join("1_Pooling/config.json")).unwrap()).unwrap();
    check(&snapshot, "embed").exits(4).says("1_Pooling/config.json");
}

#[test]
fn of_several_graphs_the_one_taken_and_the_others_are_named() {
    let folder = Folder::copy_of(model("embed"));
    let other = folder.write("onnx/model_quantized.onnx", fs::read(folder.join("onnx/model.onnx")).unwrap());
    change("changed-tensor", &other);
    check(&folder, "embed").exits(0).says("not checked: onnx/model_quantized.onnx");
    check(&other, "embed").exits(1);
    let mut from_inside = check("model.onnx", "embed");
    from_inside.0.current_dir(folder.join("onnx"));
    from_inside.exits(0);
    fs::rename(folder.join("onnx/model.onnx"), folder.join("onnx/model_fp16.onnx")).unwrap();
    check(&folder, "embed").exits(4).says("several weights files").says("model_fp16.onnx");
    gate!("record", other, "-o", folder.join("modules.json"), "--force").exits(2).says("is an input");
}

#[test]
fn padding_and_truncation_in_the_tokenizers_file_are_not_the_models() {
    let folder = Folder::copy_of(model("embed"));
    folder.edit("tokenizer.json", |tokenizer| {
        tokenizer["truncation"] =
            json!({"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0});
        tokenizer["padding"] = json!({"strategy": {"Fixed": 8}, "direction": "Right", "pad_to_multiple_of": null,
            "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"});
    });
    check(&folder, "embed").args(&["--tolerance", "1e-5"]).exits(0);
}

#[test]
fn a_setting_that_cannot_be_detected_names_its_flag() {
    let folder = Folder::copy_of(model("embed"));
    for name in ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "tokenizer_config.json"] {
        fs::remove_file(folder.join(name)).unwrap();
    }
    folder.edit("config.json", |config| config["max_position_embeddings"] = json!(null));
    let flags = ["--task", "embed", "--pooling", "mean", "--max-length", "48"];
    for given in [0, 2, 4] {
        check(&folder, "embed").args(&flags[..given]).exits(4).says(&format!("pass {}", flags[given]));
    }
    check(&folder, "embed").args(&flags).arg("-v").exits(0).says("the lengths of the reference's vectors");
    check(&folder, "embed").args(&flags).args(&["--normalize", "false"]).exits(1);
    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    check(&folder, "embed").args(&flags).exits(4).says("--tokenizer");
    check(&folder, "embed").args(&flags).arg("--tokenizer").arg(&model("embed/tokenizer.json")).exits(0);
}

#[test]
fn a_module_or_a_pooling_that_only_the_graph_can_apply_is_not_skipped() {
    let folder = Folder::copy_of(model("embed"));
    folder.write("1_Pooling/config.json", r#"{"pooling_mode_weightedmean_tokens": true}"#);
    check(&folder, "embed").exits(4).says("weightedmean");
    folder.write("1_Pooling/config.json", r#"{"pooling_mode": "cls"}"#);
    let by_cls = folder.save("cls.json", 0, gate!("record", folder));
    folder.edit("modules.json", |modules| modules.as_array_mut().unwrap().insert(2, json!({"type": "models.Dense"})));
    check(&folder, "embed").exits(4).says("a Dense module");
    change("pools-itself", folder.join("onnx/model.onnx"));
    gate!("check", folder, "--reference", by_cls, "--tolerance", "1e-5").arg("-v").exits(0).says("by the graph");
}

#[test]
fn in_a_folder_of_models_each_is_checked_or_named() {
    let models = Folder::new();
    for name in ["embed", "tag", "next-token.gguf", "embed.gguf"] {
        symlink(model(name), models.join(name)).unwrap();
    }
    symlink(ENCODER, models.join("router")).unwrap();
    models.write("notes.txt", "");
    gate!("check", models, "--against-float32").exits(0).says("5 of 5 models passed").says("notes.txt");
    models.write("cut.gguf", "GGUF");
    gate!("check", models, "--against-float32").exits(4).says("failed: cut.gguf");

    let lost_its_manifest = Folder::copy_of(CAUSAL);
    fs::remove_file(lost_its_manifest.join("noulxp.json")).unwrap();
    gate!("check", lost_its_manifest, "--against-float32").exits(4).says("has no noulxp.json");
}

#[test]
fn a_folders_files_as_editors_save_them_give_the_same_answers() {
    let folder = Folder::copy_of(model("embed"));
    let names = ["config.json", "tokenizer.json", "tokenizer_config.json", "modules.json", "1_Pooling/config.json"];
    for way in 0..ways_to_save("").len() {
        names.iter().for_each(|name| _ = folder.write(name, &ways_to_save(&read(model("embed").join(name)))[way]));
        let reference = folder.write("reference.jsonl", &ways_to_save(&reference_text("embed"))[way]);
        gate!("check", folder, "--reference", reference, "--tolerance", "1e-5").exits(0);
    }
}

#[test]
fn a_run_keeps_its_preprocessing_with_the_source_of_each_part() {
    let run = check(&model("embed"), "embed").args(&["--max-length", "48"]).report(0);
    let part = |value: Value, source: &str| json!({"value": value, "source": source});
    let expected = json!({"max_length": part(48.into(), "flag"), "pooling": part("mean".into(), "model"), "normalize": part(true.into(), "model")});
    assert_eq!(run["preprocessing"], expected);
}
