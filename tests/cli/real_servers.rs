//! The real llama-server and Ollama, checked against references for the weights that they serve.

use std::path::PathBuf;
use std::process::Stdio;

use serde_json::json;

use crate::model_servers::*;
use crate::small_models::*;
use crate::support::*;

/// Each server has its own WordPiece tokenizer, and they differ on accents and other scripts.
const PLAIN_TEXTS: [&str; 2] = ["--tag", "short"];

fn recorded(folder: &Folder, name: &str) -> PathBuf {
    folder.save("reference.json", 0, gate!("record", model(&format!("{name}.gguf")), "--task", name))
}

fn other_weights(name: &str) -> (Folder, PathBuf) {
    let folder = changed_gguf_of("changed-tensor", name);
    let file = folder.join("model.gguf");
    (folder, file)
}

#[test]
fn llama_server_gives_pytorchs_next_tokens_and_other_weights_fail() {
    let (right, (_folder, other)) = (llama_server(&model("next-token.gguf"), &[]), other_weights("next-token"));
    let report = right.check(&reference("next-token")).report(0);
    assert_eq!((&report["runtime"]["api"], &report["cases"]), (&json!("llama-server"), &json!(21)));
    // Every position of each prompt, but the last of a text that fills the context.
    assert_eq!(report["questions"], 892);
    // Much of what this model generates is not valid UTF-8, for which the server gives no list.
    assert!(number(&report["paths"][2]["questions"]) > 20.0, "{}", report["paths"]);
    assert!(report["runtime"]["libraries"]["model"].as_str().unwrap().ends_with("next-token.gguf"));
    right.check(&reference("next-token")).args(&["--positions", "4"]).exits(0).says("answers were checked");
    right.check(&reference("next-token")).args(&["--device", "cuda"]).exits(3);

    let wrong = llama_server(&other, &[]);
    wrong.check(&reference("next-token")).args(&["--positions", "4"]).exits(1).says("over tolerance");
    gate!("explain", "--reference", reference("next-token"), "--url", wrong.url, "--positions", "4")
        .exits(1)
        .says("point its --model at the reference's weights");
}

#[test]
fn a_servers_own_vocabulary_is_compared() {
    let folder = changed_gguf("other-merges");
    let server = llama_server(&folder.join("model.gguf"), &[]);
    server.check(&reference("next-token")).args(&["--positions", "2"]).exits(1).says("tokenized");
}

#[test]
fn llama_server_embeds_and_reranks_and_other_weights_fail() {
    for (name, flag) in [("embed", "--embeddings"), ("rerank", "--reranking")] {
        let (folder, other) = other_weights(name);
        let (right, reference) = (llama_server(&model(&format!("{name}.gguf")), &[flag]), recorded(&folder, name));
        let flags = ["--tag", "short", "--tag", "long", "--jobs", "3"];
        right.check(&reference).args(&flags).exits(0).says("texts truncated to 64 tokens before sending");
        llama_server(&other, &[flag]).check(&reference).args(&flags).exits(1).says("over tolerance");
    }
}

#[test]
fn a_text_that_llama_server_has_no_room_for_fails_its_case_and_names_the_limit() {
    let server = llama_server(&model("embed.gguf"), &["--embeddings", "--batch-size", "32", "--ubatch-size", "32"]);
    let long = ["--tag", "long", "--max-length", "48"];
    server.check(&reference("embed")).args(&PLAIN_TEXTS).args(&long).exits(1).says("too large to process");
}

#[test]
fn a_task_that_a_server_lacks_is_refused_by_name() {
    let server = llama_server(&model("next-token.gguf"), &[]);
    server.check(&reference("tag")).exits(2).says("llama-server, which does not support the task tag");
    server
        .check(&reference("rerank"))
        .args(&["--api", "ollama"])
        .exits(2)
        .says("ollama, which does not support the task rerank");
    server.check(&reference("embed")).exits(5).says("--embeddings");
}

#[test]
fn a_recording_of_one_server_gates_another_and_diff_shows_what_they_claim() {
    let (folder, half) = (Folder::new(), changed_gguf("f16"));
    let (old, new) = (llama_server(&model("next-token.gguf"), &[]), llama_server(&half.join("model.gguf"), &[]));
    let few = ["--positions", "4", "--max-length", "60"];
    let record = gate!("record", "--url", old.url, "--task", "next-token", "--allow-refusals").args(&few);
    let approved = folder.save("approved.json", 0, record);
    let deployed = folder.save("deployed.json", 0, new.check(&approved).args(&few));
    gate!("diff", approved, deployed).exits(0).says("model bytes").says("next-token.gguf");
}

