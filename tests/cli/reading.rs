//! Faster ways of running sequences must give the same answers.

use std::path::Path;

use serde_json::Value;

use crate::small_models::{ALL, changed_folder, changed_gguf, check, model};
use crate::support::*;

fn answers(package: &(impl AsRef<std::ffi::OsStr> + ?Sized), flags: &[&str]) -> (Value, String) {
    let report = gate!("check", *package, "--tolerance", "0.1", "--tie-margin", "0.1").args(flags).report(0);
    (report["results"].clone(), report["runtime"]["reading"].as_str().unwrap().to_owned())
}

#[test]
fn parallel_and_serial_runs_give_the_same_probabilities() {
    for package in [ENCODER, CAUSAL] {
        assert!(answers(package, &["--threads", "1"]) == answers(package, &["--threads", "4"]));
    }
}

#[test]
fn parallel_and_serial_runs_give_the_same_answers_in_every_task() {
    let ggufs = ["embed.gguf", "next-token.gguf"];
    for path in ALL.map(|(name, _)| name).into_iter().chain(ggufs).map(model) {
        let on = |threads| {
            let record = gate!("record", path, "--threads", threads);
            read_json(Folder::new().save("run.json", 0, record))["results"].take()
        };
        assert!(on("1") == on("4"), "{}", path.display());
    }
}

/// A recording of 300 short texts: its answers, and how they were run.
fn many_short_texts(model: &Path, flags: &[&str]) -> (Value, String) {
    let folder = Folder::new();
    let words = ["my", "order", "is", "late", "and", "broken", "refund"];
    let text = |number: usize| [1, 7, 49, 343].map(|place| words[number / place % 7])[..3 + number % 2].join(" ");
    let texts = folder.write("texts.txt", (0..300).map(text).collect::<Vec<_>>().join("\n"));
    let run = read_json(folder.save("run.json", 0, gate!("record", model, "--requests", texts).args(flags)));
    (run["results"].clone(), run["runtime"]["reading"].as_str().unwrap().to_owned())
}

#[test]
fn batched_sequences_get_the_same_answers_as_unbatched_ones() {
    for name in ["classify", "tag", "embed"] {
        let (alone, how) = many_short_texts(&model(name), &["--set", "batch=row"]);
        assert_eq!(how, "one sequence at a time");
        for threads in ["1", "4"] {
            let (stacked, how) = many_short_texts(&model(name), &["--threads", threads]);
            assert!(how.starts_with("short sequences batched by length") && stacked == alone, "{name}: {how}");
        }
    }
}

#[test]
fn a_graph_that_is_wrong_for_a_batch_runs_every_sequence_alone() {
    let (alone, _) = many_short_texts(&model("classify"), &["--set", "batch=row"]);
    for kind in ["mixes-rows", "one-row-only"] {
        let (answers, how) = many_short_texts(&changed_folder(kind, "classify"), &[]);
        assert!(how == "one sequence at a time" && answers == alone, "{kind}: {how}");
    }
}

#[test]
fn a_large_vocabularys_logits_come_in_slices_with_the_same_bits() {
    let folder = changed_gguf("large-vocabulary");
    let texts = [2, 9, 14, 20, 75].map(|times| "Where is my parcel? ".repeat(times));
    let texts = folder.write("texts.json", serde_json::json!(texts).to_string());
    for precision in ["fast", "float32"] {
        let record = |reading: &str| {
            let record = gate!("record", folder.join("model.gguf"), "--requests", texts, "--precision", precision);
            read_json(folder.save("run.json", 0, record.args(&["--set", reading, "--force"])))
        };
        let (sliced, whole) = (record("reading=auto"), record("reading=alone"));
        assert_eq!(sliced["runtime"]["reading"], "one sequence at a time, in 64-token chunks");
        assert_eq!(whole["runtime"]["reading"], "one sequence at a time");
        assert!(sliced["results"][4]["answers"].as_object().unwrap().len() > 512 + 128);
        assert!(sliced["results"] == whole["results"], "{precision}");
    }
}

#[test]
fn shared_prefixes_give_the_same_probabilities_as_sequences_run_alone() {
    for kind in ["f32", "bf16", "q8_0"] {
        let package = Folder::derived(kind, CAUSAL);
        let ((shared, how), (alone, _)) = (answers(&package, &[]), answers(&package, &["--set", "reading=alone"]));
        assert!(how.starts_with("shared prefixes") && shared == alone, "{kind}: {how}");
    }
}

