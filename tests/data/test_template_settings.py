"""The settings and columns that change how a row is rendered, through to the cache."""

import hashlib
import json
from datetime import datetime
from pathlib import Path

import pyarrow.parquet
import pytest

import rlhf
from rlhf import run
from rlhf.chat.encoder import Chat
from rlhf.data import cache
from rlhf.data.encode import DataSpec
from rlhf.data.prepare import prepare
from tests.data import template_shapes as shapes
from tests.data.template_shapes import assistant, call, user
from tests.support import tiny
from tests.support.views import demonstrations, pairs, prompts

ROW = {"prompt": "q", "response": "a"}
RENDERED = "<|user|>q<|end|><|assistant|>"


@pytest.mark.parametrize("kind", ["sft", "pairs", "response pairs", "prompts"])
def test_every_kind_of_data_is_checked(load, kind):
    row = {"system": "s", "prompt": "q", "chosen": "a", "rejected": "b"}
    template = shapes.BASIC.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(rlhf.RLHFError, match=r"1: the chat template leaves out message 1 \(sys"):
        load([row], kind=kind, template=template)


def test_removed_reasoning_of_earlier_turns_is_counted(load):
    turns = [user("q"), assistant("a", reasoning_content="s"), user("r"), assistant("b")]
    note = "1 of those kept: reasoning of earlier turns removed"
    assert note in load([{"messages": turns}], template=shapes.THINKING).summary
    assert note in load([{"messages": turns}], kind="prompts", template=shapes.BASIC).summary
    # This template would show the reasoning of no turn, so it is not removed on purpose.
    with pytest.raises(rlhf.RLHFError, match="leaves out the reasoning of message 2"):
        load([{"messages": turns}], template=shapes.BASIC)
    assert "« <think>s</think>a<eos>»" in demonstrations(load([{"messages": turns}]))[0]


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"weight": 0}, {"train": "false"}, {"masked": 1}]
)
def test_loss_flags_are_honoured_and_counted(load, flag):
    turns = [user("q"), assistant("a", **flag), user("r"), assistant("b", loss=True)]
    data = load([{"messages": turns}, {"messages": turns[:2]}], template=shapes.BASIC)
    assert demonstrations(data) == [f"{RENDERED}a<|end|><|user|>r<|end|><|assistant|>«b<|end|>»"]
    assert "1 of those kept: turns not trained" in data.summary
    assert "1: no assistant's turn is marked for training" in data.summary


def test_a_system_message_for_rows_without_one(load):
    rows = [ROW, ROW | {"system": "own"}]
    expected = [f"System: {x}\n\nUser: q\n\nAssistant:" for x in ("s", "own")]
    assert demonstrations(load(rows, "data.system=s")) == [f"{x}« a<eos>»" for x in expected]
    assert demonstrations(load(rows, "data.system=t"))[0].startswith("System: t")  # not cached
    data = load(rows, "data.system=s", kind="prompts")
    assert prompts(data) == expected
    assert data.train.prompts([0]).prompts == [[{"role": "system", "content": "s"}, user("q")]]
    assert data.chat.prompt_text("q") == expected[0]


def test_template_arguments_from_the_settings_and_from_a_row(load):
    rows = [
        {"prompt": "q"},
        {"prompt": "q", "chat_template_kwargs": {"enable_thinking": True, "effort": "low"}},
        {"prompt": "q", "chat_template_kwargs": '{"enable_thinking": false}'},
    ]
    on, off = f"{RENDERED}<think>", f"{RENDERED}<think></think>"
    assert prompts(load(rows, kind="prompts", template=shapes.THINKING)) == [on, on, off]
    setting = "data.template_args={enable_thinking:false}"
    data = load(rows, setting, kind="prompts", template=shapes.THINKING)
    assert prompts(data) == [off, on, off]
    assert "has 'effort', which the template does not read" in data.summary
    batch = data.train.prompts([0, 1, 2])
    assert list(map(data.chat.row_prompt_text, batch.prompts, batch.columns)) == [off, on, off]


def test_template_arguments_that_would_do_nothing_are_refused(load):
    with pytest.raises(rlhf.RLHFError, match="template has no argument 'enable_thinking'"):
        load([ROW], "data.template_args={enable_thinking:false}", template=shapes.BASIC)
    with pytest.raises(rlhf.RLHFError, match="cannot set 'tokenize'"):
        load([ROW | {"chat_template_kwargs": {"tokenize": True}}], template=shapes.BASIC)


