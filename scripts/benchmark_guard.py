"""Processor time and peak memory until the guard refuses a file, at the default limits. POSIX only.

Each file is opened and run in a process of its own. Fails if one is not refused, or takes more than
30 s or 2 GB.
"""

import bz2
import gzip
import io
import lzma
import os
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import torchtfutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import legacy_pickle, op_source

MOST_SECONDS, MOST_BYTES = 30, 2e9
ENDLESS = (
    "tf.while_loop(lambda y: tf.reduce_sum(y) > -1, lambda y: {}, [x], [tf.TensorShape([None, 3])])"
)
BODIES = {
    "endless loop": "while True: pass",
    "endless loop that swallows errors": "while True:\n    try: 1 / 0\n    except: pass",
    "endless loop of NumPy work": "while True: np.sort(np.random.rand(10**7))",
    "endless loop of operations": "while True: x += x",
    "endless loop that keeps arrays": "a = []\nwhile True: a.append(np.ones(10**6))",
    "endless loop that keeps constants": "while True: x += tf.constant(np.ones(10**6, 'f'))[0]",
    "endless tf.while_loop": "return " + ENDLESS.format("y"),
    "tf.while_loop that doubles": "return " + ENDLESS.format("tf.concat([y, y], 0)"),
    "recursion": "build(x)",
    "recursion that branches": "try: build(x)\nfinally: build(x)",
    "recursion of components": "tflib.Network('part', build)",
    "list that doubles": "a = [0]\nwhile True: a = a + a",
    "text that doubles": "a = 'a'\nwhile True: a += a",
    "huge integer": "10 ** 10 ** 10",
    "huge array": "np.ones([10**5, 10**5])",
    "huge variable": "tf.get_variable('w', [10**6, 10**6])",
    "large variable that the file lacks": "tf.get_variable('w', [50_000, 50_000])",
    "huge tensor": "return tf.tile(x, [10**10, 1])",
    "many large tensors": "return tf.add_n([tf.tile(x + i, [10**8, 1]) for i in range(50)])",
    "huge tensor of a size from the data": "return tf.ones([tf.cast(x[0, 0] * 1e12, 'int64')])",
    "huge product of constants": (
        "a = tf.constant(np.ones([1, 4063, 4063, 1], 'f'))\n"
        "tf.nn.conv2d(a, a[0, :4000, :4000, :, None], 1, 'VALID')\nwhile True: pass"
    ),
}
HEADERS = {
    "huge product of constants at import": (
        "a = tf.ones([1, 3000, 3000, 1])\n"
        "while True: tf.nn.conv2d(a, a[0, :1500, :1500, :, None], 1, 'SAME')"
    ),
    "endless matrix products at import": "a = tf.ones([12000, 12000], 'uint8')\nwhile True: a @ a",
}


def source_file(body: str, header: str = "") -> bytes:
    body = textwrap.dedent(body) + "\nreturn x"
    return legacy_pickle(op_source(body, header, x=(1, 3))).getvalue()


def bomb(compress: Callable[[bytes], bytes]) -> bytes:
    """A pickle of 16 GiB of zeros. All three formats allow streams to be joined."""
    return compress(b"\x80\x04\x8e" + (2**34).to_bytes(8, "little")) + compress(bytes(2**24)) * 1024


def files() -> Iterator[tuple[str, Callable[[], bytes]]]:
    yield from ((name, partial(source_file, body)) for name, body in BODIES.items())
    yield from ((name, partial(source_file, "", header)) for name, header in HEADERS.items())
    yield from ((f"{m.__name__} bomb", partial(bomb, m.compress)) for m in (gzip, bz2, lzma))
    yield "pickle of endless instructions", lambda: b"\x80\x04" + b"}" * 10**7


def is_refused(data: bytes) -> bool:
    try:
        torchtfutil.load(io.BytesIO(data), device="cpu").run(np.ones([1, 3]))
    except torchtfutil.Error:
        return True
    return False


def main() -> None:
    import resource

    failures = 0
    for name, make in files():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        if (child := os.fork()) == 0:
            resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS + 5,) * 2)
            os._exit(0 if is_refused(make()) else 1)
        _, status, usage = os.wait4(child, 0)
        seconds = usage.ru_utime + usage.ru_stime
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        is_fine = status == 0 and seconds <= MOST_SECONDS and peak <= MOST_BYTES
        failures += not is_fine
        verdict = "" if is_fine else "FAILED"
        print(f"{name:40}{seconds:5.1f} s {peak / 1e9:5.2f} GB  {verdict}", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
