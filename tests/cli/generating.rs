//! Real servers, asked as their clients ask them: to generate, on the chat route, and for lists of texts.

use serde_json::{Value, json};

use crate::model_servers::*;
use crate::small_models::*;
use crate::support::*;

pub const FEW: [&str; 2] = ["--positions", "4"];
pub const OPENAI: [&str; 2] = ["--api", "openai"];
const SHORT: [&str; 2] = ["--skip-path", "long-context"];

/// Each path that ran, with whether it passed and how many answers it has.
fn paths(report: &Value) -> Vec<(&str, bool, u64)> {
    let all = report["paths"].as_array().unwrap().iter();
    all.filter_map(|it| Some((it["name"].as_str()?, it["passed"].as_bool()?, it["questions"].as_u64()?))).collect()
}

fn failing(report: &Value) -> Vec<&str> {
    paths(report).into_iter().filter(|(_, passed, _)| !passed).map(|(name, ..)| name).collect()
}

fn steps(reply: &mut Value) -> &mut [Value] {
    reply.pointer_mut("/choices/0/logprobs/content").and_then(Value::as_array_mut).map_or(&mut [], |it| it)
}

fn without_logprobs(_: &str, body: &mut Value) {
    body.as_object_mut().into_iter().for_each(|body| body.retain(|key, _| !key.contains("logprobs")));
}

#[test]
fn a_server_started_as_serve_with_says_gives_every_generated_position_on_each_api() {
    let served = Served::plain_words(&[], &[]);
    let generated = [("decode", true, 51), ("chat", true, 34), ("long-context", true, 9)];
    let (llama, ollama) = (served.llama_server(&[]), ollama_with(&[], &[("it", served.modelfile(&served.gguf))]));
    assert_eq!(
        paths(&served.check(&llama.url).args(&FEW).report(0))[1..],
        [&[("batch", true, 8)], &generated[..]].concat()
    );
    // These cannot resume after a near tie.
    for check in [served.check(&llama.url).args(&OPENAI), served.check(&ollama.url)] {
        let report = check.args(&FEW).report(0);
        assert_eq!(paths(&report).len(), 4);
        for ((name, _, questions), (expected, _, all)) in paths(&report)[1..].iter().zip(generated) {
            assert!(*name == expected && *questions > all / 4, "{name}: {questions}");
        }
    }

    let report = served.check(&ollama.url).args(&OPENAI).report(0);
    assert!(
        paths(&report).iter().any(|it| it.0 == "chat" && it.2 > 16)
            && report["narrowed"].to_string().contains("only chats were compared")
    );
}

#[test]
fn generating_overrides_nothing_and_takes_one_request_for_a_whole_text() {
    let served = Served::plain_words(&[], &SHORT);
    let (server, sent) = (served.llama_server(&[]), std::sync::Arc::new(std::sync::Mutex::new(Vec::new())));
    let log = sent.clone();
    let url = proxy(
        &server,
        |_, _| (),
        move |route, body, _| {
            let keys = || Vec::from_iter(body.as_object().unwrap().keys().cloned()).join(" ");
            log.lock().unwrap().extend(route.ends_with("/completions").then(keys));
        },
    );
    served.check(&url).args(&FEW).exits(0);
    let (text, chat) =
        ("prompt max_tokens temperature logprobs model", "messages max_tokens temperature logprobs top_logprobs model");
    let sent = sent.lock().unwrap();
    // Each near tie may add one.
    assert!(sent.len() < 10 && sent.iter().all(|keys| keys == text || keys == chat), "{sent:?}");
    assert_eq!(sent.iter().filter(|keys| *keys == chat).count(), 2);
}

