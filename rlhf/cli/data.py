"""`rlhf data`: summarize the data, and print some rows with their trained tokens marked."""

import itertools
import sys
from contextlib import ExitStack
from typing import Any

from rlhf.cli.early_checks import check_files
from rlhf.cli.settings import config_from, settings_parser
from rlhf.cli.startup import importing_libraries
from rlhf.config.completeness import check_inputs, placeholder_rows
from rlhf.config.schema import Config, RLConfig

_COLOUR, _BRACKETS = ("\x1b[1;32m", "\x1b[0m"), ("⟦", "⟧")


def main(arguments: list[str]) -> None:
    """Run the command. `arguments` are the words after `rlhf data`."""
    about = "Show what becomes of the data, and some rows as the model will see them."
    parser = settings_parser("data", about)
    parser.add_argument("--rows", type=int, default=3, help="how many to show (default: 3)")
    options = parser.parse_intermixed_args(arguments)
    config = config_from(parser, options, options.settings)
    check_inputs(config, optional=("reward", "cost"))
    if not config.data.train and not (isinstance(config, RLConfig) and config.env.has_environment):
        parser.error("there is no data.train to show")
    check_files(config)
    with ExitStack() as cleanup:
        _show(config, options.rows, cleanup)


def _show(config: Config, count: int, cleanup: ExitStack) -> None:
    with importing_libraries():
        from rlhf.environments.finding import data_options
        from rlhf.environments.spec import EnvironmentSpec
        from rlhf.inputs import load_data
        from rlhf.models.loading.source import find_model, set_verbosity
        from rlhf.tracking.terminal import printable, say, show_notes

    show_notes(is_main=True)
    set_verbosity(config.deepspeed.verbose)
    model = config.model
    assert model.path is not None  # `check_inputs` requires it
    source = find_model("model.path", model.path, model.trust_remote_code, model.revision)
    environments = None
    if isinstance(config, RLConfig) and config.env.is_interactive:
        environments = EnvironmentSpec(config.env)
        cleanup.callback(environments.close)
    given = {} if config.data.train else {"train": placeholder_rows(config)}
    data = load_data(config, source, given, **data_options(environments))
    say(data.summary)
    player = None
    if isinstance(config, RLConfig) and environments:
        from rlhf.rollout.collector import CollectorSpec

        player = CollectorSpec(config, data, environments).player
    marks = _COLOUR if sys.stdout.isatty() else tuple(map(printable, _BRACKETS))
    print(f"What the loss reads is marked {marks[0]}like this{marks[1]}.")
    for row in range(min(count, len(data.train))):
        views = _views(config.data_kind, data.train, row)
        if player:  # an environment adds its own text and tools
            ids = player.opening_ids(data.train.prompts([row]), (config.seed, row))
            views = [(views[0][0], ids, [False] * len(ids))]
        for title, ids, trained in views:
            say(f"\n--- {title} ({len(ids)} tokens)")
            tokens = zip(ids, trained, strict=True)
            for is_trained, run in itertools.groupby(tokens, lambda x: x[1]):
                text = printable(_shown(data.chat, [token for token, _ in run]))
                print(f"{marks[0]}{text}{marks[1]}" if is_trained else text, end="")
            print()


def _shown(chat: Any, ids: list[int]) -> str:
    """The ids as text, in which a run of an image's placeholders is its path and their number."""
    from rlhf.images.table import image_of, is_image, key_of

    text = ""
    for key, run in itertools.groupby(ids, lambda x: key_of(x) if is_image(x) else None):
        own = list(run)
        text += (
            chat.tokenizer.decode(own)
            if key is None
            else f"[{image_of(key).file}: {len(own)} tokens]"
        )
    return text


def _views(kind: str, examples: Any, row: int) -> list[tuple[str, list[int], list[bool]]]:
    """For each sequence of an example (a pair has two): a title, its ids and which are trained."""
    from rlhf.data.layouts.columns import Kind

    if kind in (Kind.SFT, Kind.PROMPTS):
        rows = examples.sequences([row]) if kind == Kind.SFT else examples.prompts([row]).sequences
        sides = [""]
    elif kind == Kind.LABELLED:
        rows, sides = examples.sequences([row]), [", good" if examples.verdicts[row] else ", bad"]
    elif kind == Kind.REGRESSION:
        batch = examples.labelled([row])
        numbers = [f"{x:g}" for x in batch.labels[0].tolist()]
        if len(numbers) > 8:
            numbers[8:] = ["..."]
        rows = batch.sequences
        sides = [f", score {' '.join(numbers)}"]
    else:
        rows = examples.pairs([row]).sequences
        sides = [", less safe", ", safer"] if kind == Kind.SAFETY else [", chosen", ", rejected"]
    views = []
    for index, side in enumerate(sides):
        one = rows[[index]]
        if kind in (Kind.PAIRS, Kind.SAFETY, Kind.REGRESSION):  # scored at the last token
            one.response_mask[-1] = True
        views.append((one.origins[0] + side, one.ids.tolist(), one.response_mask.tolist()))
    return views
