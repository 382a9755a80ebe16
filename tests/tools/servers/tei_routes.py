"""The routes of text-embeddings-inference 1.9.3 that driftgate uses, with its defaults."""

from served import RequestError, activate

MAX_CLIENT_BATCH = 4


def routes(model):
    def encode(body, first, second=None):
        if not first and not second:
            raise RequestError(400, {"error": "`inputs` cannot be empty", "error_type": "Empty"})
        cuts = body.get("truncate", True)
        encoding = model.encode(first, second, most=model.limit if cuts else None)
        if len(encoding.ids) > model.limit:
            message = f"`inputs` must have less than {model.limit} tokens"
            raise RequestError(422, {"error": message, "error_type": "Validation"})
        return encoding

    def scores(body, *texts):
        encoding = encode(body, *texts)
        logits = model.run(encoding.ids, encoding.type_ids)
        return logits if body.get("raw_scores") else activate(logits)

    def best_first(results):
        return sorted(results, key=lambda it: -it["score"])

    def labelled(body, texts):
        named = zip(model.labels, scores(body, *texts), strict=True)
        return best_first({"label": label, "score": score} for label, score in named)

    def within_batch(inputs):
        if len(inputs) > MAX_CLIENT_BATCH:
            raise RequestError(422, {"error": "batch size > maximum allowed batch size"})
        return inputs

    def predict(body):
        inputs = body["inputs"]
        if isinstance(inputs, str):
            return labelled(body, [inputs])
        if isinstance(inputs[0], str):
            return labelled(body, inputs)
        return [labelled(body, texts) for texts in within_batch(inputs)]

    def rerank(body):
        return best_first(
            {"index": index, "score": scores(body, body["query"], text)[0]}
            for index, text in enumerate(within_batch(body["texts"]))
        )

    def embed(body):
        texts = [body["inputs"]] if isinstance(body["inputs"], str) else body["inputs"]
        normalize = body.get("normalize", True)
        return [model.embed(encode(body, text).ids, normalize) for text in within_batch(texts)]

    kind = {0: "embedding", 1: "reranker"}.get(len(model.labels), "classifier")
    info = {
        "model_id": "org/served",
        "model_sha": "0d124dc",
        "model_dtype": "float16",
        "model_type": {kind: {"pooling": "mean"} if kind == "embedding" else {}},
        "max_input_length": model.limit,
        "max_client_batch_size": MAX_CLIENT_BATCH,
        "auto_truncate": True,
        "version": "1.9.3",
    }
    return {
        "/health": lambda _: "",
        "/info": lambda _: info,
        "/tokenize": lambda body: [[{"id": token} for token in model.encode(body["inputs"]).ids]],
        "/embed": embed,
        "/predict": predict,
        "/rerank": rerank,
    }
