//! Execution paths: faults that only a batch or the KV cache shows, and healthy models that must pass on all of them.

use serde_json::{Value, json};

use crate::model_servers::*;
use crate::small_models::*;
use crate::support::*;

pub const FLOAT32: [&str; 4] = ["--precision", "float32", "--tolerance", "1e-4"];

/// Each path's name, and whether it passed.
pub fn outcomes(report: &Value) -> Value {
    report["paths"].as_array().unwrap().iter().map(|it| (it["name"].as_str().unwrap(), it["passed"].clone())).collect()
}

fn decoder(single: bool, batch: bool, decode: bool) -> Value {
    json!({"single": single, "batch": batch, "decode": decode})
}

fn two_graphs(fault: Option<&str>) -> Folder {
    let folder = changed_folder("two-graphs", "next-token");
    fault.inspect(|fault| change(fault, folder.join("decoder_with_past_model.onnx")));
    folder
}

#[test]
fn a_healthy_decoder_gives_pytorchs_answers_on_every_path() {
    let (merged, two, genai) = (
        changed_folder("guarded-cached-branch", "next-token"),
        two_graphs(None),
        changed_folder("symbolic-head-size", "next-token"),
    );
    std::fs::remove_file(genai.join("config.json")).unwrap();
    let decoder_keys = json!({"head_size": 16, "num_key_value_heads": 1});
    genai.write(
        "genai_config.json",
        json!({"model": {"context_length": 64, "eos_token_id": 2, "decoder": decoder_keys}}).to_string(),
    );
    for model in [&*model("next-token"), &model("next-token.gguf"), &merged, &two, &genai] {
        let report = check(model, "next-token").args(&FLOAT32).report(0);
        assert_eq!(outcomes(&report), decoder(true, true, true), "{model:?}");
        let [batch, decode] = [1, 2].map(|place| &report["paths"][place]);
        assert_eq!(
            [&batch["execution"]["largest_batch"], &decode["execution"]["cached_steps"], &decode["questions"]],
            [4, 24, 24]
        );
    }
}

#[test]
fn other_architectures_agree_with_their_own_single_pass() {
    for kind in ["mamba", "experts", "sliding-window"] {
        let report = gate!("check", changed_gguf(kind), "--against-float32", "--invariance").args(&FLOAT32).report(0);
        assert_eq!(outcomes(&report), decoder(true, true, true), "{kind}");
        assert_eq!(report["paths"][2]["cases"], 20, "{kind}: every text of two tokens or more");
    }
}

#[test]
fn a_fault_in_the_cache_fails_the_decode_path_alone() {
    let faults = ["lost-cache", "lost-cache-layer", "restarted-positions", "nan-cached-branch"];
    for folder in
        faults.map(|fault| changed_folder(fault, "next-token")).into_iter().chain([two_graphs(Some("lost-cache"))])
    {
        assert_eq!(outcomes(&check(&folder, "next-token").report(1)), decoder(true, true, false));
    }
}

#[test]
fn a_failing_path_is_named_by_every_report_by_diff_and_by_explain() {
    let (folder, work) = (changed_folder("lost-cache", "next-token"), Folder::new());
    let against = || check(&folder, "next-token");
    against()
        .args(&["--junit", "r.xml", "--markdown", "r.md", "--html", "r.html"])
        .inside(&*work)
        .exits(1)
        .says("answers changed in the decode path");
    for report in ["r.xml", "r.md", "r.html"] {
        assert!(read(work.join(report)).contains("in the decode path"), "{report}");
    }
    for flags in [&[][..], &["--redact"], &["--quantile", "0.9"]] {
        let run = work.save("run.json", 1, against().args(flags));
        assert_eq!(read_json(&run)["format_version"], 3, "a release that ignores paths must refuse it");
        let diff = gate!("diff", reference("next-token"), run).report(1);
        assert_eq!(outcomes(&diff["hosts"][0]), decoder(true, true, false));
    }
    let explained = gate!("explain", folder, "--reference", reference("next-token")).report(1);
    let cause = &explained["causes"][0];
    assert!(
        cause["kind"] == "path" && cause["evidence"].as_str().unwrap().contains("decode path, position "),
        "{cause}"
    );

    let skipped = against().args(&["--skip-path", "decode"]).report(0);
    assert_eq!((&outcomes(&skipped)["decode"], &skipped["caveats"][0]["kind"]), (&Value::Null, &json!("skipped_path")));
}

