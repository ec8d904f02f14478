"""Models by URL and by their name on the hub, from a server of the test's own."""

import base64
import os
import pickle
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from archive_support import example_in, gain, packed, refusal, stored, under, write
from huggingface_hub import constants
from server_support import serving
from support import FIXTURES, assert_same_variables, legacy_pickle, op_source

import torchtfutil as tfutil
from torchtfutil.base.addresses import file_name, without_secrets
from torchtfutil.compat.scripts.library.downloads import open_url
from torchtfutil.storage import hub_files, links
from torchtfutil.storage.model_sources import located

pytestmark = pytest.mark.usefixtures("temporary")


def scaling(factor, header=""):
    return legacy_pickle(op_source(f"x * {factor}", header, x=(1, 3))).getvalue()


def factor_of(source):
    return tfutil.load(source).run(np.ones([1, 3])).mean()


def cached(tmp_path):
    """The content of every file in the caches."""
    return [each.read_bytes() for each in (tmp_path / "cache").rglob("*") if each.is_file()]


TWICE, THRICE = scaling(2), scaling(3)
BAD = {
    "cut off": TWICE[:-40],
    "web page": b"<!DOCTYPE html><title>Quota exceeded</title>",
    "LFS pointer": b"version https://git-lfs.github.com/spec/v1\nsize 12",
    "Not allowed": b'{"error": "Not allowed"}',
    "no network in it": pickle.dumps({"a": 1}),
    "neither a pickle": bytes(range(1, 200)),
    "damaged or cut off": packed({"a.pkl": TWICE}, "zip")[:-30],
    "cannot be built": legacy_pickle(op_source("tf.fft3d(x)", x=(1, 3))).getvalue(),
}


def test_a_url_is_downloaded_once(server, styled):
    url = server.add("my net.pkl", (FIXTURES / "styled.pkl").read_bytes())
    assert_same_variables(tfutil.load(url), styled)
    twin = styled.clone()
    twin.reset_vars()
    tfutil.restore(twin, Path(url))
    assert_same_variables(twin, styled)
    assert tfutil.load_checkpoint_vars(url).keys() == styled.vars.keys()
    assert server.downloads() == ["my net.pkl"]


@pytest.mark.parametrize("message", BAD)
@pytest.mark.parametrize("is_on_hub", [False, True])
def test_a_bad_download_is_not_kept(message, is_on_hub, server, tmp_path):
    def offer(content):
        server.repositories["a/b"] = {"n.pkl": content}
        return "hf://a/b" if is_on_hub else server.add("n.pkl", lambda: (200, {}, content))

    assert message in refusal(tfutil.load, offer(BAD[message]))
    assert BAD[message] not in cached(tmp_path)
    assert factor_of(offer(TWICE)) == 2


@pytest.mark.parametrize("ending", ["pkl", "zip", "tar.gz", "tar.xz"])
def test_open_url_keeps_no_cut_off_file_of_unstated_length(ending, server, tmp_path):
    whole = TWICE if ending == "pkl" else packed({"a.pkl": TWICE}, ending)
    answers = [whole, whole[:-30]]
    url = server.add("n", lambda: (200, {}, answers.pop()))
    assert "cut off" in refusal(open_url, url, str(tmp_path))
    with open_url(url, str(tmp_path)) as file:
        assert file.read() == whole


def test_a_copy_that_has_opened_outlives_a_wrong_call_but_not_damage(server):
    url = server.add("n.pkl", TWICE)
    with located(url) as path:
        assert url in refusal(tfutil.load_graph, path)
    refusal(tfutil.load_graph, url)
    assert factor_of(url) == 2
    assert len(server.downloads()) == 1
    os.truncate(path, 100)
    assert f"{url} is cut off" in refusal(tfutil.load, url)
    assert factor_of(url) == 2


def test_those_who_ask_at_once_download_once(server):
    url = server.add("n.pkl", lambda: time.sleep(0.2) or (200, {}, TWICE))

    def read(_):
        with located(url) as path:
            return Path(path).read_bytes()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(read, range(3))) == [TWICE] * 3
    assert len(server.downloads()) == 1


@pytest.mark.parametrize("name", ["zoo.tar.gz", "get?id=7"])
def test_the_advice_on_an_archive_works_without_a_second_download(name, server):
    server.add(name.partition("?")[0], packed({"x/a.pkl": TWICE, "x/b.pkl": THRICE}, "tar.gz"))
    example = example_in(refusal(tfutil.load, f"{server.url}/{name}"))
    assert (factor_of(example), factor_of(example.replace("a.pkl", "b.pkl"))) == (2, 3)
    assert len(server.downloads()) == 1


@pytest.mark.parametrize(
    ("form", "name", "expected"),
    [
        ("frozen", "frozen.pb", 2),
        ("checkpoint", "model.ckpt.meta", 3),
        ("checkpoint", "model.ckpt", 3),
        ("saved", "saved_model.pb", 5),
    ],
)
def test_graphs_come_with_their_variables(form, name, expected, forms, server):
    files = {**under("m", forms[form]), "README.md": b"Words"}
    for each, content in files.items():
        server.add(each, content)
    server.repositories["a/b"] = files
    for source in (f"{server.url}/m/{name}", "hf://a/b", f"hf://a/b/m/{name}", "hf://a/b/m"):
        assert gain(source) == expected
        assert form == "frozen" or stored(source) == expected
    assert "README.md" not in server.downloads()


