//! Each key of a model's files is applied or refused, and each file that changed is named.

use std::fs;
use std::io::Read;

use serde_json::{Value, json};

use crate::model_servers::*;
use crate::small_models::*;
use crate::support::*;

const OWN: &str = "config_sentence_transformers.json";

fn with_keys(name: &str, file: &str, keys: Value) -> Folder {
    let folder = Folder::copy_of(model(name));
    set_keys(&folder, file, keys);
    folder
}

fn set_keys(folder: &Folder, file: &str, keys: Value) {
    if !folder.join(file).exists() {
        folder.write(file, "{}");
    }
    folder.edit(file, |old| old.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone()));
}

fn prompted() -> Folder {
    with_keys("embed", OWN, json!({"prompts": {"query": "query: "}, "default_prompt_name": "query"}))
}

/// An edit of scripts/devtools/changed_files.py.
fn apply(folder: &Folder, edit: &Value) {
    let file = edit["file"].as_str().unwrap();
    let Some((key, parents)) = edit["path"].as_array().unwrap().split_last() else {
        return fs::remove_file(folder.join(file)).unwrap();
    };
    if !folder.join(file).exists() {
        folder.write(file, "{}");
    }
    folder.edit(file, |whole| {
        let part = parents.iter().fold(whole, |part, parent| &mut part[parent.as_str().unwrap()]);
        match (edit.get("value"), key.as_str()) {
            (Some(value), key) => part[key.unwrap()] = value.clone(),
            (None, Some(key)) => _ = part.as_object_mut().unwrap().shift_remove(key),
            (None, None) => _ = part.as_array_mut().unwrap().remove(key.as_u64().unwrap() as usize),
        }
    });
}

/// A case's numbers in the form that its library returns them.
fn as_served(result: &Value) -> Vec<f64> {
    let answers = result["answers"].as_object().into_iter().flat_map(|answers| answers.values());
    let numbers = |answer: &Value| match answer["type"].as_str().unwrap() {
        "top" if answer["generated"] == true => Vec::new(),
        "top" => vec![number(&answer["token"])],
        "embedding" => answer["embedding"].as_array().unwrap().iter().map(number).collect(),
        "ranking" => answer["scores"].as_array().unwrap().iter().map(|it| 1.0 / (1.0 + (-number(it)).exp())).collect(),
        _ => answer
            .get("numbers")
            .unwrap_or(&answer["probabilities"])
            .as_object()
            .unwrap()
            .values()
            .map(number)
            .collect(),
    };
    answers.flat_map(numbers).collect()
}

#[test]
fn after_one_change_a_check_agrees_with_the_model_s_library_or_does_not_pass() {
    let mut text = String::new();
    flate2::read::GzDecoder::new(fs::File::open(reference("changes")).unwrap()).read_to_string(&mut text).unwrap();
    let (mut wrong, mut exits) = (Vec::new(), [0; 6]);
    for subject in text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let (original, work) = (Folder::copy_of(model(subject["model"].as_str().unwrap())), Folder::new());
        subject["edits"].as_array().unwrap().iter().for_each(|edit| apply(&original, edit));
        let requests = work.write("requests.json", subject["requests"].to_string());
        let recorded = work.save("reference.json", 0, gate!("record", original, "--requests", requests));
        for change in subject["changes"].as_array().unwrap() {
            let folder = Folder::copy_of(&*original);
            apply(&folder, change);
            let output = gate!("check", folder, "--reference", recorded, "--report", "-").0.output().unwrap();
            let report: Value = serde_json::from_slice(&output.stdout).unwrap();
            let ours = Vec::from_iter(report["results"].as_array().into_iter().flatten().map(as_served));
            let theirs: Vec<Vec<f64>> = serde_json::from_value(change["answers"].clone()).unwrap_or_default();
            let is_close = |(a, b): (&Vec<f64>, &Vec<f64>)| {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4)
            };
            let agrees = ours.len() == theirs.len() && ours.iter().zip(&theirs).all(is_close);
            let is_named = report["changed_files"]
                .as_array()
                .is_some_and(|files| files.iter().any(|it| it["name"] == change["file"]));
            let code = output.status.code().unwrap();
            // A failure that has answers must have the library's too, or it is a false alarm in waiting.
            let may_differ = code > 1 || (code == 1 && (theirs.is_empty() || report["problems"] != json!([])));
            if !(may_differ || (agrees && is_named)) {
                wrong.push(format!(
                    "exit {code}: {} {} {} {}",
                    subject["model"], change["file"], change["path"], change["value"]
                ));
            }
            exits[code as usize] += 1;
        }
    }
    assert_eq!(wrong, [""; 0]);
    assert!([0, 1, 4].iter().all(|&code| exits[code] > 20), "{exits:?}");
}

