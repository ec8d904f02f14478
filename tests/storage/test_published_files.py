"""Graphs and checkpoints as they are published: compressed, in archives, or as file objects."""

import bz2
import gzip
import io
import lzma
import os
import random
import re
import tarfile
import tempfile
import threading
import tracemalloc
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from graph_support import constant, dims, node, placeholder, text_graph
from PIL import Image
from support import FIXTURES, assert_same_variables
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

import torchtfutil as tfutil
from torchtfutil import checkpoints
from torchtfutil.compat.formats.wire import varint
from torchtfutil.compat.graphs import graph_file

CLUTTER = {
    "README.md": b"# A model\n",
    "labels.pbtxt": b"# -*- protobuffer -*-\nentry {\n  target_class: 449\n}\n",
    "panda.jpg": b"\xff\xd8\xff\xe0",
    "._frozen.pb": b"\0\5\x16\7",
    "__MACOSX/other.pb": b"\0\5\x16\7",
}
COMPRESSIONS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
PACKINGS = ["tar", "tar.gz", "tar.bz2", "tar.xz", "zip"]
#: What each form multiplies its input by.
GAINS = {"frozen": 2, "checkpoint": 3, "saved": 5, "hub": 5}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Tests run in an empty folder, and none may leave a temporary file."""
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    yield tmp_path / "temporary"
    assert list((tmp_path / "temporary").glob("torchtfutil*")) == []


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """The files of each form, by name."""
    folder = tmp_path_factory.mktemp("forms")

    def graph(weight):
        nodes = placeholder("x", None, None, None, 3), weight, node("w/read", "Identity", "w")
        text = text_graph(folder, *nodes, node("y", "Mul", "x", "w/read"))
        return graph_file.parse(text).meta.graph_def

    def variables(gain, prefix):
        place = folder / str(gain)
        tfutil.save_checkpoint_vars({"w": np.full(3, gain, np.float32)}, place / prefix)
        return {str(p.relative_to(place)): p.read_bytes() for p in place.rglob("*") if p.is_file()}

    variable = node("w", "VariableV2", dtype="type: DT_FLOAT", shape=f"shape {{ {dims(3)} }}")
    meta = MetaGraphDef(graph_def=graph(variable), meta_info_def={"tags": ["serve"]})
    meta = meta.SerializeToString()
    saved = {"saved_model.pb": b"\x08\x01\x12" + varint(len(meta)) + meta}
    saved |= variables(5, "variables/variables")
    return {
        "frozen": {"frozen.pb": graph(constant("w", [2], 3)).SerializeToString()},
        "text": {"graph.pbtxt": (folder / "graph.pbtxt").read_bytes()},
        "checkpoint": {"model.ckpt.meta": meta, **variables(3, "model.ckpt")},
        "saved": saved,
        "hub": {"tfhub_module.pb": b"\x08\x03", **saved},
    }


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def packed(files, ending):
    """A text in place of a file's bytes makes a symbolic link."""
    file = io.BytesIO()
    if ending == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return COMPRESSIONS.get(ending[4:], bytes)(file.getvalue())


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def pack(name, files):
    write({name: packed(files, name.partition(".")[2])})
    return name


def gain(source, **options):
    return tfutil.load_graph(source, **options).use_passes(False).run(np.ones([1, 1, 1, 3])).mean()


def stored(source):
    return tfutil.load_checkpoint_vars(source)["w"].mean()


def refusal(function, *args, **options):
    with pytest.raises(tfutil.Error) as caught:
        function(*args, **options)
    assert tempfile.gettempdir() not in str(caught.value)
    return str(caught.value)


def example_in(message):
    return re.search(r"such as (\S+)\.", message)[1]


def unseekable(data):
    file = io.BytesIO(data)
    return SimpleNamespace(read=lambda size: file.read(min(size, 7)))


@pytest.mark.parametrize("ending", PACKINGS)
def test_each_form_opens_at_the_top_and_in_folders(forms, ending):
    for form, expected in GAINS.items():
        files = forms[form] | CLUTTER
        for members in (under(".", files), under("a/modèle", files) | CLUTTER):
            assert gain(path := pack(f"net.{ending}", members)) == expected
            assert form == "frozen" or stored(path) == expected


