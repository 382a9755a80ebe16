//! Every command, for every task of a Hugging Face folder or GGUF file.

use serde_json::json;

use crate::small_models::*;
use crate::support::*;

#[test]
fn each_task_gives_pytorchs_answers() {
    for (name, task) in ALL {
        let report = check(&model(name), name).args(&["--tolerance", "1e-5"]).report(0);
        let format = if task == "next-token" { 3 } else { 2 };
        assert_eq!((&report["task"], &report["format_version"]), (&task.into(), &format.into()));
        assert!(report["results"][0]["request"].is_object() && report["compatible"] == false, "{name}");
    }
    check(&model("classify"), "classify").arg("-v").exits(0).says("logits moved by up to").never_says("caveat");
}

#[test]
fn a_gguf_gives_pytorchs_answers_with_its_own_vocabulary_and_template() {
    let exact = ["--precision", "exact", "--tolerance", "1e-5"];
    check(&model("next-token.gguf"), "next-token").args(&exact).exits(0).says("cases 21/21").never_says("partly exact");
    check(&model("next-token.gguf"), "next-token").args(&exact).args(&["--batch-rows", "3"]).exits(0);
    let some = ["--tag", "long", "--tag", "case", "--tag", "short", "--max-length", "48", "--precision", "exact"];
    check(&model("embed.gguf"), "embed").args(&some).exits(0).says("computes GELU with a 16-bit lookup table");
}

/// Field report 29: the converter drops BERT's pooler and its token types.
#[test]
fn a_reranker_that_was_converted_wrongly_fails_against_its_own_code_alone() {
    check(&model("rerank.gguf"), "rerank").exits(4).says("--task rerank");
    check(&model("rerank.gguf"), "rerank").args(&["--task", "rerank"]).exits(1).says("Rankings that changed");
    gate!("check", model("rerank.gguf"), "--task", "rerank", "--against-float32").exits(0).says("faulty export");
}

#[test]
fn each_task_is_recorded_compared_explained_and_validated() {
    for (name, task) in ALL {
        let (folder, model) = (Folder::new(), model(name));
        let recorded = folder.save("recorded.json", 0, gate!("record", model));
        let [html, junit, markdown] = ["html", "xml", "md"].map(|ending| folder.join(format!("report.{ending}")));
        let checking = gate!("check", model, "--reference", recorded, "--invariance");
        let run = folder.save("run.json", 0, checking.arg("--html").arg(&html).arg("--junit").arg(&junit));
        assert_eq!(read_json(&run)["invariance"].as_array().unwrap().len(), 3, "{name}");
        gate!("diff", reference(name), recorded, run, "--markdown", markdown).exits(0).says("all 2 runs passed");
        gate!("explain", model, "--reference", recorded).exits(0).says("nothing to explain");
        gate!("validate", model).exits(0).says("Detected configuration").says(task);
        let schema = format!("{ROOT}/docs/run.schema.json");
        succeed(tool("jsonschema").arg("--instance").arg(&recorded).arg(schema));
    }
}

#[test]
fn each_task_runs_through_a_command() {
    for (name, task) in ALL {
        let (folder, command) = (Folder::new(), answering(name, ""));
        gate!("check", "--reference", reference(name), "--command", command).exits(0);
        gate!("check", model(name), "--against-float32", "--command", command).exits(0);
        let recorded = folder.save("recorded.json", 0, gate!("record", "--task", task, "--command", command));
        gate!("check", model(name), "--reference", recorded, "--tolerance", "1e-5").exits(0);
    }
    let restless = answering("embed", "answer['embedding'][0] += 0.1 * (asked == 0)");
    let recorded = Folder::new();
    let recorded = recorded.save("recorded.json", 0, gate!("record", "--task", "embed", "--command", restless));
    let report = gate!("check", "--reference", recorded, "--command", restless, "--invariance").report(1);
    assert_eq!(
        (&report["invariance"][1]["name"], &report["invariance"][1]["passed"]),
        (&"in reverse order".into(), &false.into())
    );
}

#[test]
fn a_rerankers_documents_are_run_alone_too() {
    let scoring = |score: &str| {
        let program = format!(
            "import json, sys\nfor line in sys.stdin:\n  all = json.loads(line)['documents']\n  \
             print(json.dumps({{'scores': [{score} for it in all]}}), flush=True)"
        );
        shlex::try_join(["python3", "-c", &program]).unwrap()
    };
    for (score, code) in [("len(it) % 7 / 3", 0), ("len(it) % 7 / 3 / len(all)", 1)] {
        let (folder, command) = (Folder::new(), scoring(score));
        let recorded = folder.save("recorded.json", 0, gate!("record", "--task", "rerank", "--command", command));
        gate!("check", "--reference", recorded, "--command", command, "--invariance").exits(code).says("asked alone");
    }
}

