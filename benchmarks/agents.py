"""Do agents that use the `openai` client learn, at what cost, and does the endpoint hold up?

python -m benchmarks.agents learn FOLDER [key=value ...]  # examples/agent.py with three seeds
python -m benchmarks.agents time FOLDER  # an agent that appends, against tools=; after `learn`
python -m benchmarks.agents load         # 512 agents at once
python -m benchmarks.agents soak         # threads, sockets and memory over 300 steps

`learn` doesn't make the runs again that FOLDER already holds. The last two use a tiny model.
"""

import asyncio
import collections
import ctypes
import gc
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openai
import psutil

import rlhf
from rlhf.episodes import Episode
from rlhf.rewards import numeric_match
from tests.support import agents, tiny

sys.path.append(str(Path(__file__).parents[1] / "examples"))  # as when one of them is run
from agent import SETTINGS, TOOLS, learn_the_task, result_of
from multiply import multiply, questions, teach_the_format

CROWD, TURNS = 512, 3


def learn(folder: str, *settings: str) -> None:
    start = Path(folder, "sft/hf")
    if not start.exists():
        teach_the_format(str(start.parent))
    for seed in range(3):
        run = Path(folder, f"seed-{seed}")
        if not (run / "hf").exists():
            learn_the_task(str(start), str(run), f"seed={seed}", *settings)
        lines = tiny.metrics_of(run, timings=True)
        before, after = (x["eval/reward"] for x in lines if "eval/reward" in x)
        minutes = sum(x.get("time/step", 0) + x.get("time/eval", 0) for x in lines) / 60
        print(f"seed {seed}: from {before:.0%} to {after:.0%} in {minutes:.1f} minutes", flush=True)


def appending(base_url: str, api_key: str, model: str, prompt: str) -> None:
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        messages: list[Any] = [{"role": "user", "content": prompt}]
        reply = client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        if calls := reply.choices[0].message.tool_calls:
            messages.append(reply.choices[0].message)
            messages += [
                {"role": "tool", "tool_call_id": call.id, "content": result_of(call)}
                for call in calls
            ]
            client.chat.completions.create(model=model, messages=messages, tools=TOOLS)


def trained_tokens(episode: Episode) -> tuple[list[int], list[bool]]:
    return episode.ids.tolist(), episode.response_mask.tolist()


def compare(start: Path, scratch: str, steps: int = 4) -> None:
    """The two runs take their steps in turn. The first step warms up, and is not timed.

    The learning rate is too small to move a weight, or one episode that differed would change all
    later steps.
    """
    runs, seconds, episodes = {}, collections.Counter(), collections.defaultdict(list)
    for name, way in {"tools": [multiply], "agent": appending}.items():
        settings = [f"model.path={start}", f"output_dir={scratch}/{name}", *SETTINGS]
        config = rlhf.load_config("grpo", [*settings, "optimizer.lr=1e-30"])
        task = {"reward": numeric_match, "train_data": questions(1000, seed=1)}
        runs[name] = rlhf.GRPOTrainer(config, **{name: way}, **task).drive()
    with runs["tools"], runs["agent"]:
        for step in range(steps + 1):
            for name in sorted(runs, reverse=step % 2 == 1):
                began = time.perf_counter()
                runs[name].update(rollout := runs[name].rollout())
                seconds[name] += (time.perf_counter() - began) * (step > 0)
                episodes[name] += rollout._rollout

    pairs = list(zip(episodes["tools"], episodes["agent"], strict=True))
    differing = [own for own, served in pairs if trained_tokens(own) != trained_tokens(served)]
    print(
        f"{start}: {seconds['agent'] / steps:.2f} s a step with the agent and "
        f"{seconds['tools'] / steps:.2f} s with tools=, {seconds['agent'] / seconds['tools']:.2f} "
        f"times. Of {len(pairs)} episodes, {sum(len(own.turns) > 1 for own, _ in pairs)} have a "
        f"call, and {len(differing)} differ in their tokens.",
        flush=True,
    )
    assert all(own.problem for own in differing), "an episode without a bad call differs"


def timing(folder: str) -> None:
    for start in ("sft/hf", "seed-0/hf"):  # the first seldom calls, and the second nearly always
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(folder, start), scratch)


def train_tiny(
    agent: Callable[..., Any], rows: int, callback: Callable[..., None], *more: str
) -> None:
    """Every step plays each of the rows twice."""
    with tempfile.TemporaryDirectory() as scratch:
        model = agents.save_agent(Path(scratch, "model"), calls=[])
        chosen = [f"train.batch_size={rows}", "grpo.samples=2", "env.max_turn_tokens=8", *more]
        config = rlhf.load_config("grpo", agents.settings("grpo", model, f"{scratch}/run", *chosen))
        data = agents.rows(rows)
        rlhf.GRPOTrainer(config, agent=agent, train_data=data, callbacks=[callback]).fit()


