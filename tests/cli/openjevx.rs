use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn int8_weights_drift_at_fast_and_return_to_float32_at_exact() {
    let (package, folder) = (Folder::derived("openjevx", ENCODER), Folder::new());
    gate!("check", package).exits(4).says("driftgate record");
    let reference = folder.save("reference.json", 0, gate!("record", package));
    let check = |precision: &str| {
        gate!("check", package, "--reference", reference, "--precision", precision, "--tolerance", "1e-3")
    };
    assert_eq!(check("fast").report(1)["runtime"]["execution"]["padded"], true);
    assert!(number(&check("exact").arg("--invariance").report(0)["max_abs_dp"]) < 1e-5);
}

#[test]
fn sequences_follow_the_standard_except_where_the_server_differs() {
    let (package, folder) = (Folder::derived("openjevx", ENCODER), Folder::new());
    let states = [json!("Where is my parcel?"), json!("a [SEP] b"), json!({"a": 1})];
    let lines = states.map(|state| {
        json!({"state": state, "questions": {"q": {"type": "noul", "instructions": "Angry?"}}}).to_string()
    });
    let requests = folder.write("requests.jsonl", lines.join("\n"));
    let theirs = read_json(folder.save("theirs.json", 0, gate!("record", package, "--requests", requests)));
    let standard = read_json(folder.save("standard.json", 0, gate!("record", ENCODER, "--requests", requests)));
    let tokens = |run: &Value, case: usize| run["results"][case]["answers"]["q"]["token_hashes"].clone();
    assert_eq!([0, 1, 2].map(|case| tokens(&theirs, case) == tokens(&standard, case)), [true, false, false]);
}

#[test]
fn the_folder_is_validated_as_its_server_does() {
    let source = Folder::derived("openjevx", ENCODER);
    let faults = [
        ("/sha256", json!("0".repeat(64)), "does not match"),
        ("/temperature/noul", json!(0), "above 0"),
        ("/temperature", json!({}), "choice"),
    ];
    for (pointer, value, words) in faults {
        let package = Folder::copy_of(&*source);
        package.edit("config.json", |config| *config.pointer_mut(pointer).unwrap() = value);
        gate!("validate", package).exits(4).says(words);
    }
    source.edit("config.json", |config| config["sha256"] = config["sha256"].as_str().unwrap().to_uppercase().into());
    fs::remove_file(source.join("tokenizer.json")).unwrap();
    gate!("validate", source).exits(4).says("--tokenizer");
    gate!("validate", source, "--tokenizer", format!("{ENCODER}/tokenizer.json")).exits(0);
}
