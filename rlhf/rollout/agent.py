"""An episode that a user's agent plays: each of its requests becomes one for the sampler."""

import logging
import math
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from rlhf.agents.replies import Choice, Incoming, Reply
from rlhf.agents.request import ChatRequest, Refusal
from rlhf.agents.translator import Translator, read_messages
from rlhf.batch import Prompts
from rlhf.chat.encoder import Chat
from rlhf.chat.messages import as_messages
from rlhf.config.rl import EnvConfig, RolloutConfig
from rlhf.environments.agent import AgentSession, Ending
from rlhf.environments.interface import Task
from rlhf.episodes import EndReason, Episode, FailedEpisode, Rollout, Turn
from rlhf.errors import BadRow, RLHFError, first_line
from rlhf.images.marks import files_in
from rlhf.rollout.calls import Call, CallTree, Context
from rlhf.rollout.play import Play, Start, make_task
from rlhf.rollout.transcript import token_fields
from rlhf.sampler.interface import Completion, Request

log = logging.getLogger(__name__)

_LIMITS = {"context_length_exceeded": EndReason.LENGTH, "max_turns_exceeded": EndReason.MAX_TURNS}
_NO_CALL = "The agent returned without a call of the model."
_CHARACTERS_PER_TOKEN = 32  # a text with more than this for each token allowed is not tokenized


@dataclass(frozen=True)
class _Running:
    """A call that the sampler has, with all the calls that answer the same request."""

    call: Call
    request: Request
    incoming: Incoming
    choices: list[Call]