#[test]
fn the_guard_fires_with_flash_attention_and_every_sequence_then_runs_alone() {
    let flash = |reading: &str| {
        answers(CAUSAL, &["--set", "flash_attention=enabled", "--set", "kv_cache=f16", "--set", reading])
    };
    let (alone, guarded, shared) = (flash("reading=auto"), flash("reading=guarded"), flash("reading=shared"));
    assert_eq!(
        [&alone.1, &guarded.1],
        ["one sequence at a time", "one sequence at a time, since sharing prefixes changed a logit"]
    );
    assert!(guarded.0 == alone.0 && shared.0 != alone.0);
}

#[test]
fn serving_settings_run_and_are_recorded() {
    let ways: [(&str, &[&str], &str); 6] = [
        (CAUSAL, &["--batch-rows", "4"], "up to 4 sequences"),
        (CAUSAL, &["--batch-rows", "4", "--batch-cache", "per-row"], "up to 4 sequences"),
        (CAUSAL, &["--set", "logit_rows=32"], "last 32 tokens"),
        (ENCODER, &["--set", "batch=request"], "padded batches of up to"),
        (ENCODER, &["--set", "shapes=fixed"], "fixed shape"),
        (ENCODER, &["--optimization", "disable", "--batch-rows", "4"], "level: disable"),
    ];
    for (package, flags, words) in ways {
        gate!("check", package, "--tolerance", "2e-5").args(flags).exits(0).says(words);
    }
}

/// llama.cpp's unused branch for mixed batches lies between two lookups, and so on the CPU even in a GPU run.
#[test]
fn only_nodes_that_compute_are_evidence() {
    let nodes = gate!("check", CAUSAL).report(0)["placement"]["nodes"].clone();
    let count = |role: &str, op: &str| {
        nodes
            .as_array()
            .unwrap()
            .iter()
            .find(|group| group["role"] == role && group["op"] == op)
            .map(|group| number(&group["count"]))
    };
    assert_eq!(
        [count("work", "DUP"), count("lookup", "GET_ROWS"), count("weights", "MUL_MAT")],
        [None, Some(1.0), Some(22.0)]
    );
}

#[test]
fn float32_models_are_invariant() {
    for package in [ENCODER, CAUSAL] {
        let effects = gate!("check", package, "--invariance", "--tolerance", "2e-5").report(0)["invariance"].clone();
        assert_eq!(
            effects.as_array().unwrap().iter().map(|effect| number(&effect["questions"])).collect::<Vec<_>>(),
            [83.0; 3]
        );
    }
}

#[test]
fn a_setting_that_overrides_the_precision_is_reported() {
    let folder = Folder::new();
    let f16_run = folder.save("run.json", 0, gate!("record", CAUSAL, "--set", "kv_cache=f16"));
    let said = read_json(&f16_run)["runtime"]["partly_exact"].to_string();
    assert!(said.contains("kv_cache=f16 overrides float32"), "{said}");
    assert_eq!(gate!("check", CAUSAL, "--reference", f16_run).report(0)["reference"]["kind"], "run");
}

#[test]
fn a_result_prints_the_settings_and_inherited_variables() {
    let package = Folder::derived("bf16", CAUSAL);
    let exact = gate!("check", package, "--precision", "exact").env("GGML_CPU_DISABLE_FUSION", "1");
    exact
        .exits(0)
        .says("partly exact")
        .says("BF16 weights round")
        .says("--flash-attn off")
        .says("GGML_CPU_DISABLE_FUSION=1");
}

#[test]
fn fixed_shapes_reach_the_graph_whatever_it_calls_its_dimensions() {
    let (renamed, folder) = (Folder::derived("openjevx", ENCODER), Folder::new());
    let shape_nodes = |shapes: &str| {
        let run = read_json(folder.save(shapes, 0, gate!("record", renamed, "--precision", "exact", "--set", shapes)));
        run["placement"]["nodes"].as_array().unwrap().iter().filter(|group| group["op"] == "Shape").count()
    };
    // The runtime folds a shape that is fixed into a constant.
    assert_eq!(["shapes=dynamic", "shapes=fixed"].map(shape_nodes), [1, 0]);
}