def test_a_prompt_is_not_rendered_twice(load):
    template = "{{ bos_token }}" + shapes.BASIC
    mention = "What does <|user|> mean?"
    rows = [RENDERED, f"<bos>{RENDERED}So", {"prompt": [user(RENDERED)]}, mention]
    data = load(rows, kind="prompts", template=template)
    once = f"<bos>{RENDERED}"
    assert prompts(data) == [once, f"{once}So", once, once.replace("q", mention)]
    assert "3 of those kept: prompt already rendered" in data.summary

    row = {"prompt": RENDERED, "chosen": "a<|end|>\n", "rejected": "b"}
    assert demonstrations(load([row], template=template)) == [f"{once}«a<|end|>»"]
    assert pairs(load([row], kind="pairs", template=template)) == [
        (f"{once}a<|end|>", f"{once}b<|end|>")
    ]
    long = RENDERED.replace("q", "abcdef")
    data = load([long], "data.truncate_prompt=left", kind="prompts", limit=6, template=template)
    assert prompts(data) == [once.replace("q", "ef")]


def test_a_template_of_ordinary_words_recognises_only_a_whole_prompt(load):
    quoted = "User: q\n\nAssistant: a\n\nWas that right?"
    data = load([{"prompt": [user(x)]} for x in ("User: q\n\nAssistant:", quoted)], kind="prompts")
    assert prompts(data) == ["User: q\n\nAssistant:", f"User: {quoted}\n\nAssistant:"]


def test_a_reward_template_may_refuse_a_prompt_without_an_answer(load):
    template = "{{ raise_exception('no answer') if messages[-1].role == 'user' }}" + shapes.BASIC
    data = load([{"prompt": "q", "chosen": "a", "rejected": "b"}], kind="pairs", template=template)
    assert pairs(data) == [(f"{RENDERED}a<|end|>", f"{RENDERED}b<|end|>")]


def test_ignored_columns_do_not_reach_the_template(load):
    row = {"prompt": "q", "tools": [{"name": "f"}], "chat_template_kwargs": "?"}
    setting = "data.ignore_columns=[tools,chat_template_kwargs]"
    assert prompts(load([row], setting, kind="prompts", template=shapes.BASIC)) == [RENDERED]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "<|user|>q<|end|>"}, "does not end in an open turn"),
        ({"prompt": RENDERED, "system": "Be brief."}, "system message cannot be added"),
        ({"prompt": RENDERED, "tools": [{"name": "tide"}]}, "tools cannot be added"),
    ],
)
def test_a_rendered_prompt_that_cannot_be_completed_is_refused(load, row, problem):
    with pytest.raises(rlhf.RLHFError, match=problem):
        load([row], kind="prompts", template=shapes.BASIC)


@pytest.mark.parametrize("has_tools", [False, True])
def test_parquet_gives_the_tokens_that_jsonl_gives(load, tmp_path, has_tools):
    rows = [{"messages": [user("q"), assistant(tool_calls=[call(x, **{x: 1})])]} for x in "fg"]
    for row, name in zip(rows, "fg", strict=True):
        if has_tools:
            row["tools"] = [{"name": name, "parameters": {"properties": {name: {"type": "int"}}}}]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    expected = demonstrations(load(rows, template=shapes.WITH_TOOLS))
    assert demonstrations(load(tmp_path / "rows.parquet", template=shapes.WITH_TOOLS)) == expected
    if has_tools:  # the nulls are recognised also after a conversion to JSON
        assert demonstrations(load(table.to_pylist(), template=shapes.WITH_TOOLS)) == expected


def test_a_null_argument_in_json_stays(load):
    row = {"messages": [user("q"), assistant(tool_calls=[call(x=None)])]}
    assert '{"x": null}' in demonstrations(load([row], template=shapes.WITH_TOOLS))[0]


def test_the_date_is_in_the_cache_key_only_if_the_template_prints_it():
    def load(template, *date):
        chat = Chat(tiny.byte_tokenizer(template), today=datetime(*date))
        spec = DataSpec("prompts", 99, 300, 0)
        return prepare(rlhf.load_config("sft", []).data, chat, spec, {"train": ["q"]})

    first, evening, later = (load(shapes.DATED, 2001, 2, *x) for x in ([3], [3, 20], [4]))
    assert prompts(first) + prompts(later) == [f"{x} February 2001{RENDERED}" for x in (3, 4)]
    assert first.train.identity == evening.train.identity != later.train.identity
    assert len({load(shapes.BASIC, 2001, 2, day).train.identity for day in (3, 4)}) == 1