class AgentPlayer:
    """As `Player`, for a run with an agent."""

    def __init__(
        self,
        rollout: RolloutConfig,
        env: EnvConfig,
        chat: Chat,
        max_prompt_tokens: int,
        open_session: Callable[[Task], AgentSession],
        penalizes_unfinished: bool = False,
    ) -> None:
        self._rollout, self._env, self._chat = rollout, env, chat
        self._max_prompt_tokens, self._open_session = max_prompt_tokens, open_session
        self._penalizes_unfinished = penalizes_unfinished
        self._translators: dict[bool, Translator] = {}  # by whether there are tools
        self._warned_at: set[float] = set()  # temperatures of the run

    def play(self, start: Start, left_open: object = None) -> Play:
        """Calls that are running when the agent ends are finished, and trained on."""
        task = make_task(self._chat, start.prompt, start.columns, start.task_seed, start.sample)
        tree, running = CallTree(start.seed, as_messages(start.prompt)), dict[int, _Running]()
        ending: Ending | None = None
        cut_off: dict[Call, EndReason] = {}
        refusal: Refusal | None = None  # of the last request
        with closing(self._open_session(task)) as session:
            event = session.next_event()
            while not ending or running:
                requests = [x.request for x in running.values()]
                result = yield requests if ending else [*requests, event]
                if isinstance(result, Ending):
                    ending = result
                elif isinstance(result, Incoming):
                    event, refusal = session.next_event(), None
                    try:
                        running |= self._begin(start, tree, result)
                    except Refusal as error:
                        result.answer(refusal := error.with_traceback(None))
                else:
                    if not math.isfinite(result.logprobs[-1]):  # the collector reports it
                        session.close()
                    finished = running.pop(result.request.branch)
                    self._finish(finished, result)
                    if not result.stopped:
                        cut_off[finished.call] = self._limit_of(finished)
        limit = _LIMITS.get(refusal.code or "") if refusal else None
        if not tree.calls and not ending.problem:
            ending = Ending(problem=_NO_CALL + session.refusal_note)
        limit = limit or (cut_off.get(tree.last) if tree.calls else None)
        return self._result(start, tree, ending, limit)

    def opening_ids(self, row: Prompts, seed: tuple[int, ...]) -> list[int]:
        """The prompt of the agent's first request. The agent is then stopped."""
        task = make_task(self._chat, row.prompts[0], row.columns[0], seed)
        with closing(self._open_session(task)) as session:
            event = session.next_event().result()
        try:
            if isinstance(event, Ending):
                raise Refusal(event.problem or _NO_CALL + session.refusal_note)
            return self._context(task, CallTree(seed, []), event.request).ids.tolist()
        except Refusal as error:
            raise RLHFError(f"The agent failed on {row.sequences.origins[0]}:\n{error}") from None

    def _begin(self, start: Start, tree: CallTree, incoming: Incoming) -> dict[int, _Running]:
        """A call for each choice, by its cache. Raises a `Refusal`."""
        asked, count = incoming.request, incoming.request.n or 1
        if len(tree.calls) + count > self._env.max_turns:
            message = f"An episode may make {self._env.max_turns} calls (env.max_turns)."
            raise Refusal(message, code="max_turns_exceeded")
        self._check_distribution(asked, start.temperature)
        context = self._context(start, tree, asked)
        limits = (
            context.max_length - len(context.ids),
            self._env.max_turn_tokens,
            asked.token_limit,
        )
        calls = [tree.add(context, incoming) for _ in range(count)]
        request = Request(
            start.id,
            context.ids,
            start.seed,
            min(filter(None, limits)),
            may_continue=len(tree.calls) < self._env.max_turns,
            max_total_length=context.max_length,
            policy_version=start.policy_version,
            stop_strings=asked.stop_strings,
        )
        return {
            x.cache: _Running(x, replace(request, seed=x.seed, branch=x.cache), incoming, calls)
            for x in calls
        }

    def _check_distribution(self, asked: ChatRequest, temperature: float) -> None:
        if asked.temperature not in (None, temperature) and temperature not in self._warned_at:
            self._warned_at.add(temperature)
            log.warning(
                "The agent asks for temperature=%g, but gets the run's, %g: training needs samples "
                "of the distribution that it updates. To change that, set rollout.temperature, or "
                "eval.temperature for a run's evaluations.",
                *(asked.temperature, temperature),
            )
        for name, neutral in (("top_p", (1,)), ("top_k", (0, -1))):
            value, own = getattr(asked, name), getattr(self._rollout, name)
            if temperature and value is not None and (None if value in neutral else value) != own:
                raise Refusal(
                    f"{name}={value} is not the distribution that this run samples from. Leave it "
                    f"out, or set rollout.{name}={'null' if value in neutral else value}.",
                    param=name,
                )

    def _context(self, row: Start | Task, tree: CallTree, asked: ChatRequest) -> Context:
        longest = self._max_prompt_tokens + self._rollout.new_tokens
        try:
            context = self._read(row, tree, asked, longest)
        except Refusal:
            raise
        except Exception as error:  # a template may raise anything, at what an agent may send
            problem = str(error) if isinstance(error, RLHFError | BadRow) else first_line(error)
            message = f"The messages or tools can't be shown to the model: {problem}"
            raise Refusal(message, param="messages") from None
        if len(context.ids) >= context.max_length:
            raise _too_long(f"{len(context.ids)} tokens", context.max_length)
        return context

    def _read(self, row: Start | Task, tree: CallTree, asked: ChatRequest, longest: int) -> Context:
        messages, translator = read_messages(asked), self._translator(asked)
        if (size := len(repr((messages, asked.tools)))) > _CHARACTERS_PER_TOKEN * longest + 2**16:
            raise _too_long(f"{size} characters", longest)
        inputs = translator.inputs(asked, row.columns)
        if found := tree.find_parent(messages, inputs):
            parent, turn = found
            before = parent.context
            with suppress(BadRow):
                seam = translator.seam(turn, messages[len(before.messages) + 1 :], inputs)
                ids = np.concatenate([before.ids, np.array(turn.ids + seam, dtype=np.int64)])
                is_forked = turn.ids != parent.completion.ids.tolist()
                messages[: len(before.messages)] = before.messages  # so that they are stored once
                return Context(messages, inputs, ids, before.max_length, parent, is_forked)
        ids = np.array(translator.root(messages, row.prompt, inputs), dtype=np.int64)
        return Context(messages, inputs, ids, min(len(ids) + self._rollout.new_tokens, longest))

    def _translator(self, asked: ChatRequest) -> Translator:
        if (has_tools := bool(asked.tools)) not in self._translators:
            keeps = self._rollout.keep_special_tokens
            self._translators[has_tools] = Translator(self._chat, asked.tools, keeps)
        return self._translators[has_tools]

    def _finish(self, running: _Running, completion: Completion) -> None:
        """Read what the policy wrote, and reply once every choice is there."""
        call, asked, ids = running.call, running.incoming.request, completion.ids.tolist()
        translator, prompt_ids = self._translator(asked), call.context.ids
        tools = asked.tools if completion.stopped and asked.tool_choice != "none" else None
        shown = translator.before_stop(ids, asked.stop_strings)
        call.completion, versions = completion, [ids] if shown == ids else [shown, ids]
        call.readings = [translator.read(prompt_ids, x, tools) for x in versions]
        message = dict(call.readings[0].message)
        call.finish_reason = "stop" if completion.stopped else "length"
        if calls := message.get("tool_calls"):
            calls = calls[:1] if asked.parallel_tool_calls is False else calls
            message["tool_calls"] = [{"id": call.name(i + 1)} | x for i, x in enumerate(calls)]
            call.finish_reason = "tool_calls"
        call.message = message
        if all(x.readings for x in running.choices):
            choices = [_choice(x, translator if asked.logprobs else None) for x in running.choices]
            running.incoming.answer(Reply(running.choices[0].name(), prompt_ids, choices))

    def _limit_of(self, running: _Running) -> EndReason:
        """The limit that cut a call off."""
        tokens, context = running.request.max_new_tokens, running.call.context
        if len(context.ids) + tokens == context.max_length:
            return EndReason.LENGTH
        return EndReason.TURN_LENGTH if tokens == self._env.max_turn_tokens else EndReason.TRUNCATED

    def _result(
        self, start: Start, tree: CallTree, ending: Ending, limit: EndReason | None
    ) -> Episode | FailedEpisode:
        """`limit` is the one that the last request ran into."""
        reason, reward = limit or EndReason.STOP, ending.reward
        is_finite = all(np.isfinite(x.completion.logprobs[-1]) for x in tree.calls)
        if ending.problem and is_finite:
            reason, reward = EndReason.TIMEOUT if ending.is_late else limit or EndReason.ERROR, 0.0
            is_scored = self._penalizes_unfinished if ending.is_late else bool(limit)
            if not tree.calls or not is_scored:
                return FailedEpisode(start.origin, reason, ending.problem)
        branches, last = tree.branches(), tree.last
        turns = [_turn(call) for branch in branches for call in branch]
        rows = [[call.completion for call in branch] for branch in branches]
        context, parts = last.context, last.readings[0].parts
        return Episode(
            prompt=start.prompt or tree.calls[0].context.messages,
            columns=start.columns,
            origin=start.origin,
            row=start.row,
            source=start.source,
            **token_fields(rows, self._rollout),
            response=parts.response_to(context.messages),
            answer=parts.answer,
            messages=[*context.messages, last.message],
            turns=(*turns[:-1], replace(turns[-1], reward=reward)),
            end_reason=reason,
            group=start.group,
            sample=start.sample,
            is_interactive=True,
            tools=context.inputs.tools,
            problem=ending.problem,
            calls=tree.log(),
            root_messages=len(context.root.messages),
            images=list({x: None for call in tree.calls for x in files_in(call.context.messages)}),
        )


