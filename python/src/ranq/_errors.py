"""What the package raises. Each message names the cause and the way out."""

import grpc

from ranq._model import Job


class Error(Exception):
    """The base of all of ranq's errors."""

    code: grpc.StatusCode | None = None
    """The status of the call that failed, if one did."""


class Invalid(Error, ValueError):
    """The job file, an argument, the token or the profile has a mistake."""


class NotFound(Error):
    """There is no such job, task, rank, pool or file."""


class Denied(Error):
    """The token no longer works or is for another cluster, or the job is another user's."""


class Unavailable(Error):
    """The scheduler is out of reach. The call may have taken effect."""


class Timeout(Error, TimeoutError):
    """The job did not end in the time given. It goes on."""


class TransferFailed(Error):
    """Some files could not be sent or fetched."""


class JobFailed(Error):
    """The job failed or was cancelled."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        job = self.job
        head = f"job {job.id} ({job.name}) did not succeed: {job.reason}"
        return "\n  ".join([head, *job.proto.cause.last_lines])


_BY_CODE: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: Invalid,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.UNAUTHENTICATED: Denied,
    grpc.StatusCode.PERMISSION_DENIED: Denied,
    grpc.StatusCode.DEADLINE_EXCEEDED: Timeout,
    grpc.StatusCode.DATA_LOSS: TransferFailed,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.UNKNOWN: Unavailable,
    grpc.StatusCode.CANCELLED: Unavailable,
    grpc.StatusCode.ABORTED: Unavailable,
}


def from_status(failure: grpc.RpcError) -> Error:
    code, text = failure.code(), failure.details() or "the scheduler gave no reason"
    if code == grpc.StatusCode.UNIMPLEMENTED:
        text = "the scheduler is too old for this; an admin must upgrade it"
    # grpcio reports a stream that was reset as an internal error.
    kind = Unavailable if "RST_STREAM" in text else _BY_CODE.get(code, Error)
    if kind is Unavailable:
        text = f"the scheduler did not finish the call ({text}); see that it runs, and try again"
    error = kind(text)
    error.code = code
    return error
