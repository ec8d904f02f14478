"""How `apply` pairs its files, finds their range, and keeps from spoiling a picture."""

import tracemalloc
import wave
from pathlib import Path

import numpy as np
import pytest
from graph_support import constant, encoded, exported, node, placeholder, served, text_graph
from PIL import Image

import torchtfutil as tfutil
from torchtfutil.cli import input_groups, string_files, value_ranges
from torchtfutil.cli.apply import apply
from torchtfutil.cli.value_ranges import BYTES, SIGNED, UNIT
from torchtfutil.compat.kernels import picture_codecs
from torchtfutil.datasets import data

PIXELS = np.random.RandomState(0).randint(256, size=[12, 16, 3]).astype(np.uint8)
IMAGE = (None, None, None, 3)


@pytest.fixture(autouse=True)
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("photo.png")


def picture(path):
    with Image.open(path) as image:
        return np.asarray(image)


def grouped(files, args):
    for name in files.split():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    groups = input_groups.grouped(
        [Path(each) for each in (args or files).split()], ["x", "y"], Path("out")
    )
    return " ".join("+".join(path.stem for path in group) for _, group in groups)


@pytest.mark.parametrize(
    ("files", "args", "expected"),
    [
        ("n/near2.png n/near10.png f/far02.JPG f/far10.jfif", "n f", "near2+far02 near10+far10"),
        ("n/a.png n/a-b.png f/a_x2.png f/a-b_x2.png", "n f", "a+a_x2 a-b+a-b_x2"),
        ("n/B.png n/a.png f/b.npy f/A.npy", "n f", "a+A B+b"),
        ("n/1.png n/10.png f/9.png f/11.png", "n f", "1+9 10+11"),
        ("n/1.png n/2.png s.png", "s.png n", "s+1 s+2"),
        ("n/1.png f/1.png n/2.png f/2.png", "", "1+1 2+2"),
        ("n/a.png f/a.png n/b.png f/b.png", "", "a+a b+b"),
        ("1_a.png 1_b.png 2_a.png 2_b.png", "", "1_a+1_b 2_a+2_b"),
        ("a.png b.png c.png d.png", "", "a+b c+d"),
    ],
)
def test_files_are_paired(files, args, expected):
    assert grouped(files, args) == expected


@pytest.mark.parametrize(
    ("files", "args", "message"),
    [
        ("n/a.png n/b.png f/a.png f/c.png", "n f", "nothing goes with n/b.png, f/c.png"),
        ("n/n1.png n/n2.png f/f2.png f/f3.png", "n f", "nothing goes with n/n1.png, f/f3.png"),
        ("n/a.png n/b.png f/a.png", "n f", "nothing goes with n/b.png"),
        ("n/a.png n/b.png f/c.png", "n f", "n holds 2 files, f holds 1 file"),
        ("n/a.png n/b.png", "n", "Give it 2 folders"),
        ("n/a.png n/b.png f/a.png f/b.png", "", "unclear whether n/a.png, n/b.png"),
        ("n/1.png n/2.png n/3.png f/1.png", "", "unclear"),
        ("near1.png near2.png far1.png far2.png", "", "unclear"),
        ("a_l.png b_l.png c_l.png a_r.png b_r.png c_r.png", "", "unclear"),
    ],
)
def test_files_that_may_not_belong_together_are_refused(files, args, message):
    with pytest.raises(tfutil.Error, match=message):
        grouped(files, args)


def test_two_folders_need_no_range_where_every_range_gives_one_picture(tmp_path, command):
    steps = constant("k", 0.5), node("sum", "Add", "a", "b"), node("y", "Mul", "sum", "k")
    model = text_graph(tmp_path, placeholder("a", *IMAGE), placeholder("b", *IMAGE), *steps)
    for name, grey in {"near/n1": 20, "near/n2": 30, "far/f1": 210, "far/f2": 220}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), grey).save(f"{name}.png")
    command("apply", model, "near", "far", "--out", "out")
    assert [picture(f"out/n{n}.png").mean() for n in (1, 2)] == [115, 125]
    command("apply", model, "far/f1.png", "near", "--out", "out")
    assert [picture(f"out/n{n}.png").mean() for n in (1, 2)] == [115, 120]


def scrambled(x):
    """Stands for a translation, which keeps the levels but not their places."""
    return np.random.RandomState(0).permutation(x.ravel()).reshape(x.shape)


