"""Holds the objects that a Python caller passes, and carries them to other processes."""

import inspect
import linecache
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from traceback import TracebackException
from typing import Any

import cloudpickle

from fsdpqlora.config.metric_names import FROM_PYTHON
from fsdpqlora.errors import UserError, first_line
from fsdpqlora.extensions.callback import Callback
from fsdpqlora.extensions.objective import Objective

Function = Callable[..., Any]
Metrics = Sequence[str | Function] | str | Function
# The frames that lead to a user's code begin with one of these.
MACHINERY = (
    "<frozen ",
    f"{Path(__file__).parents[1]}/",
    *(f"{Path(linecache.__file__).parent}/{name}" for name in ("asyncio", "importlib", "contextlib")),
)


@dataclass(frozen=True)
class UserCode:
    callbacks: list[Callback] = field(default_factory=list)
    objective: Objective | None = None
    functions: dict[str, Function] = field(default_factory=dict)  # by their values of `--metric` or `--reward`

    def __post_init__(self) -> None:
        given = [(Callback, each) for each in self.callbacks]
        for kind, each in given if self.objective is None else [*given, (Objective, self.objective)]:
            if not isinstance(each, kind):
                is_a_class = isinstance(each, type) and issubclass(each, kind)
                fix = f"Pass {each.__name__}()." if is_a_class else "Subclass it."  # type: ignore[union-attr]
                fix = "Name a built-in one in Config(objective=...)." if isinstance(each, str) else fix
                raise UserError(f"{each!r} is not an instance of fsdpqlora.{kind.__name__}.", fix)
        for callback in self.callbacks:
            _check_events(callback)

    def callback_attributes(self) -> list[dict[str, bytes]]:
        """Returns each callback's attributes for the caller's own objects, except those that cannot be pickled."""
        found: list[dict[str, bytes]] = [{} for _ in self.callbacks]
        for callback, attributes in zip(self.callbacks, found, strict=True):
            for name, value in vars(callback).items():
                with suppress(Exception):  # not cloudpickle, which would redefine the caller's own classes
                    attributes[name] = pickle.dumps(value)
        return found

    def update_callbacks(self, found: list[dict[str, bytes]]) -> None:
        for callback, attributes in zip(self.callbacks, found, strict=True):
            for name, content in attributes.items():
                with suppress(Exception):
                    vars(callback)[name] = pickle.loads(content)


NO_CODE = UserCode()


def _check_events(callback: Callback) -> None:
    """Refuses the events and the signature of transformers' callbacks, which would never be called or fail late."""
    events = [name for name in vars(Callback) if name.startswith("on_")]
    for name in (name for name in dir(type(callback)) if name.startswith("on_")):
        method = f"{type(callback).__name__}.{name}"
        if name not in events:
            raise UserError(f"{method} would never be called.", f"The events are {', '.join(events)}.")
        try:
            inspect.signature(getattr(callback, name)).bind("state")
        except TypeError:
            raise UserError(f"{method} must take only `self` and `state`.") from None


def split_metrics(metrics: Metrics, known: dict[str, Function] | None = None) -> tuple[list[str], dict[str, Function]]:
    """Returns a value of `--metric` for each metric, and the functions by those values, with the `known` ones."""
    specs = []
    functions = dict(known or {})
    for metric in [metrics] if isinstance(metrics, str) or callable(metrics) else metrics:
        if isinstance(metric, str):
            specs.append(metric)
        elif callable(metric):
            specs.append(FROM_PYTHON + name_of(metric))
            if functions.setdefault(specs[-1], metric) is not metric:
                raise UserError(f"Two functions are called {name_of(metric)}.", "Define each with its own name.")
        else:
            raise UserError(f"A metric or a reward cannot be {metric!r}.", "Pass a name or a function.")
    return specs, functions


def name_of(function: Function) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return "".join(each if each.isalnum() else "_" for each in name.strip("<>"))


def pack(value: Any) -> bytes:
    """Pickles a value with the classes and functions of a notebook or a script, and their source for tracebacks."""
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    try:
        return cloudpickle.dumps((cells, value))
    except Exception as error:
        raise UserError(
            f"Your code cannot be sent to the ranks' processes ({first_line(error)}).",
            "Open files, locks and connections inside its methods, and not in globals or in __init__.",
        ) from None


def unpack(content: bytes) -> Any:
    with running("Loading your code in a rank's process"):
        cells, value = pickle.loads(content)
    linecache.cache.update(cells)
    return value


@contextmanager
def running(what: str) -> Iterator[None]:
    """Turns an exception in a user's code into a `UserError` that shows their traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserError(f"{what} failed:\n{own_traceback(error)}") from None


def own_traceback(error: BaseException) -> str:
    """Returns the traceback without the frames that lead to the user's code."""
    trace = TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(MACHINERY)]
    return "".join(trace.format()).rstrip()
