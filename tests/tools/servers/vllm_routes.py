"""The routes of vLLM 0.35.0 that driftgate uses, with its defaults."""

from served import RequestError, activate, log_softmax

MAX_LOGPROBS = 20


def refuse(message):
    raise RequestError(400, {"error": {"message": message, "type": "BadRequestError", "code": 400}})


def routes(model):
    def within_limit(ids, output=0):
        if len(ids) + output > model.limit:
            refuse(f"This model's maximum context length is {model.limit} tokens.")
        return ids

    def pooled(body):
        logits = model.run(within_limit(body["input"]))
        return activate(logits) if body.get("use_activation", True) else logits

    def tokenize(body):
        is_chat = "messages" in body
        text = model.chat(body["messages"]) if is_chat else body["prompt"]
        ids = model.encode(text, special=body.get("add_special_tokens", not is_chat)).ids
        return {"count": len(ids), "max_model_len": model.limit, "tokens": ids}

    def completions(body):
        ids, most = within_limit(body["prompt"], body["max_tokens"]), body["logprobs"]
        if most > MAX_LOGPROBS:
            refuse(f"Requested sample logprobs of {most}, which is greater than max allowed: 20")
        rows = log_softmax(model.run(ids))

        def top(row, *also):
            return {int(token): row[token] for token in [*also, *(-row).argsort()[:most]]}

        of_prompt = [
            {token: {"logprob": value} for token, value in top(row, following).items()}
            for row, following in zip(rows, ids[1:], strict=False)
        ]
        last = {f"token_id:{token}": value for token, value in top(rows[-1]).items()}
        choice = {"index": 0, "text": "", "prompt_logprobs": [None, *of_prompt]}
        return {"choices": [choice | {"logprobs": {"top_logprobs": [last]}}]}

    def embeddings(body):
        ids = body["input"]
        if isinstance(ids[0], str):
            ids = model.encode(ids[0], most=model.limit).ids
        vector = model.embed(within_limit(ids), body.get("use_activation", True))
        return {"data": [{"index": 0, "embedding": vector}]}

    def classify(body):
        probs = pooled(body)
        result = {"index": 0, "label": model.labels[probs.argmax()], "probs": probs.tolist()}
        return {"data": [result | {"num_classes": len(probs)}]}

    def rerank(body):
        def result(index, text):
            pair = model.encode(body["query"], text, most=body.get("truncate_prompt_tokens"))
            logit = model.run(within_limit(pair.ids), pair.type_ids)
            score = activate(logit) if body.get("use_activation", True) else logit
            return {"index": index, "document": {"text": text}, "relevance_score": score[0]}

        results = [result(index, text) for index, text in enumerate(body["documents"])]
        return {"results": sorted(results, key=lambda it: -it["relevance_score"])}

    card = {"id": "served", "owned_by": "vllm", "root": "org/served", "max_model_len": model.limit}
    return {
        "/health": lambda _: "",
        "/version": lambda _: {"version": "0.35.0"},
        "/v1/models": lambda _: {"object": "list", "data": [card]},
        "/tokenize": tokenize,
        "/v1/completions": completions,
        "/v1/embeddings": embeddings,
        "/classify": classify,
        "/pooling": lambda body: {"data": [{"index": 0, "data": pooled(body).tolist()}]},
        "/rerank": rerank,
    }