@pytest.mark.parametrize(
    ("function", "last_op", "expected"),
    [
        (lambda x: x, "Add", (UNIT, UNIT)),
        (lambda x: x.repeat(2, 0).repeat(32, 1), "Add", (UNIT, UNIT)),
        (lambda x: x[6:-6, 6:-6], "Add", (UNIT, UNIT)),
        (lambda x: x * x, "Mul", (UNIT, UNIT)),
        (lambda x: 1 - x, "Sub", (UNIT, UNIT)),
        (lambda x: -x, "Neg", (SIGNED, SIGNED)),
        (lambda x: 255 - x, "Sub", (BYTES, BYTES)),
        (lambda x: x / 255, "Mul", (BYTES, UNIT)),
        (lambda x: 2 * x - 1, "Sub", (UNIT, SIGNED)),
        (np.tanh, "Tanh", (SIGNED, SIGNED)),
        (lambda x: np.tanh(abs(x)), "Tanh", (UNIT, UNIT)),
        (lambda x: np.tanh(x / 127.5 - 1), "Tanh", (BYTES, SIGNED)),
        (lambda x: np.tanh(scrambled(x - x.mean()) / x.std()), "Tanh", (SIGNED, SIGNED)),
        (lambda x: x / 2, "Mul", None),
        (lambda x: x * 1.5, "Mul", None),
        (lambda x: x + 0.3, "Add", None),
        (lambda x: x + 10, "Add", None),
        (lambda x: x + np.resize([-0.1, 0.1], x.shape), "Add", None),
        (lambda x: x.clip(0, 1), None, None),
        (lambda x: 1 / (1 + np.exp(-4 * x)), "Sigmoid", None),
        (lambda x: 1 / (1 + np.exp(-scrambled(x))), "Sigmoid", None),
        (lambda x: x * 0, "Mul", None),
        (lambda x: x * np.nan, "Mul", None),
    ],
)
def test_a_range_is_taken_only_if_the_output_bears_it_out(function, last_op, expected):
    card = value_ranges.card(24, 33, 3) / 255
    outputs = {(a, b): function(card * (b - a) + a) for a, b in value_ranges.choices(last_op)}
    outputs = {span: value_ranges.Sample.of(y) for span, y in outputs.items()}
    assert value_ranges.find(outputs, (24, 33), None, last_op) == expected


