"""One episode from start to end: the policy takes a turn, and the environment answers it.

An episode is written as a generator, so that it reads from top to bottom. It yields whatever it has
to wait for, and `interleave.py` resumes it with the result.
"""

import math
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rlhf.batch import Messages, Prompt, Prompts
from rlhf.chat.calls.parts import ResponseReader
from rlhf.chat.calls.reader import call_format, parse_calls
from rlhf.chat.encoder import Chat
from rlhf.chat.render import NO_INPUTS
from rlhf.chat.seams import Seams
from rlhf.chat.tool_calls import name_of
from rlhf.config.rl import EnvConfig, RolloutConfig
from rlhf.environments.interface import Action, EnvironmentFailed, Opening, Reply, Task
from rlhf.environments.session import Session
from rlhf.environments.spec import EnvironmentSpec
from rlhf.episodes import EndReason, Episode, FailedEpisode
from rlhf.errors import BadRow, RLHFError
from rlhf.images.marks import files_in
from rlhf.rollout.transcript import Transcript, token_fields
from rlhf.sampler.interface import Completion, Request
from rlhf.user_code.deadline import TimedOut

Awaited = Request | Future[Any]  # the sampler's completion, or the environment's answer
# For several, a play is resumed with the first result. It then names the others again.
Wait = Awaited | Sequence[Awaited]
Play = Generator[Wait, Any, Episode | FailedEpisode]


@dataclass(frozen=True)
class Start:
    """What an episode starts from. The other attributes are those of `Episode`.

    Attributes:
        id: The sampler knows the episode by it.
        seed: Seeds the policy's random numbers.
        task_seed: Seeds the environment. It is the same for a whole group.
        policy_version: That of the weights which will sample it.
        temperature: The policy's.
    """

    id: int
    seed: tuple[int, ...]
    task_seed: tuple[int, ...]
    sample: int
    prompt: Prompt
    prompt_ids: np.ndarray
    columns: Mapping[str, Any]
    origin: str
    row: int
    source: str
    group: int
    policy_version: int
    temperature: float = 1.0


