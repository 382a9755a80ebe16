//! A language model's reference: its continuations, and the long prompt.

use serde_json::{Value, json};

use crate::model_servers::*;
use crate::paths::outcomes;
use crate::small_models::*;
use crate::support::*;

fn case<'a>(run: &'a Value, id: &str) -> &'a Value {
    run["results"].as_array().unwrap().iter().find(|it| it["id"] == id).unwrap_or_else(|| panic!("no case {id}"))
}

fn answers<'a>(run: &'a Value, id: &str) -> Vec<(&'a String, &'a Value)> {
    case(run, id)["answers"].as_object().unwrap().iter().collect()
}

fn continuation(run: &Value, id: &str) -> Vec<Value> {
    answers(run, id).into_iter().filter(|(_, it)| it["generated"] == true).map(|(_, it)| it["token"].clone()).collect()
}

#[test]
fn a_continuation_is_greedy_and_owes_nothing_to_the_cache() {
    let (work, broken) = (Folder::new(), changed_folder("lost-cache", "next-token"));
    let models =
        [&*model("next-token"), &model("next-token.gguf"), &broken, &changed_folder("two-graphs", "next-token")];
    let runs = [0, 1, 2, 3].map(|it| read_json(work.save(&format!("{it}.json"), 0, gate!("record", models[it]))));
    for id in ["chat", "continue-list", "continue-code"] {
        let tokens = continuation(&runs[0], id);
        assert!(tokens.len() == 16 && runs.iter().all(|run| continuation(run, id) == tokens), "{id}");
        for pair in answers(&runs[0], id).windows(2).filter(|pair| pair[1].1["generated"] == true) {
            let top = pair[0].1["probabilities"]
                .as_object()
                .unwrap()
                .iter()
                .max_by(|a, b| number(a.1).total_cmp(&number(b.1)));
            assert_eq!(*top.unwrap().0, pair[1].1["token"].to_string());
        }
    }
    let pytorch: Value =
        serde_json::from_str(reference_text("next-token").lines().find(|line| line.contains("continue-list")).unwrap())
            .unwrap();
    assert!(pytorch["expected"]["tokens"].as_array().unwrap().ends_with(&continuation(&runs[0], "continue-list")));
    assert_eq!(runs[0]["format_version"], 3, "an older release would take the continuation for the text");
    let report = gate!("check", broken, "--reference", work.join("2.json")).report(1);
    assert_eq!(outcomes(&report)["decode"], false);
}