def test_a_last_tanh_does_not_decide_the_range(tmp_path, command):
    """The network gives back values from 0 to 1, and garbles negative ones."""
    steps = [constant("k", 0.33), node("a", "Abs", "x"), node("b", "Mul", "a", "k")]
    steps += [node("c", "Square", "a"), node("d", "Mul", "b", "c"), node("e", "Add", "a", "d")]
    model = text_graph(tmp_path, placeholder("x", *IMAGE), *steps, node("y", "Tanh", "e"))
    Image.fromarray(PIXELS // 2).save("dark.png")
    assert "as 0 and 1" in command("apply", model, "dark.png", "--out", "out")
    x = PIXELS // 2 / 255
    assert np.abs(picture("out/dark.png") - 255 * np.tanh(x + 0.33 * x**3)).max() < 0.501


def test_doubt_and_spoiled_pictures_write_nothing(tmp_path, command):
    model = text_graph(
        tmp_path, placeholder("x", *IMAGE), placeholder("k"), node("y", "Mul", "x", "k")
    )
    args = ["apply", model, "photo.png", "--out", "out", "--set"]
    command(*args, "k=0.5", error="add --range")
    command(*args, "k=255", "--range", "0,1", error="far outside 0 to 1")
    command(*args, f"k={1 / 255}", "--range", "0,255", error="is blank between 0 and 255")
    assert not Path("out").exists()
    for options in (["--range", "0,255", "--out-range", "0,1"], []):
        command(*args, f"k={1 / 255}", *options)
        np.testing.assert_array_equal(picture("out/photo.png"), PIXELS)


def test_each_output_keeps_to_what_its_last_op_can_reach(tmp_path, command):
    steps = node("a", "Tanh", "x"), node("b", "Sigmoid", "x")
    command(
        "apply", text_graph(tmp_path, placeholder("x", *IMAGE), *steps), "photo.png", "--out", "o"
    )
    x = PIXELS / 127.5 - 1
    assert np.abs(picture("o/photo.a.png") - 127.5 * (np.tanh(x) + 1)).max() < 0.501
    assert np.abs(picture("o/photo.b.png") - 255 / (1 + np.exp(-x))).max() < 0.501


def test_an_integer_input_gets_integers(tmp_path, command):
    cast = node("y", "Cast", "x", SrcT="type: DT_UINT8", DstT="type: DT_FLOAT")
    model = text_graph(tmp_path, placeholder("x", *IMAGE, dtype="DT_UINT8"))
    model.write_text(cast + model.read_text())
    command("apply", model, "photo.png", "--out", "out")
    np.testing.assert_array_equal(picture("out/photo.png"), PIXELS)
    command("apply", model, "photo.png", "--out", "out", "--range=-1,1", error="cannot hold -1,1")


def test_arrays_need_a_range_for_pictures_and_replace_only_their_own(tmp_path, command):
    model = text_graph(tmp_path, placeholder("x", *IMAGE), node("y", "L2Loss", "x"))
    args = ["apply", model, "photo.png", "--out", "out"]
    command(*args, error="add --range")
    for _ in range(2):
        command(*args, "--range", "0,1")
    assert np.load("out/photo.npy") == pytest.approx(np.square(PIXELS / 255).sum() / 2)
    np.save("out/photo.npy", 7)
    command(*args, "--range", "0,1", error="--force")
    assert np.load("out/photo.npy") == 7
    command(*args, "--range", "0,1", "--force")
    assert np.load("out/photo.npy") != 7


def test_no_output_replaces_an_input_or_another_output(tmp_path, command):
    model = text_graph(tmp_path, placeholder("x", *IMAGE), node("y", "Identity", "x"))
    Image.fromarray(PIXELS).save("Photo.bmp")
    command("apply", model, "photo.png", "Photo.bmp", "--out", "o", error="photo.png and Photo.bmp")
    Path("out").mkdir()
    Path("out/photo.png").symlink_to("../photo.png")
    command("apply", model, "photo.png", "--out", "out", "--force", error="holds inputs")


def test_apply_and_train_read_alike_and_name_what_they_leave_out(tmp_path):
    model = text_graph(tmp_path, placeholder("x", *IMAGE), node("y", "Identity", "x"))
    Path("in/sub").mkdir(parents=True)
    frames = [Image.fromarray(PIXELS // 100 * each) for each in (100, 50)]
    films = [f"in/{index}.{kind}" for index, kind in enumerate(["gif", "TIFF", "webp", "apng"])]
    for film in films:
        frames[0].save(film, save_all=True, append_images=frames[1:], lossless=True)
    for name in ("a.HEIC", "notes.txt", ".hidden.png", ".DS_Store"):
        Path("in", name).write_text("stray")
    with pytest.warns(tfutil.NetworkWarning) as caught:
        images = data.open_images(Path("in"), None)
        images.read(0)
    with pytest.warns(tfutil.NetworkWarning) as caught_again:
        apply(str(model), [Path("in")], Path("out"))
    for warnings, more in ((caught, []), (caught_again, ["sub/"])):
        text = " ".join(str(each.message) for each in warnings)
        assert all(name in text for name in [*films, *more, "a.HEIC", "notes.txt", ".hidden.png"])
    for index in range(4):
        np.testing.assert_array_equal(picture(f"out/{index}.png"), frames[0])
        np.testing.assert_array_equal(images.read(index).transpose(1, 2, 0), frames[0])


def test_a_large_picture_is_never_copied_to_float64(tmp_path, command):
    """NumPy's arrays are counted, and torch's are not: the pixels, the input and the output."""
    model = text_graph(tmp_path, placeholder("x", *IMAGE), node("y", "Identity", "x"))
    large = np.tile(PIXELS, [100, 75, 1])
    Image.fromarray(large).save("large.bmp")
    command("apply", model, "photo.png", "--out", "out")  # which imports all that is needed
    tracemalloc.start()
    try:
        command("apply", model, "large.bmp", "--out", "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * 4 * large.size
    np.testing.assert_array_equal(picture("out/large.png"), large)


def test_a_served_model_gets_and_gives_files(tmp_path, command):
    args = ["apply", served(tmp_path), "photo.png", "--out", "out", "--input", "text", "--output"]
    for output in ("answer", "image", "pixels"):
        assert "Wrote 1 file" in command(*args, output)
        np.testing.assert_array_equal(picture("out/photo.png"), PIXELS[..., ::-1])
        Path("out/photo.png").unlink()
    command(*args, "answer", "--resize", error="decodes the files itself")
    Path("photo.png").write_bytes(encoded(PIXELS, "WEBP"))
    command(*args, "answer", error="is no JPEG or PNG or GIF image")
    command(*args, "image", error="photo.png is no PNG")


@pytest.mark.parametrize("true", [UNIT, SIGNED, BYTES])
def test_an_output_of_bytes_favours_no_range(true):
    def found(function):
        card, outputs = value_ranges.card(24, 33, 3) / 255, {}
        for low, high in value_ranges.choices("Cast"):
            y = function((card * (high - low) + low - true[0]) / (true[1] - true[0]))
            outputs[low, high] = value_ranges.Sample.of(value_ranges.as_pixels(y, UNIT))
        return value_ranges.find(outputs, (24, 33), None, "Cast")

    assert found(lambda x: x + 0.01) == (true, BYTES)
    assert found(lambda x: 1 - x) in (None, (true, BYTES))


def test_an_encoder_says_nothing_of_the_inputs_range(tmp_path, command):
    def build(tf):
        x = tf.placeholder(tf.float32, IMAGE[1:])
        tf.image.encode_jpeg(tf.saturate_cast(x * 255 + 0.5, tf.uint8), quality=90, name="y")

    printed = command(
        "apply", exported(tmp_path, build), "photo.png", "--out", "o", "--output", "y"
    )
    assert "as 0 and 1" in printed
    Path("expected.jpg").write_bytes(encoded(PIXELS, "JPEG", quality=90))
    np.testing.assert_array_equal(picture("o/photo.jpg"), picture("expected.jpg"))


def test_sound_and_text_are_files_too(tmp_path, command):
    def build(tf):
        files, key = tf.placeholder(tf.string, [2], "files"), tf.placeholder(tf.string, [], "key")
        sound, rate = tf.audio.decode_wav(files[0])
        tf.stack([tf.audio.encode_wav(-sound, rate)] * 2, name="y")
        tf.stack([key, "b", "c"], name="labels")
        tf.identity(sound[None], "samples")

    Path("in").mkdir()
    with wave.open("in/a.WAV", "wb") as file:
        file.setparams((1, 2, 8000, 3, "NONE", ""))
        file.writeframes(np.int16([5, -7, 0]).tobytes())
    args = ["apply", exported(tmp_path, build), "in", "--out", "o"]
    args += ["--output", "y", "--output", "labels", "--output", "samples"]
    command(*args, error="""--set "key='a'""")
    assert "Wrote 3 files" in command(*args, "--set", "key='a'")
    assert Path("o/a.y.wav").read_bytes().endswith(np.int16([-5, 7, 0]).tobytes())
    assert Path("o/a.labels.txt").read_bytes() == b"a\nb\nc\n"
    assert np.load("o/a.samples.npy").ravel().tolist() == [5 / 2**15, -7 / 2**15, 0]
    Path("o/a.labels.txt").write_bytes(b"mine")
    command(*args, "--set", "key='a'", error="--force")


def test_verify_takes_only_rounding_for_noise():
    from torchtfutil.compat.oracle.comparison import difference

    def passes(ours, theirs, kind):
        pair = (encoded(x, kind, quality=95) if kind else x for x in (ours, theirs))
        return difference(*pair, string_files.decoded).size <= 1e-4

    right = value_ranges.card(256, 256, 3) // 2 + 60
    tipped, spotted, biased = right.copy(), right.copy(), right.copy()
    tipped[::40, ::40, 1] += 1
    spotted[100, 100] += 60
    biased[::2] += 1
    for kind in (None, "PNG", "JPEG"):
        assert [passes(x, right, kind) for x in (tipped, spotted, biased)] == [True, False, False]
    mask = right // 128
    assert not passes(mask ^ (spotted != right), mask, None)
    png, bmp = encoded(right, "PNG"), encoded(right, "BMP")
    assert difference(png, bmp, string_files.decoded).size == np.inf


def test_verify_and_inspect_take_strings(tmp_path, command, monkeypatch):
    args = [served(tmp_path), "--input", "text", "--output", "answer"]
    assert "text [1] of strings" in command("inspect", *args)
    assert "Matches TensorFlow" in command("verify", *args, "--size", "8")
    encode = picture_codecs._pixels
    monkeypatch.setattr(picture_codecs, "_pixels", lambda *given: encode(*given) ^ 1)
    command("verify", *args, "--size", "8", error="first layer that departs is EncodePng")
    assert "judged by the mean" in command("verify", *args, "--size", "8", "--tolerance", "0.1")


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_a_decoder_of_jpegs_gets_any_png(tmp_path, command, channels):
    def build(tf):
        x = tf.placeholder(tf.string, [], "x")
        tf.divide(tf.to_float(tf.io.decode_jpeg(x, 3)), 255, "y")

    pixels = np.dstack([PIXELS[..., 0]] * channels)
    Image.fromarray(pixels.squeeze()).save("photo.png")
    command("apply", exported(tmp_path, build), "photo.png", "--out", "o", "--input", "x")
    np.testing.assert_array_equal(picture("o/photo.png")[..., 1], PIXELS[..., 0])