#[test]
fn a_fault_that_begins_at_the_second_generated_token_fails() {
    let served = Served::plain_words(&[], &SHORT);
    let server = served.llama_server(&[]);
    let url = proxy(
        &server,
        |_, _| (),
        |_, _, reply| {
            for step in steps(reply).iter_mut().skip(1) {
                step["top_logprobs"][1]["logprob"] = json!(-30);
            }
        },
    );
    for api in ["llama-server", "openai"] {
        assert_eq!(failing(&served.check(&url).args(&FEW).args(&["--api", api]).report(1)), ["decode", "chat"]);
    }
    served.explain(&url).args(&FEW).exits(1).says("path: short requests pass alone").says("while it generates");
    served
        .check(&url)
        .args(&FEW)
        .args(&["--skip-path", "decode", "--skip-path", "chat"])
        .exits(0)
        .says("the decode path was not run");

    let folder = Folder::new();
    let run = folder.save("run.json", 1, served.check(&url).args(&FEW));
    gate!("diff", served.reference, run).exits(1).says("in the decode path");
}

#[test]
fn a_server_cannot_pass_by_giving_less_than_it_was_asked_for() {
    let served = Served::plain_words(&[], &SHORT);
    let server = served.llama_server(&[]);
    let fails = |before: fn(&str, &mut Value), after: fn(&mut Value), words: &str| {
        let url = proxy(&server, before, move |route, _, reply| {
            if route.ends_with("/completions") {
                after(reply)
            }
        });
        for api in ["llama-server", "openai"] {
            served.check(&url).args(&FEW).args(&["--api", api]).exits(1).says(words);
        }
    };
    let only_first = |reply: &mut Value| reply["choices"][0]["logprobs"]["content"].as_array_mut().unwrap().truncate(1);
    fails(|_, _| (), only_first, "the token generated after position");
    let limit = |_: &str, body: &mut Value| {
        body.get_mut("max_tokens").into_iter().for_each(|it| *it = json!(it.as_u64().min(Some(3))))
    };
    fails(limit, |_| (), "stopped at a limit");
    let stop_word = |route: &str, body: &mut Value| {
        if route.ends_with("/completions") {
            body["stop"] = json!(["e"])
        }
    };
    fails(stop_word, |_| (), "the text ends after position");
    let nan = |reply: &mut Value| steps(reply).iter_mut().skip(2).for_each(|step| step["logprob"] = Value::Null);
    fails(|_, _| (), nan, "is not a number");
}

#[test]
fn a_server_that_cannot_parse_its_own_output_fails_and_says_so() {
    let served = Served::plain_words(&["template-with-recipient"], &SHORT);
    served.check(&served.llama_server(&[]).url).args(&FEW).exits(1).says("HTTP 500").says("--skip-chat-parsing");
    served.check(&served.llama_server(&["--skip-chat-parsing"]).url).args(&FEW).exits(0);
}

#[test]
fn a_server_without_log_probabilities_is_held_to_the_greedy_text() {
    let served = Served::plain_words(&[], &SHORT);
    let plain = |flags: &[&str]| {
        let server = served.llama_server(flags);
        (proxy(&server, without_logprobs, |_, _, _| ()), server)
    };
    let (healthy, _server) = plain(&[]);
    served.check(&healthy).args(&OPENAI).exits(0).says("generated tokens matched").says("only its greedy text");
    let (faulty, _server) = plain(&["--rope-freq-base", "1000"]);
    served.check(&faulty).args(&OPENAI).exits(1).says("the token generated after position");
    served.check(&faulty).args(&OPENAI).args(&["--allow-sampler"]).exits(1);

    let folder = Folder::new();
    let texts = folder.write("texts.txt", "The ferry is late\nWhere is my parcel?\n");
    let uncontinued = Served::record_with(&served.gguf, &["--requests", texts.to_str().unwrap()]);
    uncontinued.check(&healthy).args(&OPENAI).exits(4).says("\"max_tokens\"");
}

