"""The rows of a run with tools or an environment."""

import numpy as np
import pytest

import rlhf
from rlhf.chat.templates import PLAIN
from rlhf.errors import RLHFError
from rlhf.inputs import load_data, load_ptx_data
from rlhf.models.loading.source import find_model
from tests.data.agent_shapes import TOOLS, definition
from tests.support import tiny
from tests.support.views import demonstrations, prompts

FIND, PING = (
    '{"name":"find","parameters":',
    '{"name":"ping","parameters":{"type":"object","properties":{}}}',
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = tiny.make_model(vocab_size=261, max_position_embeddings=1024)
    folder = tiny.save_model(tmp_path_factory.mktemp("base"), model, tiny.byte_tokenizer())
    return lambda: find_model("model.path", str(folder), False)


@pytest.fixture
def load(source):
    def load(rows, *settings, **options):
        given = isinstance(rows, list)
        train = f"data.train={'null' if given else rows}"
        config = rlhf.load_config("grpo", [train, "rollout.max_new_tokens=8", *settings])
        return load_data(config, source(), {"train": rows} if given else {}, **options)

    return load


def batch_of(examples):
    return examples.prompts(range(len(examples)))


def test_every_prompt_shows_the_tools_and_they_count_in_its_length_and_digest(load):
    data = load(["q"], tools=TOOLS[1:])
    assert prompts(data) == [f"System: Tools:\n{PING}\n\nUser: q\n\nAssistant:"]
    assert data.chat.row_prompt_text("q", {}) == prompts(data)[0]
    assert len({data.digest, load(["q"], tools=TOOLS).digest, load(["q"]).digest}) == 3
    assert prompts(load(["q"], "data.max_length=50")) == ["q"]
    with pytest.raises(RLHFError, match="prompt too long"):
        load(["q"], "data.max_length=50", tools=TOOLS)


def test_ptx_rows_do_not_show_the_tools(load, source, tmp_path):
    tiny.write_rows(tmp_path / "sft.jsonl", [{"prompt": "q", "response": "a"}])
    config = rlhf.load_config("ppo", [f"ptx.data={tmp_path / 'sft.jsonl'}", "ptx.coef=1"])
    ptx = load_ptx_data(config, source(), load(["q"], tools=TOOLS).chat)
    assert demonstrations(ptx) == ["User: q\n\nAssistant:« a<eos>»\n\n"]


def test_a_template_that_leaves_tools_out_is_refused_once(load, tmp_path):
    (tmp_path / "own.jinja").write_text(PLAIN)
    settings = (f"data.template={tmp_path / 'own.jinja'}", "data.skip_bad_rows=true")
    with pytest.raises(RLHFError, match=r"^The chat template leaves out the tools.*template=tools"):
        load(["q"], *settings, tools=TOOLS)


def test_a_rows_tools_select_among_the_runs(load):
    rows = [{"prompt": "q", "tools": x} for x in (["ping"], [definition("ping", x="string")], None)]
    data = load(rows, tools=TOOLS)
    assert [(FIND in x, PING in x) for x in prompts(data)] == [(0, 1), (0, 1), (1, 1)]
    batch = batch_of(data.train)
    assert list(map(data.chat.row_prompt_text, batch.prompts, batch.columns)) == prompts(data)

    other = [{"prompt": "q", "tools": [definition("other")]}]
    with pytest.raises(RLHFError, match="row 1: field 'tools' has 'other', which is not one"):
        load(other, tools=TOOLS)
    data = load(other, "data.ignore_columns=tools", tools=TOOLS)
    assert data.chat.row_inputs(batch_of(data.train).columns[0]).tools == TOOLS

    data = load(other, tools=TOOLS[:1], has_environment=True)
    assert '"other"' in prompts(data)[0] and FIND not in prompts(data)[0]
    assert data.chat.row_inputs({}, TOOLS[1:]).tools == TOOLS
    with pytest.raises(RLHFError, match="Give its whole definition"):
        load([{"tools": ["ping"]}], has_environment=True)


@pytest.mark.parametrize(
    "rows",
    [
        [{"number": x, "answer": "a"} for x in range(10)],
        [{"prompt": (" ", "", None)[x % 3], "number": x} for x in range(10)],
        [{"messages": [], "number": x} for x in range(10)],
        [{"game": "guess"}] * 10,
        [{}] * 10,
    ],
)
def test_an_environment_needs_no_prompts(load, rows):
    data = load(rows, "data.eval_share=0.2", "data.system=s", has_environment=True)
    train, held_out = batch_of(data.train), batch_of(data.eval)
    assert (train.prompts, held_out.prompts, data.longest) == ([""] * 8, [""] * 2, 0)
    assert sorted(map(repr, train.columns + held_out.columns)) == sorted(map(repr, rows))
    with pytest.raises(RLHFError):
        load(rows)


def test_rows_that_share_a_prompt_are_different_tasks_to_an_environment(load):
    rows = [{"prompt": "Guess", "number": x // 2} for x in range(10)]
    data = load(rows, "data.eval_share=0.2", has_environment=True)
    assert prompts(data) == ["User: Guess\n\nAssistant:"] * 8
    first, second = batch_of(data.eval).columns
    assert first == second


@pytest.mark.parametrize(
    "text",
    ["side,seed\nleft,1\n", "Games;\n;\nside;seed\nleft;1\n", "Games\n\nside\tseed\nleft\t1\n"],
)
def test_a_spreadsheet_with_no_known_column_has_a_header(load, tmp_path, text):
    (tmp_path / "tasks.csv").write_text(text)
    data = load(tmp_path / "tasks.csv", has_environment=True)
    assert batch_of(data.train).columns == [{"side": "left", "seed": "1"}]


def test_a_programs_columns_reach_rewards_as_they_were(load):
    metadata = {
        "grid": ((1, 2), [3, (4.5, None)]),
        "colours": {0: "red", (1, 2): {"a"}, "0": frozenset([1])},
        "huge": [2**70, -(7**6000)],
        "\0kind": "tuple",
    }
    rows = [{"question": "q", "answer": None, "metadata": x} for x in (metadata, "text", (1,))]
    assert batch_of(load(rows).train).columns == rows
    as_list = [{"question": "q", "answer": None, "metadata": np.array([1])}]
    assert batch_of(load(as_list).train).columns[0]["metadata"] == [1]
