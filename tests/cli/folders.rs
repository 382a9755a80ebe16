//! Folders of packages as teams really keep them. Nothing in one is skipped silently.

use std::fs;
use std::os::unix::fs::{DirBuilderExt, symlink};

use proptest::prelude::*;

use crate::support::*;

/// A folder that holds a valid package.
fn models() -> Folder {
    let models = Folder::new();
    symlink(ENCODER, models.join("sound")).unwrap();
    models
}

#[test]
fn a_nested_package_is_checked_and_a_failing_one_is_named() {
    let (models, reports, noisy) = (models(), Folder::new(), Folder::derived("noisy-weights", ENCODER));
    fs::create_dir(models.join("team")).unwrap();
    symlink(&*noisy, models.join("team/router")).unwrap();
    symlink(&*models, models.join("team/loop")).unwrap();
    gate!("check", models, "--report", reports).exits(1).says("1 of 2 models passed; failed: team/router");
    assert_eq!(read_json(reports.join("team/router.json"))["passed"], false);
    gate!("validate", models).exits(0).says("team/router");
}

#[test]
fn an_entry_that_may_hold_a_model_and_cannot_be_opened_is_exit_4() {
    type Plant = fn(&Folder);
    let faults: [(Plant, &str); 4] = [
        (|models| symlink("/nowhere", models.join("router")).unwrap(), "cannot read"),
        (|models| symlink("router", models.join("router")).unwrap(), "cannot read"),
        (|models| _ = models.write("router.tar.gz", ""), "is an archive"),
        (
            |models| {
                fs::create_dir(models.join("router")).unwrap();
                models.write("router/calibration.json", "{}");
            },
            "finish copying",
        ),
    ];
    for (plant, words) in faults {
        let models = models();
        plant(&models);
        for command in ["check", "validate"] {
            gate!(command, models).exits(4).says("router").says(words);
        }
    }
}

#[test]
fn an_unreadable_folder_is_exit_4() {
    let models = models();
    let locked = models.join("router");
    fs::DirBuilder::new().mode(0o000).create(&locked).unwrap();
    // Root reads any folder, unless it gives up that right.
    let is_root = fs::read_dir(&locked).is_ok();
    let wrapper: &[&str] =
        if is_root { &["setpriv", "--bounding-set=-dac_override,-dac_read_search"] } else { &["env"] };
    for command in ["check", "validate"] {
        gate!(command, models).under(wrapper).exits(4).says("router").says("Permission denied");
    }
    fs::remove_dir(locked).unwrap();
}

#[test]
fn whatever_else_is_left_out_is_named() {
    let models = models();
    models.write("README.md", "");
    fs::create_dir(models.join("empty")).unwrap();
    gate!("check", models).exits(0).says("left out").says("README.md").says("empty");
}

#[test]
fn a_backup_does_not_stand_in_for_a_package_that_lost_its_manifest() {
    let package = Folder::copy_of(ENCODER);
    symlink(ENCODER, package.join("backup")).unwrap();
    gate!("check", package).exits(0).never_says("backup");
    fs::remove_file(package.join("noulxp.json")).unwrap();
    gate!("check", package).exits(4).says("has no noulxp.json");
}

#[test]
fn a_wrong_kind_of_path_is_reported_as_what_it_is() {
    gate!("check", format!("{ENCODER}/model.onnx")).exits(4).says("a weights file, not a package");
    gate!("check", format!("{CAUSAL}/model.gguf")).exits(4).says("has no reference");
    let reference = format!("{ENCODER}/conformance.jsonl");
    gate!("check", ENCODER, CAUSAL, "--reference", reference).exits(4).says("is a single file, but there are several");
    let changed = Folder::copy_of(ENCODER);
    changed.write("model.onnx.data", "quantized");
    gate!("check", changed).exits(4).says("if you changed it on purpose");
}

#[test]
fn no_disturbance_lets_a_failing_folder_pass() {
    let noisy = Folder::derived("noisy-weights", ENCODER);
    let names = vec!["noulxp.json", "model.onnx", "model.onnx.data", "conformance.jsonl", "tokenizer.json"];
    let disturbances = prop::collection::vec((0..8_u8, prop::sample::select(names), 0..500_usize), 1..5);
    let outcome = seeded(24).run(&disturbances, |disturbances| {
        let (models, copy) = (models(), Folder::copy_of(&*noisy));
        let mut failing = models.join("router");
        fs::rename(&*copy, &failing).unwrap();
        for (step, (kind, name, length)) in disturbances.into_iter().enumerate() {
            let file = failing.join(name);
            let mut move_to = |folder: String| {
                let path = models.join(folder);
                fs::create_dir_all(path.with_file_name("")).unwrap();
                fs::rename(&failing, &path).map(|()| failing = path)
            };
            // A file that an earlier step took away cannot be disturbed again.
            let _ = match kind {
                0 => move_to(format!("team-{step}/old/router")),
                1 => move_to(format!(".hidden-{step}.bak")),
                2 => fs::rename(&file, file.with_added_extension("gz")),
                3 => fs::remove_file(&file),
                4 => fs::read(&file).and_then(|bytes| fs::write(&file, &bytes[..length.min(bytes.len())])),
                5 => symlink(ENCODER, failing.join(format!("backup-{step}"))),
                6 => fs::remove_file(&file).and_then(|()| symlink("/nowhere", &file)),
                _ => fs::write(models.join(format!("stranger-{step}")), "hello"),
            };
        }
        let output = gate!("check", models).0.output().unwrap();
        prop_assert!(matches!(output.status.code(), Some(1 | 4)), "{}", String::from_utf8_lossy(&output.stdout));
        Ok(())
    });
    outcome.unwrap();
}