@pytest.mark.parametrize("ending", COMPRESSIONS)
def test_a_compressed_graph_finds_the_variables_beside_it(forms, ending):
    for form, expected in {**GAINS, "text": 2}.items():
        files = dict(forms[form])
        name = next(each for each in files if re.search(r"meta|frozen|saved_model|pbtxt", each))
        files[f"{name}.{ending}"] = COMPRESSIONS[ending](files.pop(name))
        write(under(form, files))
        assert gain(f"{form}/{name}.{ending}") == gain(form) == expected
    assert gain("checkpoint/model.ckpt") == stored(f"checkpoint/model.ckpt.meta.{ending}") == 3
    write(under("frozen", forms["frozen"]))
    assert gain("frozen") == 2  # the compressed copy is no second graph


def test_a_network_is_named_after_the_users_file(forms):
    write({"frozen.pb.gz": gzip.compress(forms["frozen"]["frozen.pb"])})
    paths = ["frozen.pb.gz", pack("gan.tar.gz", forms["hub"]), pack("big/2.tar.gz", forms["hub"])]
    assert [tfutil.load_graph(path).name for path in paths] == ["frozen", "gan", "big"]


def test_an_archive_of_several_forms_opens_as_its_folder_does(forms):
    files = forms["frozen"] | forms["checkpoint"] | under("saved_model", forms["saved"]) | CLUTTER
    write(under("ssd", files))
    path = pack("zoo.tar.gz", under("ssd", files))
    assert gain(path) == stored(path) == gain("ssd") == 3
    for member, expected in (("frozen.pb", 2), ("model.ckpt", 3), ("saved_model", 5)):
        assert gain(f"{path}/ssd/{member}") == expected
    assert gain(f"{path}/ssd/model.ckpt.meta", checkpoint=f"{path}/ssd/saved_model") == 5
    assert gain(example_in(refusal(gain, f"{path}/frozen.pb"))) == 2


def test_an_ambiguous_archive_says_how_to_name_a_member(forms):
    two = {"b.pb": forms["frozen"]["frozen.pb"], **forms["frozen"]}
    apart = under("a", forms["checkpoint"]) | under("b/c", forms["saved"])
    runs = {f"{run}{name}": data for run in "ab" for name, data in forms["checkpoint"].items()}
    runs = {name: data for name, data in runs.items() if "ckpt" in name}
    for files, read, listed, expected in (
        (two, gain, "b.pb, frozen.pb", 2),
        (apart, gain, "a, b/c/saved_model.pb", 3),
        (apart, stored, "a, b/c/variables", 3),
        (runs, stored, "amodel.ckpt, bmodel.ckpt", 3),
    ):
        message = refusal(read, pack("net.zip", files))
        assert message.startswith("net.zip holds") and listed in message
        assert read(example_in(message)) == expected
    message = refusal(gain, io.BytesIO(packed(two, "tar")))
    assert gain(example_in(message).replace("ARCHIVE", pack("net.tar", two))) == 2


def test_every_reader_of_checkpoints_takes_an_archive(forms):
    files = {name.replace(".ckpt", "-7"): data for name, data in forms["checkpoint"].items()}
    del files["checkpoint"]
    np.save(mean := io.BytesIO(), np.zeros(3))
    path = pack("net.zip", under("run", {**files, "mean.npy": mean.getvalue()}))
    write(forms["checkpoint"] | forms["saved"])
    assert gain("saved_model.pb", checkpoint=path) == 3
    tfutil.restore(module := torch.nn.ParameterDict({"w": torch.zeros(3)}), path)
    assert module["w"].tolist() == [3] * 3
    assert checkpoints.get_checkpoint_path(path) == "net.zip/run/model-7"
    assert checkpoints.get_all_checkpoints(path) == [("net.zip/run/model-7.index", 7)]
    variable = tfutil.get_variable("w", initializer=np.zeros(3, np.float32))
    saver, prefix = checkpoints.get_checkpoint_restore_saver(path)
    saver.restore(None, prefix)
    assert variable.tolist() == [3] * 3
    checkpoints.save_variables([variable], "own/vars")
    variable.data.zero_()
    checkpoints.restore_variables(
        pack("own.tar", {p.name: p.read_bytes() for p in Path("own").iterdir()})
    )
    assert variable.tolist() == [3] * 3


