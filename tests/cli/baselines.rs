//! Baselines: `approve`, `--baseline` and `--max-drift-ratio`, on small quantized models.

use std::cell::Cell;

use serde_json::{Value, json};

use crate::model_servers::*;
use crate::small_models::*;
use crate::support::*;

/// These small models drift little, so their strict rule is made stricter.
const STRICT: &str = "--tolerance 1e-4";
/// Only some CPUs saturate, and this gives every host the same noise.
const UNSATURATED: &str = "--set int8_saturation=off";

/// A folder with `model.gguf` at Q8_0 and its gate.
fn gate() -> Folder {
    let folder = changed_gguf("q8_0");
    folder.run(&format!("init model.gguf --gate model --threads 1 {STRICT}")).exits(0);
    folder
}

fn approved() -> Folder {
    let folder = gate();
    folder.run("approve").exits(0).says("What is being accepted");
    folder
}

fn approved_graph(name: &str) -> Folder {
    let folder = changed_folder("int8-blocks-level-4", name);
    folder.run(&format!("init . --gate it --threads 1 {STRICT}")).exits(0);
    folder.run("approve").exits(0);
    folder
}

fn caveats(report: &Value) -> Vec<&str> {
    report["caveats"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()).collect()
}

#[test]
fn a_quantized_model_is_red_until_it_is_approved_and_then_green_on_any_healthy_setting() {
    let folder = gate();
    folder.run("check").exits(1).says("`driftgate approve`");
    folder.write("driftgate.toml", read(folder.join("driftgate.toml")) + "# Mine.\n");
    folder.run("approve").exits(0);
    assert!(read(folder.join("driftgate.toml")).contains("# Mine."));
    for flags in ["--set ubatch=8", "--precision exact", "--batch-rows 8", "--invariance", "--fail-fast", "--redact"] {
        let report = folder.run(&format!("check {flags}")).report(0);
        assert!(caveats(&report).contains(&"baseline") && report["compatible"] == false, "{flags}");
        assert!(
            flags == "--invariance" || number(&report["paths"][2]["questions"]) > 0.9 * number(&report["questions"]),
            "nearly every position is decoded"
        );
    }
    folder.run("check --html r.html --markdown r.md").exits(0).says("× the approved drift (limit 1.3×)");
    assert!(
        read(folder.join("r.html")).contains("Against the approved drift")
            && read(folder.join("r.md")).contains("the approved drift")
    );
    folder.run("check --precision float32").exits(0).never_says("only the baseline");
}

#[test]
fn faults_are_caught_and_explain_names_a_changed_header_value() {
    for (fault, evidence) in
        [("halved-rope-base", "llama.rope.freq_base is 5000, and was 10000"), ("changed-tensor", "blk.1.ffn_up.weight")]
    {
        let folder = approved();
        change(fault, folder.join("model.gguf"));
        folder.run("check").exits(1).says("× the approved drift");
        let report = folder.run("explain").report(1);
        assert!(
            report["causes"][0]["evidence"].as_str().unwrap().contains(evidence) && report["cure"].is_null(),
            "{}",
            report["causes"]
        );
    }
}

#[test]
fn every_task_can_be_approved_and_still_catches_a_fault() {
    for (name, _) in ALL {
        let folder = approved_graph(name);
        assert!(caveats(&folder.run("check --set batch=mixed").report(0)).contains(&"baseline"), "{name}");
        let (faulty, graph) =
            (changed_folder("noisy-weights", name), if name == "embed" { "onnx/model.onnx" } else { "model.onnx" });
        change("int8-blocks-level-4", faulty.join(graph));
        std::fs::copy(faulty.join(graph), folder.join(graph)).unwrap();
        folder.run("check").exits(1).says("× the approved drift");
    }
}

#[test]
fn a_fault_in_decoding_alone_is_caught_and_cannot_be_approved() {
    let folder = approved_graph("next-token");
    change("lost-cache-layer", folder.join("model.onnx"));
    folder.run("check").exits(1).says("In the decode path, the drift is");
    let before = read(folder.join("references/it.baseline-1.json"));
    folder.run("approve").exits(1).says("decode path").says("nothing was approved");
    assert_eq!(read(folder.join("references/it.baseline-1.json")), before);
}

/// Mixes each top-k list of a case with its reverse, which moves the probabilities but keeps their sum.
fn blur(run: &mut Value, is_chosen: impl Fn(&Value) -> bool, share: f64) {
    let chosen =
        run["results"].as_array_mut().unwrap().iter_mut().filter(|it| it["answers"].is_object() && is_chosen(it));
    for answer in chosen.flat_map(|it| it["answers"].as_object_mut().unwrap().values_mut()) {
        let list = answer["probabilities"].as_object_mut().unwrap();
        let reversed = Vec::from_iter(list.values().rev().map(number));
        list.values_mut().zip(reversed).for_each(|(p, other)| *p = ((1.0 - share) * number(p) + share * other).into());
    }
}

