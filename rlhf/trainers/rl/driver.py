"""Take the steps of an RL run yourself. Logging, checkpoints and the export go on as in `fit()`."""

import atexit
import copy
import hashlib
import logging
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from types import TracebackType
from typing import Any, Self

from rlhf.batch import Messages, Prompt
from rlhf.config.completeness import note_driven
from rlhf.config.schema import Config, flatten
from rlhf.engine.recovery import explaining_out_of_memory
from rlhf.episodes import Rollout
from rlhf.errors import RLHFError
from rlhf.images.marks import prompt_with_parts, with_parts
from rlhf.loop import Loop, RunResult
from rlhf.metrics import Clock
from rlhf.rewards.parsing import parse_scores
from rlhf.rewards.scores import reward_inputs
from rlhf.rewards.totals import BatchScores, TermScores, add_up
from rlhf.trainers.rl.program_rows import ProgramRows
from rlhf.trainers.rl.program_state import as_text
from rlhf.trainers.rl.trainer import RLTrainer, Selection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Responses:
    """What `Driver.rollout` returns. Each list has an entry for each response.

    Changes to `columns` reach the trainer's reward and advantage. Changes to any other list are
    refused, because training uses the tokens exactly as they were sampled.

    A row that was left out, or an episode whose environment failed, has no response. So use `rows`
    to find what each response answers.

    Attributes:
        prompts: Texts or messages, after any `data.prompt_template` and `data.system`.
        responses: The texts. With tools or an environment, the last turns.
        response_ids: The policy's tokens, of all turns.
        finished: False where a limit cut the response off.
        messages: The whole conversations.
        groups: A number that is equal for the responses to one prompt.
        rows: The index of its row in what `rollout` was given, or else in the training data.
        sources: The name of its row's source.
        columns: Its row's fields.
    """

    prompts: list[Prompt]
    responses: list[str]
    response_ids: list[list[int]]
    finished: list[bool]
    messages: list[Messages]
    groups: list[int]
    rows: list[int]
    sources: list[str]
    columns: list[Mapping[str, Any]]
    _rollout: Rollout = field(repr=False)
    _run: object = field(repr=False)  # not the driver, which is freed once the program drops it
    _step: int = field(repr=False)
    _has_own_prompts: bool = field(repr=False)
    _is_greedy: bool = field(repr=False)
    # By signal, its scores and the columns that they were computed with.
    _scores: dict[str, tuple[BatchScores, str]] = field(repr=False, default_factory=dict)


