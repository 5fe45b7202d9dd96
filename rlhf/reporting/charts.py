"""Which charts a report has, as figures for Plotly."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.reporting.runs import RunLog

# Okabe and Ito's, which people with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c510a")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")


@dataclass(frozen=True)
class Chart:
    title: str
    metrics: str  # a regular expression for their names
    against: str = "step"
    is_log: bool = False
    is_stacked: bool = False


_PART = r"/(?!(mean|std|min|max|shaped)$).+"
SECTIONS = {
    "Did it learn?": [
        Chart("Reward", "reward/mean|eval/reward"),
        Chart("Reward against KL", "reward/mean|eval/reward", against="kl"),
        Chart("KL, nats a response", "(eval/)?kl"),
        Chart("Each reward", f"reward{_PART}"),
        Chart("Evaluation metrics", "eval/metric/.+"),
        Chart("Cost", "cost/mean|eval/cost"),
        Chart("Lagrange multiplier", "lagrange/multiplier"),
        Chart("Accuracy", "(eval/)?(sign_)?accuracy"),
        Chart("Margin", "(eval/)?margin"),
        Chart("Absolute error", "(eval/)?absolute_error"),
        Chart("Entropy, nats a token", "entropy"),
        Chart("Response length, tokens", "(eval/)?response/length"),
        Chart("Share of responses that finished", "(eval/)?response/finished"),
    ],
    "Losses": [
        Chart("Loss", "(eval/)?loss"),
        Chart("Parts of the loss", r"\w+/(policy_|value_)loss|ptx/loss"),
        Chart("Explained variance", r"\w+/explained_variance"),
        Chart("Share clipped", r"\w+/clip_fraction"),
        Chart("Gradient norm", r"(\w+/)?grad_norm", is_log=True),
        Chart("Learning rate", "lr"),
    ],
    "Precision": [
        Chart("Loss scale", r"precision/\w*loss_scale", is_log=True),
        Chart("Skipped and retried steps so far", r"precision/\w+_steps"),
        Chart(
            "Sampler gap and first ratio, nats a token", "precision/(sampler_gap|first_log_ratio)"
        ),
    ],
    "Time": [
        Chart("Seconds by phase", "time/(rollout|reward|experience|update)", is_stacked=True),
        Chart("Seconds a step", "time/(step|eval)"),
        Chart("Tokens a second", "time/tokens_per_second"),
    ],
}


def figure(chart: Chart, runs: Sequence[RunLog], labels: Sequence[str]) -> dict[str, Any] | None:
    """With one run, colours tell the metrics apart. With several, the runs."""
    found = dict.fromkeys(name for run in runs for line in run.metrics for name in line)
    names = sorted((x for x in found if re.fullmatch(chart.metrics, x)), key=lambda x: "eval" in x)
    if chart.title == "Each reward" and len(names) == 1:  # it is the total
        return None
    traces = []
    for number, run in enumerate(runs):
        for index, name in enumerate(names):
            is_eval = "eval" in name.split("/")
            against = (
                f"eval/{chart.against}" if is_eval and chart.against != "step" else chart.against
            )
            x, y = run.series(name, against)
            if not x:
                continue
            colour, dash = (number, index) if len(runs) > 1 else (index, 0)
            line = {"color": COLOURS[colour % len(COLOURS)], "dash": _DASHES[dash % len(_DASHES)]}
            label = name.removeprefix("precision/").removeprefix("time/")
            label = f"{labels[number]}: {label}" if len(runs) > 1 else label
            is_sparse = is_eval or len(x) == 1
            trace = {"x": _rounded(x), "y": _rounded(y), "line": line | {"width": 1.6}}
            trace |= {
                "name": html.escape(label, quote=False),
                "marker": {"size": 7 if is_eval else 4},
            }
            trace["mode"] = "lines+markers" if is_sparse or against != "step" else "lines"
            traces.append(
                trace | ({"stackgroup": "all"} if chart.is_stacked and len(runs) == 1 else {})
            )
    if not traces:
        return None
    axis = {
        "gridcolor": "#e8e8e8",
        "zeroline": False,
        "automargin": True,
        "exponentformat": "power",
    }
    layout = {
        "xaxis": axis
        | {"title": {"text": "step" if chart.against == "step" else "KL", "standoff": 4}},
        "yaxis": axis | {"type": "log" if chart.is_log else "linear"},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "showlegend": len(traces) > 1,
        "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
        "font": {"family": "system-ui, sans-serif", "size": 12},
    }
    return {"data": traces, "layout": layout}


def _rounded(values: Sequence[float | None]) -> list[float | None]:
    return [float(f"{x:.5g}") if isinstance(x, float) else x for x in values]