#[test]
fn a_redacted_run_hides_the_tokens_of_every_path() {
    let [plain, hidden] =
        [&[][..], &["--redact"]].map(|flags| check(&model("next-token"), "next-token").args(flags).report(0));
    let tokens = |report: &Value| -> Vec<Value> {
        let paths = report["results"].as_array().unwrap().iter().filter_map(|it| it["paths"].as_object());
        paths
            .flat_map(|it| it.values())
            .flat_map(|it| it["answers"].as_object().unwrap().values())
            .map(|it| it["token"].clone())
            .collect()
    };
    assert!(
        tokens(&plain).len() > 24 && tokens(&plain).iter().zip(tokens(&hidden)).all(|(plain, hidden)| *plain != hidden)
    );
}

#[test]
fn a_graph_that_ignores_its_mask_fails_the_batch_path_against_its_own_reference() {
    let decoder_report =
        gate!("check", changed_folder("ignores-mask", "next-token"), "--against-float32", "--invariance").report(1);
    assert_eq!(outcomes(&decoder_report)["batch"], false);
    assert_eq!(decoder_report["invariance"][2]["passed"], false);

    let (quantized, work) = (changed_folder("ignores-mask", "embed"), Folder::new());
    change("int8-weights", quantized.join("onnx/model.onnx"));
    let report = gate!("check", quantized, "--against-float32", "--precision", "exact").report(1);
    assert_eq!(outcomes(&report), json!({"single": true, "batch": false}));

    let full_length = (0..260).map(|number| format!("{number} {}\n", "and again ".repeat(40)));
    let requests = work.write("texts.txt", full_length.collect::<String>() + "A short one\n");
    gate!("check", changed_folder("ignores-mask", "embed"), "--against-float32", "--requests", requests)
        .exits(1)
        .says("in the batch path");
}

#[test]
fn a_graph_is_batched_only_as_a_server_could_batch_it() {
    let fixed = changed_folder("fixed-length", "embed");
    assert_eq!(outcomes(&check(&fixed, "embed").report(0)), json!({"single": true}));
    check(&fixed, "embed")
        .arg("--invariance")
        .exits(0)
        .says("the batch path was not run: the graph takes only one sequence");
    check(&model("embed"), "embed").args(&["--set", "batch=row"]).exits(0).says("not run: --set batch=row");

    let report = check(&changed_folder("no-mask", "classify"), "classify").arg("--invariance").report(0);
    let batch = &report["paths"][1];
    assert!(
        batch["passed"] == true && batch["execution"]["padded"] == false && batch["execution"]["largest_batch"] == 4,
        "{batch}"
    );
}

#[test]
fn a_saved_run_whose_decoding_fell_back_fails() {
    let work = Folder::new();
    work.save("run.json", 0, check(&model("next-token"), "next-token"));
    let run = read(work.join("run.json"));
    let (before, decode) = run.split_at(run.find("\"name\": \"decode\"").unwrap());
    let moved =
        work.write("run.json", before.to_owned() + &decode.replacen("\"device\": \"CPU\"", "\"device\": \"CUDA\"", 1));
    gate!("diff", reference("next-token"), moved).exits(3).says("in the decode path");
}

#[test]
fn a_server_that_is_started_as_serve_with_says_passes() {
    let (long_rope, work) = (changed_gguf("long-rope"), Folder::new());
    let gguf = long_rope.join("model.gguf");
    let mut flags_by_context = Vec::new();
    for context in ["auto", "2048"] {
        let recorded =
            work.save(&format!("{context}.json"), 0, gate!("record", gguf, "--set", format!("context={context}")));
        let report = gate!("check", gguf, "--reference", recorded, "--precision", "exact", "--threads", "1").report(0);
        let flags = report["runtime"]["server_settings"][0].as_str().unwrap().to_owned();
        llama_server(&gguf, &Vec::from_iter(flags.split(' '))).check(&recorded).args(&["--positions", "4"]).exits(0);
        flags_by_context.push(flags);
    }
    assert!(flags_by_context[0].contains("--ctx-size 8192") && flags_by_context[1].contains("--ctx-size 2048"));
    // The two contexts really have different answers.
    gate!("check", gguf, "--reference", work.join("auto.json"), "--set", "context=2048", "--skip-path", "long-context")
        .exits(1);
    gate!("check", gguf, "--reference", work.join("auto.json"), "--set", "context=16").exits(2).says("too small");
}

