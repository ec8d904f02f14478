"""How much work and memory a stranger's file may ask for."""

from dataclasses import dataclass


@dataclass(slots=True)  # so that a misspelt field is an error
class Limits:
    """Assign to a field of `torchtfutil.limits` to change it for the whole process."""

    #: What a compressed file may expand to.
    decompressed_bytes: int = 2**32
    #: Objects in one pickle.
    unpickled_objects: int = 2_000_000

    # These hold for each import or trace of stored source.

    #: Length of one module.
    source_characters: int = 1_000_000
    #: Loop turns and calls.
    source_steps: int = 2_000_000
    #: Processor time. Waiting for a busy machine does not count.
    source_seconds: float = 15
    #: Arrays, lists and text.
    source_bytes: int = 2**30
    #: Length of one integer.
    integer_bits: int = 4096
    graph_operations: int = 200_000
    variable_bytes: int = 2**34

    # These hold for each call of a network.

    #: The tensors that exist at once, for each row of the batch. Large inputs raise it.
    tensor_bytes: int = 2**32
    #: Turns of one loop in a graph, such as `tf.while_loop`.
    loop_iterations: int = 100_000


limits = Limits()
