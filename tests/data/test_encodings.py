"""Bytes to text: the encoding is detected or refused, and can be named."""

import pytest

from tests.support.ranks import error_of
from tests.support.views import prompts

RUSSIAN = "Где находится вокзал? Он рядом с площадью."
TEXTS = [
    ("cp1251", RUSSIAN),
    ("cp1252", "Où est la bibliothèque ? À côté du café."),
    ("cp1252", "¿Qué año es mañana? Será el próximo año, señor."),
    ("cp1252", "It’s £5 – “cheap”."),
    ("cp1252", "José Müller"),
    ("cp932", "駅はどこですか。まっすぐ行って右です。"),
    ("gb18030", "火车站在哪里？一直走然后右转。"),
    ("utf-16", "駅はどこですか。"),
    ("utf-16-le", "Где вокзал?"),
    ("utf-16-be", "Where is the station?"),
]


def save(folder, lines, encoding):
    (folder / "d.tsv").write_bytes("\r\n".join(["prompt", *lines, ""]).encode(encoding))
    return folder / "d.tsv"


@pytest.mark.parametrize(("encoding", "text"), TEXTS)
def test_an_encoding_is_found(load, tmp_path, encoding, text):
    assert prompts(load(save(tmp_path, [text], encoding), kind="prompts")) == [text]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Gdzie jest książka? Leży na stole, obok żółtej łyżki."),
        ("iso8859-2", "Kde je nádraží? Příliš daleko, půjdeme pěšky."),
        ("cp1254", "Teşekkür ederim, çok iyiyim"),
        ("cp850", "Schöne Füße"),
        ("cp1251", "Please translate the following word into plain English. " * 6 + "вокзал"),
        ("gb18030", "What is the meaning of this greeting in plain English? 你好"),
    ],
)
def test_an_encoding_in_doubt_is_refused_until_it_is_named(load, tmp_path, encoding, text):
    file = save(tmp_path, [text], encoding)
    assert "is not UTF-8, and may be" in error_of(lambda: load(file, kind="prompts"))
    assert prompts(load(f"{{path:{file},encoding:{encoding}}}", kind="prompts")) == [text]


@pytest.mark.parametrize("encoding", ["cp1251", "utf-8"])
def test_the_first_letter_beyond_ascii_may_be_far_down(load, tmp_path, encoding):
    lines = ["An English question that is rather long. " * 10] * 600 + [RUSSIAN] * 3
    data = load(save(tmp_path, lines, encoding), kind="prompts", limit=200)
    assert prompts(data) == lines[-3:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["plain", "é\x01\x1b(B", '<meta charset="windows-1251">', "中文"])
def test_utf8_is_read_without_a_word(load, notes, tmp_path, text, encoding):
    assert prompts(load(save(tmp_path, [text], encoding), kind="prompts")) == [text]
    assert not notes()


def test_a_named_encoding_wins(load, notes, tmp_path):
    file = save(tmp_path, ["Größe"], "cp850")
    assert prompts(load(f"{{path:{file},encoding:cp850}}", kind="prompts")) == ["Größe"]
    assert not notes()
    message = error_of(lambda: load(f"{{path:{file},encoding:utf-8}}", kind="prompts"))
    assert "cannot read it" in message and "name its encoding" in message