def load() -> None:
    """No request is sent until all agents are ready to send theirs, and none is tried again."""
    barrier, async_barrier = threading.Barrier(CROWD), asyncio.Barrier(CROWD)
    heard = []  # each agent's prompt and replies

    def go_on(messages: list[dict[str, str]], reply: Any) -> None:
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        messages.append({"role": "user", "content": "Go on."})

    def report(messages: list[dict[str, str]]) -> float:
        heard.append((messages[0]["content"], *(x["content"] for x in messages[1::2])))
        return len(messages[1]["content"])

    def with_threads(base_url: str, api_key: str, model: str, prompt: str) -> float:
        messages = [{"role": "user", "content": prompt}]
        with openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
            for _ in range(TURNS):
                barrier.wait()
                go_on(messages, client.chat.completions.create(model=model, messages=messages))
        return report(messages)

    async def with_asyncio(base_url: str, api_key: str, model: str, prompt: str) -> float:
        messages = [{"role": "user", "content": prompt}]
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
            for _ in range(TURNS):
                await async_barrier.wait()
                reply = await client.chat.completions.create(model=model, messages=messages)
                go_on(messages, reply)
        return report(messages)

    def check(info: Any) -> None:
        logged = [(x["prompt"], *(c["reply"]["content"] for c in x["calls"])) for x in info.samples]
        assert len(heard) == CROWD, f"only {len(heard)} agents got all their replies"
        assert sorted(heard) == sorted(logged), "the agents got other replies than were trained on"
        seconds = info.metrics["time/rollout"]
        print(f"{CROWD} agents, {CROWD * TURNS} requests answered in {seconds:.0f} s", flush=True)
        heard.clear()

    for agent in (with_threads, with_asyncio):
        print(agent.__name__)
        # Waiting for the others counts towards the timeout.
        train_tiny(agent, CROWD // 2, check, "train.steps=1", "env.timeout=240")


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def bytes_in_use() -> int:
    """By glibc's count. RSS also has what was freed, and is kept for reuse."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    _, _, _, _, mapped, _, _, on_heaps, _, _ = mallinfo2().counts
    return mapped + on_heaps


def soak() -> None:
    """Of a step's agents, two close their client, two leave it open, and two raise or hang."""
    process, ends = psutil.Process(), collections.Counter()
    left_open = collections.deque(maxlen=4)  # or the garbage collector would close them at once

    def with_threads(base_url: str, api_key: str, model: str, number: int, seed: int) -> float:
        client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
        messages = [{"role": "user", "content": f"Say {seed}."}]
        reply = client.chat.completions.create(model=model, messages=messages)
        if number == 0:
            client.close()
        while number == 2 and seed % 30 == 0:
            time.sleep(0.05)
        return finish(client, reply, number)

    async def with_asyncio(
        base_url: str, api_key: str, model: str, number: int, seed: int
    ) -> float:
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0)
        messages = [{"role": "user", "content": f"Say {seed}."}]
        reply = await client.chat.completions.create(model=model, messages=messages)
        if number == 0:
            await client.close()
        if number == 2 and seed % 30 == 0:
            await asyncio.Event().wait()
        return finish(client, reply, number)

    def finish(client: Any, reply: Any, number: int) -> float:
        if number == 1:
            left_open.append(client)
        if number == 2:
            raise ValueError("on purpose")
        return reply.usage.completion_tokens % 3

    def measure(info: Any) -> None:
        ends.update({x: round(6 * info.metrics[f"env/end/{x}"]) for x in ("error", "timeout")})
        if info.step % 30 == 0:
            gc.collect()
            print(
                f"step {info.step}: {process.num_threads()} threads, "
                f"{len(process.net_connections('all'))} sockets, {process.num_fds()} open files, "
                f"{process.memory_info().rss / 1e6:.1f} MB of RSS, "
                f"{bytes_in_use() / 1e6:.1f} MB in use, {len(gc.get_objects())} objects. "
                f"So far {ends['error']} agents raised and {ends['timeout']} hung.",
                flush=True,
            )

    for agent in (with_threads, with_asyncio):
        print(agent.__name__)
        ends.clear()
        train_tiny(agent, 3, measure, "train.steps=300", "env.timeout=3", "optimizer.lr=1e-6")


if __name__ == "__main__":
    commands = {"learn": learn, "time": timing, "load": load, "soak": soak}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
