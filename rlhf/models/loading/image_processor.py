"""Read a model's image processor from its files, with the options that a run changes."""

import json
from collections.abc import Mapping
from typing import Any

from rlhf.errors import RLHFError, did_you_mean, first_line
from rlhf.images.families import FAMILIES
from rlhf.images.processor import ImageProcessor, NoImages
from rlhf.models.loading.hub import reading
from rlhf.models.loading.source import Source


def image_processor(
    source: Source, args: Mapping[str, Any] | None = None
) -> ImageProcessor | NoImages:
    """`args` are those of `data.image_args`."""
    processor = _stored(source)
    if not args:
        return processor
    if isinstance(processor, NoImages):
        raise RLHFError(f"data.image_args has no effect, since {processor.reason}.")
    known, fixed = processor.stock.valid_kwargs.__annotations__, dict(processor.family.fixed)
    for name, value in args.items():
        if name not in known:
            problem = f"the image processor has no option {name!r}.{did_you_mean(name, known)}"
            raise RLHFError(f"data.image_args: {problem}")
        if fixed.get(name, value) != value:
            raise RLHFError(f"data.image_args: {name} can only be {fixed[name]} for this model.")
    changed = ImageProcessor(source.config, processor.family.changed(processor.settings, args))
    try:
        changed.check()
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise RLHFError(f"data.image_args: {first_line(error).rstrip('.')}.") from None
    changed.is_changed = True
    return changed


def processor_template(source: Source) -> str | None:
    """The chat template of an older processor, which its tokenizer doesn't read."""
    is_served = source.config.model_type in FAMILIES
    return _read(source, "chat_template.json").get("chat_template") if is_served else None


def _stored(source: Source) -> ImageProcessor | NoImages:
    kind, served = source.config.model_type, f"images work with {', '.join(FAMILIES)}"
    if not hasattr(source.config, "vision_config") or source.as_causal_lm:
        return NoImages(f"{source} is a {kind} model, which sees no images")
    if kind not in FAMILIES:
        return NoImages(f"{source} is a {kind} model, and {served}")
    settings = _read(source, "processor_config.json").get("image_processor")
    if not (settings := settings or _read(source, "preprocessor_config.json")):
        return NoImages(f"{source} has no image processor (preprocessor_config.json)")
    processor = ImageProcessor(source.config, settings)
    if processor.kind not in processor.family.processors:
        return NoImages(f"{source} has a {processor.kind} image processor, which is not supported")
    for name, value in processor.family.fixed:
        if settings.get(name) not in (None, value):
            return NoImages(f"{source} has an image processor whose {name} is not {value}")
    return processor


def _read(source: Source, name: str) -> dict[str, Any]:
    file = source.file(name)
    with reading(source.setting, source.path, name):
        return json.loads(file.read_text(encoding="utf-8")) if file else {}
