"""`rlhf data`."""

import itertools
import sys
from typing import Any

from rlhf.cli.settings import config_from, settings_parser
from rlhf.config import rules

_COLOUR, _BRACKETS = ("\x1b[1;32m", "\x1b[0m"), ("⟦", "⟧")


def main(arguments: list[str]) -> None:
    about = "Show what becomes of the data, and some rows as the model will see them."
    parser = settings_parser("data", about)
    parser.add_argument("--rows", type=int, default=3, help="how many to show (default: 3)")
    options = parser.parse_intermixed_args(arguments)
    config = config_from(parser, options)
    rules.check_inputs(config, needs_reward=False)

    from rlhf.inputs import load_data
    from rlhf.models.source import find_model, set_verbosity
    from rlhf.tracking.console import printable, say, show_notes

    show_notes(is_main=True)
    set_verbosity(config.deepspeed.verbose)
    source = find_model("model.path", config.model.path, config.model.trust_remote_code)
    data = load_data(config, source, {})
    say(data.summary)
    marks = _COLOUR if sys.stdout.isatty() else tuple(map(printable, _BRACKETS))
    print(f"What the loss reads is marked {marks[0]}like this{marks[1]}.")
    for row in range(min(options.rows, len(data.train))):
        for title, ids, trained in _views(config.trainer, data.train, row):
            say(f"\n--- {title} ({len(ids)} tokens)")
            for is_trained, run in itertools.groupby(
                zip(ids, trained, strict=True), lambda x: x[1]
            ):
                decoded = data.chat.tokenizer.decode([token for token, _ in run])
                text = printable(decoded)
                print(f"{marks[0]}{text}{marks[1]}" if is_trained else text, end="")
            print()


def _views(trainer: str, examples: Any, row: int) -> list[tuple[str, list[int], list[bool]]]:
    if trainer == "reward":  # the score is read at the last token
        pair = examples.pairs([row]).sequences
        return [
            (f"{pair.origins[0]}, {side}", ids, [False] * (len(ids) - 1) + [True])
            for side, ids in zip(("chosen", "rejected"), pair.tolist(), strict=True)
        ]
    one = examples.sequences([row]) if trainer == "sft" else examples.prompts([row]).sequences
    return [(one.origins[0], one.ids.tolist(), one.response.tolist())]
