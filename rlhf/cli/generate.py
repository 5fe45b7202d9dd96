"""`rlhf generate`."""

from pathlib import Path
from typing import Any

from rlhf.cli import inference_common as common
from rlhf.cli.early_checks import check_inference
from rlhf.cli.run_config import REWARDS, take_from_run
from rlhf.cli.startup import importing_libraries
from rlhf.reporting.runs import prompt_text

_ABOUT = """Sample responses. With --n and --reward, keep each prompt's best and worst, as rows of
prompt, chosen and rejected that `rlhf train sft` and `rlhf train dpo` read as they are."""
_HONOURED = (*common.RUNNING, *common.SAMPLING, *REWARDS)


def main(arguments: list[str]) -> None:
    parser = common.make_parser("generate", _ABOUT, _HONOURED)
    parser.add_argument("model", metavar="MODEL", help=common.MODEL_HELP)
    parser.add_argument("settings", nargs="*", metavar="key=value", help="see below")
    common.add_config_option(parser)
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", action="append", help="a typed prompt; may be repeated")
    prompts.add_argument("--data", action=common.Once, help="prompts, in the forms of data.train")
    parser.add_argument(
        "--samples",
        "--n",
        dest="n",
        type=common.positive_int,
        default=1,
        help="responses to each prompt (default: 1)",
    )
    parser.add_argument(
        "--reward", action="append", default=[], help=f"{common.REWARD_HELP}; several are added up"
    )
    parser.add_argument(
        "--min-reward", type=float, metavar="X", help="leave out prompts whose best reward is lower"
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="a new JSONL file (default: print)"
    )
    options = parser.parse_intermixed_args(arguments)
    others, settings = common.split_settings(options.settings)
    if others:
        parser.error("name one MODEL")
    if not (options.prompt or options.data or options.config):
        parser.error("name --prompt, --data, or a run's --config")
    common.require_honoured(settings, _HONOURED, "rlhf generate")
    from_run = take_from_run(options, settings, is_eval=False)
    own = [f"model.path={options.model}", *([f"data.train={options.data}"] if options.data else [])]
    config = common.make_config(own, settings, options.reward, from_run)
    common.refuse_equal_samples(config, options.n)
    may_score = common.has_reward(config) or config.env.has_environment
    if options.min_reward is not None and not may_score:
        parser.error("--min-reward needs --reward")
    common.require_new_file(options.out)
    check_inference(config, [options.model])

    with importing_libraries():
        from rlhf.inference.generating import generate
        from rlhf.tracking.terminal import say

    with common.start_job(config, settings, from_run) as job:
        rows = generate(job, config, options.prompt, options.n, options.min_reward)
        if not options.prompt or options.out:
            common.write_rows(job, rows, options.out)
        elif (shown := "\n\n".join(map(_as_text, rows))) and job.ranks.is_main:
            say(shown)


def _as_text(row: dict[str, Any]) -> str:
    reward = f"[reward {row['reward']:.4g}] " if "reward" in row else ""
    if "messages" in row:
        return reward + prompt_text(row["messages"]).rstrip()
    return reward + prompt_text(row["chosen" if "chosen" in row else "response"])
