//! vLLM, TEI and plain /v1/embeddings, on mocks that compute the small models; and the faults of any server.

use serde_json::json;

use crate::model_servers::*;
use crate::small_models::*;
use crate::support::*;

const TIGHT: [&str; 2] = ["--tolerance", "1e-4"];
/// All but the empty text, which TEI refuses.
const NOT_EMPTY: [&str; 8] = ["--tag", "short", "--tag", "long", "--tag", "case", "--tag", "accents"];

/// The length at which the model's own library truncates a text.
fn limit(name: &str) -> usize {
    match name {
        "embed" => 48,
        "multi-label" => 62,
        _ => 64,
    }
}

fn served(api: &str, name: &str, fault: &str) -> Running {
    mock(api, name, limit(name), fault)
}

fn against(server: &Running, name: &str) -> Invocation {
    check(&model(name), name).args(&["--url", &server.url])
}

#[test]
fn vllm_gives_pytorchs_answers_for_every_task() {
    for (name, _) in ALL {
        let report = against(&served("vllm", name, ""), name).args(&TIGHT).args(&["--jobs", "2"]).report(0);
        let runtime = &report["runtime"];
        assert_eq!((&runtime["api"], &runtime["libraries"]["server version"]), (&json!("vllm"), &json!("0.35.0")));
        assert_eq!(report["narrowed"].to_string().contains("only the top 20 tokens"), name == "next-token");
    }
}

#[test]
fn tei_gives_pytorchs_answers_though_it_sorts_them_by_score() {
    for name in ["classify", "embed"] {
        let server = served("tei", name, "");
        server.check(&reference(name)).args(&TIGHT).args(&NOT_EMPTY).arg("-v").exits(0).says("model type float16");
        server.check(&reference(name)).exits(0).says("answers were checked");
    }
    // Its clients get a softmax over labels that are independent.
    served("tei", "multi-label", "").check(&reference("multi-label")).exits(1).says("over tolerance");
    let reranker = served("tei", "rerank", "");
    reranker.check(&reference("rerank")).args(&TIGHT).args(&NOT_EMPTY).exits(0);
    reranker.check(&reference("embed")).exits(2).says("model type is reranker, which does not support the task embed");
    reranker.check(&reference("next-token")).exits(2).says("tei, which does not support the task next-token");
}

#[test]
fn any_other_server_gets_embedding_requests_as_text() {
    let server = served("openai", "embed", "");
    server.check(&reference("embed")).args(&TIGHT).exits(0).says("a server (openai)").says("no token ids");
    server.check(&reference("rerank")).exits(2).says("openai, which does not support the task rerank");
}

#[test]
fn a_server_that_dies_midway_or_hangs_could_not_run() {
    let dies = served("openai", "embed", "count > 9 and os._exit(1)");
    let report = dies.check(&reference("embed")).report(5);
    assert!(report["error"]["message"].as_str().unwrap().contains("dropped the connection"), "{}", report["error"]);
    assert!(number(&report["cases_not_asked"]) > 30.0);
    let slow = served("openai", "embed", "count > 2 and time.sleep(600)");
    slow.check(&reference("embed")).args(&["--timeout", "5"]).exits(5).says("timed out after 5 s").says("--timeout");
}

#[test]
fn a_vector_of_zeros_fails_and_is_never_recorded() {
    let (folder, server) =
        (Folder::new(), served("openai", "embed", "if count % 9 == 0: reply['data'][0]['embedding'] = [0] * 32"));
    server.check(&reference("embed")).exits(1).says("an all-zero vector").says("cases 40/45");
    gate!("record", "--url", server.url, "--task", "embed", "--output", folder.join("new.json"))
        .exits(1)
        .says("all-zero");
    assert!(!folder.join("new.json").exists());
}

#[test]
fn a_server_that_truncates_texts_is_detected_by_which_texts_fail() {
    let silent = mock("openai", "embed", 40, "");
    silent.check(&reference("embed")).args(&NOT_EMPTY).exits(1).says("silently truncated at a different length");
    let tei = mock("tei", "embed", 40, "");
    tei.check(&reference("embed")).args(&NOT_EMPTY).exits(1).says("and only those fail");
    gate!("explain", "--reference", reference("embed"), "--url", tei.url)
        .args(&NOT_EMPTY)
        .exits(1)
        .says("--max-batch-tokens");
}

#[test]
fn results_are_matched_by_their_index_alone() {
    let with = |fault: &str, code: i32| against(&served("vllm", "rerank", fault), "rerank").args(&TIGHT).exits(code);
    with("reply['results'].reverse()", 0);
    with("for index, it in enumerate(reply['results']): it['index'] = index", 1).says("in a different order");
    with("for it in reply['results']: del it['index']", 1).says("index, null, is missing, repeated or out of range");
    with("reply['results'].pop()", 1).says("no result for input");
    with("reply['results'][0]['relevance_score'] += 1", 1).never_says("in a different order");
    let swapped = "if route == '/classify': reply['data'][0]['probs'].reverse()";
    against(&served("vllm", "classify", swapped), "classify").exits(1).says("does not match the model's label order");
}

#[test]
fn a_position_with_no_log_probabilities_fails() {
    let fault =
        "if 'prompt_logprobs' in body and len(body['prompt']) > 9: reply['choices'][0]['prompt_logprobs'][8] = None";
    served("vllm", "next-token", fault)
        .check(&reference("next-token"))
        .exits(1)
        .says("no log-probabilities after token 7");
}

#[test]
fn a_token_missing_from_a_capped_top_k_is_drift() {
    let fault = "if route == '/v1/completions': top = reply['choices'][0]['logprobs']['top_logprobs'][0]; del top[sorted(top, key=top.get)[-2]]";
    served("vllm", "next-token", fault).check(&reference("next-token")).exits(1).says("over tolerance");
}

#[test]
fn invariance_fails_a_server_whose_prompt_cache_changes_its_answers() {
    // As in vLLM, only a request without prompt_logprobs uses the cache.
    let fault = "seen = routes.setdefault('seen', [])\n\
        if route == '/v1/completions' and 'prompt_logprobs' not in body:\n \
        top = reply['choices'][0]['logprobs']['top_logprobs'][-1]; top[sorted(top, key=top.get)[-2]] -= 9 * (body in seen); seen.append(body)";
    served("vllm", "next-token", fault).check(&reference("next-token")).exits(0);
    let report = served("vllm", "next-token", fault).check(&reference("next-token")).arg("--invariance").report(1);
    let warm =
        report["invariance"].as_array().unwrap().iter().find(|it| it["name"] == "with a warm prompt cache").unwrap();
    assert!(warm["passed"] == false && warm["worst"].to_string().contains("generated"), "{warm}");
}

#[test]
fn a_ranking_is_judged_by_the_scores_that_a_default_client_gets() {
    let fault = "if route == '/rerank' and 'use_activation' not in body: reply['results'][0]['relevance_score'] /= 2";
    against(&served("vllm", "rerank", fault), "rerank").exits(1).says("over tolerance");
    let without_sigmoid = "if route == '/rerank': reply = routes[route](body | {'use_activation': False})";
    against(&served("vllm", "rerank", without_sigmoid), "rerank").args(&TIGHT).exits(0);
}

#[test]
fn a_vllm_with_a_smaller_limit_refuses_only_the_long_pairs() {
    let server = mock("vllm", "rerank", 60, "");
    let report = against(&server, "rerank").report(1);
    assert!(number(&report["cases_passed"]) > 2.0, "{}", report["failures"]);
}