class Driver:
    """A run whose steps your program takes. `trainer.drive()` returns it.

    Use it in a `with` block, or call `finish` at the end, as in a notebook. Under a launcher, every
    rank makes the same calls.
    """

    def __init__(
        self, opening: AbstractContextManager[tuple[RLTrainer, Loop]], config: Config
    ) -> None:
        """Use `trainer.drive()`."""
        with ExitStack() as contexts:
            self._trainer, self._loop = contexts.enter_context(opening)
            contexts.enter_context(self._loop.running())
            self._loop.interrupt_if_signalled()
            self._loop.stops.stop_listening()
            self._contexts = contexts.pop_all()
        # It runs at most once: on `close`, when the program drops this object, or at its exit.
        self._abandon = weakref.finalize(
            self, self._contexts.__exit__, GeneratorExit, GeneratorExit(), None
        )
        atexit.register(self._abandon)  # so it runs before the process group, which it needs, ends
        self._actor = actor = self._trainer.actor
        self._program_rows = ProgramRows(actor.config.data, actor.data, actor.vocab_size)
        self._programs_config, self._settings = config, copy.deepcopy(flatten(config))
        self._identity, self._is_in_block = object(), False
        self._rollouts, self._rows, self._has_begun_step = 0, list[int](), False  # of this step
        self._clock, self._start = Clock(), 0.0
        self._own_error: BaseException | None = None  # the last that was not the program's
        self._failure_elsewhere: str | None = None  # the program's, on another rank

    def __enter__(self) -> Self:
        if self._abandon.alive:
            self._is_in_block = True
            self._loop.stops.listen()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Export, or after an error save. The other ranks learn of that at their next call."""
        if self._abandon.detach():
            self._loop.stops.listen()
            self._contexts.callback(self._leave_together, error)
            self._contexts.__exit__(kind, error, traceback)

    @property
    def step(self) -> int:
        """How many updates have been made, those before a resume included."""
        return self._loop.step

    @property
    def done(self) -> bool:
        """Whether the run's length is reached, or it has been told to stop."""
        return self._loop.done or not self._abandon.alive

    @property
    def result(self) -> RunResult | None:
        """What `fit()` would return, once the run is finished or its `with` block is left."""
        return self._loop.result

    @property
    def state(self) -> Any:
        """A copy of the last `state` that `update` was given, also before a resume. Else None."""
        return self._trainer.program_state.value

    def rollout(self, prompts: Any = None, *, greedy: bool = False) -> Responses:
        """Sample responses. GRPO samples a group of them for each prompt.

        Args:
            prompts: Rows in any form that `train_data` takes, which are read as the data's are. Or
                a list of whole prompts, each a text or a list of messages. Default: the next
                step's rows of the training data.
            greedy: Give each prompt one response, of the likeliest tokens, as for a baseline. You
                can score such a rollout, but not train on it.
        """
        self._require_running()
        self._warn_of_changed_settings()
        actor, step = self._actor, self.step + 1
        if prompts is None and not actor.data.train:
            raise RLHFError("This run has no data.train, so give rollout() the rows.")
        if prompts is not None and actor.partial.is_in_use and not greedy:
            raise RLHFError(
                "With rollout.partial, the data's rows start ahead of their step, so rollout() "
                "can't take others."
            )
        own, digest = (None, None) if prompts is None else self._program_rows.read(prompts)
        if not self._has_begun_step:
            self._rows, self._has_begun_step = self._loop.begin_step(), True
            self._clock, self._start = Clock(), time.perf_counter()
        with self._with_all_ranks(), self._clock("rollout"):
            self._require_same({"rows to rollout()": digest})
            if greedy:
                rollout = actor.greedy_rollout(own or actor.data.train.prompts(self._rows), step)
            elif actor.partial.is_in_use and not self._rollouts:
                rollout = actor.partial.collect(step, self._loop.total)
            else:
                batch = own or actor.data.train.prompts(self._rows)
                rollout = actor.rollout(batch, step, self._rollouts)
            self._rollouts += not greedy
        return Responses(
            **_sampled_lists(rollout),
            columns=[dict(episode.columns) for episode in rollout],
            _rollout=rollout,
            _run=self._identity,
            _step=self.step,
            _has_own_prompts=own is not None,
            _is_greedy=greedy,
        )

    def score(self, rollout: Responses) -> list[float | None]:
        """Score each response with the trainer's reward. None where no reward applies."""
        self._require_usable(rollout, "score")
        return self._scores_from_signal(rollout, "reward").tolist()

    def update(self, rollout: Responses, scores: Any = None, state: Any = None) -> dict[str, float]:
        """Train on a rollout for one step, and return the step's metrics.

        Args:
            scores: Whatever a reward function may return. A response whose score is None is left
                out. Default: the scores of the trainer's own reward.
            state: What your program needs to go on after this step: numbers, texts, lists and
                dicts. Checkpoints hold a copy, which a resumed run has as `Driver.state`. Default:
                the last that you gave.
        """
        self._require_usable(rollout, "update")
        if rollout._step != self.step:
            raise RLHFError("That rollout is from before the last update. Sample a new one.")
        if rollout._is_greedy:
            raise RLHFError("A greedy rollout is no sample of the policy, so it can't train it.")
        program = self._trainer.program_state
        text = program.text if state is None else as_text(state)
        signals = {} if scores is None else {"reward": self._scores_from_program(rollout, scores)}
        for name in self._actor.signals:
            if name not in signals:
                signals[name] = self._scores_from_signal(rollout, name)
        tensors = (rollout._rollout.sequences.ids, signals["reward"].by_token)
        digests = [hashlib.sha256(tensor.numpy().data).digest() for tensor in tensors]
        with self._with_all_ranks():
            self._require_same(
                {
                    "rollouts or scores to update()": (digests, signals["reward"].unscored),
                    "states to update()": hashlib.sha256(text.encode()).digest(),
                }
            )
            selection = Selection(_with_edited_columns(rollout), signals)
            result = self._trainer.finish_step(selection, self.step + 1, self._clock)
            self._rollouts, self._has_begun_step = 0, False
            program.text = text  # only now that the step is taken
            note_driven(self._actor.config, _own_inputs(rollout, signals["reward"]))
            metrics = self._loop.end_step(result, time.perf_counter() - self._start)
        return {"step": self.step, **metrics}

    def finish(self) -> RunResult:
        """End the run at this step, as leaving a `with` block does: save, export and close."""
        self.__exit__(None, None, None)
        if self.result is None:
            raise RLHFError("The run is closed. Resume it with resume=auto, or use rlhf export.")
        return self.result

    def close(self) -> None:
        """Free the models and the run's folder, with no save or export. Dropping it does so too."""
        self._abandon()

    @contextmanager
    def _with_all_ranks(self) -> Iterator[None]:
        """Around every collective, so that none waits for a rank whose program has raised."""
        with self._in_block() if self._is_in_block else self._without_block():
            self._check_in()
            yield

    @contextmanager
    def _in_block(self) -> Iterator[None]:
        """A signal waits for the end of the step, and an error saves as it leaves the block."""
        step = self.step
        try:
            yield
            if self.step > step:
                self._loop.interrupt_if_signalled()
        except (Exception, SystemExit) as error:
            self._own_error = error
            raise

    @contextmanager
    def _without_block(self) -> Iterator[None]:
        """No further call may come, so each saves after its own signal or error."""
        with self._loop.stops, explaining_out_of_memory():
            try:
                yield
            except (Exception, SystemExit) as error:
                self._loop.save_after(error)
                raise
            except KeyboardInterrupt:  # a second Ctrl-C, which may have left the weights half set
                self.close()
                raise
            self._loop.interrupt_if_signalled()

    def _check_in(self) -> None:
        if self._failure_elsewhere:  # the program has caught it, but that rank won't come back
            raise RLHFError(self._failure_elsewhere)
        try:
            self._loop.check_in()
        except RLHFError as error:
            self._failure_elsewhere = str(error)
            raise

    def _leave_together(self, error: BaseException | None) -> None:
        is_known = error is self._own_error or self._failure_elsewhere
        if error is None:
            self._check_in()
        elif isinstance(error, Exception | SystemExit) and not is_known:
            self._loop.check_in(error)

    def _require_same(self, own: Mapping[str, object]) -> None:
        """`own` has each value under what a message calls it."""
        by_rank = self._actor.policy.ranks.gather(own)
        for what in own:
            if any(theirs.get(what, own) != own[what] for theirs in by_rank):
                raise RLHFError(f"The ranks passed different {what}.")

    def _scores_from_signal(self, rollout: Responses, signal: str) -> BatchScores:
        if not self._actor.signals[signal]:
            raise RLHFError("This trainer has no reward. Give it one, or pass scores to update().")
        columns = repr(rollout.columns)
        if signal not in rollout._scores or rollout._scores[signal][1] != columns:
            edited, mixture = _with_edited_columns(rollout), self._actor.signals[signal]
            with self._with_all_ranks(), self._clock("reward"):
                scores = self._actor.score(edited, {signal: mixture})
                rollout._scores[signal] = scores[signal], columns
        return rollout._scores[signal][0]

    def _scores_from_program(self, rollout: Responses, scores: Any) -> BatchScores:
        inputs, name = reward_inputs(rollout._rollout), "given to update()"
        total = add_up(inputs, [TermScores(name, 1, parse_scores(name, scores, inputs))])
        if "reward" not in rollout._scores:
            return replace(total, terms=[{} for _ in inputs], extras=[{} for _ in inputs])
        own = rollout._scores["reward"][0]
        return replace(total, terms=own.terms, extras=own.extras, annotations=own.annotations)

    def _warn_of_changed_settings(self) -> None:
        """It is no error, since the program may be preparing its next run."""
        now = copy.deepcopy(flatten(self._programs_config))
        if changed := [key for key, value in now.items() if value != self._settings[key]]:
            log.warning(
                "An open run keeps the settings that it started with, so your change of %s applies "
                "only to a later run. To go on with it, finish() and resume.",
                ", ".join(changed),
            )
        self._settings = now

    def _require_running(self) -> None:
        if self.done:
            raise RLHFError(f"The run has ended, after step {self.step}. Loop `while not done`.")

    def _require_usable(self, rollout: Any, method: str) -> None:
        self._require_running()
        if not isinstance(rollout, Responses):
            raise RLHFError(
                f"{method}() first takes one result of rollout(), and got a "
                f"{type(rollout).__name__}. A step trains on one rollout: for a larger one, give "
                "rollout() more prompts."
            )
        if rollout._run is not self._identity:
            raise RLHFError("That rollout is from another run. Sample a new one.")
        for name, sampled in _sampled_lists(rollout._rollout).items():
            current = getattr(rollout, name)
            if not isinstance(current, list) or current != sampled:
                raise RLHFError(
                    f"rollout.{name} was changed, but training uses the tokens exactly as they "
                    "were sampled. Edit a copy and pass its scores to update(). A score of None "
                    "leaves a response out."
                )
        are_dicts = all(isinstance(x, Mapping) for x in rollout.columns)
        if not are_dicts or len(rollout.columns) != len(rollout._rollout):
            raise RLHFError("rollout.columns needs one dict for each response.")