#[test]
fn a_server_that_goes_on_after_the_end_token_fails() {
    let served = Served::plain_words(&["early-end"], &SHORT);
    let ollama = ollama_with(&[], &[("it", served.modelfile(&served.gguf))]);
    served.check(&ollama.url).args(&FEW).exits(0);
    for (flags, code) in [(&[][..], 0), (&["--override-kv", "tokenizer.ggml.eos_token_id=int:0"], 1)] {
        let server = served.llama_server(flags);
        for api in ["llama-server", "openai"] {
            let printed = served.check(&server.url).args(&FEW).args(&["--api", api]).exits(code).stdout;
            assert_eq!(printed.contains("goes on after the end token"), code == 1, "{printed}");
        }
        served.check(&proxy(&server, without_logprobs, |_, _, _| ())).args(&OPENAI).exits(code);
    }
}

#[test]
fn a_server_that_decodes_speculatively_is_held_to_the_tokens_that_it_drafted() {
    let served = Served::plain_words(&[], &SHORT);
    let server = served.llama_server(&[
        "--spec-type",
        "draft-simple",
        "--model-draft",
        served.gguf.to_str().unwrap(),
        "--draft-p-min",
        "0",
    ]);
    let accepting_a_wrong_draft = proxy(
        &server,
        |_, _| (),
        |_, _, reply| {
            let drafted = steps(reply).iter_mut().filter(|step| step["top_logprobs"] == json!([]));
            drafted.for_each(|step| step["id"] = json!(0));
        },
    );
    for api in ["llama-server", "openai"] {
        served.check(&server.url).args(&FEW).args(&["--api", api]).exits(0).says("speculative decoding");
        let report = served.check(&accepting_a_wrong_draft).args(&FEW).args(&["--api", api]).report(1);
        assert_eq!(failing(&report), ["decode", "chat"]);
    }
}

#[test]
fn a_reference_with_no_continuation_and_no_chat_still_shows_a_sampler_and_a_template() {
    let folder = Folder::new();
    let texts = folder.write("texts.txt", "The ferry is late\nWhere is my parcel?\n");
    let served = Served::plain_words(&[], &["--requests", texts.to_str().unwrap()]);
    served.check(&served.llama_server(&[]).url).exits(0).says("the reference has no continuation");
    let server = served.llama_server(&["--repeat-penalty", "3", "--chat-template", "chatml"]);
    served.check(&server.url).exits(1).says("not the top of the server's own list").says("<|im_start|>user");
    served.check(&server.url).args(&["--allow-sampler", "--skip-path", "chat"]).exits(0);
}

#[test]
fn a_server_that_takes_only_chats_does_not_pass_a_reference_of_texts() {
    let folder = Folder::new();
    let texts = folder.write("texts.txt", "The ferry is late\nWhere is my parcel?\n");
    let served = Served::plain_words(&[], &["--requests", texts.to_str().unwrap()]);
    let server = ollama_with(&[], &[("it", served.modelfile(&served.gguf))]);
    served.check(&server.url).args(&OPENAI).exits(5).says("only chats");
}

#[test]
fn a_template_that_writes_the_date_or_leaves_the_bos_to_the_tokenizer_passes() {
    for (template, caveat) in [
        ("template-with-date", true),
        ("template-with-date-string", false),
        ("template-without-bos", false),
        ("template-with-thinking", false),
        ("template-with-deliberation", false),
    ] {
        let served = Served::plain_words(&[template], &SHORT);
        let server = served.llama_server(&[]);
        let report = served.check(&server.url).args(&FEW).report(0);
        assert!(paths(&report).contains(&("chat", true, 34)), "{template}: {}", report["paths"]);
        assert_eq!(report["narrowed"].to_string().contains("today's date"), caveat, "{template}");
        served.check(&server.url).args(&FEW).args(&OPENAI).exits(0);
        gate!("check", served.gguf, "--reference", served.reference, "--threads", "1").exits(0);
        served.check(&ollama_with(&[], &[("it", served.modelfile(&served.gguf))]).url).args(&FEW).exits(0);
    }
}

