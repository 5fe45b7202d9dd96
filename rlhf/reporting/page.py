"""Write the report as one HTML file. It includes Plotly's script, so that it works offline."""

import json
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from rlhf.config.sweep import run_names
from rlhf.errors import BadRow, RLHFError
from rlhf.images.files import read_image
from rlhf.images.pixels import data_uri
from rlhf.reporting.charts import COLOURS, SECTIONS, figure
from rlhf.reporting.runs import RunLog

_MARK = b'<meta name="generator" content="rlhf report">'
_THUMBNAIL_EDGE = 160
_HEADLINES = (
    *("eval/reward", "reward/mean", "eval/cost", "cost/mean", "eval/kl", "kl"),
    *("grpo/flat_groups", "response/cut_off"),
    *("eval/accuracy", "accuracy", "eval/loss", "loss", "precision/skipped_steps"),
)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


def write_page(folders: Sequence[Path], path: Path) -> None:
    """Write a report on the runs in `folders` to `path`. Only an earlier report is overwritten."""
    from plotly.offline import get_plotlyjs

    from rlhf.reporting.diagnosis import diagnose

    require_report_or_nothing(path)
    runs = [RunLog(folder) for folder in folders]
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir")
    settings = {key: [_shown(run.settings.get(key, "")) for run in runs] for key in keys}
    differing = {key: values for key, values in settings.items() if len(set(values) - {""}) > 1}
    labels = _labels(runs, differing)
    sections = {
        heading: [(x, drawn) for x in charts if (drawn := figure(x, runs, labels))]
        for heading, charts in SECTIONS.items()
    }
    page = _TEMPLATES.get_template("page.html").render(
        runs=runs,
        labels=labels,
        colours=COLOURS,
        diagnoses=[diagnose(run) for run in runs],
        headlines=_headlines(runs),
        sections={heading: charts for heading, charts in sections.items() if charts},
        settings=settings,
        differing=differing,
        plotly=get_plotlyjs(),
        thumbnail=cache(_thumbnail),
    )
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(page, encoding="utf-8", errors="replace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def require_report_or_nothing(path: Path) -> None:
    """Raise `RLHFError` if writing a report to `path` would overwrite some other file."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if _MARK not in file.read(1000):
                raise RLHFError(f"{path} exists, and is not a report. Move it, or write elsewhere.")


def _thumbnail(path: str) -> str | None:
    """As a data: URI. None if the file has gone, or is no image."""
    try:
        image = read_image(Path(path)).open()
    except (BadRow, RLHFError):
        return None
    image.thumbnail((_THUMBNAIL_EDGE, _THUMBNAIL_EDGE))
    return data_uri(image)


def _labels(runs: Sequence[RunLog], differing: dict[str, list[str]]) -> list[str]:
    """The folders' names. Folders that are only numbered are named by the settings that differ."""
    short = [Path(run.name).name for run in runs]
    if differing and all(map(str.isdigit, short)):
        short = run_names(differing)
    return short if len(set(short)) == len(short) else [run.name for run in runs]


def _headlines(runs: Sequence[RunLog]) -> dict[str, list[str]]:
    """For each metric and run, the first and the last value."""
    watched = [x for run in runs for x in run.names if x.startswith("eval/metric/")]
    table = {}
    for name in dict.fromkeys([*_HEADLINES, *watched]):
        series = [[x for x in run.series(name)[1] if x is not None] for run in runs]
        is_rl_loss = name == "loss" and all("reward/mean" in run.names for run in runs)
        if any(series) and not is_rl_loss:
            table[name] = [f"{x[0]:.3g} → {x[-1]:.3g}" if x else "" for x in series]
    return table


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
