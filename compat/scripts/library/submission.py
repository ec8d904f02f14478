"""`dnnlib.submit_run`, which here calls a function in a new, numbered result folder."""

import copy
import enum
import getpass
import inspect
import os
import pickle
import pprint
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Self

from torchtfutil.base.dotted_names import import_obj
from torchtfutil.base.easydict import EasyDict
from torchtfutil.base.errors import Error
from torchtfutil.compat.scripts.library import program_snapshots

SubmitTarget = enum.Enum("SubmitTarget", "LOCAL")
PathType = enum.Enum("PathType", "WINDOWS LINUX AUTO")
_SET_BY_SUBMITTING = "run_id run_name run_dir run_func_name run_func_kwargs user_name task_name"


class _User:
    name: str | None = None


class SubmitConfig(EasyDict):
    def __init__(self) -> None:
        super().__init__(dict.fromkeys(_SET_BY_SUBMITTING.split()))
        self.update(run_dir_root="", run_desc="", run_dir_ignore=[], run_dir_extra_files=[])
        self.update(submit_target=SubmitTarget.LOCAL, num_gpus=1, host_name="localhost")
        self.update(local=EasyDict(do_not_copy_source_files=False), print_info=False)
        self.update(nvprof=False, datasets=[], ask_confirmation=False)
        reading = EasyDict(data_reader_buffer_size=2**30, data_reader_process_count=0)
        self.update(platform_extras=reading)


class Logger:
    """Until it is closed, what is printed goes to standard output and to a file."""

    def __init__(
        self, file_name: Any = None, file_mode: str = "w", should_flush: bool = True
    ) -> None:
        self._file = open(file_name or os.devnull, file_mode, encoding="utf-8")  # noqa: SIM115
        self._should_flush = should_flush
        self._stdout, self._stderr = sys.stdout, sys.stderr
        sys.stdout = sys.stderr = self

    def write(self, text: str) -> int:
        if not self._file.closed:  # a logging handler may have kept this stream
            self._file.write(text)
        self._stdout.write(text)
        if self._should_flush:
            self.flush()
        return len(text)

    def flush(self) -> None:
        if not self._file.closed:
            self._file.flush()
        self._stdout.flush()

    def close(self) -> None:
        sys.stdout = self._stdout if sys.stdout is self else sys.stdout
        sys.stderr = self._stderr if sys.stderr is self else sys.stderr
        self._file.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RunContext:
    """In dnnlib it reports to a cluster. Here it keeps time, and looks for `abort.txt`."""

    _running: "RunContext | None" = None

    def __init__(
        self, submit_config: Any = None, config_module: Any = None, max_epoch: Any = None
    ) -> None:
        self.submit_config, self._folder = submit_config, getattr(submit_config, "run_dir", None)
        self._start = self._updated = time.time()
        self._interval, self._is_aborted = 0.0, False
        if self._folder and config_module is not None:  # programs read it back line by line
            code = (ModuleType, FunctionType, SubmitConfig, type)
            members = vars(config_module).items()
            settings = {k: v for k, v in members if k[0] != "_" and not isinstance(v, code)}
            _write_settings(Path(self._folder, "config.txt"), settings)

    @staticmethod
    def get() -> "RunContext":
        return RunContext._running or RunContext()

    def update(self, *args: Any, **kwargs: Any) -> None:
        self._interval, self._updated = self.get_time_since_last_update(), time.time()
        is_asked = bool(self._folder) and Path(self._folder or "", "abort.txt").exists()
        self._is_aborted = self._is_aborted or is_asked

    def should_stop(self) -> bool:
        return self._is_aborted

    def get_time_since_start(self) -> float:
        return time.time() - self._start

    def get_time_since_last_update(self) -> float:
        return time.time() - self._updated

    def get_last_update_interval(self) -> float:
        return self._interval

    def close(self, *exception: object) -> None:
        """Does nothing, since there is no cluster to report to."""

    def __enter__(self) -> Self:
        return self

    __exit__ = close


def submit_run(submit_config: SubmitConfig, run_func_name: str, **run_func_kwargs: Any) -> Any:
    function, config = import_obj(run_func_name), copy.deepcopy(submit_config)
    config.update(run_func_name=run_func_name, run_func_kwargs=run_func_kwargs)
    config.user_name = config.get("user_name") or get_user_name()
    folder = _new_folder(config)
    _write_settings(folder / "submit_config.txt", dict(config))
    with suppress(pickle.PicklingError, AttributeError, TypeError):  # as for a local function
        plain = EasyDict(config, submit_target=getattr(config.submit_target, "name", None))
        (folder / "submit_config.pkl").write_bytes(program_snapshots.legacy_bytes(plain))
    if "submit_config" in inspect.signature(function).parameters:
        run_func_kwargs = {**run_func_kwargs, "submit_config": config}
    package: Any = sys.modules["dnnlib"]
    package.submit_config, RunContext._running = config, RunContext(config)
    try:
        with Logger(folder / "log.txt"):
            print(f"Running {run_func_name} in {folder}")
            function(**run_func_kwargs)
    finally:
        package.submit_config = RunContext._running = None
        (folder / "_finished.txt").touch()
    return config


def _write_settings(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(pprint.pformat(settings, indent=4, width=200) + "\n", "utf-8")


def _new_folder(config: SubmitConfig) -> Path:
    root = Path(get_path_from_template(config.run_dir_root))
    try:
        root.mkdir(parents=True, exist_ok=True)
        numbers = (re.match(r"\d+", each.name) for each in root.iterdir() if each.is_dir())
        config.run_id = 1 + max((int(each[0]) for each in numbers if each), default=-1)
        config.run_name = config.task_name = f"{config.run_id:05d}-{config.run_desc}"
        config.run_dir = str(root / config.run_name)
        os.mkdir(config.run_dir)
    except OSError as error:
        raise Error(f"Cannot make a result folder in {root}: {error.strerror}.") from error
    return Path(config.run_dir)


def make_run_dir_path(*paths: str) -> str:
    """Inside the running function's folder, or else the working directory."""
    config = sys.modules["dnnlib"].submit_config
    return os.path.join((config and config.run_dir) or os.getcwd(), *paths)


def set_user_name_override(name: str | None) -> None:
    _User.name = name


def get_user_name() -> str:
    try:
        return _User.name or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def get_template_from_path(path: Any) -> str:
    return os.fspath(path).replace("\\", "/")


def get_path_from_template(path_template: Any, path_type: Any = PathType.AUTO) -> str:
    path = os.fspath(path_template)
    path = path.replace("<USERNAME>", get_user_name())
    separator = {PathType.WINDOWS: "\\", PathType.LINUX: "/"}.get(path_type, os.sep)
    return re.sub(r"[\\/]", lambda _: separator, path)
