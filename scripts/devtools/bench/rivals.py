"""What a team would write in place of `driftgate check`, up to the answers: it compares nothing."""

import argparse
import json
from pathlib import Path

import numpy as np
import onnxruntime

BATCH = 32


def embed(folder: Path, texts: list[str], options: onnxruntime.SessionOptions) -> np.ndarray:
    # Imported here, so that the classifier does not wait for PyTorch.
    from sentence_transformers import SentenceTransformer

    runtime = {"provider": "CPUExecutionProvider", "session_options": options}
    model = SentenceTransformer(str(folder), backend="onnx", model_kwargs=runtime)
    return model.encode(texts, batch_size=BATCH)


def classify(folder: Path, texts: list[str], options: onnxruntime.SessionOptions) -> np.ndarray:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(512)
    tokenizer.enable_padding()
    session, logits = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options), []
    for start in range(0, len(texts), BATCH):
        batch = tokenizer.encode_batch(texts[start : start + BATCH])
        ids, mask = [it.ids for it in batch], [it.attention_mask for it in batch]
        logits += session.run(None, {"input_ids": np.array(ids), "attention_mask": np.array(mask)})
    weights = np.exp(np.concatenate(logits))
    return weights / weights.sum(axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["embed", "classify"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", type=Path, help="a JSON array")
    parser.add_argument("answers", type=Path, help="the .npy file to write")
    parser.add_argument("--threads", type=int, required=True)
    arguments, options = parser.parse_args(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    answer = embed if arguments.task == "embed" else classify
    texts = json.loads(arguments.texts.read_text())
    np.save(arguments.answers, answer(arguments.folder, texts, options))


if __name__ == "__main__":
    main()
