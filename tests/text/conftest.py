"""Codecs for the text tests."""

import shutil

import pytest

from laguna_core.text.codec import Codec
from laguna_core.text.synthetic import synthetic_codec, write_text_files


@pytest.fixture(scope="session")
def codec():
    return synthetic_codec(1024)


@pytest.fixture
def folder(tmp_path):
    write_text_files(tmp_path, 512)
    return tmp_path


@pytest.fixture(scope="session", params=["synthetic", "xs-2.1-int4", "s-2.1"])
def laguna_folder(request, tmp_path_factory):
    """The synthetic tokenizer with its own template, and with each of poolside's."""
    folder = tmp_path_factory.mktemp("text")
    write_text_files(folder, 1024)
    if request.param != "synthetic":
        reference = request.getfixturevalue("shared") / "reference" / request.param
        shutil.copyfile(reference / "chat_template.jinja", folder / "chat_template.jinja")
    return folder


@pytest.fixture(scope="session")
def laguna(laguna_folder):
    return Codec.load(laguna_folder)


@pytest.fixture(scope="session")
def smol_folder():
    from laguna_core.checkpoint.download import fetch_metadata, locate

    return fetch_metadata(locate("smol-135m"))
