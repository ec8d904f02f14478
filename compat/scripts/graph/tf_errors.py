"""`tf.errors`, which `Session.run` raises and programs catch."""

from typing import Any

from torchtfutil.base.errors import Error
from torchtfutil.compat.ir.blocks import StepFailure
from torchtfutil.compat.scripts.program_names import offer, program


@program("OpError", "errors.OpError")
class OpError(Error):
    """Takes TensorFlow's arguments, since programs raise these too. `of` is for our own use."""

    error_code = 2

    def __init__(self, node_def: Any, op: Any, message: str, error_code: Any = None) -> None:
        super().__init__(message)
        self.node_def, self.op, self.message = node_def, op, message
        self.error_code = self.error_code if error_code is None else error_code

    @classmethod
    def of(cls, message: str) -> "OpError":
        return cls(None, None, message)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None, None, self.message)


def _declare(name: str, code: int) -> type[OpError]:
    members = {"error_code": code, "__module__": __name__}
    return offer("tensorflow.errors", f"{name}Error")(type(f"{name}Error", (OpError,), members))


CancelledError = _declare("Cancelled", 1)
UnknownError = _declare("Unknown", 2)
InvalidArgumentError = _declare("InvalidArgument", 3)
DeadlineExceededError = _declare("DeadlineExceeded", 4)
NotFoundError = _declare("NotFound", 5)
AlreadyExistsError = _declare("AlreadyExists", 6)
PermissionDeniedError = _declare("PermissionDenied", 7)
ResourceExhaustedError = _declare("ResourceExhausted", 8)
FailedPreconditionError = _declare("FailedPrecondition", 9)
AbortedError = _declare("Aborted", 10)
OutOfRangeError = _declare("OutOfRange", 11)
UnimplementedError = _declare("Unimplemented", 12)
InternalError = _declare("Internal", 13)
UnavailableError = _declare("Unavailable", 14)
DataLossError = _declare("DataLoss", 15)
UnauthenticatedError = _declare("Unauthenticated", 16)


def for_failure(failure: StepFailure) -> OpError:
    """With the line of the program that made the op."""
    return InvalidArgumentError.of(f"{failure.path} ({failure.line}) failed: {failure.cause}")