#[test]
fn exact_names_flash_attention_and_a_16_bit_kv_cache_where_they_ran() {
    let shortfall = |flash: &str, cache: &str| {
        let package = Folder::copy_of(CAUSAL);
        package.edit_hashed("prompt.json", |prompt| {
            (prompt["decode"]["flash_attention"], prompt["decode"]["kv_cache"]) = (flash.into(), cache.into());
        });
        let report = gate!("check", package, "--precision", "exact", "--tag", "lang:de").report(0);
        let said = report["runtime"]["partly_exact"].as_str().unwrap_or_default();
        [said.contains("flash attention"), said.contains("KV cache"), said.contains("weights")]
    };
    assert_eq!(shortfall("disabled", "f32"), [false, false, false]);
    assert_eq!(shortfall("auto", "f32"), [true, false, false]);
    assert_eq!(shortfall("disabled", "f16"), [false, true, false]);
    assert_eq!(shortfall("enabled", "f16"), [true, true, false]);
}

#[test]
fn a_self_test_that_ran_on_the_cpu_proves_nothing_about_the_device() {
    let report = gate!("check", ENCODER, "--device", "AzureExecutionProvider", "--precision", "exact").report(3);
    assert!(report["error"]["message"].as_str().unwrap().contains("in the float32 matmul self-test"));
    assert!(report["runtime"]["probe_error"].is_null());
}

#[test]
fn nameless_nodes_get_the_roles_of_named_ones() {
    let placement = |package: &Path| gate!("check", package, "--tag", "lang:de").report(0)["placement"].clone();
    assert_eq!(placement(&Folder::derived("nameless-nodes", ENCODER)), placement(Path::new(ENCODER)));
}

#[test]
fn float32_upcasts_the_tensors_that_llama_quantize_would_skip() {
    let experts = Folder::derived("experts", CAUSAL);
    let at = |precision| gate!("check", experts, "--tag", "lang:de", "--tolerance", "2e-5", "--precision", precision);
    at("exact").exits(0).says("BF16 weights round");
    at("float32").exits(0).never_says("partly exact");
}

#[test]
fn a_graph_that_ignores_its_mask_fails_a_plain_check_unless_its_server_never_pads() {
    let (unmasked, folder) = (Folder::derived("ignores-mask", ENCODER), Folder::new());
    let run = folder.save("run.json", 1, gate!("check", unmasked));
    gate!("diff", ENCODER, run).exits(1).says("in a padded batch");
    gate!("check", unmasked, "--fail-fast").exits(1).says("in a padded batch");
    gate!("check", unmasked, "--set", "batch=row").exits(0).says("batch size 1, with no padding");
}

#[test]
fn a_run_reports_the_batches_that_ran_and_not_those_that_were_requested() {
    let execution = |flags: &[&str]| {
        let mixed = check(&model("classify"), "classify").args(&["--set", "batch=mixed"]).args(flags);
        let execution = mixed.report(0)["runtime"]["execution"].take();
        (execution["largest_batch"].as_u64(), execution["padded"].as_bool())
    };
    assert_eq!(execution(&[]), (Some(8), Some(true)));
    assert_eq!(execution(&["--set", "shapes=fixed"]), (Some(1), Some(true)));
}

#[test]
fn the_switches_of_cpu_kernels_are_given_to_the_server() {
    let quantized = Folder::derived("q8_0", CAUSAL);
    let unpacked = gate!("check", quantized, "--tag", "lang:de", "--tolerance", "0.5", "--tie-margin", "0.5");
    unpacked.args(&["--set", "repack=off"]).exits(0).says("--no-repack");

    let switched = gate!("check", ENCODER, "--tag", "lang:de", "--precision", "exact", "--tolerance", "0.5");
    let report = switched.args(&["--set", "fast_math=on", "--set", "kleidiai=off"]).report(0);
    let options = "mlas.enable_gemm_fastmath_arm64_bfloat16=1 mlas.disable_kleidiai=1";
    assert!(report["runtime"]["server_settings"].to_string().contains(options), "{}", report["runtime"]);
    let has_bfloat16 = cfg!(target_os = "linux") && report["machine"]["cpu_flags"].to_string().contains("\"bf16\"");
    assert_eq!(report["runtime"]["partly_exact"].is_string(), has_bfloat16);
    assert_eq!(report.to_string().contains("fast_math=on had no effect"), !has_bfloat16);
    assert_eq!(number(&report["max_abs_dp"]) > 2e-5, has_bfloat16);
}

#[test]
fn a_plain_build_uses_the_hosts_dot_products() {
    let report = gate!("check", CAUSAL, "--tag", "lang:de").report(0);
    let variant = report["runtime"]["libraries"]["CPU variant"].as_str().unwrap();
    assert_eq!(variant.contains("DOTPROD"), report["machine"]["cpu_flags"].to_string().contains("dotprod"));
}
