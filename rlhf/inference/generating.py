"""`rlhf generate`: sample responses, and with a reward keep each prompt's best and worst."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlhf.batch import Messages
from rlhf.config.schema import RLConfig
from rlhf.data.layouts.prompt_template import only_column
from rlhf.environments.finding import find_environments
from rlhf.episodes import Episode
from rlhf.errors import RLHFError
from rlhf.inference.generator import GeneratorSpec
from rlhf.inference.job import InferenceJob
from rlhf.rewards.mixture import MixtureSpec
from rlhf.rewards.scores import reward_inputs
from rlhf.rewards.terms import check_sources, configured_terms

log = logging.getLogger(__name__)

_CUT_OFF = "of the kept responses were cut off by a limit, such as rollout.max_new_tokens"
_FAILED = "episodes are left out, because their environment or agent failed"
_UNSCORED = "responses are left out, because no reward gave them a score"
_EQUAL = "prompts have equal rewards, and teach DPO nothing"
_NO_RIVAL = (
    "prompts teach DPO nothing, since the agent's worse episodes end in another conversation than "
    "its best"
)


def generate(
    job: InferenceJob,
    config: RLConfig,
    prompts: list[str] | None,
    samples: int,
    min_reward: float | None,
) -> Iterator[dict[str, Any]]:
    """Yield a row for each response. Collective.

    With a reward and several samples, each prompt instead gives one row, with its best response as
    `chosen` and its worst as `rejected`. `prompts` are from the command line, or None to read those
    of `config.data`.
    """
    parts = configured_terms(job, config.reward)
    environments = find_environments(job, config.env)
    source = job.find_model("MODEL", config.model.path)
    column = only_column(config.data.prompt_template)
    rows = [{column: prompt} for prompt in prompts] if prompts and column else prompts
    spec = GeneratorSpec(job, config, source, environments, rows)
    if not prompts:
        log.info("%s", spec.summary)
    sources = spec.examples.columns_by_source
    parts = job.terms_for(parts, sources)
    check_sources(parts, sources, environments)
    reward_spec = MixtureSpec(job, parts, sources, spec.chat, environments, with_turn_rewards=True)
    if min_reward is not None and not reward_spec:
        raise RLHFError("--min-reward needs --reward, since the environment gives none.")
    runtime = job.make_runtime([spec.model, *reward_spec.models], spec.longest_row)
    reward = reward_spec.load(runtime)
    generator = spec.load(runtime, [reward_spec])

    def output(episode: Episode, row: dict[str, Any]) -> dict[str, Any]:
        """The source is named if the file's own name would lose it."""
        is_named = len(sources) > 1 or "data_source" in episode.columns
        return row | {"data_source": episode.source} if is_named else row

    counts: Counter[str] = Counter({_FAILED: len(spec.examples) * samples})
    for _, rollout in generator.answer(range(len(spec.examples)), samples):
        counts[_FAILED] -= len(rollout)
        if not reward:
            for episode in rollout:
                counts[_CUT_OFF] += not episode.finished
                yield output(episode, _with_prompt(episode, _response_fields(episode)))
            continue
        scores, groups = (
            reward(reward_inputs(rollout)),
            defaultdict[int, dict[Episode, float]](dict),
        )
        counts[_UNSCORED] += len(scores.unscored)
        for score, episode in zip(scores.tolist(), rollout, strict=True):
            if score is not None:
                groups[episode.group][episode] = score
        for group in groups.values():
            if row := _select(group, samples > 1, min_reward, counts):
                yield output(next(iter(group)), row)
    for what, count in counts.items():
        if count:
            log.info("Note: %d %s.", count, what)


def _select(
    rewards: dict[Episode, float], as_pair: bool, min_reward: float | None, counts: Counter[str]
) -> dict[str, Any] | None:
    """The output row for one prompt's responses, if any. Adds what the user is told to `counts`."""
    best = max(rewards, key=lambda episode: (rewards[episode], episode.finished))
    if min_reward is not None and rewards[best] < min_reward:
        counts["prompts are left out, because their best reward is under --min-reward"] += 1
        return None
    counts[_CUT_OFF] += not best.finished
    if not as_pair:
        return _with_prompt(best, _response_fields(best, reward=rewards[best]))
    rivals = [x for x in rewards if not best.calls or _context(x) == _context(best)]
    worst = min(rivals, key=lambda episode: rewards[episode])
    if rewards[worst] < rewards[best]:
        counts[_CUT_OFF] += not worst.finished
    else:
        # Write the same response on both sides. SFT can still train on it, and DPO drops the pair.
        worst = best
        counts[_EQUAL if min(rewards.values()) == rewards[best] else _NO_RIVAL] += 1
    # With several turns, a side is all of them, with the observations between them.
    chosen, rejected = (x.completion if x.is_interactive else x.response for x in (best, worst))
    row: dict[str, Any] = {
        "chosen": chosen,
        "rejected": rejected,
        "reward": rewards[best],
        "rejected_reward": rewards[worst],
        "rejected_finished": worst.finished,
        "finished": best.finished,
    }
    if best.calls:
        row |= {"calls": best.calls, "rejected_calls": worst.calls}
        best = replace(best, prompt=_context(best)[0])
    return _with_prompt(best, row)


def _context(episode: Episode) -> tuple[Messages, list[Any] | None]:
    """The messages and the tools that an agent's `completion` follows, whatever its row said."""
    return episode.messages[: -len(episode.completion)], episode.tools


def _response_fields(episode: Episode, **more: float) -> dict[str, Any]:
    fields = {"response": episode.response, **more, "finished": episode.finished}
    if episode.is_interactive:
        fields |= {"messages": episode.messages, "end_reason": episode.end_reason.value}
    if episode.calls:
        fields["calls"] = episode.calls
    return fields


def _with_prompt(episode: Episode, row: dict[str, Any]) -> dict[str, Any]:
    """Add the prompt and the input row's other columns to an output row.

    Those columns go under `source`, so that a trainer can't mistake one for a response or a label.
    """
    definitions = episode.tools if episode.calls else episode.tools or episode.columns.get("tools")
    tools = {"tools": definitions} if definitions else {}
    output = {"prompt": episode.prompt, **row, **tools}
    others = {
        name: value
        for name, value in episode.columns.items()
        if name not in tools and (name, value) != ("prompt", episode.prompt)
    }
    if others:
        output["source"] = others
    return output


def reward_columns(fields: dict[str, Any]) -> dict[str, Any]:
    """The columns that a reward gets for a row. In a row from `generate`, `source` is unpacked.

    So a reward finds the same columns as under `rlhf generate --reward`.
    """
    if "finished" in fields and isinstance(fields.get("source"), dict):
        return {name: x for name, x in fields.items() if name != "source"} | fields["source"]
    return fields
