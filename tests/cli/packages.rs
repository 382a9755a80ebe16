//! Packages as they really arrive: renamed, re-encoded, damaged.

use std::fs;

use proptest::prelude::*;
use serde_json::json;

use crate::support::*;

#[test]
fn the_old_name_of_the_standard_works() {
    let package = Folder::copy_of(CAUSAL);
    for name in ["prompt.json", "calibration.json"] {
        package.replace(name, read(package.join(name)).replace("noulxp/", "odxp/"));
    }
    let manifest = package.write("odxp.json", read(package.join("noulxp.json")).replace("noulxp/", "odxp/"));
    fs::remove_file(package.join("noulxp.json")).unwrap();
    assert_eq!(gate!("check", package).report(0)["standard"], "odxp/0.2");
    gate!("check", manifest).exits(0);
}

#[test]
fn files_saved_in_any_ordinary_way_give_the_same_result() {
    let clean = gate!("check", ENCODER).report(0);
    for way in 0..ways_to_save("").len() {
        let package = Folder::copy_of(ENCODER);
        for name in ["tokenizer.json", "template.json", "calibration.json", "conformance.jsonl"] {
            package.replace(name, &ways_to_save(&read(package.join(name)))[way]);
        }
        package.write("noulxp.json", &ways_to_save(&read(package.join("noulxp.json")))[way]);
        assert_eq!(gate!("check", package).report(0)["results"], clean["results"]);
    }
}

#[test]
fn a_hash_that_git_s_line_ends_broke_is_explained() {
    let package = Folder::copy_of(ENCODER);
    package.write("template.json", read(package.join("template.json")).replace('\n', "\r\n"));
    gate!("check", package).exits(4).says("template.json").says("line endings were converted").says(".gitattributes");
}

#[test]
fn check_writes_nothing_into_a_package() {
    let package = Folder::copy_of(ENCODER);
    let modified = || fs::metadata(&*package).unwrap().modified().unwrap();
    let before = modified();
    let mut check = gate!("check", ".");
    check.0.current_dir(&*package);
    check.exits(0);
    assert_eq!(modified(), before);
    gate!("check", package, "--report", package.join("conformance.jsonl")).exits(2).says("would be overwritten");
    gate!("check", package).exits(0);
}

#[test]
fn a_faulty_manifest_names_the_place_and_the_fix() {
    let faults = [
        ("/standard", json!("noulxp/0.3"), "upgrade driftgate"),
        ("/tokenizer/path", json!("../tokenizer.json"), "not a path inside the package"),
        ("/tokenizer/path", json!("/etc/hostname"), "not a path inside the package"),
        ("/tokenizer/path", json!("missing.json"), "missing.json"),
        ("/weights/sha256", json!(null), "has no sha256"),
        ("/weights/data/0/sha256", json!("0".repeat(64)), "model.onnx.data"),
        ("/weights/data", json!([]), "weights.data"),
        ("/weights/format", json!("gguf"), "weights.format"),
        ("/limits/max_options", json!("many"), "limits.max_options"),
        ("/conformance", json!(null), "driftgate record"),
    ];
    for (pointer, value, words) in faults {
        let package = Folder::copy_of(ENCODER);
        package.edit("noulxp.json", |manifest| *manifest.pointer_mut(pointer).unwrap() = value);
        gate!("check", package).exits(4).says(words);
    }
}

#[test]
fn a_misspelt_setting_in_a_prompt_is_not_ignored() {
    let package = Folder::copy_of(CAUSAL);
    package.edit_hashed("prompt.json", |prompt| prompt["decode"]["kv_cashe"] = "f32".into());
    gate!("check", package).exits(4).says("prompt.json: decode.kv_cashe");
}

#[test]
fn a_half_downloaded_file_is_reported_with_or_without_hashes() {
    for (source, name) in [(ENCODER, "model.onnx"), (ENCODER, "model.onnx.data"), (CAUSAL, "model.gguf")] {
        let package = Folder::copy_of(source);
        let bytes = fs::read(package.join(name)).unwrap();
        package.write(name, &bytes[..bytes.len() / 2]);
        gate!("check", package).exits(4).says(name).says("it is incomplete");
        gate!("check", package, "--no-hashes").exits(4).says(name).says("it is incomplete");
    }
}

#[test]
fn no_package_in_a_folder_is_skipped() {
    let (all, reports) = (Folder::new(), Folder::new());
    std::os::unix::fs::symlink(ENCODER, all.join("sound")).unwrap();
    fs::create_dir(all.join("manifest-lost")).unwrap();
    all.write("manifest-lost/model.gguf", "");
    gate!("check", all, "--report", reports).exits(4).says("1 of 2 models passed");
    assert_eq!(
        ["sound.json", "manifest-lost.json"].map(|name| read_json(reports.join(name))["passed"] == true),
        [true, false]
    );
    gate!("check", Folder::new()).exits(4);
    gate!("check", ENCODER, ENCODER, "--report", reports).exits(2);
}

/// The hash is updated too, so that the damage reaches the parsers and the runtimes.
#[test]
fn damaged_files_end_in_a_message() {
    let files = [
        (ENCODER, "model.onnx"),
        (ENCODER, "template.json"),
        (ENCODER, "tokenizer.json"),
        (CAUSAL, "model.gguf"),
        (CAUSAL, "prompt.json"),
        (CAUSAL, "conformance.jsonl"),
    ];
    let damage = (prop::sample::select(files.to_vec()), 0..2000_usize, 1..=255_u8);
    let outcome = seeded(40).run(&damage, |((source, name), place, bits)| {
        let package = Folder::copy_of(source);
        let mut bytes = fs::read(package.join(name)).unwrap();
        let place = place % bytes.len();
        bytes[place] ^= bits;
        package.write(name, &bytes);
        gate!("check", package).exits(4);
        let output = gate!("check", package, "--no-hashes", "--timeout", "30", "--tag", "lang:de").0.output().unwrap();
        prop_assert!(
            matches!(output.status.code(), Some(0 | 1 | 4 | 5))
                && !String::from_utf8_lossy(&output.stdout).contains("panicked")
        );
        prop_assert!(!String::from_utf8_lossy(&output.stderr).contains("driftgate itself failed"));
        Ok(())
    });
    outcome.unwrap();
}
