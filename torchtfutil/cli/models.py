"""The file that a command is given, with the options that say how to read it."""

from typing import Any

from torchtfutil.checkpoints import model_file
from torchtfutil.cli.option_values import parse_input


class ModelFile(model_file.ModelFile):
    @property
    def graph_inputs(self) -> Any:
        return dict(map(parse_input, self.inputs)) if self.inputs else None
