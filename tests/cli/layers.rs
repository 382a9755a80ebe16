//! `explain --layers`.

use std::path::Path;

use serde_json::{Value, json};

use crate::small_models::*;
use crate::support::*;

/// The report on a copy of a small model in which one tensor has changed, and that tensor.
fn with_one_changed_tensor(name: &str, graph: &str, seed: usize) -> (Value, Value) {
    let (folder, original) = (Folder::new(), model(name));
    let copy = folder.join(name);
    succeed(std::process::Command::new("cp").arg("-R").arg(&original).arg(&copy));
    let file = if graph.is_empty() { copy.clone() } else { copy.join(graph) };
    let script = format!("{ROOT}/scripts/plant-fault");
    let fault = ["--in-place", "--seed", &seed.to_string(), "one-noisy-tensor"];
    let changed = succeed(tool("python").arg(script).args(fault).arg(file));
    let explain = gate!("explain", copy, "--layers", "--against", original, "--tag", "short", "--report", "-");
    let output = explain.arg("--reference").arg(&reference(name.trim_end_matches(".gguf"))).0.output().unwrap();
    (serde_json::from_slice(&output.stdout).unwrap(), serde_json::from_str(&changed).unwrap())
}

#[test]
fn the_layer_of_one_changed_tensor_is_named_in_both_formats() {
    let models =
        [("classify", "model.onnx"), ("next-token.gguf", ""), ("next-token", "model.onnx"), ("embed.gguf", "")];
    for (seed, (name, graph)) in models.into_iter().cycle().take(20).enumerate() {
        let (report, changed) = with_one_changed_tensor(name, graph, seed);
        let (first, tensors) = (&report["layers"]["first"], report["changed_tensors"].as_array().unwrap());
        assert!(first.is_object(), "seed {seed}: {changed}: {}", report["layers"]["problem"]);
        assert_eq!(first["layer"], changed["layer"], "seed {seed}: {changed}: {first}");
        assert!(first["weights"].as_array().unwrap().contains(&changed["name"]), "seed {seed}: {changed}: {first}");
        assert_eq!(
            (tensors.len(), &tensors[0]["name"], &tensors[0]["layer"]),
            (1, &changed["name"], &changed["layer"])
        );
    }
}

#[test]
fn a_long_text_is_traced_to_a_node_that_has_no_weights() {
    let (changed, original) = (with_context(2100), with_context(2100));
    change("window-1024", changed.join("model.onnx"));
    let text = original.write("text.txt", "a late refund ".repeat(4000));
    let reference = original.save("reference.json", 0, gate!("record", original, "--requests", text));
    let explain =
        |model: &Folder| gate!("explain", *model, "--reference", reference, "--layers", "--against", original);
    let printed = explain(&changed).arg("--report").arg(&changed.join("report.json")).exits(1);
    printed.says("self_attn/o_proj/MatMul; tracing the nodes that feed it").says("since the pass is long");
    let layers = read_json(changed.join("report.json"))["layers"].take();
    assert_eq!((&layers["partial"], &layers["first"]["weights"]), (&json!(true), &json!([])), "{}", layers["first"]);
    let healthy = explain(&original).report(0)["layers"].take();
    assert_eq!((&healthy["first"], &healthy["problem"]), (&Value::Null, &Value::Null));
    assert!(healthy["nodes"].as_array().unwrap().len() > 18);
}

#[test]
fn a_healthy_model_has_no_diverging_node() {
    let bare = ["embed", "next-token.gguf"].map(model);
    for path in [Path::new(ENCODER), Path::new(CAUSAL), &bare[0], &bare[1]] {
        for against in [&[][..], &["--against", path.to_str().unwrap()]] {
            let report =
                gate!("explain", path, "--layers", "--against-float32", "--tag", "lang:de").args(against).report(0);
            let layers = &report["layers"];
            assert_eq!((&layers["first"], &layers["problem"]), (&Value::Null, &Value::Null));
            assert!(layers["nodes"].as_array().unwrap().len() > 20, "{layers}");
        }
    }
}

#[test]
fn rounding_starts_at_the_first_node_that_rounds() {
    let first = |invocation: Invocation| {
        let layers =
            invocation.args(&["--layers", "--tolerance", "2e-5", "--tag", "lang:de"]).report(1)["layers"].take();
        assert_eq!((&layers["cause"], &layers["first"]["layer"]), (&json!("arithmetic"), &json!(0)), "{layers}");
        layers["first"].clone()
    };
    let bf16 = Folder::derived("bf16", CAUSAL);
    assert_eq!(first(gate!("explain", bf16, "--against-float32"))["weights"], json!(["blk.0.attn_q.weight"]));
    assert_eq!(first(gate!("explain", CAUSAL, "--set", "flash_attention=enabled"))["name"], "kqv_out-0");
    assert_eq!(first(gate!("explain", CAUSAL, "--set", "kv_cache=f16", "--set", "ubatch=16"))["op"], "MUL_MAT");
    let level_4 = Folder::derived("int8-blocks-level-4", ENCODER);
    assert_eq!(first(gate!("explain", level_4, "--against-float32"))["op"], "MatMulNBits");
}

#[test]
fn a_fusion_that_exposing_undoes_is_found_by_bisection_and_drawn() {
    let (package, folder) = (Folder::derived("identity-transpose", ENCODER), Folder::new());
    let explain =
        gate!("explain", package, "--ort-lib", older_runtime(), "--layers", "--html", folder.join("page.html"));
    let printed = explain.arg("--report").arg(&folder.join("report.json")).exits(1);
    printed.says("first node  head/divisors (Add), outside the layers").says("█").says("← starts here");
    assert_eq!(read_json(folder.join("report.json"))["layers"]["fused"], json!(["head/unmoved", "head/product"]));
    assert!(read(folder.join("page.html")).contains("◯ is head/divisors (Add)"));
}

#[test]
fn other_weights_are_traced_only_against_an_original_of_their_format() {
    let noisy = Folder::derived("noisy-weights", ENCODER);
    gate!("explain", noisy, "--layers").exits(1).says("To compare weights, add --against ORIGINAL");
    gate!("explain", noisy, "--layers", "--against", ENCODER).exits(1).says("in layer 0, which uses blocks.0.attn_");
    gate!("explain", noisy, "--against", CAUSAL).exits(4).says("a different format or task");
    gate!("explain", noisy, "--against", noisy.join("missing")).exits(4);
    let nan = Folder::derived("nan-weight", CAUSAL);
    gate!("explain", nan, "--layers", "--against", CAUSAL).exits(1).says("which uses output_norm.weight");
}
