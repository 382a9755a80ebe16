//! Each way to set a real server up wrongly fails, and `explain` names its true cause.

use crate::generating::{FEW, OPENAI};
use crate::model_servers::*;
use crate::small_models::*;
use crate::support::*;

/// Its only causes are of these kinds, and the first one's evidence or advice has these words.
#[track_caller]
fn blames(explain: Invocation, kinds: &[&str], words: &[&str]) {
    let causes = explain.report(1)["causes"].take();
    assert_eq!(
        Vec::from_iter(causes.as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap())),
        kinds,
        "{causes}"
    );
    words.iter().for_each(|words| assert!(causes[0].to_string().contains(words), "no {words:?} in {causes}"));
}

#[test]
fn llama_servers_wrong_flags_are_named() {
    let served = Served::plain_words(&[], &[]);
    let faults: [(&[&str], &str, &[&str]); 7] = [
        (&["--chat-template", "chatml"], "template", &["<|im_start|>user", "USER: ", "--chat-template"]),
        (&["--ctx-size", "256"], "context", &["--ctx-size", "--set context"]),
        (&["--repeat-penalty", "3"], "sampler", &["--repeat-penalty", "--allow-sampler"]),
        (&["-ctk", "q4_0", "-ctv", "q4_0"], "cache", &["a q4_0 KV cache", "confirmed"]),
        (&["--rope-freq-base", "1000"], "rope", &["llama.rope.freq_base", "1000 in place of 10000", "confirmed"]),
        (&["--rope-freq-base", "33000"], "rope", &["llama.rope.freq_base) of", "confirmed"]),
        (&["--rope-scale", "4"], "rope", &["linear RoPE scaling by 4", "confirmed"]),
    ];
    for (flags, kind, words) in faults {
        let server = served.llama_server(flags);
        blames(served.explain(&server.url).args(&FEW), &[kind], words);
        blames(served.explain(&server.url).args(&FEW).args(&OPENAI), &[kind], &[]);
    }
}

#[test]
fn without_the_model_the_suspects_are_only_listed() {
    let served = Served::plain_words(&[], &["--skip-path", "long-context"]);
    let server = served.llama_server(&["-ctk", "q4_0", "-ctv", "q4_0"]);
    let explain = gate!("explain", "--reference", served.reference, "--url", server.url, "--wait", "60");
    blames(explain.args(&FEW), &["unknown"], &["a quantized KV cache", "RoPE", "none was tested", "name the model"]);
}

#[test]
fn ollamas_defaults_and_wrong_settings_are_named() {
    let (served, other_base) = (
        Served::plain_words(&["long-context"], &[]),
        Served::plain_words(&["long-context", "halved-rope-base"], &["--skip-path", "long-context"]),
    );
    let modelfiles = [
        ("no-template", served.modelfile_without("TEMPLATE")),
        ("bare-template", served.modelfile_without("TEMPLATE") + "\nTEMPLATE \"{{ .Prompt }}\""),
        ("usual-context", served.modelfile_without("num_ctx")),
        ("usual-sampler", served.modelfile_without("repeat_penalty")),
        ("other-base", served.modelfile(&other_base.gguf)),
    ];
    let faults: [(&str, &[&str]); 5] = [
        ("template", &["USER: ", "TEMPLATE"]),
        ("template", &["USER: ", "TEMPLATE"]),
        ("context", &["truncated the prompt to 4096 tokens", "num_ctx", "--set context"]),
        ("sampler", &["repeat_penalty 1", "--allow-sampler"]),
        ("rope", &["llama.rope.freq_base is 5000, and was 10000"]),
    ];
    let server = ollama_with(&[], &modelfiles);
    for ((name, _), (kind, words)) in modelfiles.iter().zip(faults) {
        blames(served.explain(&server.url).args(&FEW).args(&["--model", name]), &[kind], words);
        blames(served.explain(&server.url).args(&OPENAI).args(&["--model", name]), &[kind], &[]);
    }
    let check = |name: &str| served.check(&server.url).args(&FEW).args(&["--model", name]);
    check("usual-sampler").args(&["--allow-sampler", "--tag", "continued"]).exits(0).says("--allow-sampler");
    check("usual-context").args(&["--tag", "continued"]).exits(1).says("its context is 4096 tokens");
    check("usual-context").args(&["--skip-path", "long-context"]).exits(0);
}

