import pytest
import transformers

from tests.support import endpoint


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return endpoint.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    return endpoint.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", endpoint.TREES)


@pytest.fixture
def seen():
    endpoint.SEEN.clear()
    return endpoint.SEEN
