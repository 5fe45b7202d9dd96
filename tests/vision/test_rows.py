"""From files and rows to token ids."""

import io
import json
import os

import datasets
import numpy as np
import pytest
import transformers
from PIL import Image

import rlhf
from rlhf.images import pixels
from rlhf.images.files import read_image
from rlhf.images.table import images_in, stock_ids
from rlhf.inputs import load_data
from rlhf.models.loading.source import find_model
from tests.support import tiny, vision
from tests.support.ranks import error_of

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


@pytest.fixture
def load(gallery):
    def load(data, *settings, family="idefics3", model=None):
        """The ids of each row."""
        is_file, path = hasattr(data, "exists"), str(model or gallery.model(family))
        own = [f"model.path={path}", f"data.train={data if is_file else 'null'}", *settings]
        rows = {} if is_file else {"train": data}
        found = load_data(rlhf.load_config("sft", own), find_model("model", path, False), rows)
        return found.train.sequences(range(len(found.train))).tolist()

    return load


def chat(*parts):
    parts = [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": "Yes."}]


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "llava"])
def test_the_ids_are_those_of_the_stock_processor(load, gallery, family):
    """Qwen's needs torchvision. Its models refuse a wrong number of placeholders."""
    processor = transformers.AutoProcessor.from_pretrained(gallery.model(family))
    pictures = [vision.noise(0, 50, 13), vision.noise(1, 9, 30)]
    first, second = ({"type": "image", "image": x} for x in pictures)
    messages = chat("Is ", first, " like\n", second, "?")
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False)
    (found,) = load([{"messages": messages}], family=family)
    assert stock_ids(found) == list(processor(text=text, images=[pictures])["input_ids"][0])


def test_every_way_to_give_an_image_gives_the_same_row(load, tmp_path):
    picture, path = vision.noise(0), tmp_path / "in" / "a b.png"
    path.parent.mkdir()
    picture.save(path)
    asked = {"prompt": "What?", "response": "Yes."}
    inline = {"type": "image_url", "image_url": {"url": pixels.data_uri(picture)}}
    sharegpt = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Yes."}]
    (tmp_path / "rows.csv").write_text("prompt,response,image\nWhat?,Yes.,in/a b.png\n")
    data_set = datasets.Dataset.from_list([asked | {"image": picture}])
    data_set.to_parquet(tmp_path / "rows.parquet")
    rows = [
        asked | {"image": "in/a b.png"},
        asked | {"images": [str(path)]},
        {"messages": chat(inline, "What?")},
        {"messages": chat({"type": "image"}, "What?"), "images": ["in/a b.png"]},
        {"conversations": sharegpt, "images": ["in/a b.png"]},
    ]
    files = [tiny.write_rows(tmp_path / f"{i}.jsonl", [row]) for i, row in enumerate(rows)]
    files += [tmp_path / "rows.csv", tmp_path / "rows.parquet"]
    (expected,) = load([asked | {"image": picture}])
    for data in [*files, data_set]:
        (found,) = load(data)
        assert stock_ids(found) == stock_ids(expected), data
        assert [x.file.open().tobytes() for x in images_in(found)] == [picture.tobytes()]


def test_a_changed_image_is_not_taken_from_the_cache(load, tmp_path):
    data = tiny.write_rows(
        tmp_path / "d.jsonl", [{"prompt": "?", "response": "!", "image": "a.png"}]
    )
    found = []
    for seed in (0, 1):
        vision.noise(seed).save(tmp_path / "a.png")
        found += load(data)
    assert found[0] != found[1] and stock_ids(found[0]) == stock_ids(found[1])
    assert "has changed" in error_of(images_in(found[0])[0].tensors)


@pytest.mark.parametrize("setting", ["truncate_prompt=left", "truncate_prompt=right"])
def test_truncation_keeps_an_image_whole(load, setting):
    row = {"prompt": "abcdefghij<image>klmnopqrst", "response": "!", "image": vision.noise(0)}
    (whole,) = load([row], family="llava")
    (cut,) = load([row], f"data.{setting}", f"data.max_length={len(whole) - 15}", family="llava")
    assert len(cut) == len(whole) - 15
    assert [x for x in cut if x > 320] == [x for x in whole if x > 320]