#[test]
fn ollamas_quantized_cache_is_named() {
    let served = Served::plain_words(&[], &["--skip-path", "long-context"]);
    let variables = [("OLLAMA_FLASH_ATTENTION", "1"), ("OLLAMA_KV_CACHE_TYPE", "q4_0")];
    let server = ollama_with(&variables, &[("it", served.modelfile(&served.gguf))]);
    blames(served.explain(&server.url).args(&FEW), &["cache"], &["a q4_0 KV cache", "OLLAMA_KV_CACHE_TYPE"]);
}

#[test]
fn a_changed_header_is_named_from_the_file_that_the_server_has() {
    let (served, changed) = (Served::plain_words(&[], &["--skip-path", "long-context"]), changed_gguf("plain-words"));
    change("halved-rope-base", changed.join("model.gguf"));
    let server = llama_server(&changed.join("model.gguf"), &[]);
    let explain = gate!("explain", changed, "--reference", served.reference, "--url", server.url, "--wait", "60");
    blames(explain.args(&FEW), &["weights"], &["llama.rope.freq_base is 5000, and was 10000"]);
}

#[test]
fn other_pooling_and_normalizing_are_named() {
    let (served, short) = (Served::record(&model("embed.gguf")), ["--tag", "short"]);
    blames(
        served.explain(&served.llama_server(&["--pooling", "cls"]).url),
        &["pooling"],
        &["cls pooling", "confirmed"],
    );
    let unnormalized = served.llama_server(&["--embd-normalize", "-1"]);
    blames(served.explain(&unnormalized.url), &["pooling"], &["norms differ", "--embd-normalize"]);
    served.check(&unnormalized.url).args(&short).args(&["--normalize", "true"]).exits(0);

    let cls = changed_gguf_of("cls-pooling", "embed");
    let server = ollama(&[("mean", &served.gguf), ("cls", &cls.join("model.gguf"))]);
    blames(
        served.explain(&server.url).args(&short).args(&["--model", "cls"]),
        &["pooling"],
        &["pooling_type is 2, and was 1"],
    );
    let raw = Served::record_with(&served.gguf, &["--normalize", "false"]);
    blames(raw.explain(&server.url).args(&short).args(&["--model", "mean"]), &["pooling"], &["always normalizes"]);
}

#[test]
fn a_claim_of_other_weights_fails_under_any_budget_unless_the_caller_allows_it() {
    let (served, half) =
        (Served::plain_words(&["q8_0"], &["--skip-path", "long-context"]), changed_gguf("plain-words"));
    change("f16", half.join("model.gguf"));
    let (llama, ollama) = (
        llama_server(&half.join("model.gguf"), &[]),
        ollama_with(&[], &[("it", served.modelfile(&half.join("model.gguf")))]),
    );
    let loose = ["--tolerance", "0.5", "--max-flip-rate", "0.5"];
    for url in [&llama.url, &ollama.url] {
        let check = || served.check(url).args(&FEW).args(&loose);
        check().exits(1).says("the reference's are Q8_0").says("--allow-other-weights");
        check().arg(&served.gguf).exits(1).says("the model's are Q8_0");
        check().arg("--allow-other-weights").exits(0).says("may have other weights");
        check().arg(&half.join("model.gguf")).exits(0);
    }
    // A reference from the last release has only the types of its weights.
    let folder = Folder::copy_of(served.reference.parent().unwrap());
    let older = folder.edit("reference.json", |run| _ = run["package"].as_object_mut().unwrap().remove("weight_bytes"));
    llama.check(&older).args(&FEW).args(&loose).exits(1).says("bits each");
}