#[test]
fn a_list_that_is_answered_wrongly_fails() {
    let served = Served::record(&model("embed.gguf"));
    let (llama, ollama) = (served.llama_server(&[]), ollama(&[("it", &served.gguf)]));
    for (server, api) in [(&llama, "llama-server"), (&llama, "openai"), (&ollama, "ollama"), (&ollama, "openai")] {
        let url = proxy(
            server,
            |_, body| body.get_mut("input").and_then(Value::as_array_mut).into_iter().for_each(|texts| texts.reverse()),
            |_, _, _| (),
        );
        assert_eq!(failing(&served.check(&url).args(&["--api", api, "--tag", "short"]).report(1)), ["batch"], "{api}");
        served.explain(&url).args(&["--api", api, "--tag", "short"]).exits(1).says("how the server batches a list");
    }
}

#[test]
fn an_embedding_server_started_as_serve_with_says_passes_the_built_in_requests() {
    let decoder = changed_gguf("last-pooling");
    // The server's version of WordPiece differs from ours on two texts with accents, which rightly fail.
    let no_accents = ["--tag", "lang:en", "--tag", "edge"];
    for (gguf, flags, tags) in [
        (model("embed.gguf"), &[][..], &no_accents[..]),
        (model("embed.gguf"), &["--normalize", "false"], &no_accents),
        (decoder.join("model.gguf"), &[], &[]),
    ] {
        let served = Served::record_with(&gguf, flags);
        let server = served.llama_server(&[]);
        served.check(&server.url).args(tags).exits(0);
        served.check(&server.url).args(tags).args(&OPENAI).exits(0);
    }
    let served = Served::record(&model("embed.gguf"));
    let server = ollama(&[("it", &served.gguf)]);
    served.check(&server.url).args(&["--tag", "short"]).exits(0);
    // Ollama has its own WordPiece, which really differs on emoji and on special tokens in a text.
    let report = served.explain(&server.url).args(&no_accents).report(1);
    assert_eq!(report["causes"][0]["kind"], "tokens", "{}", report["causes"]);
    let reranker = Served::record_with(&model("rerank.gguf"), &["--task", "rerank"]);
    reranker.check(&reranker.llama_server(&[]).url).exits(0);
}

#[test]
fn an_ollama_without_log_probabilities_is_too_old() {
    let served = Served::plain_words(&[], &SHORT);
    let server = ollama_with(&[], &[("it", served.modelfile(&served.gguf))]);
    served.check(&proxy(&server, without_logprobs, |_, _, _| ())).exits(5).says("too old");
}

#[test]
fn a_router_is_asked_about_the_chosen_model() {
    let served = Served::plain_words(&[], &SHORT);
    let server = llama_router(served.gguf.parent().unwrap());
    let report = served.check(&server.url).args(&FEW).args(&["--model", "model"]).report(0);
    assert_eq!(report["runtime"]["libraries"]["context length"], "1024");
}

#[test]
fn counts_are_of_what_was_asked_and_a_shared_prefix_is_listed_once() {
    let folder = Folder::new();
    let chat = |question: &str| {
        json!({"text": format!("You are a harbour master. Answer in few words. {question}")}).to_string()
    };
    let requests = folder.write("chats.jsonl", ["Who?", "When?", "Why?"].map(chat).join("\n"));
    let served = Served::plain_words(&[], &["--requests", requests.to_str().unwrap()]);
    let server = served.llama_server(&["--rope-freq-base", "100"]);
    let record = gate!("record", "--url", server.url, "--task", "next-token", "--wait", "60", "--requests", requests);
    record.args(&["--positions", "2", "--output"]).arg(&folder.join("new.json")).exits(0).says("6 token positions");

    let printed = served.check(&server.url).exits(1).stdout;
    let rows = printed
        .lines()
        .filter(|line| line.trim_start().starts_with("request-"))
        .map(|line| line.trim_start().split_once(' ').unwrap().1);
    let rows = Vec::from_iter(rows);
    assert_eq!((rows.len(), std::collections::HashSet::<_>::from_iter(&rows).len()), (8, 8), "{printed}");
}
