"""The earlier turns of an episode, in forms for a reward model that may know nothing of tools."""

import json
from contextlib import suppress

from rlhf.batch import Messages, Prompt
from rlhf.chat.encoder import Chat
from rlhf.chat.literal import is_think_tag
from rlhf.chat.messages import Message, as_messages, reasoning_keys
from rlhf.chat.render import NO_INPUTS
from rlhf.chat.tool_calls import function_of
from rlhf.errors import BadRow


def ids_with_history(chat: Chat, prompt: Prompt, history: Messages, response: str) -> list[int]:
    """Tokenize a whole episode with a reward model's template. A token's name in it stays text.

    If the template has no place for calls or results, they become the assistant's and the user's
    words. If it takes only one exchange, the response holds the whole episode.
    """
    literal, added = chat.strictly_literal, chat.tokenizer.added_tokens_decoder.values()
    think_tags = [x.content for x in added if is_think_tag(x.content) and not x.special]

    def disguised(message: Message) -> Message:
        keep = think_tags if message["role"] == "assistant" else ()
        content = literal.disguise(message["content"], keep)
        return literal.disguise_all(message | {"content": ""}) | {"content": content}

    turns = [*map(_with_inline_reasoning, history), {"role": "assistant", "content": response}]
    if chat.prerendered_frame(prompt, NO_INPUTS) is None:
        prompt = list(map(disguised, as_messages(prompt)))  # an environment may have written it
        for form in (turns, _alternating(turns)):
            with suppress(BadRow):
                return literal.ids(chat.checked_text([*prompt, *map(disguised, form)]))
    return literal.ids(chat.scored_text(prompt, literal.disguise(transcript(turns))))


def transcript(messages: Messages) -> str:
    """The messages as one text."""
    return "\n".join(map(_text_of, messages))


def _with_inline_reasoning(message: Message) -> Message:
    """The message with its reasoning in the content, where no template overlooks it."""
    keys = reasoning_keys(message)
    if not keys:
        return message
    rest = {key: value for key, value in message.items() if key not in keys}
    return rest | {"content": f"<think>{message[keys[0]]}</think>{message['content']}"}


def _text_of(message: Message) -> str:
    """All that a message says: its reasoning, its content and its calls."""
    calls = (
        f"<tool_call>{json.dumps(function_of(call), ensure_ascii=False)}</tool_call>"
        for call in message.get("tool_calls", ())
    )
    return "\n".join(filter(None, [_with_inline_reasoning(message)["content"], *calls]))


def _alternating(messages: Messages) -> Messages:
    """The messages as plain text, in which the assistant alternates with the user.

    A tool's result becomes the user's words.
    """
    turns: Messages = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += f"\n\n{_text_of(message)}"
        else:
            turns.append({"role": role, "content": _text_of(message)})
    return turns