def test_a_v1_checkpoint_and_arrays_compressed_or_packed():
    from real_tensorflow import v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.Variable([4.0], name="w").initializer)
        tf.train.Saver(write_version=1).save(session, "./vgg.ckpt")
    np.savez("vgg.npz", w=[4.0])
    np.save("w.npy", [4.0])
    for name in ("vgg.ckpt", "vgg.npz", "w.npy"):
        write({f"{name}.gz": gzip.compress(data := Path(name).read_bytes())})
        assert stored(f"{name}.gz") == stored(pack("slim.tar.gz", {name: data, **CLUTTER})) == 4
        assert stored(pack("both.zip", {"slim.tgz": Path("slim.tar.gz").read_bytes()})) == 4


def test_a_reader_keeps_its_files_until_it_is_closed_or_dropped(forms, temporary):
    path = pack("net.tar", forms["checkpoint"])
    with checkpoints.open_checkpoint(path) as reader:
        assert (reader.path, reader["w"][0]) == ("net.tar/model.ckpt", 3)
    assert "is closed" in refusal(reader.get_tensor, "w")
    reader = checkpoints.open_checkpoint(path)
    assert list(temporary.iterdir())
    del reader


def test_messages_name_the_member(forms):
    files = forms["checkpoint"]
    data = "model.ckpt.data-00000-of-00001"
    pointer = b"version https://git-lfs.github.com/spec/v1"
    for members, read, message in (
        ({**files, data: b"x"}, gain, f"net.zip/{data} is cut off"),
        (
            {**files, "later.index": b"x", "checkpoint": b'model_checkpoint_path: "later"'},
            stored,
            "net.zip/later.index (1 bytes) is cut off",
        ),
        (
            {"model.ckpt.meta": files["model.ckpt.meta"]},
            gain,
            "net.zip/model.ckpt.meta has no check",
        ),
        ({"a/frozen.pb": pointer, **CLUTTER}, gain, "net.zip/a/frozen.pb is a Git LFS pointer"),
        (forms["frozen"] | CLUTTER, stored, "net.zip/frozen.pb is a TensorFlow graph"),
        (forms["frozen"] | CLUTTER, tfutil.load, "Open it with torchtfutil.load_graph"),
        (CLUTTER, gain, "no TensorFlow graph in it: it holds README.md, labels.pbtxt, panda.jpg."),
        ({"a": b"", "a/b": b""}, gain, "net.zip/a is both a file and a folder"),
        ({"a/" * 200 + "b": b""}, gain, "folders more than 100 deep"),
    ):
        assert message in refusal(read, pack("net.zip", members))
    pack("net.zip", {**files, "checkpoint": b'model_checkpoint_path: "gone"'})
    with pytest.warns(tfutil.NetworkWarning, match="^net.zip/checkpoint names 'gone'"):
        assert stored("net.zip") == 3


def test_a_sound_file_is_not_called_damaged(forms):
    write(under("hub", {**forms["hub"], "keras_metadata.pb": b"\n\6\x12\4root"}))
    assert gain("hub/tfhub_module.pb") == gain("hub/keras_metadata.pb") == 5
    assert stored("hub/tfhub_module.pb") == 5
    index = gzip.compress(forms["checkpoint"]["model.ckpt.index"])
    for name, data, read, message in (
        ("tfhub_module.pb", b"\x08\x03", gain, "the folder that also has saved_model.pb"),
        ("paper.pb", b"%PDF-1.4\0", gain, "any other kind of file"),
        ("net.pkl.gz", gzip.compress((FIXTURES / "critic.pkl").read_bytes()), gain, "is a pickle"),
        ("model.index.gz", index, stored, "compressed on its own"),
    ):
        write({name: data})
        assert message in (given := refusal(read, name)) and "damaged" not in given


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
    nested = {"inner.zip": packed(spread, "zip")}
    for ending in ("tar.gz", "zip"):
        for files in (spread | forms["frozen"], empty, nested, {"a" * 60_000: b""}):
            if ending != "zip" or len(next(iter(files))) < 1000:
                assert "limits.decompressed_bytes" in refusal(gain, pack(f"net.{ending}", files))
    assert "limits.decompressed_bytes" in refusal(gain, SimpleNamespace(read=bytes))


