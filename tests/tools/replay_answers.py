"""replay_answers.py REFERENCE [STATEMENT]: a --command that answers from a gzipped reference.
STATEMENT may change `answer`, and knows `asked`, the number of requests before this one."""

import gzip
import json
import sys

with gzip.open(sys.argv[1]) as file:
    cases = [json.loads(line) for line in file]
for asked, line in enumerate(sys.stdin):
    case = next(case for case in cases if case["request"] == json.loads(line))
    answer = json.loads(json.dumps(case.get("expected") or {"error": case["error"]}))
    if "error" not in answer:
        exec("".join(sys.argv[2:]), {"answer": answer, "asked": asked})
    print(json.dumps(answer), flush=True)
