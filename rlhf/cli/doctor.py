"""`rlhf doctor`."""

import argparse
import json
from pathlib import Path

from rlhf.config.schema import SCHEMAS
from rlhf.errors import RLHFError


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rlhf doctor", description="Check a model's precision and memory, and this machine."
    )
    parser.add_argument("model", metavar="MODEL", help="hub id or folder")
    parser.add_argument(
        "--trainer", choices=SCHEMAS, default="ppo", help="for memory (default: ppo)"
    )
    parser.add_argument("--gpus", type=int, help="for memory (default: this machine's, or 1)")
    parser.add_argument("--texts", type=Path, metavar="FILE", help="measure on these, one a line")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
    options = parser.parse_args(arguments)
    if options.gpus is not None and options.gpus < 1:
        parser.error("--gpus must be at least 1")
    try:
        texts = options.texts and options.texts.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise RLHFError(f"Cannot read {options.texts}: {error}") from None

    from rlhf.doctor.examine import as_table, examine
    from rlhf.doctor.numerics import TEXTS
    from rlhf.models.source import find_model, set_verbosity
    from rlhf.tracking.terminal import say, show_notes

    set_verbosity(False)
    show_notes(is_main=not options.json)
    source = find_model("MODEL", options.model, options.trust_remote_code)
    findings = examine(
        source, options.trainer, options.gpus, TEXTS if texts is None else texts or [""]
    )
    if options.json:  # JSON has no NaN, which is what an overflow measures as
        print(json.dumps(json.loads(json.dumps(findings), parse_constant=lambda _: None), indent=2))
    else:
        say(as_table(findings))
