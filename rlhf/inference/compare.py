"""Compare language models on the same prompts, with the same random numbers."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlhf.batch import sum_by_row
from rlhf.config.schema import RLConfig, eval_temperature
from rlhf.environments.finding import find_environments
from rlhf.environments.spec import EnvironmentSpec
from rlhf.errors import RLHFError
from rlhf.inference import statistics
from rlhf.inference.breakdown import Breakdown, Results
from rlhf.inference.generator import Generator, GeneratorSpec
from rlhf.inference.job import InferenceJob
from rlhf.job import Job
from rlhf.metrics import repetition
from rlhf.models.loading.source import Source
from rlhf.models.policy import Policy
from rlhf.objectives.kl import kl_estimate
from rlhf.rewards import exact_match, math_match, numeric_match, pattern_match
from rlhf.rewards.mixture import Mixture, MixtureSpec
from rlhf.rewards.scores import reward_inputs
from rlhf.rewards.terms import ENVIRONMENT, RewardTerm, check_sources, configured_terms
from rlhf.runtime import ModelSpec

log = logging.getLogger(__name__)

Row = dict[str, Any]  # of the file for `--out`, or a response in one
Columns = dict[str, np.ndarray]  # measurements by name, each [prompts, samples]


def compare(
    job: InferenceJob,
    config: RLConfig,
    sources: list[Source],
    limit: int | None,
    n: int | None = None,
    pass_score: float | None = None,
    by: Sequence[str] = (),
) -> tuple[dict[str, Any], list[Row]]:
    """Have each model answer the prompts in `config.data`, and score the responses. Collective.

    The first model is the baseline for win rates and KL. It stays in memory, and the others are
    loaded one at a time. `limit`, `n`, `pass_score` and `by` are the options of `rlhf eval`.
    Returns what its `--json` prints, and the rows for its `--out`.
    """
    parts = configured_terms(job, config.reward)
    environments = find_environments(job, config.env)
    specs = [GeneratorSpec(job, config, source, environments) for source in sources]
    rows = _common_rows(specs, limit)
    for summary in dict.fromkeys(spec.summary for spec in specs):
        log.info("%s", summary)
    parts = job.terms_for(parts, specs[0].examples.columns_by_source)
    check_sources(parts, specs[0].examples.columns_by_source, environments)
    asked = specs[0].examples.prompts(rows[0])
    breakdown = Breakdown(by, asked.columns, asked.sources)
    # A reward function may be given the model's tokenizer, so each model has its own.
    reward_specs = [_reward_specs(job, parts, spec, environments) for spec in specs]
    if pass_score is not None and not reward_specs[0]:
        raise RLHFError("--pass-score needs --reward, since no environment or agent gives one.")
    in_memory = [specs[0].model]
    if len(specs) > 1:
        in_memory.append(max((spec.model for spec in specs[1:]), key=_size))
    in_memory += [model for reward in reward_specs[0].values() for model in reward.models]
    runtime = job.make_runtime(in_memory, max(spec.longest_row for spec in specs))

    baseline = specs[0].load(runtime, reward_specs[0].values())
    measured = []
    answered: list[Row] = [{"prompt": x, "responses": []} for x in asked.prompts]
    for spec, own_rows, own_rewards in zip(specs, rows, reward_specs, strict=True):
        rewards = {name: reward.load(runtime) for name, reward in own_rewards.items()}
        generator = baseline if spec is baseline.spec else spec.load(runtime, own_rewards.values())
        columns, responses = _measure(generator, own_rows, n or 1, rewards, baseline)
        measured.append(columns)
        for row, own in zip(answered, responses, strict=True):
            row["responses"] += own
        del generator
        if spec not in (specs[0], specs[-1]):  # to make room for the next
            runtime.release(spec.model)
    terms: dict[str, RewardTerm | None] = dict.fromkeys(reward_specs[0])
    terms |= {term.name: term for term in parts}

    def results(among: list[int]) -> Results:
        models: list[Results] = [
            {"model": spec.source.path, "rewards": {}} | _averages(columns, among)
            for spec, columns in zip(specs, measured, strict=True)
        ]
        for name, term in terms.items():
            if own := [row for row in among if not term or term.applies_to(asked.sources[row])]:
                is_checker = term is not None and _is_checker(term)
                for model, columns in zip(models, measured, strict=True):
                    found = _summary(name, own, columns, measured, is_checker, n, pass_score)
                    model["rewards"][name] = found
        return {"prompts": len(among), "models": models}

    sampling = {
        "max_new_tokens": config.rollout.new_tokens,
        "temperature": eval_temperature(config),
        **{x: getattr(config.rollout, x) for x in ("top_k", "top_p")},
    }
    sampling["seed"] = config.seed
    if n:
        sampling |= {"n": n, "pass_score": pass_score}
    return breakdown.results(results) | {"sampling": sampling}, answered


def _reward_specs(
    job: Job, parts: list[RewardTerm], spec: GeneratorSpec, environments: EnvironmentSpec | None
) -> dict[str, MixtureSpec]:
    """Each reward by itself, with the environment's own if it gives any."""
    inputs = (spec.examples.columns_by_source, spec.chat, environments)
    rewards = {part.name: MixtureSpec(job, [part], *inputs) for part in parts}
    if own := MixtureSpec(job, [], *inputs, with_turn_rewards=True):
        rewards[ENVIRONMENT] = own
    return rewards


