"""The routes of vLLM 0.35.0 that driftgate uses, with its defaults."""

from served import RequestError, activate, log_softmax

MAX_LOGPROBS = 20


def refuse(message):
    raise RequestError(400, {"error": {"message": message, "type": "BadRequestError", "code": 400}})


def indexed(results):
    return {"data": [{"index": index} | result for index, result in enumerate(results)]}


def routes(model):
    def within_limit(ids, output=0):
        if len(ids) + output > model.limit:
            refuse(f"This model's maximum context length is {model.limit} tokens.")
        return ids

    def each(inputs):
        return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs

    def pooled(body):
        # Unlike TEI, it reads the model's problem_type.
        is_multi_label = model.config.get("problem_type") == "multi_label_classification"
        for ids in each(body["input"]):
            logits = model.run(within_limit(ids))
            yield activate(logits, is_multi_label) if body.get("use_activation", True) else logits

    def tokenize(body):
        is_chat = "messages" in body
        text = model.chat(body["messages"]) if is_chat else body["prompt"]
        ids = model.encode(text, special=body.get("add_special_tokens", not is_chat)).ids
        return {"count": len(ids), "max_model_len": model.limit, "tokens": ids}

    def top(row, most, *also):
        if most > MAX_LOGPROBS:
            refuse(f"Requested sample logprobs of {most}, which is greater than max allowed: 20")
        return {int(token): row[token] for token in [*also, *(-row).argsort()[:most]]}

    def generate(prompt, body, most):
        """Each token with its log-probability and its top-k, and the rest of the reply."""
        ids, steps, reason = list(within_limit(prompt, body["max_tokens"])), [], "length"
        while len(steps) < body["max_tokens"] and reason == "length":
            row = log_softmax(model.run(ids))[-1]
            ids.append(int(row.argmax()))
            listed = {f"token_id:{token}": value for token, value in top(row, most).items()}
            steps.append((f"token_id:{ids[-1]}", row.max(), listed))
            reason = "stop" if ids[-1] == model.config["eos_token_id"] else reason
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(steps)}
        return steps, {"finish_reason": reason}, usage

    def completions(body):
        choices, most = [], body["logprobs"]
        for index, prompt in enumerate(each(body["prompt"])):
            ids = model.encode(prompt).ids if isinstance(prompt, str) else prompt
            steps, choice, usage = generate(ids, body, most)
            fields = ["tokens", "token_logprobs", "top_logprobs"]
            choice["logprobs"] = dict(zip(fields, map(list, zip(*steps, strict=True)), strict=True))
            if "prompt_logprobs" in body:
                choice["prompt_logprobs"] = [None] + [
                    {token: {"logprob": it} for token, it in top(row, most, following).items()}
                    for row, following in zip(log_softmax(model.run(ids)), ids[1:], strict=False)
                ]
            choices.append(choice | {"index": index, "text": ""})
        return {"choices": choices, "usage": usage}

    def chat(body):
        steps, choice, usage = generate(tokenize(body)["tokens"], body, body["top_logprobs"])
        content = [
            {
                "token": token,
                "logprob": logprob,
                "top_logprobs": [{"token": it, "logprob": value} for it, value in listed.items()],
            }
            for token, logprob, listed in steps
        ]
        choice |= {"index": 0, "message": {"content": ""}, "logprobs": {"content": content}}
        return {"choices": [choice], "usage": usage}

    def embeddings(body):
        def vector(ids):
            if isinstance(ids, str):
                ids = model.encode(ids, most=model.limit).ids
            return model.embed(within_limit(ids), body.get("use_activation", True))

        return indexed({"embedding": vector(it)} for it in each(body["input"]))

    def classify(body):
        return indexed(
            {"label": model.labels[it.argmax()], "probs": it.tolist(), "num_classes": len(it)}
            for it in pooled(body)
        )

    def rerank(body):
        if body.get("truncate_prompt_tokens", 0) > model.limit:
            refuse("truncate_prompt_tokens value is greater than max_model_len")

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
        "/detokenize": lambda body: {"prompt": model.decode(body["tokens"])},
        "/v1/chat/completions": chat,
        "/v1/completions": completions,
        "/v1/embeddings": embeddings,
        "/classify": classify,
        "/pooling": lambda body: indexed({"data": it.tolist()} for it in pooled(body)),
        "/rerank": rerank,
    }