#[test]
fn a_tokenizer_config_that_contradicts_tokenizer_json_is_refused_by_key() {
    for key in ["do_lower_case", "strip_accents", "tokenize_chinese_chars"] {
        check(&with_keys("classify", "tokenizer_config.json", json!({key: false})), "classify").exits(4).says(key);
    }
    for key in ["add_bos_token", "add_eos_token"] {
        let folder = with_keys("next-token", "tokenizer_config.json", json!({"add_bos_token": false, key: true}));
        // transformers reads these two only for some classes.
        check(&folder, "next-token").exits(0);
        set_keys(&folder, "tokenizer_config.json", json!({"tokenizer_class": "LlamaTokenizerFast"}));
        check(&folder, "next-token").exits(4).says(key);
    }
}

#[test]
fn a_pass_names_every_file_that_changed_and_a_new_kind_of_file_keeps_the_digest() {
    let (folder, work) = (Folder::copy_of(model("embed")), Folder::new());
    folder.edit("tokenizer_config.json", |keys| _ = keys.as_object_mut().unwrap().remove("added_tokens_decoder"));
    let recorded = work.save("reference.json", 0, gate!("record", folder));
    let digest = read_json(&recorded)["package"]["manifest_sha256"].as_str().unwrap().to_owned();
    folder.write("special_tokens_map.json", r#"{"pad_token": "[PAD]"}"#);
    let check = || gate!("check", folder, "--reference", recorded);
    check().args(&["--expect-sha256", &digest]).exits(0).says("special_tokens_map.json is new");
    set_keys(&folder, "1_Pooling/config.json", json!({"include_prompt": true}));
    set_keys(&folder, "config.json", json!({"dtype": "float16"}));
    check().exits(0).says("config.json differs, 1_Pooling/config.json differs");
}

#[test]
fn what_came_from_a_file_is_not_filled_in_once_the_file_is_gone() {
    let (folder, work) = (Folder::copy_of(model("embed")), Folder::new());
    let recorded = work.save("reference.json", 0, gate!("record", folder));
    let against_own = || gate!("check", folder, "--reference", recorded);
    fs::remove_file(folder.join("modules.json")).unwrap();
    against_own().exits(4).says("modules.json");
    check(&folder, "embed").exits(1).says("only in length");

    fs::remove_dir_all(folder.join("1_Pooling")).unwrap();
    fs::remove_file(folder.join("sentence_bert_config.json")).unwrap();
    let flags = ["--task", "embed", "--pooling", "mean", "--max-length", "48"];
    against_own().args(&flags).exits(1).says("modules.json is gone");
    against_own().args(&flags).args(&["--normalize", "true"]).exits(0);
    check(&folder, "embed").args(&flags).exits(0).says("no file or flag says to normalize");
}

#[test]
fn a_flag_that_contradicts_a_file_names_both() {
    let folder = with_keys("embed", "1_Pooling/config.json", json!({"pooling_mode": "cls"}));
    let both = "--pooling mean overrides cls in 1_Pooling/config.json";
    check(&folder, "embed").args(&["--pooling", "mean"]).exits(0).says(both);
    gate!("record", folder, "--pooling", "mean", "-o", "-").exits(0).says(both);
    check(&model("embed"), "embed").args(&["--pooling", "mean"]).exits(0).never_says("overrides");
}

#[test]
fn a_kind_of_sentence_transformers_model_that_is_not_applied_is_refused_by_name() {
    let forward = json!({"method": "forward", "method_output_name": "last_hidden_state"});
    let with_modalities = |all| with_keys("embed", "sentence_bert_config.json", json!({"modality_config": all}));
    check(&with_modalities(json!({"text": forward})), "embed").exits(0);
    check(&with_modalities(json!({"text": forward, "message": forward})), "embed").exits(4).says("modality_config");

    let scored = with_keys("next-token", OWN, json!({"model_type": "CrossEncoder"}));
    let modules = ["base.modules.transformer.Transformer", "cross_encoder.modules.logit_score.LogitScore"];
    scored.write(
        "modules.json",
        json!(modules.map(|it| json!({"type": format!("sentence_transformers.{it}")}))).to_string(),
    );
    gate!("check", scored, "--against-float32").exits(4).says("LogitScore");
    check(&scored, "next-token").args(&["--task", "next-token"]).exits(0);
}

#[test]
fn a_gguf_and_a_server_take_the_preprocessing_that_they_have_no_file_for() {
    let (work, gguf) = (Folder::new(), model("embed.gguf"));
    let truncating = with_keys("embed", OWN, json!({"truncate_dim": 8}));
    for (folder, step) in
        [(Folder::copy_of(model("embed")), "to 48 tokens"), (truncating, "first 8 values"), (prompted(), "query: ")]
    {
        let recorded = work.save("reference.json", 0, gate!("record", folder, "--force"));
        // llama.cpp strips the vowel signs of Hindi as if they were accents, which is a real difference.
        let report = gate!("check", gguf, "--reference", recorded).report(1);
        assert_eq!([&report["cases_passed"], &report["failures"][0]["id"]], [&json!(44), &json!("hindi")]);
        assert!(report["runtime"]["server_settings"].to_string().contains(step), "{step}");
    }
    let server = llama_server(&gguf, &["--embeddings"]);
    server.check(&work.join("reference.json")).args(&["--tag", "short", "--tag", "long"]).exits(0).says("\"query: \"");
}

#[test]
fn only_learned_positions_limit_the_max_length() {
    let longest = |folder: &Folder, flags: &[&str]| {
        let report = gate!("check", folder, "--against-float32").args(flags).report(0);
        report["preprocessing"]["max_length"]["value"].as_u64()
    };
    let (rotary, learned) = (Folder::copy_of(model("next-token")), Folder::copy_of(model("classify")));
    assert_eq!(longest(&rotary, &["--max-length", "100"]), Some(100));
    set_keys(&rotary, "config.json", json!({"n_positions": 128}));
    assert_eq!(longest(&rotary, &[]), Some(128));
    gate!("check", model("next-token.gguf"), "--against-float32", "--max-length", "100").exits(0);
    for model in [learned.to_path_buf(), model("embed.gguf")] {
        gate!("check", model, "--against-float32", "--max-length", "100").exits(4).says("64 positions");
    }
}

#[test]
fn what_python_and_other_exporters_write_runs() {
    let folder = Folder::copy_of(model("next-token"));
    folder.write("config.json", read(folder.join("config.json")).replacen('{', r#"{"limit": [NaN, -Infinity], "#, 1));
    for folder in
        [folder, changed_folder("keeps-logits", "next-token"), changed_folder("symbolic-head-size", "next-token")]
    {
        check(&folder, "next-token").args(&["--tolerance", "1e-5"]).exits(0);
    }
}

#[test]
fn a_template_s_type_tests_answer_as_jinja2_s_do() {
    let tests =
        ["iterable", "sequence", "mapping", "string", "number", "integer", "float", "boolean", "none", "defined"];
    let values = ["tools", "missing", "'a'", "messages", "messages[0]", "1", "1.5", "true"];
    let answer = |value| tests.map(|test| format!("{{{{ 'y' if {value} is {test} else 'n' }}}}")).concat();
    let template = values.map(answer).join(" ");
    let script = "import jinja2, sys; print(jinja2.Template(sys.argv[1]).render(tools=None, messages=[{}]), end='')";
    let expected = succeed(tool("python").args(["-c", script, &template]));
    let folder = Folder::copy_of(model("next-token"));
    // The refusal's message shows what was rendered.
    folder
        .write("chat_template.jinja", format!("{{% set all %}}{template}{{% endset %}}{{{{ raise_exception(all) }}}}"));
    gate!("record", folder, "-o", "-").exits(0).says(&expected);
}

#[test]
fn a_gguf_s_rerank_template_is_applied_as_llama_server_applies_it() {
    let (folder, work) = (changed_gguf_of("rerank-template", "rerank"), Folder::new());
    let (gguf, flags) = (folder.join("model.gguf"), ["--task", "rerank"]);
    let recorded = work.save("reference.json", 0, gate!("record", gguf).args(&flags));
    llama_server(&gguf, &["--reranking"]).check(&recorded).exits(0);
    gate!("check", model("rerank.gguf"), "--reference", recorded).args(&flags).exits(1);
}

#[test]
fn a_qwen3_reranker_whose_scores_would_all_be_one_is_refused() {
    gate!("check", changed_gguf("qwen3-reranker"), "--against-float32").exits(4).says("Qwen3");
}

#[test]
fn a_batch_is_padded_on_the_side_that_the_tokenizer_pads() {
    let on_the_left = |name| with_keys(name, "tokenizer_config.json", json!({"padding_side": "left"}));
    check(&on_the_left("classify"), "classify").exits(1).says("in a padded batch");
    // With its positions as an input, a graph can be padded on either side.
    let folder = on_the_left("tag");
    change("takes-positions", folder.join("model.onnx"));
    check(&folder, "tag").args(&["--invariance", "--tolerance", "1e-5"]).exits(0);
}
