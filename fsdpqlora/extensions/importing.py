"""Imports the function that `file.py:name` or a dotted path names. Only call this for a name that the user gave."""

import inspect
import sys
import zlib
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from fsdpqlora.config.metric_names import FROM_PYTHON, how_to_name, is_function, split_function
from fsdpqlora.errors import UserError, suggestion
from fsdpqlora.extensions.user_code import Function, running


def check_files(specs: list[str], flag: str = "metric") -> None:
    for spec in filter(is_function, specs):
        if (file := _file_of(spec)) and not file.is_file():
            raise UserError(f"--{flag} {spec} names the file {file}, which is not here.", "Check the path.")


def import_function(spec: str, flag: str = "metric") -> Function:
    if spec.startswith(FROM_PYTHON):
        raise UserError(f"--{flag} {spec} names no file.", how_to_name([spec], flag))
    check_files([spec], flag)
    place, name = split_function(spec)
    with running(f"Importing {place} for --{flag}"):
        module = _import_file(file) if (file := _file_of(spec)) else _import_module(place)
        function = getattr(module, name, None)  # a lazy module imports more here
    if not callable(function) or isinstance(function, type):
        functions = (each for each, value in vars(module).items() if callable(value))
        raise UserError(f"{place} has no function {name}.{suggestion(name, functions) if function is None else ''}")
    return function


def source_of(function: Function, spec: str) -> str:
    """Returns a function's code, as far as it can be found. For `file.py:name`, that is the whole file."""
    if not spec.startswith(FROM_PYTHON) and (file := _file_of(spec)):
        return file.read_text(errors="replace")
    if isinstance(function, partial):
        plain = [each for each in (*function.args, *function.keywords.values()) if isinstance(each, str | int | float)]
        return f"{source_of(function.func, spec)} {plain}"
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    try:
        return inspect.getsource(code)  # type: ignore[arg-type]
    except (OSError, TypeError):  # it was typed at Python's prompt
        return repr(
            code and (code.co_code, code.co_names, [each for each in code.co_consts if not inspect.iscode(each)])
        )


def _file_of(spec: str) -> Path | None:
    place = split_function(spec)[0]
    return Path(place).expanduser() if place.endswith(".py") or "/" in place else None


def _import_file(file: Path) -> ModuleType:
    file = file.resolve()
    # The file's own name might be that of a library, as in `json.py`.
    name = f"{file.stem}_{zlib.crc32(bytes(file) + file.read_bytes()):08x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = spec_from_file_location(name, file)
    if not (spec and spec.loader):
        raise ImportError(f"{file} is not a Python file")
    _search_last(file.parent)
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_module(name: str) -> ModuleType:
    package = name.partition(".")[0]
    if Path(package).is_dir() or Path(f"{package}.py").is_file():
        _search_last(Path.cwd())
    return import_module(name)


def _search_last(folder: Path) -> None:
    """Lets the user's code import its neighbours, which cannot then shadow an installed library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