def test_a_cut_in_a_later_turns_image_leaves_all_of_it_out(load):
    later = chat({"type": "image", "image": vision.noise(0)})
    rows = [{"messages": chat("Hello") + later}]
    (cut,) = load(rows, "data.truncate_response=true", "data.max_length=20", family="llava")
    assert len(cut) < 20 and max(cut) < 320


def _saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.png", None, "is missing"),
        ("a.png", b"", "is damaged"),
        ("a.png", _saved(vision.noise(0), "PNG")[:-200], "is damaged"),
        ("a.jpg", _saved(vision.noise(0, 99, 99), "JPEG")[:-900], "is damaged"),
        ("a.ppm", b"P5 9000 9000 255 ", "9,000 by 9,000 pixels"),
        ("a.ppm", b"P5 90000 90000 255 ", "pixels"),
        ("pipe.png", os.mkfifo, "is not a file"),
        ("http://127.0.0.1:9/a.png", None, "is a URL"),
    ],
    ids=["missing", "empty", "png", "jpeg", "huge", "bomb", "pipe", "url"],
)
def test_a_bad_image_is_named_with_its_row(load, tmp_path, name, content, problem):
    if callable(content):
        content(tmp_path / name)
    elif content is not None:
        (tmp_path / name).write_bytes(content)
    rows = [{"prompt": "a", "response": "b"}, {"prompt": "c", "response": "d", "image": name}]
    data = tiny.write_rows(tmp_path / "d.jsonl", rows)
    message = error_of(load, data)
    assert "d.jsonl, line 2" in message and name in message and problem in message
    assert len(load(data, "data.skip_bad_rows=true")) == 1


def test_an_image_comes_out_as_a_person_sees_it():
    def seen(image, kind, **options):
        file = read_image(_saved(image, kind, **options))
        opened = file.open()
        assert opened.size == (file.width, file.height)
        return np.asarray(opened).astype(int)

    halves = Image.new("RGB", (32, 16), RED)
    halves.paste(BLUE, (16, 0, 32, 16))
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    for kind in ("JPEG", "PNG", "WEBP", "TIFF"):
        turned = seen(halves, kind, exif=exif)
        assert turned.shape == (32, 16, 3), kind
        np.testing.assert_allclose(turned[[0, -1], 8], [RED, BLUE], atol=8)
    for image, kind, options, colour in [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, WHITE),
        (Image.new("LA", (4, 4), (0, 128)), "PNG", {}, 127),
        (Image.new("P", (4, 4), 0), "GIF", {"transparency": 0}, WHITE),
        (Image.new("L", (4, 4), 90), "JPEG", {}, 90),
        (Image.new("I;16", (4, 4), 90 * 257), "PNG", {}, 90),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, RED),
    ]:
        assert abs(seen(image, kind, **options) - colour).max() <= 2, image.mode


def test_what_cannot_take_an_image_refuses_it(load, gallery, world, tmp_path):
    row = {"prompt": "w1", "response": "w2", "image": vision.noise(0)}
    assert "llama model, which sees no images" in error_of(lambda: load([row], model=world.model()))
    assert len(load([row | {"image": "ubuntu:22.04"}], model=world.model())) == 1
    other = vision.save_vlm(tmp_path / "other", "llava")
    config = json.loads((other / "config.json").read_text())
    config |= {"model_type": "llava_next", "architectures": ["LlavaNextForConditionalGeneration"]}
    (other / "config.json").write_text(json.dumps(config))
    assert "is a llava_next model, and images work" in error_of(lambda: load([row], model=other))
    assert "number of images is 1" in error_of(load, [row | {"prompt": "<image><image>"}])
    assert "no image goes there" in error_of(load, [{"prompt": "<image>", "response": "a"}])
    assert "no option 'do_split'" in error_of(load, [row], "data.image_args={do_split:false}")
