"""Archives that are cut, changed, too large, or lead out of their folder."""

import io
import os
import random
import re
import tarfile
import tempfile
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from archive_support import (
    CLUTTER,
    PACKINGS,
    gain,
    pack,
    packed,
    refusal,
    stored,
    under,
    write,
)

import torchtfutil as tfutil
from torchtfutil import checkpoints

pytestmark = pytest.mark.usefixtures("temporary")


@pytest.mark.parametrize("ending", ["tar", "zip"])
def test_nothing_is_written_or_read_outside(forms, tmp_path, ending):
    write(under("outside", forms["checkpoint"]))
    outside, before = str(Path("outside").absolute()), set(tmp_path.rglob("*"))
    names = ["../a", "../../work/b", "..\\..\\c", f"{outside}/d", "e/../../f", "link/g"]
    link = {"link": outside} if ending == "tar" else {}
    members = link | dict.fromkeys(names, b"text") | under("../..", forms["frozen"])
    assert gain(io.BytesIO(packed(members, ending))) == 2
    assert set(tmp_path.rglob("*")) == before
    state = f'model_checkpoint_path: "{outside}/model.ckpt"'.encode()
    members = {"model.ckpt.meta": forms["checkpoint"]["model.ckpt.meta"], "checkpoint": state}
    if ending == "tar":
        members |= {
            name: f"{outside}/{name}" for name in forms["checkpoint"] if name not in members
        }
    assert "has no checkpoint" in refusal(gain, pack(f"net.{ending}", members))


def test_a_link_within_a_tar_is_followed(forms):
    blobs = {f"blobs/{n}": data for n, data in enumerate(forms["checkpoint"].values())}
    links = {f"run/{name}": f"../blobs/{n}" for n, name in enumerate(forms["checkpoint"])}
    assert gain(pack("net.tar", links | blobs) + "/run") == 3


def test_what_an_archive_unpacks_to_is_limited(forms, monkeypatch):
    monkeypatch.setattr(tfutil.limits, "decompressed_bytes", 2**20)
    spread = {f"part{n}": bytes(2**16) for n in range(20)}
    empty = {"a/" * 90 + str(n): b"" for n in range(30)}
    nested = {"inner.zip": packed(spread | forms["frozen"], "zip")}
    for ending in ("tar.gz", "zip"):
        for files in (spread | forms["frozen"], empty, nested, {"a" * 60_000: b""}):
            if ending != "zip" or len(next(iter(files))) < 1000:
                assert "limits.decompressed_bytes" in refusal(gain, pack(f"net.{ending}", files))
    assert "limits.decompressed_bytes" in refusal(gain, SimpleNamespace(read=bytes))


def test_unpacking_keeps_no_checkpoint_in_memory():
    tfutil.save_checkpoint_vars({"w": (values := np.ones(2**21, np.float32))}, "run/model")
    with tarfile.open("net.tar.gz", "w:gz", compresslevel=1) as archive:
        for path in Path("run").glob("model.*"):
            archive.add(path)
    tracemalloc.start()
    try:
        with checkpoints.open_checkpoint("net.tar.gz") as reader:
            assert tracemalloc.get_traced_memory()[1] < values.nbytes / 4
            np.testing.assert_array_equal(reader["w"], values)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ending", PACKINGS)
def test_a_cut_archive_is_called_so(forms, ending):
    data, draw = packed(forms["checkpoint"] | CLUTTER, ending), random.Random(0)
    end = len(data.rstrip(b"\0")) if ending == "tar" else len(data)
    blocks = range(512, end, 512) if ending == "tar" else [end - 1]
    for size in [*blocks, *draw.sample(range(270 if ending == "tar" else 6, end), 15)]:
        write({"net": data[:size]})
        read = draw.choice([gain, stored, tfutil.load])
        assert re.match(r"net is a .*cut.off", refusal(read, "net"))


@pytest.mark.parametrize("ending", PACKINGS)
def test_a_changed_archive_gives_an_error_or_the_same_values(forms, ending):
    """An older step lies in wait for a reader that would overlook the latest."""
    older = {
        f"older{name[19:]}": data
        for name, data in forms["saved"].items()
        if "s.d" in name or "s.i" in name
    }
    original = packed(older | forms["checkpoint"] | CLUTTER, ending)
    assert stored(io.BytesIO(original)) == 3
    draw, refused = random.Random(1), 0
    for _ in range(int(os.environ.get("TORCHTFUTIL_FUZZ_ROUNDS", 60))):
        data = bytearray(original)
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        try:
            assert stored(io.BytesIO(data)) == 3
        except (tfutil.Error, tfutil.NetworkWarning) as error:
            assert "bug in" not in str(error) and tempfile.gettempdir() not in str(error)
            refused += 1
    assert refused > 10


def test_a_zip_whose_directory_drops_members_is_damaged(forms):
    data = bytearray(packed(forms["frozen"] | forms["checkpoint"], "zip"))
    data[data.index(b"PK\1\2") + 33] = 1 << 7  # the first member's comment swallows the others
    assert "should list 5 members, but lists 1" in refusal(gain, io.BytesIO(data))