@pytest.mark.slow
def test_a_resume_on_a_later_day_keeps_the_date(world, tmp_path, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2099, 1, 1)

    template = tmp_path / "dated.jinja"
    template.write_text(
        "{{ 'good ' if strftime_now('%Y') == '2099' }}"
        "{% for m in messages %}{{ m.content }} {% endfor %}"
        "{{ eos_token if not add_generation_prompt }}"
    )

    def train(name, *more):
        more = [f"data.template={template}", "train.steps=2", "checkpoint.every=1", *more]
        settings = world.settings("sft", tmp_path / name, *more)
        rlhf.SFTTrainer(rlhf.load_config("sft", settings)).fit()
        return tiny.metrics_of(tmp_path / name)[-1]["loss"]

    first = train("first")
    monkeypatch.setattr(run, "datetime", Later)
    assert train("resumed", f"resume={tmp_path}/first/checkpoints/step-1") == first
    assert train("new") != first


def test_the_digest_in_checkpoints_does_not_depend_on_the_chunks(load, monkeypatch):
    """Format 1 chains a hash for every 1,000 rows read, of the kept rows' fields."""
    rows = [{"text": f"{index}" if index % 7 else ""} for index in range(1100)]
    chained = ""
    for block in (rows[:1000], rows[1000:]):
        content = "".join(f"1{json.dumps(row)}" for row in block if row["text"])
        block_hash = hashlib.sha256(content.encode()).hexdigest()
        chained = hashlib.sha256((chained + block_hash).encode()).hexdigest()
    monkeypatch.setattr(cache, "CHUNK_ROWS", 300)
    data = load(rows)
    assert data.digest == hashlib.sha256(data.train.index.tobytes() + chained.encode()).hexdigest()


def test_long_rows_are_tokenized_a_few_at_a_time_and_only_up_to_the_limit(load, monkeypatch):
    sizes, lengths = [], []
    encode_chunk, tokenize = cache.ChunkEncoder.__call__, Chat.tokenize

    def count_rows(self, rows):
        sizes.append(len(rows))
        return encode_chunk(self, rows)

    def count_tokens(self, *arguments, **options):
        tokens = tokenize(self, *arguments, **options)
        lengths.append(len(tokens["input_ids"]))
        return tokens

    monkeypatch.setattr(cache.ChunkEncoder, "__call__", count_rows)
    monkeypatch.setattr(Chat, "tokenize", count_tokens)
    data = load([{"prompt": "q", "response": "abc " * 600_000}] * 5, limit=6)
    assert demonstrations(data) == ["q«abc a»"] * 5
    assert sizes == [2, 2, 1] and max(lengths) < 10_000


@pytest.mark.parametrize("full", ["wb", "w"], ids=["examples", "statistics"])
def test_a_full_disk_gives_one_message_and_leaves_no_partial_file(
    load, tmp_path, monkeypatch, full
):
    def open_on_a_full_disk(path, mode="r", *arguments, **options):
        if mode != full:
            return real_open(path, mode, *arguments, **options)
        path.touch()
        return real_open(Path("/dev/full"), mode, *arguments, **options)

    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    real_open = Path.open
    monkeypatch.setenv("RLHF_CACHE", str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(rlhf.RLHFError) as error:
        patch.setattr(Path, "open", open_on_a_full_disk)
        load([ROW | {"response": "a" * 400}] * 100)
    assert str(tmp_path) in str(error.value) and "No space left on device" in str(error.value)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}


def test_a_run_with_tools_ignores_the_column_for_all_sources_or_none(tmp_path):
    file = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "q", "tools": ["f"]}])

    def load(*settings):
        chat = Chat(tiny.byte_tokenizer(shapes.WITH_TOOLS), tools=[{"name": x} for x in "fg"])
        config = rlhf.load_config("sft", list(settings))
        return prepare(config.data, chat, DataSpec("prompts", 999, 300, 0), {})

    assert len(load(f"data.train=[{file},{file}]", "data.ignore_columns=tools").train) == 2
    with pytest.raises(rlhf.RLHFError, match="only for all sources at once"):
        load(f"data.train=[{file},{{path:{file},ignore_columns:[tools]}}]")