#[test]
fn a_fault_in_one_language_is_not_averaged_away() {
    let folder = approved();
    folder.run("check --report run.json").exits(0);
    folder.edit("run.json", |run| blur(run, |case| case["id"] == "german", 0.03));
    let report = folder.run("diff --config driftgate.toml run.json").report(1);
    let ratios = &report["hosts"][0]["baseline"]["ratios"];
    assert!(number(&ratios[0]["ratio"]) < 1.3 && ratios[1]["part"] == "case german", "{ratios}");
}

#[test]
fn a_smaller_ratio_never_passes_more_and_no_ratio_excuses_a_nan_a_fallback_or_a_threshold() {
    let folder = approved();
    folder.run("check --report healthy.json").exits(0);
    let diff = |ratio: f64| {
        folder.run(&format!("diff references/model.json run.json --baseline references/model.baseline-1.json {STRICT} --max-drift-ratio {ratio}"))
    };
    let (healthy, flips) = (read_json(folder.join("healthy.json")), Cell::new(0));
    let save = |change: &dyn Fn(&mut Value)| {
        let mut run = healthy.clone();
        change(&mut run);
        folder.write("run.json", run.to_string());
    };
    let property = |(share, smaller, factor): (f64, f64, f64)| {
        save(&|run| blur(run, |_| true, share));
        let [strict, loose] =
            [smaller, smaller * factor].map(|ratio| diff(ratio).0.output().unwrap().status.code().unwrap());
        assert!(loose <= strict && strict <= 1, "{share} {smaller} {factor}");
        flips.set(flips.get() + strict - loose);
        save(&|run| run["placement"]["expected"] = "CUDA".into());
        diff(smaller * factor).exits(3);
        Ok(())
    };
    seeded(10).run(&(0.0..0.03, 1.0..3.0, 1.0..30.0), property).unwrap();
    assert!(flips.get() > 0, "the ratio decided nothing");

    folder.run("check --max-drift-ratio 100 --tie-margin 0 --threshold 0.03").exits(1).says("crossed");
    let folder = approved_graph("classify");
    change("nan-last-output", folder.join("model.onnx"));
    folder.run("check --max-drift-ratio 100 --report nan.json").exits(1).says("NaN");
    folder.run("check --baseline nan.json").exits(4).says("cannot be a baseline");
}

#[test]
fn a_baseline_that_is_far_off_of_other_requests_or_stale_is_refused() {
    let (folder, broken) = (approved(), changed_gguf("changed-tensor"));
    let against = |model: &Folder| gate!("check", model, "--reference", folder.join("references/model.json"));
    let far = broken.save("far.json", 1, against(&broken));
    gate!("check", "--baseline", far).inside(&*folder).exits(4).says("rounding explains at most");
    let few = broken.save("few.json", 0, gate!("check", "--case", "story").inside(&*folder));
    gate!("check", "--baseline", few).inside(&*folder).exits(4).says("different requests");

    folder.run("renew --accept").exits(0).says("now stale");
    folder.run("check").exits(4).says("stale").says("driftgate approve");
    folder.run("approve").exits(0);
    folder.run("check").exits(0);
}

#[test]
fn approve_shows_the_loss_against_an_original_and_records_the_shipped_weights() {
    let folder = changed_gguf("q8_0");
    folder.save("original.json", 0, gate!("record", model("next-token.gguf")));
    folder.write(
        "driftgate.toml",
        "[gate.it]\nmodel = 'model.gguf'\nreference = 'original.json'\ntolerance = 1e-4\nthreads = 1\n[host.old]\nprecision = 'exact'\n",
    );
    folder.run("check --report run.json").exits(1);
    assert!(caveats(&folder.run("check --baseline run.json").report(0)).contains(&"baseline_of_other_weights"));

    folder.run("approve --host old").exits(0).says("own loss against the original");
    let report = folder.run("check --host old").report(0);
    assert_eq!((caveats(&report), &report["reference"]["name"]), (vec!["baseline"], &json!("it.old.own-weights.json")));
    folder.run("check").exits(1);
    folder.run("approve --host old").exits(0);
}

#[test]
fn the_cpu_is_a_baseline_for_a_server_but_not_for_itself() {
    let folder = gate();
    folder.run("check --baseline cpu").exits(2);
    let server = llama_server(&folder.join("model.gguf"), &[]);
    let check = || {
        folder.run(&format!(
            "check model.gguf --reference references/model.json {STRICT} --url {} --wait 60 --positions 8",
            server.url
        ))
    };
    check().exits(1);
    folder.run("approve").exits(0);
    check().args(&["--baseline", "references/model.baseline-1.json"]).exits(0);
    check().args(&["--baseline", "cpu"]).exits(0).says("× the approved drift");
}