def test_unpacking_keeps_no_checkpoint_in_memory():
    tfutil.save_checkpoint_vars({"w": (values := np.ones(2**21, np.float32))}, "run/model")
    with tarfile.open("net.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add("run")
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


def test_load_graph_takes_file_objects(forms):
    frozen, meta = forms["frozen"]["frozen.pb"], forms["checkpoint"]["model.ckpt.meta"]
    for data in (frozen, gzip.compress(frozen), packed(forms["frozen"], "zip")):
        (midway := io.BytesIO(b"abc" + data)).seek(3)
        assert gain(midway) == gain(unseekable(data)) == 2
    assert gain(unseekable(packed(forms["hub"], "tar.gz"))) == 5
    write({**forms["checkpoint"], "model.ckpt.meta.gz": gzip.compress(meta)})
    with open("model.ckpt.meta", "rb") as plain, gzip.open("model.ckpt.meta.gz") as compressed:
        assert gain(plain) == gain(compressed) == 3
    assert gain(io.BytesIO(meta), checkpoint=io.BytesIO(packed(forms["saved"], "tar"))) == 5
    assert "Name them with checkpoint=" in refusal(gain, io.BytesIO(meta))
    with zipfile.ZipFile(pack("net.zip", forms["checkpoint"])) as archive:
        # It only shares its name with the file beside the checkpoint.
        assert "Name them with checkpoint=" in refusal(gain, archive.open("model.ckpt.meta"))
    with open("model.ckpt.meta") as text:
        assert "opened with 'rb'" in refusal(gain, text)
    assert "open with 'rb'" in refusal(gain, plain)
    assert "cannot be read" in refusal(
        gain, gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(meta)[:-9]))
    )


def test_a_named_pipe(forms):
    os.mkfifo("pipe")
    data = packed(forms["checkpoint"], "tar.gz")
    threading.Thread(target=write, args=[{"pipe": data}], daemon=True).start()
    assert gain("pipe") == 3


def test_save_takes_file_objects(critic):
    parts = []

    def take_some(data):
        parts.append(data[:1000])
        return len(parts[-1])

    tfutil.save(critic, memory := io.BytesIO())
    tfutil.save(critic, SimpleNamespace(write=take_some))
    with open("plain", "wb") as plain, gzip.open("packed", "wb") as compressed:
        tfutil.save(critic, plain)
        tfutil.save(critic, compressed)
    in_tar = packed({"a/net": memory.getvalue(), **CLUTTER}, "tar.gz")
    for source in ("plain", "packed", *map(io.BytesIO, (b"".join(parts), in_tar))):
        assert_same_variables(tfutil.load(source), critic)
    with open("text", "w") as text, open("plain", "rb") as readable:
        for file in (text, readable, plain, io.StringIO()):
            assert "open with 'wb'" in refusal(tfutil.save, critic, file)


def test_the_commands(forms, command):
    write({"frozen.pb.gz": gzip.compress(forms["frozen"]["frozen.pb"])})
    Image.new("RGB", (4, 4), (10, 20, 30)).save("in.png")
    models = {"frozen.pb.gz": 2, pack("inception.tar.gz", forms["frozen"] | CLUTTER): 2}
    models[pack("hub.zip", under("1", forms["hub"]))] = 5
    for path, expected in models.items():
        assert "built by a TensorFlow graph" in command("inspect", path)
        command("convert", path, "net.safetensors", "--force")
        assert tfutil.load("net.safetensors").get_var("w").mean() == expected
        command("convert", path, "net.npz", "--force")
        assert stored("net.npz") == expected
    path = pack("run.tar", forms["checkpoint"])
    assert command("inspect", path).startswith("run.tar/model.ckpt: TensorFlow V2")
    command("apply", path, "in.png", "--out", "out", "--range", "0,255", "--checkpoint", "hub.zip")
    with Image.open("out/in.png") as image:
        assert image.getpixel((0, 0)) == (50, 100, 150)
    assert "Matches TensorFlow" in command("verify", path, "--size", 2)
    command("export", path, "net.py")
    two = pack("two.zip", {"b.pb": forms["frozen"]["frozen.pb"], **forms["frozen"]})
    command("inspect", two, error="such as two.zip/b.pb")


def test_a_command_knows_its_input_by_a_members_path(forms, command):
    write({"net.npz": (data := packed(under("run", forms["checkpoint"]), "zip")), "net.py": data})
    for member in ("", "/run/model.ckpt"):
        command("convert", f"net.npz{member}", "net.npz", "--force", error="is the input itself")
        command("export", f"net.py{member}", "net.py", "--force", error="is the input itself")
    assert Path("net.npz").read_bytes() == Path("net.py").read_bytes() == data