#[test]
fn max_tokens_is_obeyed_and_stops_at_the_context_or_an_end_token() {
    let folder = Folder::copy_of(model("next-token"));
    let lines = [("plain", json!(null)), ("five", json!(5)), ("endless", json!(1000))]
        .map(|(id, most)| format!("{}\n", json!({"id": id, "request": {"text": "Once upon", "max_tokens": most}})));
    let requests = folder.write("requests.jsonl", lines.concat());
    let record = |name| read_json(folder.save(name, 0, gate!("record", folder, "--requests", requests)));
    let run = record("first.json");
    assert_eq!(
        [continuation(&run, "plain").len(), continuation(&run, "five").len(), answers(&run, "endless").len()],
        [0, 5, 64]
    );

    let five = continuation(&run, "five");
    folder.edit("config.json", |config| config["eos_token_id"] = json!([2, five[3]]));
    assert_eq!(continuation(&record("ended.json"), "five"), five[..five.iter().position(|it| *it == five[3]).unwrap()]);

    let negative = folder.write("negative.jsonl", r#"{"request": {"text": "Once", "max_tokens": -1}}"#);
    gate!("record", folder, "--requests", negative, "--output", "-").exits(4).says("line 1");
}

#[test]
fn a_check_is_fed_the_references_tokens_and_renew_finds_new_ones() {
    let (noisy, work) = (changed_folder("noisy-weights", "next-token"), Folder::new());
    let recorded = work.save("reference.json", 0, gate!("record", model("next-token")));
    let (old, report) = (read_json(&recorded), gate!("check", noisy, "--reference", recorded).report(1));
    let fresh = read_json(work.save("fresh.json", 0, gate!("record", noisy)));
    gate!("renew", noisy, "--reference", recorded, "--accept").exits(0);
    let all =
        |run: &Value| ["chat", "continue-list", "continue-story", "continue-code"].map(|id| continuation(run, id));
    assert!(all(&report) == all(&old) && all(&read_json(&recorded)) == all(&fresh) && all(&fresh) != all(&old));
}

#[test]
fn a_command_that_generates_is_compared_up_to_its_first_departure() {
    let work = Folder::new();
    let requests = work.write("requests.jsonl", r#"{"request": {"text": "a", "max_tokens": 2}}"#);
    let replying = |name: &str, tokens: &[u32], second: Value| {
        let top = [json!({"7": 0.9, "8": 0.05}), second, json!({"1": 0.5})];
        let reply = json!({"tokens": tokens, "top": top[..tokens.len()], "generated": tokens.len() - 1});
        format!("while read -r line; do cat {}; done", work.write(name, format!("{reply}\n")).display())
    };
    let tied = json!({"3": 0.4001, "4": 0.4});
    let record = gate!(
        "record",
        "--task",
        "next-token",
        "--requests",
        requests,
        "--command",
        replying("a", &[5, 7, 3], tied.clone())
    );
    let recorded = work.save("reference.json", 0, record);
    let against = |command| gate!("check", "--reference", recorded, "--command", command);
    against(replying("b", &[5, 7, 4], json!({"3": 0.4, "4": 0.4001}))).exits(0).says("only 2 of 3 answers");
    against(replying("c", &[5], tied.clone())).exits(0).says("did not generate");
    against(replying("d", &[5, 7, 4], json!({"3": 0.1, "4": 0.7}))).exits(1);
    against(replying("f", &[5, 7, 4], tied.clone())).exits(1).says("not the top of its own list");
    against(replying("e", &[6, 7, 3], tied)).exits(1).says("tokenized differently");
}

#[test]
fn the_long_prompt_fits_the_model_and_two_runtimes_agree_on_it() {
    let (folder, gguf, work) = (with_context(8192), changed_gguf("long-context"), Folder::new());
    let recorded = work.save("reference.json", 0, gate!("record", folder, "--redact"));
    let report =
        gate!("check", gguf, "--reference", recorded, "--precision", "float32", "--tolerance", "1e-3").report(0);
    assert_eq!(outcomes(&report), json!({"single": true, "batch": true, "decode": true, "long-context": true}));
    assert!(case(&report, "long-context")["paths"]["decode"].is_object(), "it is decoded too");

    let short = read_json(work.save("short.json", 0, gate!("record", with_context(1024))));
    for (run, lengths) in [(&read_json(&recorded), 4400..4510), (&short, 950..1024)] {
        let positions = Vec::from_iter(answers(run, "long-context").iter().map(|(id, _)| id.parse::<usize>().unwrap()));
        assert!(positions.len() == 24 && positions.iter().all(|it| lengths.contains(it)), "{positions:?}");
    }
    let text = case(&short, "long-context")["request"]["text"].as_str().unwrap();
    assert!(text.starts_with("Log of") && text.ends_with("the code of the safe is"));
}

#[test]
fn attention_that_is_wrong_only_in_a_long_context_fails_that_path() {
    let (folder, gguf) = (with_context(2048), changed_gguf("sliding-window"));
    ["long-context", "window-8192"].iter().for_each(|kind| change(kind, gguf.join("model.gguf")));
    for (model, file, fault) in [(&folder, "model.onnx", "window-1024"), (&gguf, "model.gguf", "window-4096")] {
        let work = Folder::new();
        let recorded = work.save("reference.json", 0, gate!("record", model));
        change(fault, model.join(file));
        let run = |command| gate!(command, model, "--reference", recorded, "--precision", "exact");
        let paths = outcomes(&run("check").report(1));
        assert_eq!([&paths["single"], &paths["batch"], &paths["long-context"]], [true, true, false], "{fault}");
        run("explain").exits(1).says("in the long-context path, from position ");
        run("check").args(&["--quantile", "0.9", "--max-flip-rate", "0.1"]).exits(1);
        let skipping = work.save("run.json", 0, run("check").args(&["--skip-path", "long-context"]));
        gate!("diff", recorded, skipping).exits(0).says("the long-context path was not run: --skip-path");
    }
}

#[test]
fn a_check_without_a_long_request_says_how_long_its_longest_was() {
    let folder = with_context(8192);
    check(&folder, "next-token")
        .args(&["--case", "chat"])
        .exits(0)
        .says("the long-context path was not run: the longest request has ");
    let skipped = folder.save("reference.json", 0, gate!("record", folder, "--skip-path", "long-context"));
    assert!(!read(skipped).contains("Skarvik"));
    gate!("record", folder, "--skip-path", "decode", "--output", "-").exits(2);
}

#[test]
fn a_server_with_a_smaller_context_fails_the_long_prompt() {
    let (folder, work) = (changed_gguf("long-context"), Folder::new());
    let (gguf, recorded) = (folder.join("model.gguf"), work.save("reference.json", 0, gate!("record", folder)));
    let flags = read_json(&recorded)["runtime"]["server_settings"][0]
        .as_str()
        .unwrap()
        .replace("--ctx-size 8192", "--ctx-size 4096");
    let report =
        llama_server(&gguf, &Vec::from_iter(flags.split(' '))).check(&recorded).args(&["--positions", "2"]).report(1);
    assert_eq!(
        outcomes(&report),
        json!({"single": true, "batch": true, "decode": true, "chat": true, "long-context": false})
    );
}
