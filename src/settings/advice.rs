//! The flags and keys with which each server changes what a reference depends on.

use super::Api;

pub struct Advice {
    pub context: &'static str,
    /// The length at which texts are truncated.
    pub length: &'static str,
    pub weights: &'static str,
    pub template: &'static str,
    pub sampler: &'static str,
    pub kv_cache: &'static str,
    pub rope: &'static str,
    pub pooling: &'static str,
    pub normalize: &'static str,
    pub arithmetic: &'static str,
}

const ANY_SERVER: Advice = Advice {
    context: "raise its context size (llama-server's --ctx-size, Ollama's num_ctx, vLLM's --max-model-len)",
    length: "raise the server's token limit to the reference's, or truncate texts before sending them",
    weights: "serve the reference's weights",
    template: "give it the model's own chat template",
    sampler: "turn off its repeat penalty and stop words",
    kv_cache: "give it a KV cache of 16 bits",
    rope: "remove its RoPE settings, and serve the reference's file",
    pooling: "give it the reference's pooling",
    normalize: "make it normalize as the reference does, or record with --normalize to match it",
    arithmetic: "start the server in float32",
};

impl Advice {
    pub fn of(api: Api) -> Self {
        match api {
            Api::LlamaServer => Self {
                context: "start it with a larger --ctx-size (-c), \
                          and with --kv-unified so that its slots do not divide that",
                length: "start it with a larger --ctx-size; \
                         for embedding or reranking, raise --batch-size and --ubatch-size too",
                weights: "point its --model at the reference's weights",
                template: "start it on the reference's GGUF as 'serve with' says, with no --chat-template",
                sampler: "start it without --repeat-penalty, --presence-penalty, --frequency-penalty, \
                          --dry-multiplier, --logit-bias or --reverse-prompt",
                kv_cache: "start it without --cache-type-k and --cache-type-v (-ctk, -ctv)",
                rope: "start it without --rope-freq-base, --rope-scale or --rope-scaling, on the reference's GGUF",
                pooling: "start it with the reference's --pooling",
                normalize: "start it with --embd-normalize 2 to normalize or -1 not to; \
                            if clients choose, pass --normalize",
                arithmetic: "start it with --flash-attn off -ctk f32 -ctv f32, and on CUDA with NVIDIA_TF32_OVERRIDE=0",
            },
            Api::Ollama => Self {
                context: "set `PARAMETER num_ctx` in its Modelfile, or OLLAMA_CONTEXT_LENGTH",
                length: "set num_ctx in its Modelfile, or OLLAMA_CONTEXT_LENGTH, to the reference's length",
                weights: "`ollama create` a model from the reference's GGUF",
                template: "give its Modelfile the TEMPLATE under 'serve with', or the model's own",
                sampler: "set `PARAMETER repeat_penalty 1` in its Modelfile, and remove its stop words",
                kv_cache: "start it with OLLAMA_KV_CACHE_TYPE=f16",
                rope: "`ollama create` a model from the reference's GGUF",
                pooling: "convert its GGUF again with the reference's pooling_type",
                normalize: "Ollama's /api/embed always normalizes, so record with --normalize true",
                arithmetic: "start it with OLLAMA_FLASH_ATTENTION=0 and OLLAMA_KV_CACHE_TYPE=f16",
            },
            Api::Vllm => Self {
                context: "start it with a larger --max-model-len",
                length: "start it with --max-model-len set to the reference's length",
                weights: "serve the reference's checkpoint and --revision, without --quantization",
                template: "start it without --chat-template",
                sampler: "start it with --generation-config vllm",
                kv_cache: "start it with --kv-cache-dtype auto",
                rope: "remove the RoPE keys from its --hf-overrides",
                pooling: "set the reference's pooling in its --pooler-config",
                normalize: "set use_activation in its --pooler-config; if clients choose, pass --normalize",
                arithmetic: "start it with --dtype float32 (auto uses 16 bits) and --kv-cache-dtype auto",
            },
            Api::Tei => Self {
                length: "set the model's max_seq_length to the reference's, and --max-batch-tokens at least as high",
                weights: "point --model-id and --revision at the reference's checkpoint",
                pooling: "start it with the reference's --pooling",
                normalize: "TEI normalizes unless a request says not to; if its clients do, pass --normalize false",
                arithmetic: "start it with --dtype float32; its tanh GELU still causes a small drift",
                ..ANY_SERVER
            },
            Api::Kserve => Self {
                weights: "put the reference's graph in its model repository, and check which version it serves",
                arithmetic: "turn off TF32, float16 and TensorRT in the model's config",
                ..ANY_SERVER
            },
            Api::Openai | Api::Systemone => ANY_SERVER,
        }
    }
}