def with_lowest_reward(rollout: Rollout) -> Rollout:
    """An agent that failed at a limit returned no reward. Its 0 must not beat a negative one."""
    lowest = min((x.turns[-1].reward or 0 for x in rollout if x.calls), default=0)
    if lowest >= 0 or not any(x.problem for x in rollout):
        return rollout

    def scored(episode: Episode) -> Episode:
        last = replace(episode.turns[-1], reward=lowest)
        return replace(episode, turns=(*episode.turns[:-1], last)) if episode.problem else episode

    return Rollout(map(scored, rollout), rollout.failed)


def _too_long(size: str, limit: int) -> Refusal:
    return Refusal(
        f"This conversation's maximum context length is {limit} tokens, and the messages have "
        f"{size}. Shorten them, or raise rollout.max_new_tokens or data.max_length.",
        code="context_length_exceeded",
        param="messages",
    )


def _choice(call: Call, translator: Translator | None) -> Choice:
    ids, logprobs = call.completion.ids.tolist(), call.completion.logprobs.tolist()
    tokens = translator.token_texts(ids) if translator else []
    return Choice(call.message, call.finish_reason, ids, logprobs, tokens)


def _turn(call: Call) -> Turn:
    written = call.readings[0]
    calls = len(written.message.get("tool_calls", ())) + written.errors
    return Turn(len(call.completion.ids), calls=calls, errors=written.errors)
