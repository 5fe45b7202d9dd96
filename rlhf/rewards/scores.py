"""The interface of a reward: it takes `RewardInput`s and returns a `Score` for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlhf.batch import Messages, Prompt
from rlhf.chat.calls.parts import answer_in
from rlhf.chat.encoder import Chat
from rlhf.chat.messages import read_prompt
from rlhf.episodes import Episode, Rollout
from rlhf.errors import BadRow, RLHFError
from rlhf.images.files import ImageFile
from rlhf.images.marks import files_in
from rlhf.values import canonical


@dataclass(frozen=True)
class Interaction:
    """What followed the prompt in an episode with tools or an environment.

    Attributes:
        messages: The policy's turns, with the observations between them.
        ids: The tokens of those.
        environment: The user's object, which exists only on the `rank` that played the episode.
    """

    messages: Messages
    ids: np.ndarray
    environment: Any
    rank: int


@dataclass(frozen=True)
class RewardInput:
    """One response to be scored. The other attributes are those of `Episode`.

    Attributes:
        ids: The tokens that the policy wrote in all its turns, with their stop tokens.
        prompt_ids: The tokens that the response was sampled after. None if it was not sampled.
        progress: The current step, and how many steps the run has.
        interaction: None for a response that had neither tools nor an environment.
        images: Those of the prompt and the interaction, in order.
    """

    prompt: Prompt
    response: str
    ids: np.ndarray
    columns: Mapping[str, Any]
    origin: str
    prompt_ids: np.ndarray | None = None
    progress: tuple[int, int] = (0, 0)
    interaction: Interaction | None = None
    turn_rewards: np.ndarray | None = None
    sample: int = 0
    answer: str | None = None
    finished: bool = True
    source: str = ""
    images: Sequence[ImageFile] = field(init=False)

    def __post_init__(self) -> None:
        """As a field, the images are also known to a process that unpickles this."""
        later = self.interaction.messages if self.interaction else []
        object.__setattr__(self, "images", files_in(self.prompt) + files_in(later))

    @property
    def final_answer(self) -> str:
        """The response without its reasoning and its calls. One that was cut off has none."""
        if not self.finished:
            return ""
        return answer_in(self.response) if self.answer is None else self.answer

    @property
    def history(self) -> Messages:
        """The messages between the prompt and the response."""
        return self.interaction.messages[:-1] if self.interaction else []

    @property
    def canonical_columns(self) -> dict[str, Any]:
        """The sources of a mix may spell a column's name differently."""
        return {canonical(name): value for name, value in self.columns.items()}

    @property
    def description(self) -> str:
        return f"the response {self.response[:200]!r} to {self.origin}"

    def without_environment(self) -> "RewardInput":
        """For another process. An environment may hold what can't be pickled."""
        interaction = self.interaction and replace(self.interaction, environment=None)
        return replace(self, interaction=interaction)


@dataclass(frozen=True)
class Score:
    """What one reward gave one response.

    Attributes:
        value: A number, an array with a number for each token, or None if the reward does not
            apply to this response.
        extras: Further numbers by name, whose means are logged as metrics.
        annotations: JSON values by name, which are logged with the response.
        is_unknown: The reward applies, but its value could not be found. The response then has no
            total, because leaving this term out of a sum would count it as 0.
    """

    value: float | np.ndarray | None
    extras: dict[str, float] = field(default_factory=dict)
    annotations: dict[str, Any] = field(default_factory=dict)
    is_unknown: bool = False


Reward = Callable[[Sequence[RewardInput]], list[Score]]  # gives a score for each input


def tokenize_response(response: str, chat: Chat | None) -> np.ndarray:
    """The ids, with a stop token, of a response that was read from data rather than sampled.

    Without a tokenizer, the response counts as a single token.
    """
    if chat is None:
        return np.array([0])
    ids = chat.tokenizer(response, add_special_tokens=False)["input_ids"]
    return np.array(ids + chat.stop_ids[:1], dtype=np.int64)


def typed_inputs(
    prompts: Sequence[Prompt], responses: Sequence[str], **columns: Sequence[Any]
) -> list[RewardInput]:
    """From the lists that a program passes to a reward outside a run."""
    lists = [prompts, responses, *columns.values()]
    if any(isinstance(x, str) or len(x) != len(responses) for x in lists):
        raise RLHFError("A reward takes lists of equal length: prompts, responses and any columns.")
    try:
        lists[0] = list(map(read_prompt, prompts))
    except BadRow as fault:
        raise RLHFError(f"A prompt can't be read: {fault}.") from None
    return [
        RewardInput(prompt, response, np.array([0]), dict(zip(columns, row, strict=True)), "")
        for prompt, response, *row in zip(*lists, strict=True)
    ]


def query_text(item: RewardInput, chat: Chat) -> str:
    """As in OpenRLHF: all ids decoded together, with special tokens and the stop token."""
    if item.prompt_ids is None:
        prompt = chat.row_prompt_text(item.prompt, item.columns)
        prompt_ids = chat.tokenize(prompt)["input_ids"]
    else:
        prompt_ids = item.prompt_ids.tolist()
    return chat.decode_whole(prompt_ids + (item.interaction or item).ids.tolist())


def reward_inputs(rollout: Rollout) -> list[RewardInput]:
    return [reward_input(episode) for episode in rollout]


def reward_input(episode: Episode) -> RewardInput:
    last_branch = slice(-episode.branch_lengths[-1], None)
    ids, mask = episode.ids.numpy()[last_branch], episode.response_mask.numpy()[last_branch]
    start, interaction = mask.argmax(), None
    if episode.is_interactive:
        interaction = Interaction(
            episode.completion, ids[start:], episode.environment, episode.rank
        )
    # Then no copy is needed.
    is_unbroken = not episode.branches and len(ids) - start == len(episode.logprobs)
    return RewardInput(
        episode.prompt,
        episode.response,
        ids[start:] if is_unbroken else episode.response_ids.numpy(),
        episode.columns,
        episode.origin,
        prompt_ids=ids[:start],
        interaction=interaction,
        turn_rewards=episode.turn_rewards,
        sample=episode.sample,
        answer=episode.answer,
        finished=episode.finished,
        source=episode.source,
    )
