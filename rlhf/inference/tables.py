"""The findings of `rlhf eval`, for a terminal."""

from typing import Any

from rlhf.inference.statistics import Estimate

Rows = list[list[str]]


def of_language_models(findings: dict[str, Any]) -> str:
    models = findings["models"]
    sampling = ", ".join(f"{k}={x}" for k, x in findings["sampling"].items() if x is not None)
    notes = [f"{findings['prompts']:,} prompts; {sampling}. In brackets, 95% intervals."]
    rows: Rows = []
    for name in models[0]["rewards"]:
        first, *others = (model["rewards"][name] for model in models)
        rows += [[name], ["  mean", *(_interval(x["mean"], ".3f") for x in (first, *others))]]
        compared = {
            "gain": [_interval(x["gain"], "+.3f") for x in others],
            "wins, ties, losses": ["{wins}, {ties}, {losses}".format(**x) for x in others],
            "win rate": [_interval(x["win_rate"]) for x in others],
            "win rate at equal length": [_interval(x["win_rate_at_equal_length"]) for x in others],
        }
        rows += [[f"  {title}", "", *cells] for title, cells in compared.items() if cells]
        if "n/a" in compared["win rate at equal length"]:
            notes.append(
                "There is no win rate at equal length where one model is nearly always longer."
            )
    if len(models) > 1:
        rows.append(["KL, nats a response", "", *(_number(x["kl"], ".3g") for x in models[1:])])
        notes.insert(1, "Gains, wins and KL are against the first model. A tie is half a win.")
        if "n/a" in rows[-1]:
            notes.append("There is no KL between models with different vocabularies.")
    rows += [
        ["Length, tokens", *(f"{x['length']:.1f}" for x in models)],
        ["Repeated trigrams", *(f"{x['repetition']:.1%}" for x in models)],
        ["Finished", *(f"{x['finished']:.0%}" for x in models)],
    ]
    return "\n".join([_table(models, rows), "", *dict.fromkeys(notes)])


def of_reward_models(findings: dict[str, Any]) -> str:
    models = findings["models"]
    rows = [["Accuracy", *(_interval(x["accuracy"]) for x in models)]]
    for side in ("longer", "shorter"):
        if (found := [x[f"accuracy_when_{side}_wins"] for x in models])[0]:
            rows.append([f"  {found[0]['count']:,} with the {side} chosen", *map(_interval, found)])
    rows.append(["Prefers the longer", *(_interval(x["prefers_longer"]) for x in models)])
    errors = [x["calibration"] and x["calibration"]["error"] for x in models]
    rows.append(["Calibration error", *(_number(x, ".1%") for x in errors)])
    for column, model in enumerate(models):
        for x in model["calibration"]["bins"] if model["calibration"] else ():
            right = f"{x['accuracy']:.0%} of {x['pairs']:,} right"
            rows.append([f"  at a confidence of {x['confidence']:.0%}", *[""] * column, right])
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
