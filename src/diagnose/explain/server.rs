//! Suggests changes to a server's flags. We cannot try them, so the only evidence is its answers and its metadata.

use crate::gate::{Cause, CauseKind};
use crate::settings::Api;
use crate::util::scientific;
use crate::verdict::{JudgedRun, truncated_texts};

/// A mean drift above this is more than 16-bit arithmetic or 8-bit weights can cause.
const ANOTHER_MODEL: f64 = 0.05;

/// How to make a server accept longer texts, serve the right weights, and compute in float32.
struct Flags {
    length: &'static str,
    weights: &'static str,
    arithmetic: &'static str,
}

fn flags(api: Api) -> Flags {
    match api {
        Api::LlamaServer => Flags {
            length: "start it with a larger --ctx-size; \
                     for embedding or reranking, raise --batch-size and --ubatch-size too",
            weights: "point --model at the reference's weights, in F16 or higher precision",
            arithmetic: "start it with --flash-attn off -ctk f32 -ctv f32, and on CUDA with NVIDIA_TF32_OVERRIDE=0",
        },
        Api::Ollama => Flags {
            length: "set num_ctx in its Modelfile, or OLLAMA_CONTEXT_LENGTH, to the reference's length",
            weights: "pull a tag with higher precision, such as fp16, or `ollama create` one from the reference's GGUF",
            arithmetic: "start it with OLLAMA_FLASH_ATTENTION=0 and OLLAMA_KV_CACHE_TYPE=f16",
        },
        Api::Vllm => Flags {
            length: "start it with --max-model-len set to the reference's length",
            weights: "serve the reference's checkpoint and --revision, without --quantization",
            arithmetic: "start it with --dtype float32 (auto uses 16 bits) and --kv-cache-dtype auto",
        },
        Api::Tei => Flags {
            length: "set the model's max_seq_length to the reference's, and --max-batch-tokens at least as high",
            weights: "point --model-id and --revision at the reference's checkpoint",
            arithmetic: "start it with --dtype float32; its tanh GELU still causes a small drift",
        },
        Api::Openai | Api::Systemone => Flags {
            length: "raise the server's token limit to the reference's, or truncate texts before sending them",
            weights: "serve the reference's weights, unquantized",
            arithmetic: "start the server in float32",
        },
    }
}

pub fn truncation(first: &JudgedRun) -> Option<Cause> {
    let (api, evidence) = first.run().runtime.api.zip(truncated_texts(first.run(), &first.verdict().scores))?;
    Some(Cause::new(CauseKind::Tokens, evidence, flags(api).length))
}

/// The cause when the tokens match and repeated runs agree.
pub fn remainder(first: &JudgedRun) -> Option<Cause> {
    let (runtime, scores) = (&first.run().runtime, &first.verdict().scores);
    let (flags, off) = (flags(runtime.api?), format!("the max drift is {}", scientific(scores.max_abs_dp)));
    let mut claims = ["model type", "model"].into_iter().filter_map(|name| runtime.libraries.get(name));
    if let Some(claim) = claims.find(|claim| names_quantized(claim)) {
        let evidence = format!("{off}, and the server reports {claim}, which is quantized");
        return Some(Cause::new(CauseKind::Weights, evidence, flags.weights));
    }
    if scores.mean_abs_dp > ANOTHER_MODEL {
        let evidence = format!("{off}, too large for rounding error: the weights are probably different");
        return Some(Cause::new(CauseKind::Weights, evidence, flags.weights).suspected());
    }
    if let Some(kind) = runtime.libraries.get("model type").filter(|kind| kind.contains("16")) {
        let evidence = format!("{off}, and the server reports that it computes in {kind}");
        return Some(Cause::new(CauseKind::Arithmetic, evidence, flags.arithmetic).suspected());
    }
    let evidence = format!("{off}, and the server reports too little to tell whether weights or arithmetic cause it");
    let next = format!("to rule out arithmetic, {}; if it still fails, {}", flags.arithmetic, flags.weights);
    Some(Cause::new(CauseKind::Unknown, evidence, &next))
}

/// `Q4_K_M`, `IQ2_XS`, `model-q8_0.gguf`, `AWQ` and the like.
fn names_quantized(claim: &str) -> bool {
    let is_type = |word: &str| {
        let bits = word.strip_prefix('i').unwrap_or(word).strip_prefix('q');
        bits.is_some_and(|bits| bits.parse::<u8>().is_ok_and(|bits| bits <= 8))
            || ["awq", "gptq", "int4", "int8", "fp8"].contains(&word)
    };
    claim.rsplit('/').next().unwrap_or(claim).to_lowercase().split(|c: char| !c.is_ascii_alphanumeric()).any(is_type)
}
