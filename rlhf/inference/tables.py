"""The findings of `rlhf eval`, for a terminal."""

from typing import Any

from rlhf.inference.statistics import Estimate

Rows = list[list[str]]


def of_language_models(findings: dict[str, Any]) -> str:
    models = findings["models"]
    rows: Rows = []
    for name in models[0]["rewards"]:
        found = [model["rewards"][name] for model in models]
        rows += [[name], ["  mean", *(_interval(x["mean"], ".3g") for x in found)]]
        for key in ("win_rate", "win_rate_at_equal_length") if len(models) > 1 else ():
            rows.append([f"  {key.replace('_', ' ')}", "", *(_interval(x[key]) for x in found[1:])])
    if len(models) > 1:
        rows.append(["KL, nats a response", "", *(_number(x["kl"], ".3g") for x in models[1:])])
    rows += [
        ["Length, tokens", *(f"{x['length']:.1f}" for x in models)],
        ["Repeated trigrams", *(f"{x['repetition']:.1%}" for x in models)],
        ["Finished", *(f"{x['finished']:.0%}" for x in models)],
    ]
    sampling = ", ".join(f"{k}={x}" for k, x in findings["sampling"].items() if x is not None)
    notes = [f"{findings['prompts']:,} prompts; {sampling}. In brackets, 95% intervals."]
    if len(models) > 1:
        notes.append("Win rates and KL are against the first model. A tie is half a win.")
    if any("n/a" in row for row in rows):
        notes.append(
            "n/a: for a KL, other tokens; at equal length, one model is always the longer."
        )
    return "\n".join([_table(models, rows), "", *notes])


def of_reward_models(findings: dict[str, Any]) -> str:
    models = findings["models"]
    titles = {
        "accuracy": "Accuracy",
        "accuracy_when_longer_wins": "  where the longer wins",
        "accuracy_when_shorter_wins": "  where the shorter wins",
        "prefers_longer": "Prefers the longer",
    }
    rows = [[title, *(_interval(x[key]) for x in models)] for key, title in titles.items()]
    errors = [x["calibration"] and x["calibration"]["error"] for x in models]
    rows.append(["Calibration error", *(_number(x, ".1%") for x in errors)])
    for column, model in enumerate(models):
        for x in model["calibration"]["bins"] if model["calibration"] else ():
            found = f"{x['accuracy']:.0%} right of {x['pairs']:,}"
            rows.append([f"  when {x['confidence']:.0%} sure", *[""] * column, found])
    longer = _interval(findings["labels_prefer_longer"])
    note = f"{findings['pairs']:,} pairs, whose labels prefer the longer in {longer}."
    return f"{_table(models, rows)}\n\n{note} In brackets, 95% intervals."


def _interval(estimate: Estimate | None, form: str = ".1%") -> str:
    if estimate is None:
        return "n/a"
    return f"{estimate['value']:{form}} ({estimate['low']:{form}} to {estimate['high']:{form}})"


def _number(value: float | None, form: str) -> str:
    return "n/a" if value is None else f"{value:{form}}"


def _table(models: list[dict[str, Any]], rows: Rows) -> str:
    rows = [["", *(model["model"] for model in models)], *rows]
    columns = range(len(models) + 1)
    widths = [max(len(row[i]) for row in rows if len(row) > max(i, 1)) for i in columns]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
