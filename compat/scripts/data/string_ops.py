"""`tf.string` and `tf.strings`."""

from torchtfutil.compat.ir import dtypes
from torchtfutil.compat.scripts.program_names import program

program("string", "dtypes.string")(dtypes.string)