#[test]
fn invariance_runs_with_a_warm_cache_and_under_load() {
    let server = llama_server(&model("next-token.gguf"), &[]);
    let report = server.check(&reference("next-token")).args(&["--invariance", "--positions", "4"]).report(0);
    for name in ["with a warm prompt cache", "under concurrent load"] {
        let effects = report["invariance"].as_array().unwrap();
        let effect = effects.iter().find(|effect| effect["name"] == name).unwrap();
        assert!(number(&effect["questions"]) > 50.0, "{effect}");
    }
}

#[test]
fn wait_waits_for_a_server_that_is_not_up_yet() {
    let port = free_port();
    let check = || {
        let url = format!("http://127.0.0.1:{port}");
        gate!("check", "--reference", reference("next-token"), "--url", url, "--positions", "2")
    };
    check().exits(5).says("unreachable");
    check().args(&["--wait", "0.3"]).exits(5).says("not ready after 0.3 s");
    let mut waiting = check().args(&["--wait", "120"]).0.stdout(Stdio::null()).spawn().unwrap();
    std::thread::sleep(std::time::Duration::from_secs(1));
    let _server = llama_server_at(&port, &model("next-token.gguf"), &[]);
    assert!(waiting.wait().unwrap().success());
}

#[test]
fn ollama_gives_the_references_next_tokens_and_other_weights_fail() {
    let (folder, other) = other_weights("next-token");
    let server = ollama(&[("right", &model("next-token.gguf")), ("other", &other)]);
    let recorded = recorded(&folder, "next-token");
    server.check(&recorded).exits(2).says("several models");
    server
        .check(&recorded)
        .args(&["--model", "right", "--tolerance", "2e-3"])
        .exits(0)
        .says("only the top 20 tokens")
        .says("no token ids")
        .says("prompt cache cannot be turned off");
    server.check(&recorded).args(&["--model", "other", "--positions", "4"]).exits(1).says("over tolerance");

    let pytorchs = || server.check(&reference("next-token")).args(&["--model", "right", "--positions", "4"]);
    pytorchs().exits(4).says("also pass the model's GGUF file or folder");
    pytorchs().arg(&model("next-token.gguf")).exits(0);
    pytorchs().arg(&model("next-token")).exits(0);
}

#[test]
fn ollama_embeds_and_says_that_it_is_on_the_cpu() {
    let (_folder, other) = other_weights("embed");
    let server = ollama(&[("right", &model("embed.gguf")), ("other", &other)]);
    let check = |name: &str| server.check(&reference("embed")).args(&PLAIN_TEXTS).args(&["--model", name]);
    check("right").args(&["--device", "cpu"]).exits(0);
    check("other").exits(1).says("over tolerance");
    check("right").args(&["--device", "cuda"]).exits(3).says("has 0% of the model on the GPU (size_vram 0 of size ");
    check("missing").exits(5).says("check the URL and --model");
    check("right").args(&["--api", "openai"]).exits(0).says("no token ids");
}

/// The same server, except for the fraction of the model that `/api/ps` reports on the GPU.
fn with_share_on_gpu(server: &Running, share: f64) -> String {
    proxy(
        server,
        |_, _| (),
        move |route, _, reply| {
            if let Some(loaded) = reply["models"].get_mut(0).filter(|_| route == "/api/ps") {
                loaded["size_vram"] = json!((number(&loaded["size"]) * share) as u64);
            }
        },
    )
}

#[test]
fn only_a_model_that_ollama_has_wholly_on_the_gpu_passes_as_on_it() {
    let server = ollama(&[("right", &model("embed.gguf"))]);
    let check = |share: f64, device: &str| {
        gate!("check", "--reference", reference("embed"), "--url", with_share_on_gpu(&server, share))
            .args(&["--tag", "short", "--device", device])
    };
    check(1.0, "cuda").exits(0).says("claims to run on gpu");
    check(0.999, "cuda").exits(3).says("has 99% of the model on the GPU");
    check(1.0, "cpu").exits(3).says("has 100% of the model on the GPU");
}

#[test]
fn ollama_does_not_pass_as_on_the_gpu_with_a_size_that_it_took_from_the_file() {
    let server = ollama(&[("right", &model("embed.gguf")), ("alias", &model("embed.gguf"))]);
    let guessing = proxy(
        &server,
        |_, _| (),
        |route, _, reply| {
            if let Some(loaded) = reply["models"].get_mut(0).filter(|_| route == "/api/ps") {
                let size = json!(model("embed.gguf").metadata().unwrap().len());
                (loaded["size"], loaded["size_vram"]) = (size.clone(), size);
            }
        },
    );
    let check = |url: &str, name: &str| {
        gate!("check", "--reference", reference("embed"), "--url", url, "--model", name).args(&PLAIN_TEXTS)
    };
    check(&guessing, "right").args(&["--device", "cuda"]).exits(3).says("just the size of the file");
    // The model is loaded under its other name.
    check(&server.url, "alias").args(&["--device", "cpu"]).exits(0);
}