def test_secrets_reach_only_their_own_server(server, tmp_path, command, capsys):
    with serving() as other:
        server.add("old", lambda: (302, {"Location": "/moved"}, b""))
        server.add("moved", lambda: (302, {"Location": other.add("n.pkl", TWICE)}, b""))
        home = server.url.replace("//", "//me:secret%2F@")
        printed = command("convert", f"{home}/old?token=secret", "out.safetensors")
        printed += command("inspect", f"{home}/old?token=secret", "--json")
    login = f"Basic {base64.b64encode(b'me:secret/').decode()}"
    assert [headers["Authorization"] for *_, headers in server.requests] == [login] * 2
    assert [headers["Authorization"] for *_, headers in other.requests] == [None]
    for url in (f"{home}/absent.pkl?sig=secret&secret", "http://me:secret/x@127.0.0.1/n.pkl"):
        with pytest.raises(tfutil.Error) as caught:
            tfutil.load(url)
        printed += "".join(traceback.format_exception(caught.value))
    assert "secret" not in (printed + capsys.readouterr().err).replace("test_secrets", "")
    for path in tmp_path.rglob("*"):
        assert "secret" not in path.name
        assert path.is_dir() or b"secret" not in path.read_bytes().replace(b"test_secrets", b"")


def test_a_repository_with_one_model_needs_no_file_name(server, monkeypatch):
    server.repositories["a/one"] = {"README.md": b"Words", "x/n.pkl": TWICE, "n.png": b"\x89PNG"}
    server.repositories["a/one@refs/pr/1"] = {"n.pkl": THRICE}
    server.repositories["a/two"] = {"a.pkl": TWICE, "b.pkl": THRICE}
    assert (factor_of("hf://a/one"), factor_of("hf://a/one@refs/pr/1")) == (2, 3)
    assert factor_of(f"{server.url}/a/two/blob/main/b.pkl") == 3
    assert {headers["Authorization"] for *_, headers in server.requests} == {
        "Bearer hf_of_the_test"
    }
    assert server.downloads() == ["n.pkl", "n.pkl", "b.pkl"]
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        server.requests.clear()
        message = refusal(tfutil.load, "hf://a/two")
        assert "several models: a.pkl, b.pkl" in message
        assert (factor_of(example_in(message)), factor_of("hf://a/one")) == (2, 2)
    assert "HF_HUB_OFFLINE" in refusal(tfutil.load, "hf://a/three")
    assert server.requests == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://a/absent", "does not exist, or is private"),
        ("hf://a/b@absent", "no such branch"),
        ("hf://a/b/absent.pkl", "has no file 'absent.pkl'"),
        ("hf://a/b/absent", "It holds README.md, n.onnx"),
        ("hf://a/b", "has no network in it"),
        ("hf://a", "Write hf://owner/name"),
    ],
)
def test_wrong_names(name, message, server):
    server.repositories["a/b"] = {"README.md": b"Words", "n.onnx": b"\x08"}
    assert message in refusal(tfutil.load, name)


@pytest.mark.parametrize("function", [tfutil.load, tfutil.load_graph, tfutil.load_checkpoint_vars])
def test_a_missing_path_is_sent_nowhere(function, server):
    server.repositories["a/b"] = {"n.pkl": TWICE}
    assert refusal(function, "a/b").count("write hf://a/b.") == 1
    write({"a/b": b"Words"})
    assert "hf://" not in refusal(function, "a/b")
    assert server.requests == []


def test_a_download_is_a_strangers_file(server):
    reach = f"len(dnnlib.util.open_url({server.add('inner', b'x')!r}).read())"
    assert "open_url" in refusal(tfutil.load, server.add("a.pkl", scaling(reach, "import dnnlib")))
    assert "trust" in refusal(tfutil.load, server.add("b.pkl", pickle.dumps(os.getcwd)))
    assert server.downloads() == ["a.pkl", "b.pkl"]


def test_names_from_a_url(server, forms):
    url = server.add("my net.pb", forms["frozen"]["frozen.pb"]).replace(" ", "%20")
    assert tfutil.load_graph(f"{url}?key=a.b/c").name == "my_net"
    assert file_name("https://host/a/..%2F..%2F.b c.pkl?x=y/z#w") == "_.._.b_c.pkl"
    assert without_secrets("See http://a:b@c/d?id=1&k=2. Then") == "See http://c/d?id=1&k=***. Then"


DRIVE = "https://drive.usercontent.google.com/download?id=1A-b&export=download&confirm=t"


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        ("https://github.com/a/b/blob/v1/blob/n.pkl", "https://github.com/a/b/raw/v1/blob/n.pkl"),
        ("https://hf.co/a/b/blob/main/n.pkl", "https://hf.co/a/b/resolve/main/n.pkl"),
        ("https://drive.google.com/file/d/1A-b/view?usp=sharing", DRIVE),
        ("https://drive.google.com/uc?id=1A-b", DRIVE),
        (
            "https://www.dropbox.com/s/x/n.pkl?k=1&dl=0",
            "https://www.dropbox.com/s/x/n.pkl?k=1&dl=1",
        ),
        ("https://example.org/a/b/blob/n.pkl", "https://example.org/a/b/blob/n.pkl"),
    ],
)
def test_links_as_people_copy_them(link, expected):
    assert links.direct(link) == expected


def test_the_hubs_pages_are_its_names():
    link = "https://huggingface.co/spaces/a/b/resolve/v1/x/n%201.pkl?download=true"
    assert hub_files.parse(link) == hub_files.parse("hf://spaces/a/b@v1/x/n 1.pkl")
    assert hub_files.parse("https://huggingface.co/a/b") == ("a/b", "model", None, "")
    assert hub_files.parse("https://huggingface.co.example.org/a/b") is None