def _is_checker(term: RewardTerm) -> bool:
    """Whether the term is known to give only 0 and 1, whatever it has given here."""
    is_plain = term.config.weight == 1 and not term.config.relative_to
    return is_plain and term.reward in (exact_match, math_match, numeric_match, pattern_match)


def _common_rows(specs: list[GeneratorSpec], limit: int | None) -> list[list[int]]:
    """For each model, the indexes of the prompts that all models have kept.

    A prompt may be too long under one model's tokenizer. It is then left out for all of them.
    """
    places = (zip(x.examples.origins, x.examples.sources, strict=True) for x in specs)
    indexes = [{origin: row for row, origin in enumerate(own)} for own in places]
    common = [origin for origin in indexes[0] if all(origin in others for others in indexes)]
    if not common:
        raise RLHFError("No prompt fits all the models.")
    if len(common) < max(map(len, indexes)):
        log.info("%d prompts fit all the models.", len(common))
    return [[rows[origin] for origin in common[:limit]] for rows in indexes]


def _size(model: ModelSpec[Any]) -> int:
    """Roughly proportional to the number of parameters, which is enough to find the largest."""
    config = model.source.config.get_text_config()
    return config.num_hidden_layers * config.hidden_size**2


def _measure(
    generator: Generator,
    rows: list[int],
    samples: int,
    rewards: dict[str, Mixture],
    baseline: Generator,
) -> tuple[Columns, list[list[Row]]]:
    """Measurements, and each prompt's responses for `--out`. A failed episode has NaN and None."""
    spec, first = generator.spec, baseline.spec
    shares_tokens = spec.chat.tokenizer.get_vocab() == first.chat.tokenizer.get_vocab()
    shares_tokens &= spec.source.vocab_size == first.source.vocab_size
    columns: Columns = defaultdict(lambda: np.full((len(rows), samples), np.nan))
    failed: Row = {"model": spec.source.path, "response": None, "rewards": dict.fromkeys(rewards)}
    responses = [[failed] * samples for _ in rows]
    for start, rollout in generator.answer(rows, samples):
        items, sequences = reward_inputs(rollout), rollout.sequences
        answered = ([start + x.group for x in rollout], [x.sample for x in rollout])
        entries: list[Row] = [failed | {"response": x.response, "rewards": {}} for x in rollout]
        for row, sample, episode, entry in zip(*answered, rollout, entries, strict=True):
            responses[row][sample] = entry
            if episode.is_interactive:
                entry["messages"] = episode.messages
                entry |= {"calls": episode.calls} if episode.calls else {}
                columns["turns"][row, sample] = len(episode.turns)
        for name, reward in rewards.items():
            scores = reward(items)
            columns[f"reward/{name}"][answered] = totals = scores.tolist()  # None becomes NaN
            for entry, total, logged in zip(entries, totals, scores.annotations, strict=True):
                entry["rewards"][name] = total
                if logged:
                    entry.setdefault("extra", {}).update(logged)
        if shares_tokens and generator is not baseline:
            own, base = (
                x.engine.infer_tokens(sequences, Policy.logprobs) for x in (generator, baseline)
            )
            kl = sum_by_row(kl_estimate(own, base), rollout.response_lengths)
            columns["kl"][answered] = kl.tolist()
        columns["length"][answered] = rollout.response_lengths.tolist()
        columns["repetition"][answered] = [repetition(x.ids.tolist()) for x in items]
        columns["finished"][answered] = rollout.finished.tolist()
        columns["characters"][answered] = list(map(len, rollout.responses))
    if count := np.isnan(columns["length"]).sum():
        note = "The figures for %s leave out %d of %d episodes, whose environment or agent failed."
        log.warning(note, spec.source.path, count, len(rows) * samples)
    return dict(columns), responses


