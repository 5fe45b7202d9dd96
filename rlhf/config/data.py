"""The settings under `data`."""

import json
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlhf.config.fields import Count, Positive, Text, Texts, section

DEMO_PREFIX = "demo:"  # marks a data file that ships in the package
ASSUMED_TOKENS = 2048  # what a memory plan assumes of a text that it cannot measure


def _label_as_text(value: Any) -> Any:
    """YAML reads true, false and null as values, but a column's labels are compared as text."""
    return json.dumps(value) if value is None or isinstance(value, bool) else value


Winners = Annotated[
    list[Annotated[str, BeforeValidator(_label_as_text)]], Field(min_length=2, max_length=3)
]


@section
class Columns:
    prompt: Text | None = None
    """The column with the prompt. Like those below, it is needed only for an unusual name."""
    system: Text | None = None
    """The column with a system message."""
    response: Text | None = None
    """The column with the response."""
    messages: Text | None = None
    """The column with a whole conversation."""
    images: Texts = field(default_factory=list)
    """The column with a row's image or images; or a list of such columns."""
    text: Text | None = None
    """The column with raw text."""
    chosen: Text | None = None
    """The column with the better response."""
    rejected: Text | None = None
    """The column with the worse response."""
    response_a: Text | None = None
    """The column with the first of two responses."""
    response_b: Text | None = None
    """The column with the second of two responses."""
    winner: Text | None = None
    """The column that says which of the two is better."""
    responses: Text | None = None
    """The column with a list of responses."""
    scores: Text | None = None
    """The column with their scores; higher is better."""
    ranks: Text | None = None
    """The column with their ranks; lower is better."""
    margin: Text | None = None
    """The column with the amount by which the chosen response's score should be higher."""
    score: Texts = field(default_factory=list)
    """For regression, the column with the target; or a list of columns, one for each output."""
    label: Text | None = None
    """The column that says if the response is good. SFT drops bad rows; KTO learns from them."""
    safer: Text | None = None
    """For a cost model, the column that says which of two responses is safer."""
    safe_a: Text | None = None
    """For a cost model, the column that says whether the first response is safe."""
    safe_b: Text | None = None
    """For a cost model, the column that says whether the second response is safe."""


@section
class DataSource:
    """One data source, with the options that apply to it alone."""

    path: Text
    proportion: Annotated[Positive, Field(le=100_000)] = 1.0
    name: Text | None = None  # a hub data set's config, or a workbook's sheet
    split: Text | None = None  # of a data set, a folder or a JSON object
    source: Text | None = None  # what its rows' source is called, whatever they or the path say
    revision: Text | None = None
    encoding: Text | None = None
    columns: Columns | None = None  # in place of data.columns
    prompt_template: Text | None = None  # in place of data.prompt_template
    winners: Winners | None = None  # in place of data.winners
    ignore_columns: Texts = field(default_factory=list)  # in place of data.ignore_columns


Sources = Text | DataSource | Annotated[list[Text | DataSource], Field(min_length=1)] | None


@section
class DataConfig:
    train: Sources = None
    """File, folder, glob or hub id; or {path:..., proportion:..., split:...}; or a list."""
    eval: Sources = None
    """Held-out rows, in the same forms."""
    eval_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this share of each source of data.train, with no prompt on both sides."""
    max_length: Count | None = None
    """Token limit of a row (in RL, of a prompt). Default: all that the model holds."""
    truncate_prompt: Literal["left", "right"] | None = None
    """Cut a long prompt on this side, keeping its template. null drops the row."""
    truncate_response: bool = True
    """Cut a long response at its end. false drops the row."""
    skip_bad_rows: bool = False
    """Skip and count malformed rows, instead of stopping with an error."""
    template: Text = "auto"
    """Chat template: auto (the model's, if any), plain, dialogue, tools, safe_rlhf or a file."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the chat template, as in '{enable_thinking:false}'."""
    image_args: dict[str, Any] = field(default_factory=dict)
    """Options of the model's image processor, as in '{do_image_splitting:false}'."""
    system: Text | None = None
    """A system message for the rows that have none."""
    winners: Winners | None = None
    """The winner column's values for the first response, the second and a tie: [0,1,2]."""
    ignore_columns: Texts = field(default_factory=list)
    """Columns to pass over, such as a label or weight that says nothing about training."""
    prompt_template: Text | None = None
    """Build the prompt from columns, as in '{post}\\nTL;DR:'."""
    shuffle: bool = True
    """Draw a new order of the rows for each epoch."""
    columns: Columns = field(default_factory=Columns)


def list_sources(sources: str | DataSource | list[str | DataSource] | None) -> list[DataSource]:
    """A setting such as `data.train` as a list of sources, in whichever form it was written."""
    items = sources if isinstance(sources, list) else [] if sources is None else [sources]
    return [DataSource(path=item) if isinstance(item, str) else item for item in items]