#[test]
fn a_model_with_no_reference_names_the_flag_that_records_one() {
    gate!("check", model("embed")).exits(4).says("--against-float32");
    for path in [model("embed"), model("next-token.gguf"), ENCODER.into()] {
        let report = gate!("check", path, "--against-float32").report(0);
        assert!(report["narrowed"][0].as_str().unwrap().contains("cannot detect a faulty export"));
        assert_eq!((&report["compatible"], &report["reference"]["kind"]), (&false.into(), &"float32_run".into()));
    }
    check(&model("embed"), "embed").arg("--against-float32").exits(2);
    gate!("check", "--against-float32", "--command", "true").exits(2);
    let half = changed_folder("half-output", "classify");
    gate!("check", half, "--against-float32").exits(0).says("the reference is not float32 throughout");
    gate!("check", changed_folder("nan", "classify"), "--against-float32").exits(1).says("non-finite");
}

#[test]
fn the_built_in_requests_have_an_empty_one_and_one_past_the_limit() {
    let folder = Folder::new();
    let run = read_json(folder.save("tag.json", 0, gate!("record", model("tag"))));
    let tokens = |id: &str| {
        let result = run["results"].as_array().unwrap().iter().find(|result| result["id"] == id).unwrap();
        result["answers"].as_object().unwrap().len()
    };
    assert_eq!([tokens("empty"), tokens("past-the-limit")], [2, 64]);
    // No vocabulary makes more tokens than bytes, so these stop at 512.
    let passages = read(format!("{ROOT}/fixtures/requests/passages.jsonl"));
    let bytes =
        |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["request"]["text"].as_str().unwrap().len();
    assert_eq!(passages.lines().map(bytes).max(), Some(500));
}

#[test]
fn requests_may_be_bare_and_a_key_that_would_be_lost_is_named() {
    let (folder, lines) = (Folder::new(), "{\"text\": \"Hello\", \"label\": 1}\n{\"id\": 7, \"text\": \"Grüße\"}\n");
    let against = |name: &str, text: &[u8]| {
        gate!("check", model(name), "--against-float32", "--requests", folder.write("requests", text))
    };
    for saved in ways_to_save(lines) {
        against("embed", &saved).exits(0).says("cases 2/2").says("ignores \"label\"");
    }
    for (name, request, words) in [
        ("embed", json!({"text": "a", "text_pair": "b"}), "\"text_pair\" would be ignored"),
        ("embed", json!({"request": {"sentence": "a"}}), "missing field `text`"),
        ("classify", json!({"text": ["a"]}), "expected a string"),
        ("rerank", json!({"query": "a", "documents": []}), "\"documents\" is empty"),
        ("next-token", json!({"text": "a", "messages": []}), "either \"text\" or \"messages\""),
        ("tag", json!({"state": "a", "questions": {}}), "not a valid tag request"),
    ] {
        against(name, request.to_string().as_bytes()).exits(4).says("line 1").says(words);
    }
    let refused = "{\"text\": \"a b\"}\n{\"messages\": [{\"role\": \"system\", \"content\": \"a\"}]}";
    against("next-token.gguf", refused.as_bytes()).exits(0).says("refusals matched 1/1");
    gate!("record", "--command", "true", "-o", "-", "--requests", folder.write("texts", lines)).exits(4).says("--task");
}

#[test]
fn redaction_hides_the_text_and_its_token_ids_and_still_compares() {
    for name in ["next-token", "tag", "embed", "rerank", "multi-label"] {
        let (folder, model) = (Folder::new(), model(name));
        let open = folder.save("open.json", 0, gate!("record", model));
        let hidden = folder.save("hidden.json", 0, gate!("record", model, "--redact"));
        assert!(!["\"request\"", "\"vocabulary\"", "VALVE"].iter().any(|word| read(&hidden).contains(word)), "{name}");
        let first_token = |file| read_json(file)["results"][2]["answers"]["0"]["token"].as_u64();
        assert!(first_token(&open).is_none() || first_token(&open) != first_token(&hidden));
        gate!("diff", open, hidden).exits(0);
        gate!("check", model, "--reference", hidden).exits(0);
        gate!("check", model, "--reference", hidden, "--requests", open, "--tolerance", "1e-5").exits(0);
    }
    let (folder, changed) = (Folder::new(), changed_gguf("changed-tensor"));
    let page = folder.join("page.html");
    check(&changed, "next-token").arg("--html").arg(&page).exits(1).says("⟦");
    assert!(read(&page).contains("⟦"));
    check(&changed, "next-token").arg("--html").arg(&page).arg("--redact").exits(1).never_says("⟦");
    assert!(!read(&page).contains("⟦") && !read(&page).contains("lighthouse"));
}

#[test]
fn a_reference_for_another_task_is_refused() {
    check(&model("tag"), "embed").exits(4).says("recorded for the task embed");
    check(ENCODER, "embed").exits(4).says("recorded for the task embed");
    let folder = Folder::new();
    let run = folder.save("tag.json", 0, gate!("record", model("tag")));
    gate!("diff", reference("embed"), run).exits(4).says("the run's task is tag");
    let as_format_1 = folder.edit("tag.json", |run| run["format_version"] = 1.into());
    gate!("diff", reference("tag"), as_format_1).exits(4).says("format version 1");
    gate!("check", ENCODER, "--task", "embed").exits(2).says("is a decision package");
    gate!("check", model("tag"), "--pooling", "mean").exits(2).says("is only for embedding models");
}