class Player:
    """Plays episodes by the run's settings. Without tools or an environment, each has one turn."""

    def __init__(
        self,
        rollout: RolloutConfig,
        env: EnvConfig,
        chat: Chat,
        max_prompt_tokens: int,
        environments: EnvironmentSpec | None,
        penalizes_unfinished: bool = False,
    ) -> None:
        """Raises RLHFError if there are tools, and no call of one could ever be recognized."""
        self._penalizes_unfinished = penalizes_unfinished
        tools = environments.all_definitions if environments else None
        chat = chat.for_tools(tools)
        self._rollout, self._env, self._chat = rollout, env, chat
        self._max_prompt_tokens, self._environments = max_prompt_tokens, environments
        self._calls = call_format(chat, tools) if tools else ()
        self._reader = ResponseReader(chat, self._calls, rollout.keep_special_tokens)

    @cached_property
    def _seams(self) -> Seams:
        return Seams(self._chat, self._env.max_result_tokens)

    def play(self, start: Start, left_open: list[Session] | None = None) -> Play:
        """The episode's session is closed, or else added to `left_open` for rewards to look at."""
        if self._environments is None:
            transcript = Transcript(start.prompt, start.prompt_ids, NO_INPUTS)
            reason = yield from self._take_turns(start, transcript, None)
            return self._episode(start, transcript, reason, None)
        task = make_task(self._chat, start.prompt, start.columns, start.task_seed, start.sample)
        session = self._environments.open(task)
        result: Episode | FailedEpisode
        try:
            result = yield from self._interact(start, session)
        except (EnvironmentFailed, BadRow) as error:
            result = FailedEpisode(start.origin, EndReason.ERROR, str(error))
        except TimedOut as error:  # it has no turn, or no score
            result = FailedEpisode(start.origin, EndReason.TIMEOUT, str(error))
        except BaseException:  # the rollout is given up, so nothing can be waited for
            session.close()
            raise
        if left_open is not None and isinstance(result, Episode):
            left_open.append(session)
        else:
            yield session.close()
        return result

    def opening_ids(self, row: Prompts, seed: tuple[int, ...]) -> list[int]:
        """What the policy would first see of one row. This resets an environment, and closes it."""
        assert self._environments is not None
        (prompt,), (columns,) = row.prompts, row.columns
        session = self._environments.open(make_task(self._chat, prompt, columns, seed))
        try:
            opening = session.reset().result()
            return self._begin(opening, prompt, row.sequences.ids.numpy(), columns).ids().tolist()
        except (EnvironmentFailed, TimedOut, BadRow) as error:
            origin = row.sequences.origins[0]
            raise RLHFError(f"The environment failed on {origin}:\n{error}") from None
        finally:
            session.close().result()

    def _interact(self, start: Start, session: Session) -> Generator[Wait, Any, Episode]:
        assert self._environments is not None
        opening: Opening = yield session.reset()
        transcript = self._begin(opening, start.prompt, start.prompt_ids, start.columns)
        try:
            reason = yield from self._take_turns(start, transcript, session)
        except TimedOut as error:
            if session.rewards_turns and not self._penalizes_unfinished:
                raise  # the missing reward would count as 0, which beats any negative one
            reason, transcript.problem = EndReason.TIMEOUT, str(error)
        # Also after a timeout, which would otherwise be a way around a negative reward.
        transcript.add_reward((yield session.final_reward()))
        if self._environments.gives_rewards:
            transcript.add_reward(0.0)  # an episode that earned nothing still has a score
        return self._episode(start, transcript, reason, session)

    def _take_turns(
        self, start: Start, transcript: Transcript, session: Session | None
    ) -> Generator[Wait, Any, EndReason]:
        """Alternate between the policy and the environment. Returns why that ended."""
        max_length, inputs = transcript.length + self._rollout.new_tokens, transcript.inputs
        while True:
            turn, room = len(transcript.turns), max_length - transcript.length
            is_last = session is None or turn + 1 == self._env.max_turns
            limit = min(room, self._env.max_turn_tokens or room)
            seed = (*start.seed, turn) if turn else start.seed
            completion: Completion = yield Request(
                start.id,
                transcript.ids(),
                seed,
                limit,
                may_continue=not is_last,
                max_total_length=max_length,
                policy_version=start.policy_version,
            )
            action, message = self._add_turn(transcript, completion)
            cut_off = None
            if not completion.stopped:
                cut_off = EndReason.LENGTH if limit == room else EndReason.TURN_LENGTH
            if session is None or not math.isfinite(completion.logprobs[-1]):
                return cut_off or EndReason.STOP  # the collector reports a log-prob of NaN
            if is_last and action.calls:
                return EndReason.MAX_TURNS  # the policy would never see the calls' results

            reply: Reply = yield session.step(action)
            transcript.add_reward(reply.reward)
            observations = self._observations(reply)
            transcript.count_errors(reply.errors, observations)
            if reason := cut_off or _reason_to_end(reply, is_last):
                transcript.messages += observations
                return reason
            if reply.raw_text is None:
                ids = self._seams.after_turn(completion.ids.tolist(), message, observations, inputs)
            else:
                ids = self._seams.raw(observations[0]["content"])
            if transcript.length + len(ids) >= max_length:
                return EndReason.LENGTH
            transcript.add_observations(ids, observations)

    def _begin(
        self, opening: Opening, prompt: Prompt, prompt_ids: np.ndarray, columns: Mapping[str, Any]
    ) -> Transcript:
        """The episode before its first turn. The arguments after `opening` are the row's."""
        inputs = self._chat.row_inputs(columns, opening.tools)
        if opening.raw_text is not None:
            ids = self._seams.raw(opening.raw_text)
        elif opening.prompt and (opening.prompt != prompt or opening.tools):
            ids = self._seams.opening(opening.prompt, prompt, inputs)
        else:
            ids = prompt_ids.tolist()
        if not ids:
            raise EnvironmentFailed("The row has no prompt, and the environment's reset gave none.")
        if len(ids) > self._max_prompt_tokens:
            raise EnvironmentFailed(
                f"With what the environment added, the prompt has {len(ids):,} tokens. The limit "
                f"is {self._max_prompt_tokens:,}: see data.max_length. data.truncate_prompt "
                "leaves no room for what an environment adds."
            )
        return Transcript(opening.prompt, np.array(ids, dtype=np.int64), inputs)

    def _add_turn(
        self, transcript: Transcript, completion: Completion
    ) -> tuple[Action, dict[str, Any]]:
        """A turn as the environment gets it, and as a message. One that was cut off has no call."""
        parts = self._reader.read(completion.request.prompt_ids, completion.ids.tolist())
        response = parts.response_to(transcript.messages)
        action, message = Action(parts.text), {"role": "assistant", "content": response}
        if self._calls and (tools := transcript.inputs.tools) and completion.stopped:
            parsed = parse_calls(parts, tools)
            action = Action(parts.text, parsed.calls, list(map(name_of, tools)))
            message = parsed.message
        transcript.add_turn(completion, len(action.calls), message)
        transcript.response, transcript.answer = response, parts.answer
        return action, message

    def _observations(self, reply: Reply) -> Messages:
        """The reply as messages, each within `env.max_result_tokens`."""
        messages = reply.messages
        if reply.raw_text is not None:
            messages = [{"role": "user", "content": reply.raw_text}]
        return [x | {"content": self._seams.shorten(x["content"])} for x in messages]

    def _episode(
        self, start: Start, transcript: Transcript, reason: EndReason, session: Session | None
    ) -> Episode:
        return Episode(
            prompt=transcript.prompt,
            columns=start.columns,
            origin=start.origin,
            row=start.row,
            source=start.source,
            **token_fields([transcript.completions], self._rollout),
            response=transcript.response,
            answer=transcript.answer,
            messages=transcript.messages,
            turns=tuple(transcript.turns),
            end_reason=reason,
            group=start.group,
            sample=start.sample,
            is_interactive=session is not None,
            tools=transcript.inputs.tools,
            problem=transcript.problem,
            environment=session and session.environment,
            images=files_in(transcript.messages),
        )


def all_awaited(wait: Wait) -> Sequence[Awaited]:
    return [wait] if isinstance(wait, Request | Future) else wait


def make_task(
    chat: Chat, prompt: Prompt, columns: Mapping[str, Any], seed: tuple[int, ...], sample: int = 0
) -> Task:
    """What an environment is told of a row."""
    text = chat.row_prompt_text(prompt, columns) if prompt else ""
    return Task(prompt, text, columns, int(np.random.default_rng(seed).integers(2**31)), sample)


def _reason_to_end(reply: Reply, is_last_turn: bool) -> EndReason | None:
    if reply.truncated:
        return EndReason.TRUNCATED
    if reply.done:
        return EndReason.STOP
    return EndReason.MAX_TURNS if is_last_turn else None
