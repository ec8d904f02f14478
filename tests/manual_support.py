"""The examples in the manual's pages."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs" / "tutorial.md"
_BLOCK = re.compile(r"(<!-- not run: .+? -->\s*)?^```(\w*)\n(.*?)^```", re.S | re.M)


def examples(page, language):
    blocks = _BLOCK.findall(page.read_text())
    return [text for exemption, kind, text in blocks if kind == language and not exemption]


def commands(page):
    lines = "".join(examples(page, "sh")).replace("\\\n", "").splitlines()
    words = [shlex.split(line, comments=True) for line in lines]
    return [each[each.index("torchtfutil") + 1 :] for each in words if "torchtfutil" in each]
