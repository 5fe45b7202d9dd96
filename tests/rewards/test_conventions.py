"""Reward functions as they are written for TRL, trlX, OpenRLHF and verl, and files of them."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

import rlhf
from rlhf.checkpoint.upgrade import rules_of
from rlhf.cli import main
from rlhf.user_code.locate import check_named_functions
from tests.rewards.conftest import ITEMS
from tests.support import tiny
from tests.support.ranks import error_of


def with_columns(**columns):
    return [
        replace(x, columns={k: v[row] for k, v in columns.items()}) for row, x in enumerate(ITEMS)
    ]


def test_verls_batch_form(score):
    def batch(data_sources, solution_strs, ground_truths, extra_infos, score=2.0):
        assert data_sources == ["a", "b"] and extra_infos == [{"n": 1}, {"n": 2}]
        pairs = zip(solution_strs, ground_truths, strict=True)
        return [{"score": score * (a == b), "acc": a == b} for a, b in pairs]

    items = with_columns(
        data_source=["a", "b"],
        reward_model=[{"ground_truth": " bad"}] * 2,
        extra_info=[{"n": 1}, {"n": 2}],
        score=[9, 9],
    )
    assert score(batch, items=items).logged == {"batch": [0, 2], "batch/acc": [0, 1]}


@pytest.mark.parametrize(
    ("columns", "setting", "expected"),
    [
        ({"answer": "4"}, None, "4"),
        ({"answer": r"\boxed{4}", "label": None}, None, r"\boxed{4}"),
        ({"answer": "4", "label": "4"}, None, "4"),
        ({"answer": "So\n#### 4", "ground_truth": "4"}, None, "4"),
        ({"answer": "So\n#### 4"}, "answer", "So\n#### 4"),
        ({"answer": "4", "label": 1}, "answer", "4"),
        ({"answer": "5", "Target": "4"}, "Target", "4"),
    ],
)
def test_the_column_of_the_ground_truth(score, columns, setting, expected):
    items = with_columns(**{name: [value] * 2 for name, value in columns.items()})
    for function in (
        lambda solution_str, ground_truth: ground_truth == expected,
        lambda queries, labels: [x == expected for x in labels],
    ):
        scores = score(function, f"reward.ground_truth={setting or 'null'}", items=items)
        assert scores.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("columns", "readings"),
    [
        ({"answer": "Two and two.\n#### 4"}, "whole worked solution"),
        ({"answer": r"We add them, and get $\boxed{4}$."}, "whole worked solution"),
        ({"answer": "4", "label": 1}, "'label' or 'answer'"),
        ({"answer": "4", "labels": [7, 9]}, "'labels' or 'answer'"),
        ({"solution": "4"}, "empty or one of the columns solution"),
    ],
)
def test_a_ground_truth_with_two_readings_is_refused(score, columns, readings):
    items = with_columns(**{name: [value] * 2 for name, value in columns.items()})
    message = error_of(lambda: score(lambda queries, labels: list(map(len, labels)), items=items))
    assert readings in message and "reward.ground_truth" in message
    assert score(lambda completions, **kwargs: [1, 1], items=items).tolist() == [1, 1]
    assert score(lambda queries, labels: [1, 1], items=items).tolist() == [1, 1]


def test_a_run_of_an_earlier_release_keeps_its_ground_truth(score, monkeypatch):
    monkeypatch.setattr("rlhf.job.TODAY", rules_of("0d0596d"))
    items = with_columns(label=["So\n#### 4"] * 2, answer=["4"] * 2)
    assert score(lambda queries, labels: list(map(len, labels)), items=items).tolist() == [9, 9]


def test_a_checker_takes_the_column_that_the_setting_names(score):
    items, checker = with_columns(answer=["", ""], gold=["good good"] * 2), rlhf.rewards.exact_match
    assert score(checker, "reward.ground_truth=gold", items=items).tolist() == [1, 0]
    assert "no data column" in error_of(score, checker, "reward.ground_truth=gold")
    assert "no effect" in error_of(score, lambda responses: 0, "reward.ground_truth=answer")


def test_any_function_can_take_finished_and_final_answers(score):
    items = [replace(x, response="<think>3</think> 4") for x in with_columns(answer=[4, 4])]
    items[1] = replace(items[1], finished=False)
    for function in (
        lambda responses, finished: finished,
        lambda solution_str, finished: finished,
        lambda completions, **kwargs: kwargs["finished"],
        lambda final_answers: [x == "4" for x in final_answers],
        rlhf.rewards.numeric_match,
        rlhf.rewards.exact_match,
    ):
        assert score(function, items=items).tolist() == [1, 0]

    items = [replace(x, columns={"answer": 4, "finished": "yes"}) for x in items]
    assert score(rlhf.rewards.numeric_match, items=items).tolist() == [1, 0]
    assert "data's column" in error_of(lambda: score(lambda responses, finished: 0, items=items))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_checker_that_a_function_calls_knows_what_was_cut_off(score, workers):
    checker, (done, cut) = rlhf.rewards.numeric_match, with_columns(answer=[4, 4])
    done = replace(done, response="<muse>\\boxed{3}</muse>4", answer="4")
    items = [done, replace(cut, response=" So far 4", finished=False)]

    async def trl(completions, answer):
        return checker([x.strip() for x in completions], answer)

    def verl(solution_str, ground_truth):
        return checker([solution_str], [ground_truth])[0]

    for function in (trl, verl):
        assert score(function, f"reward.workers={workers}", items=items).tolist() == [1, 0]
    assert checker([" So far 4"], [4]) == [1]


def test_a_column_named_outputs(score, notes):
    items = with_columns(outputs=["wrong", " bad"])

    def matches(a, b):
        return [x == y for x, y in zip(a, b, strict=True)]

    for function in (
        lambda completions, outputs: matches(completions, outputs),
        lambda completions, **kwargs: matches(completions, kwargs["outputs"]),
        lambda responses, outputs: matches(responses, outputs),
    ):
        assert score(function, items=items).tolist() == [0, 1]

    def trl(prompts, completions, outputs):
        return matches(prompts, ["w1", "w2"])  # not rendered, as they would be for trlX

    assert score(trl, items=items).tolist() == [1, 1]
    assert "could be the data's column" in error_of(
        lambda: score(lambda outputs, **kwargs: [0, 0], items=items)
    )
    assert not any("'outputs'" in note for note in notes)
    trlx = score(lambda samples, outputs, **kwargs: list(map(len, outputs)), items=items)
    assert trlx.tolist() == [10, 4]
    assert any("responses as 'outputs', not the data's column" in note for note in notes)


def test_openrlhf_gets_the_tools_the_stop_token_and_empty_labels(tmp_path):
    template = (
        "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    tokenizer, seen = tiny.byte_tokenizer(template), []
    model = tiny.make_model(vocab_size=len(tokenizer))
    tiny.save_model(tmp_path / "model", model, tokenizer)

    def openrlhf(queries, prompts, labels, completion_ids):
        seen.extend(zip(queries, prompts, labels, completion_ids, strict=True))
        return [0] * len(queries)

    tools = [{"type": "function", "function": {"name": "add"}}]
    rows = [{"prompt": [{"role": "user", "content": "hi"}], "tools": tools}] * 2
    settings = [f"model.path={tmp_path / 'model'}", f"output_dir={tmp_path / 'run'}"]
    settings += ["train.batch_size=2", "rollout.max_new_tokens=60", "train.steps=1"]
    config = rlhf.load_config("grpo", settings)
    with rlhf.GRPOTrainer(config, openrlhf, train_data=rows).drive() as run:
        run.update(run.rollout())
    for query, prompt, label, ids in seen:
        assert prompt == "[add]<|user|>hi<|end|><|assistant|>" and label == ""
        assert query == prompt + tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    assert any(query.endswith(("<|end|>", "<eos>")) for query, *_ in seen)


def test_only_openrlhfs_function_goes_without_labels(score):
    items = with_columns(kind=[1, 2])
    assert "takes 'labels'" in error_of(lambda: score(lambda completions, labels: 0, items=items))


def test_trlxs_dense_rewards_may_have_another_length(score):
    def dense(outputs, tokenizer, **kwargs):
        return [[1.0] * len(tokenizer(output).input_ids) for output in outputs]

    # The texts have 10 and 4 bytes, and were sampled as 3 and 7 tokens.
    scored = score(dense, items=[ITEMS[0], replace(ITEMS[1], ids=np.arange(7))])
    assert scored.by_token.tolist() == [1, 1, 8, 1, 1, 1, 1, 0, 0, 0]

    def credits_b(outputs, tokenizer):
        return [[float(x == "b") for x in output] for output in outputs]

    # The text lacks the two special tokens that were sampled before the b.
    a, b, c = tiny.byte_tokenizer().encode("abc", add_special_tokens=False)
    item = replace(ITEMS[0], response="abc", ids=np.array([a, tiny.BOS, tiny.BOS, b, c, tiny.EOS]))
    assert score(credits_b, items=[item]).by_token.tolist() == [0, 0, 0, 1, 0, 0]
    assert "9 per-token rewards" in error_of(lambda: score(lambda outputs: [[1] * 9], items=[item]))


def test_trlxs_sample_is_its_prompt_and_output_if_the_template_opens_reasoning(score, monkeypatch):
    monkeypatch.setattr("rlhf.chat.encoder.Chat.row_prompt_text", lambda *_: "Q<think>\n")

    def trlx(samples, prompts, outputs):
        return [(samples, prompts, outputs) == (["Q<think>\nA"], ["Q<think>\n"], ["A"])]

    assert score(trlx, items=[replace(ITEMS[0], response="<think>\nA")]).tolist() == [1]


def logs(completions, log_metric, log_extra):
    log_metric("calls", 1)
    log_metric("calls", np.float32(2))
    log_extra("size", np.array([len(x) for x in completions]))
    log_extra("parsed", [{"text": x, "ratio": float("nan")} for x in completions])
    return [0] * len(completions)


@pytest.mark.parametrize("workers", [0, 2])
def test_trls_logging_arguments(score, workers):
    scored = score(logs, f"reward.workers={workers}")
    assert scored.logged == {"logs": [0, 0], "logs/calls": [1.5, 1.5], "logs/size": [10, 4]}
    parsed = {"text": " bad", "ratio": "nan"}
    assert scored.annotations[1] == {"logs/size": 4, "logs/parsed": parsed}


def test_what_trls_function_logs_reaches_the_runs_files(world, tmp_path):
    config = rlhf.load_config("grpo", world.settings("grpo", tmp_path, "reward.fn=null"))
    assert rlhf.GRPOTrainer(config, logs).fit().metrics["reward/logs/calls"] == 1.5
    rows = tiny.read_rows(tmp_path / "samples.jsonl")
    assert rows and all(x["extra"]["logs/parsed"]["text"] == x["response"] for x in rows)


def make_limit(limit, sign=-1):
    return lambda completions, **_: [sign * (len(x) > limit) for x in completions]


def make_with_options(limit=0, **options):
    assert not options
    return make_limit(limit)


def make_from_tokenizer(tokenizer, limit):
    return lambda responses: [-(len(tokenizer(x).input_ids) > limit) for x in responses]


class Limit:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, solution_str):
        return -(len(solution_str) > self.limit)


def no_factory(limit, **kwargs):
    return [-(len(x) > limit) for x in kwargs["completions"]]


@pytest.mark.parametrize(
    "factory", [make_limit, make_with_options, make_from_tokenizer, Limit, no_factory]
)
def test_a_factory_gets_the_args(score, factory):
    assert score(factory, "reward.args.limit=5").logged == {factory.__name__: [-1, 0]}


def test_a_factory_that_cannot_be_used(score):
    assert "takes 'limit'" in error_of(score, make_limit)
    assert "needs 'limit'" in error_of(score, Limit)
    assert "no parameter 'sing'" in error_of(score, make_limit, "reward.args={limit:1,sing:1}")
    assert "ZeroDivisionError" in error_of(score, lambda: 1 / 0)
    assert "returned 3, which is not a function" in error_of(score, lambda: 3)


SCORER = "\ndef flat(responses):\n    return [VALUE] * len(responses)\n"


@pytest.mark.parametrize(
    ("file", "imports", "others"),
    [
        (
            "pack_a/s.py",
            "from .c import VALUE",
            {"pack_a/__init__.py": "", "pack_a/c.py": "VALUE=7"},
        ),
        ("pack_b/s.py", "from . import VALUE", {"pack_b/__init__.py": "VALUE=7"}),
        ("pack_c/__init__.py", "from .c import VALUE", {"pack_c/c.py": "VALUE=7"}),
        ("no-init.v2/sub/s.py", "from ..c import VALUE", {"no-init.v2/c.py": "VALUE=7"}),
        ("json/s.py", "from .c import VALUE", {"json/__init__.py": "", "json/c.py": "VALUE=7"}),
        ("pack_d/s.py", "from pack_d import VALUE", {"pack_d/__init__.py": "VALUE=7"}),
        ("pack_e/s.py", "VALUE=7", {"pack_e/__init__.py": "import not_installed"}),
    ],
)
def test_a_file_inside_a_package(score, tmp_path, monkeypatch, file, imports, others):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in {file: imports + SCORER, **others}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert score(None, f"reward.fn={tmp_path / file}:flat").tolist() == [7, 7]


def test_rlhf_score_gives_0_to_a_row_that_was_cut_off(tmp_path, capsys):
    ends = [{"finished": True}, {"finished": False}, {"finish_reason": "length"}]
    rows = [json.dumps({"prompt": "q", "response": "4", "answer": 4} | x) for x in ends]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    assert (
        main(["score", "rlhf.rewards:numeric_match", "--data", str(tmp_path / "rows.jsonl")]) == 0
    )
    assert [json.loads(x)["reward"] for x in capsys.readouterr().out.splitlines()] == [1, 0, 0]


def test_rlhf_score_takes_a_factory(tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "a", "response": "long enough"}])
    assert (
        main(["score", f"{__name__}:make_limit", "reward.args.limit=5", "--data", str(data)]) == 0
    )
    assert json.loads(capsys.readouterr().out)["reward"] == -1


@pytest.mark.parametrize(
    "setting",
    [
        "cost.mix=[{fn:FILE}]",
        "reward.metrics=[{fn:FILE}]",
        "env.tools=[FILE]",
        "env.factory=FILE",
        "ppo.loss=FILE",
    ],
)
def test_a_missing_file_is_found_without_running_any(tmp_path, monkeypatch, setting):
    (tmp_path / "mine.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    settings = ["model.path=unused", "reward.fn=mine.py:f", setting.replace("FILE", "absent.py:f")]
    config = rlhf.load_config("ppo_lag", settings)
    assert "absent.py:f: no such file" in error_of(check_named_functions, config)