#[test]
fn sweep_judges_by_a_baseline() {
    let folder = approved();
    let sweep =
        format!("sweep model.gguf --threads 1 --precision fast --reference references/model.json {STRICT} --report -");
    let passed = |flags: &str| {
        serde_json::from_str::<Value>(&folder.run(&format!("{sweep}{flags}")).exits(0).stdout).unwrap()["variants"][0]["passed"].take()
    };
    assert_eq!([passed(""), passed(" --baseline references/model.baseline-1.json")], [false, true]);
}

#[test]
fn approve_does_not_replace_an_originals_reference_that_shows_a_wrong_tokenizer() {
    let folder = changed_gguf("q8_0");
    change("other-merges", folder.join("model.gguf"));
    folder.save("original.json", 0, gate!("record", model("next-token.gguf")));
    let config = "[gate.it]\nmodel = 'model.gguf'\nreference = 'original.json'\nthreads = 1\n";
    folder.write("driftgate.toml", config);
    folder.run("approve").exits(1).says("tokenized differently").says("nothing was approved");
    assert_eq!(read(folder.join("driftgate.toml")), config);
}

#[test]
fn a_graph_that_quantizes_its_activations_is_approved_against_its_true_float32() {
    for name in ["classify", "next-token"] {
        let folder = changed_folder("dynamic-int8", name);
        folder.run(&format!("init . --gate it --threads 1 {STRICT} {UNSATURATED}")).exits(0);
        folder.run("approve").exits(0).says("true float32 against the old reference");
        let reference = read_json(folder.join("references/it.own-weights.json"));
        assert!(reference["runtime"]["partly_exact"].is_null(), "{}", reference["runtime"]);
        assert!(caveats(&folder.run("check --optimization extended").report(0)).contains(&"baseline"));
        folder.run("approve").exits(0).never_says("the old reference");

        // Only quantized activations depend on the rest of their batch.
        let in_batches = "check . --reference references/it.own-weights.json --set batch=mixed --tolerance 2e-5";
        folder.run(in_batches).exits(1);
        folder.run(in_batches).args(&["--set", "activations=f32"]).exits(0);
        check(&folder, name)
            .args(&["--set", "activations=f32", "--tolerance", "0.1", "--max-flip-rate", "0.1"])
            .exits(0);
    }
    check(&model("classify"), "classify").args(&["--set", "activations=f32"]).exits(2);
}

#[test]
fn the_charts_do_not_mark_what_a_baseline_accepts() {
    let (folder, cross) = (gate(), "m-2 -2l4 4m0 -4l-4 4");
    let crosses = |code: i32| {
        folder.run("check --html r.html").exits(code);
        read(folder.join("r.html")).matches(cross).count()
    };
    assert!(crosses(1) > 20);
    folder.run("approve").exits(0);
    assert!(crosses(0) <= 1, "only the legend may have one");
}

#[test]
fn explain_names_a_changed_attribute_of_a_graph() {
    let folder = approved_graph("classify");
    change("large-epsilon", folder.join("model.onnx"));
    folder.run("explain").exits(1).says(".epsilon is 0.1, and was ");
}

#[test]
fn a_servers_gate_can_be_approved() {
    let (folder, broken) = (gate(), changed_gguf("halved-rope-base"));
    change("q8_0", broken.join("model.gguf"));
    let [healthy, faulty] = [&folder, &broken].map(|it| llama_server(&it.join("model.gguf"), &[]));
    let keys =
        format!("reference = 'references/model.json'\ntolerance = 1e-4\npositions = 16\nurl = '{}'", healthy.url);
    folder.write("driftgate.toml", format!("[gate.model]\nwait = 60\n{keys}\n"));
    folder.run("check").exits(1);
    folder.run("approve").exits(0);
    folder.run("check").exits(0).says("× the approved drift");
    folder.run("check --url").arg(&faulty.url).exits(1).says("× the approved drift");
}

#[test]
fn the_noise_of_batches_does_not_loosen_the_limit_for_requests_that_run_alone() {
    let folder = changed_folder("dynamic-int8", "embed");
    folder.run(&format!("init . --gate it --threads 1 {STRICT} {UNSATURATED}")).exits(0);
    folder.run("approve").exits(0);
    for flags in ["check", "check --set batch=mixed"] {
        let ratio = number(&folder.run(flags).report(0)["baseline"]["ratios"][0]["ratio"]);
        assert!((ratio - 1.0).abs() < 0.01, "{flags}: {ratio}");
    }
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn saturation_that_spoils_decoding_is_not_approved() {
    let folder = changed_folder("dynamic-int8", "next-token");
    folder.run(&format!("init . --gate it --threads 1 {STRICT}")).exits(0);
    let refusal = folder.run("approve").without_vnni().exits(1);
    refusal.says("in the decode path").says("but the run with int8_saturation=off does not");
}