def _with_edited_columns(rollout: Responses) -> Rollout:
    edited = copy.copy(rollout._rollout)
    edited.episodes = [replace(x, columns=y) for x, y in zip(edited, rollout.columns, strict=True)]
    return edited


def _own_inputs(rollout: Responses, scores: BatchScores) -> list[str]:
    """What a step with these `scores` trains on that `fit()` would not."""
    trainers, _ = rollout._scores.get("reward", (None, ""))
    is_own = {
        "prompts": rollout._has_own_prompts,
        "columns": repr(rollout.columns) != repr([dict(x.columns) for x in rollout._rollout]),
        "scores": trainers is None
        or not trainers.by_token.equal(scores.by_token)
        or trainers.unscored != scores.unscored,
    }
    return [name for name, holds in is_own.items() if holds]


def _sampled_lists(rollout: Rollout) -> dict[str, Any]:
    """The fields of `Responses` that a program must not change."""
    return {
        "prompts": copy.deepcopy([prompt_with_parts(episode.prompt) for episode in rollout]),
        "responses": rollout.responses,
        "response_ids": [episode.response_ids.tolist() for episode in rollout],
        "finished": rollout.finished.tolist(),
        "messages": copy.deepcopy([with_parts(episode.messages) for episode in rollout]),
        "groups": rollout.groups.tolist(),
        "rows": [episode.row for episode in rollout],
        "sources": [episode.source for episode in rollout],
    }
