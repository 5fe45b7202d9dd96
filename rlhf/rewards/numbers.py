"""Find the number that a text gives as its final answer."""

import re
from decimal import Decimal
from fractions import Fraction

from rlhf.rewards.statements import Statement

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)"
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![^\W\u2e80-\ud7ff])(?<!\))-(?:\*\*)?[$€£]?)?
    (?: (?:(?P<whole>\d{{1,9}})[ ]?(?=\\frac|(?<=[ ])\d+/\d))?  # as in 1 1/2
        (?: \\frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>-?{_DECIMAL})\}}
          | (?P<numerator>{_DECIMAL})(?:[ ]?/[ ]?(?P<denominator>-?{_DECIMAL}))? ) )
    (?:[ ]+(?P<scale>{"|".join(_SCALES)})\b)?""",
    re.VERBOSE,
)
UNIT = r"(?:[ckm]?[mgl]|[shLCFKNJVW]|mL|ft|in|oz|lbs?|hrs?|min|sec|mph|[ap]m|st|nd|rd|th)\b"
# Other spellings of the same number, and units that contain digits or look like operators.
_SPELLINGS = [
    (r"\\(?=[$%])|\\[!,;]|\\left|\\right(?!arrow)|\^\{?\\circ\}?|\\displaystyle", ""),
    (r"\\(?:text\w*|math\w\w|mbox) ?\{ ?([^{}]*)\}|\\ |~", r" \1"),
    (r"\b(?:[ckm]?m|ft|in|feet|inches|meters|units?|(?<=/)s)(?:\^(?:[23]|\{[23]\})|[²³])", "units"),
    (r"\\[dt]?frac ?(?:(\d)|\{ ?([^{} ]*) ?\}) ?(?:(\d)|\{ ?([^{} ]*) ?\})", r"\\frac{\1\2}{\3\4}"),
    (r"\b(?:negative|(?<=is )minus) (?=[$\d])", "-"),
    # A dash before a space is a minus only where a value begins. Elsewhere it may be punctuation.
    (r"(\A *|[=$({] ?|\bis \**)- +(?=[\d.$\\])", r"\1-"),
]
_WORD = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2}")
# All that may stand around the number in a formula: words, units, and punctuation.
_NO_MATHS = re.compile(
    rf"(?:\\[()\[\]]|(?!(?:pi|ln|log|sin|cos|tan|not|[abcxyz]{{2}})\b)[^\W\d_]{{2,}}+(?!\(\s)"
    rf"|{UNIT}|a (?=\w)|(?<=[^\W\d_])[-/](?=[^\W\d_])|[\s$€£¥%°*_.,:'()])*+"
)
# What shows that a number is only a part of an expression, when it stands right before or after.
_OPERATOR_BEFORE = re.compile(
    r"(?:[\^/√][{(]?|\w_\{?|\}\{|\\frac\{|(?:sqrt|log|ln|sin|cos|tan)[{( ]?|sqrt\[\d\]\{|\d:|\d or "
    r"|(?:\\times|\\cdot|\\pm|\\[lg]eq?|[×·±≤≥]) ?|(?:[\d)}]|\b[a-z]|\\pi) ?\+ ?|[\d)}] ?\*{1,2}"
    r"|\d [*-] |(?<![\w'])[a-z] ?[-<>] ?|\bnot )$"
)
_OPERATOR_AFTER = re.compile(
    rf" ?(?:\\pi|π|\\sqrt|√|\\frac|\\times|\\cdot|[-+*×=] ?(?:\$?\d|[a-z]\b)|(?:or|and) \d)"
    rf"|\^|\}}\{{|/[(\\]|(?!{UNIT})[a-zA-Z]{{1,3}}(?![a-zA-Z])|[²³⁄]|:\d"
)


def final_number(statement: Statement, strict: bool = False) -> Fraction | None:
    """The stated answer, or None if that is missing or is not one number.

    Decimals and fractions are numbers. The 2 in `\\sqrt{2}` or in `2n` is not.

    Args:
        strict: For a reference answer. If it has no words, it may hold only one number.
    """
    text = statement.text
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    if statement.is_boxed or ((strict or statement.is_marked) and not _WORD.search(text)):
        text = re.split(r"(?<![<>!])=|\\approx", text)[-1].strip().removeprefix("+")
        found = _NUMBER.search(text)
        if not found or not _NO_MATHS.fullmatch(f"{text[: found.start()]} {text[found.end() :]}"):
            return None
        candidates = [found]
    elif statement.is_marked:  # the first number, or the result of a calculation that it starts
        equals = re.match(r"[^a-zA-Z\n]*=", text)
        candidates = list(_NUMBER.finditer(text, equals.end() if equals else 0))[:1]
    else:
        candidates = list(_NUMBER.finditer(text))[-1:]
    for match in candidates:
        before = text[max(match.start() - 12, 0) : match.start()]
        if not _OPERATOR_BEFORE.search(before) and not _OPERATOR_AFTER.match(text, match.end()):
            return _value(match)
    return None


def _value(match: re.Match[str]) -> Fraction | None:
    numerator = _exact(match["top"] or match["numerator"])
    denominator = _exact(match["bottom"] or match["denominator"] or "1")
    if denominator == 0:
        return None
    value = _exact(match["whole"] or "0") + numerator / denominator
    value *= _SCALES.get(match["scale"], 1)
    return -value if match["minus"] else value


def _exact(decimal: str) -> Fraction:
    return Fraction(Decimal(decimal.replace(",", "")))
