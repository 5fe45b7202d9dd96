"""Real public files, where RLHF_PUBLIC_DATA names a folder of them. They are not in the project."""

import os
import re
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("RLHF_PUBLIC_DATA", "/nonexistent"))
ALL, NO_PAIRS = ("sft", "pairs", "prompts"), ("sft", "prompts")
PANDALM = "data.columns.winner=annotator1 data.winners=[1,2,0] data.skip_bad_rows=true"
FILES = [
    ("sentiment/sft.jsonl", 2000, NO_PAIRS),
    ("sentiment/pairs.train.jsonl", 2000, ALL),
    ("sentiment/pairs.test.jsonl", 428, ALL),
    ("sentiment/prompts.train.jsonl", 2000, ["prompts"]),
    ("sentiment/prompts.test.jsonl", 256, ["prompts"]),
    ("sst2/train.tsv.gz data.columns.text=sentence", 60614, NO_PAIRS),
    ("sst2/test.tsv data.columns.text=sentence", 872, NO_PAIRS),
    ("hh_rlhf/harmless-base.test.jsonl.gz", 2273, ALL),
    ("hh_rlhf/helpful-base.test.jsonl.gz", 2351, ALL),
    ("webgpt/webgpt.test.json", 900, ALL),
    # Six of its answers are the JSON value true.
    (f"pandalm/testset-v1.json {PANDALM}", 974, ALL),
    ("pku_saferlhf/train_sample.json", 32, ALL),
    ("gsm8k/train.jsonl.gz", 7473, NO_PAIRS),
    ("gsm8k/test.jsonl", 1319, NO_PAIRS),
    ("dolly/dolly_subset.jsonl.gz", 4198, NO_PAIRS),
    ("alpaca/alpaca_en_demo.json", 996, NO_PAIRS),
    ("sharegpt/dpo_en_demo.json", 299, ALL),
    ("sharegpt/dummy_conversation.json", 500, NO_PAIRS),
    ("openai_messages/samsum_train.jsonl", 79, NO_PAIRS),
]


@pytest.mark.slow
@pytest.mark.skipif(not FOLDER.is_dir(), reason="RLHF_PUBLIC_DATA is not set")
@pytest.mark.parametrize(("source", "rows", "kinds"), FILES, ids=[x[0].split()[0] for x in FILES])
def test_every_row_is_accounted_for(load, source, rows, kinds):
    name, *settings = source.split()
    for kind in kinds:
        data = load(FOLDER / name, *settings, kind=kind, limit=10**6)
        print(kind, data.summary)
        counts = re.search(
            r"(\d+) rows read (\d+) kept.* (\d+) dropped", data.summary.replace(",", "")
        )
        read, kept, dropped = map(int, counts.groups())
        assert read == kept + dropped == rows and kept == len(data.train) > 0.7 * rows