def _averages(own: Columns, rows: list[int]) -> dict[str, float | None]:
    averages: dict[str, float | None] = {}
    for name in ("kl", "length", "repetition", "finished", *(["turns"] if "turns" in own else [])):
        is_known = name in own and not np.isnan(own[name][rows]).all()
        averages[name] = float(np.nanmean(own[name][rows])) if is_known else None
    return averages


def _summary(
    name: str,
    rows: list[int],
    own: Columns,
    all_models: list[Columns],
    is_checker: bool,
    n: int | None,
    pass_score: float | None,
) -> dict[str, Any]:
    """One model's figures for the reward `name`, on these rows.

    A prompt's samples are averaged first, since they are not independent of each other.
    """
    key, baseline = f"reward/{name}", all_models[0]

    def by_prompt(model: Columns, column: str) -> np.ndarray:
        return statistics.mean_by_prompt(model[column][rows])

    scores, theirs = by_prompt(own, key), by_prompt(baseline, key)
    both = ~np.isnan(scores - theirs)  # a reward may return None for some rows
    seen = np.concatenate([model[key] for model in all_models])
    values = set(seen[~np.isnan(seen)].tolist())
    bounds = (0.0, 1.0) if is_checker else statistics.known_range(values)
    gain_bounds = bounds and (bounds[0] - bounds[1], bounds[1] - bounds[0])
    figures: dict[str, Any] = {
        "mean": statistics.mean(scores[~np.isnan(scores)], bounds),
        "unscored": int(np.isnan(own[key][rows]).sum()),
    }
    if n and (values <= {0, 1} or pass_score is not None):
        figures |= _pass_rates(own[key][rows], pass_score)
    if own is not baseline:
        won = statistics.wins(scores[both], theirs[both])
        longer_by = (by_prompt(own, "characters") - by_prompt(baseline, "characters"))[both]
        for outcome, value in {"wins": 1, "ties": 0.5, "losses": 0}.items():
            figures[outcome] = int((won == value).sum())
        figures["gain"] = statistics.mean((scores - theirs)[both], gain_bounds)
        figures["win_rate"] = statistics.win_rate(won)
        figures["win_rate_at_equal_length"] = statistics.win_rate_at_equal_length(won, longer_by)
    return figures


def _pass_rates(scores: np.ndarray, pass_score: float | None) -> dict[str, Any]:
    """pass@k for each k up to the number of samples. `scores` is [prompts, samples]."""
    # Scores were rounded to fp32, in which a reward of 0.7 is a little less than 0.7.
    passed = (scores >= np.float32(1 if pass_score is None else pass_score)).sum(axis=1)
    scored = (~np.isnan(scores)).sum(axis=1)
    sizes = range(1, scores.shape[1] + 1)
    return {f"pass@{k}": statistics.pass_at_k(passed, scored, k) for k in sizes}