#[test]
fn a_server_that_is_started_as_serve_with_says_takes_a_text_past_its_usual_batch() {
    let (long_rope, work) = (changed_gguf("long-rope"), Folder::new());
    let (gguf, requests) =
        (long_rope.join("model.gguf"), work.write("texts.txt", "One word after another. ".repeat(250)));
    let as_embedder = ["--task", "embed", "--pooling", "mean", "--max-length", "4000"];
    let served = Served::record_with(&gguf, &[&as_embedder[..], &["--requests", requests.to_str().unwrap()]].concat());
    served.check(&served.llama_server(&[]).url).exits(0).says("batch: passed");
}

#[test]
fn a_float32_reference_does_not_use_the_kernel_for_blocks_of_weights() {
    for kind in ["int4-blocks", "int8-blocks"] {
        let report =
            gate!("check", changed_folder(kind, "classify"), "--against-float32", "--tolerance", "1e-5").report(0);
        assert!(number(&report["max_abs_dp"]) > 0.0, "{kind}: two different computations agree");
    }
    let (large, faulty) = (changed_folder("int4-blocks-of-512", "classify"), install_runtime("1.26.0"));
    let recorded = large.save("reference.json", 0, gate!("record", large, "--ort-lib", faulty));
    let against = || gate!("check", large, "--reference", recorded);
    against().arg("--ort-lib").arg(&faulty).exits(1);
    against().args(&FLOAT32).exits(0);
}

#[test]
fn layers_traces_the_decode_step_or_the_padded_batch_that_failed() {
    let trace = |folder: &Folder, name| {
        gate!("explain", folder, "--reference", reference(name), "--layers").report(1)["layers"].take()
    };
    for folder in [changed_folder("lost-cache-layer", "next-token"), two_graphs(Some("lost-cache-layer"))] {
        let layers = trace(&folder, "next-token");
        assert_eq!((&layers["path"], &layers["first"]["layer"]), (&json!("decode"), &json!(1)), "{}", layers["first"]);
        assert!(layers["position"].is_u64() && layers["first"]["name"].as_str().unwrap().contains("self_attn"));
    }
    for name in ["classify", "next-token"] {
        let layers = trace(&changed_folder("ignores-mask", name), name);
        assert_eq!((&layers["path"], &layers["first"]["layer"]), (&json!("batch"), &json!(0)), "{}", layers["first"]);
    }
}

#[test]
fn layers_traces_the_paths_of_a_gguf() {
    // Nothing but rounding tells its paths apart, so only a tolerance of 0 fails them.
    let (gguf, work) = (model("next-token.gguf"), Folder::new());
    let recorded = work.save("reference.json", 0, gate!("record", gguf, "--precision", "fast"));
    for (skipped, traced) in [("batch", "decode"), ("decode", "batch")] {
        let explain =
            gate!("explain", gguf, "--reference", recorded, "--layers", "--tolerance", "0", "--skip-path", skipped);
        let layers = explain.report(1)["layers"].take();
        assert_eq!(layers["path"], traced);
        assert!(
            layers["nodes"].as_array().unwrap().len() > 20 && number(&layers["output_error"]) > 0.0,
            "{}",
            layers["problem"]
        );
    }
}

#[test]
fn a_decoder_that_has_lost_its_second_graph_says_that_it_was_not_decoded() {
    let folder = two_graphs(None);
    std::fs::remove_file(folder.join("decoder_with_past_model.onnx")).unwrap();
    check(&folder, "next-token").exits(0).says("the decode path was not run");
}
