"""Choose the chat template, and supply one for a model that has none."""

from pathlib import Path
from typing import Any

from rlhf.errors import RLHFError

# The response simply continues the prompt, as in a base model's own training.
PLAIN = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}"
    "{% elif message['role'] != 'user' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)

# "User: ...\n\nAssistant: ...", with EOS closing each of the assistant's turns.
DIALOGUE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['tool_calls'] %}{{ message['tool_calls'] | tojson }}{% endif %}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% if not loop.last or message['role'] != 'assistant' or add_generation_prompt %}"
    "{{ '\\n\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

# The prompt that safe-rlhf's models were trained with.
SAFE_RLHF = (
    "BEGINNING OF CONVERSATION: {% for message in messages %}"
    "{% if message['role'] == 'user' %}USER: {{ message['content'] }} ASSISTANT:"
    "{% elif message['role'] == 'assistant' %}{{ message['content'] }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)

# For BERT and its kin, whose tokenizers have a separator.
ENCODER = "{{ cls_token }}{% for turn in messages %}{{ turn.content }}{{ sep_token }}{% endfor %}"

_NAMED = {"plain": PLAIN, "dialogue": DIALOGUE, "safe_rlhf": SAFE_RLHF}


def choose_template(tokenizer: Any, choice: str, has_messages: bool = False) -> str:
    """The template for `data.template`. It is exported, so the next stage renders rows alike."""
    if choice == "auto" and tokenizer.chat_template:
        return tokenizer.get_chat_template()
    if choice == "auto":
        choice = "dialogue" if has_messages else "plain"
    if choice not in _NAMED:
        try:
            return Path(choice).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise RLHFError(
                f"data.template={choice}: give auto, {', '.join(_NAMED)} or an existing Jinja file."
            ) from None
    if tokenizer.eos_token is None:
        raise RLHFError("The tokenizer has no EOS token, so a response could never end.")
    # Rendered chats are tokenized without additions, so a BOS has to come from the template.
    own = tokenizer("a")["input_ids"]
    if own[:1] != [tokenizer.bos_token_id]:
        return _NAMED[choice]
    # SentencePiece puts a space before a text's first word, but not after a BOS in the text.
    bare, spaced = (
        tokenizer(f"{tokenizer.bos_token}{gap}a", add_special_tokens=False)["input_ids"]
        for gap in ("", " ")
    )
    needs_space = own[: len(bare)] != bare and own[: len(spaced)] == spaced
    return "{{ bos_token }}" + "{{ ' ' }}" * needs_space + _NAMED[choice]
