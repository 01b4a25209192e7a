"""Loading a plug-in with its options. Whatever goes wrong, the message names it."""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedflower.core import import_paths
from fedflower.core.specs import name_of, options_of
from fedflower.errors import FedflowerError, InputError, nearest, setting_error

METHOD_ARGUMENTS = ("model", "weak", "strong", "labels")


@dataclass(frozen=True)
class Plugin:
    """What the setting ``key`` names, and the options that it was given."""

    key: str
    spec: str
    target: Any
    options: dict[str, Any]

    @property
    def name(self) -> str:
        """The plug-in's name, without folders or options."""
        return Path(name_of(self.spec)).name

    def refusal(self, advice: str) -> InputError:
        """Return the error for a plug-in that cannot be used."""
        return setting_error(self.key, self.spec, advice)

    def takes(self, parameter: str) -> bool:
        """Tell whether the plug-in has a parameter of this name."""
        return parameter in parameters_of(self.target)

    def call(self, *args: object, **given: object) -> Any:
        """Call the plug-in with its options, before a run has begun."""
        with self.wrap_errors():
            return self.target(*args, **given | self.options)

    def bound(self, arguments: tuple[str, ...]) -> Any:
        """Return what to call with ``arguments``: a function with its options, or an instance.

        A class, or a function that needs only its options, makes the instance. The result
        carries the plug-in's name, and asks to be copied for each tier.
        """
        made = self.target
        if isinstance(made, type):
            kind: Any = made
            if "__slots__" in vars(made):  # they would leave no room for the two marks
                kind = functools.update_wrapper(type(made.__name__, (made,), {}), made, updated=())
            made = dataclasses.replace(self, target=kind).call()
        elif callable(made) and (inspect.isroutine(made) or self.options):
            made = functools.update_wrapper(functools.partial(made, **self.options), made)
            if misfit_of(made, arguments) and not misfit_of(made, ()):
                made = self.call()
                made = _Made(made, self.call) if inspect.isroutine(made) else made
        elif self.options:
            raise self.refusal("it is an object already, so it takes no options.")
        if callable(made) and (misfit := misfit_of(made, arguments)):
            raise self.refusal(f"it must take ({', '.join(arguments)}): {misfit}.")
        with contextlib.suppress(TypeError):  # a number, say, which the caller will refuse
            vars(made).update(__name__=self.name, one_for_each_tier=True)
        return made

    @contextlib.contextmanager
    def wrap_errors(self, doing: str = "it", remedy: str = "") -> Iterator[None]:
        """Turn an exception within the block into a refusal."""
        try:
            yield
        except FedflowerError:
            raise
        except Exception as error:
            raise self.refusal(f"{doing} raised {described(error)}.{remedy}") from error


class _Made(functools.partial[Any]):
    """A closure from a factory. It cannot be copied, so a copy is made by the factory again."""

    _factory: Callable[[], Any]

    def __new__(cls, function: Callable[..., Any], factory: Callable[[], Any]) -> "_Made":
        made = super().__new__(cls, function)
        vars(made).update(vars(function), _factory=factory)
        return made

    def __deepcopy__(self, memo: object) -> "_Made":
        copy = _Made(self._factory(), self._factory)
        vars(copy).update(vars(self))
        return copy


def misfit_of(function: Callable[..., object], arguments: tuple[str, ...]) -> str | None:
    """Return why a function cannot be called with so many arguments, if it cannot."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        return str(error)
    except ValueError:  # written in C
        pass
    return None


def load(key: str, spec: str) -> Plugin:
    """Import a plug-in and read its options."""
    where, _, what = name_of(spec).rpartition(":")
    if where.endswith(".py") and not Path(where).is_file():
        raise setting_error(key, spec, f"there is no file {where}.")
    try:
        target: Any = import_paths.import_module(where)
    except (Exception, SystemExit) as error:
        raise setting_error(key, spec, f"importing {where} raised {described(error)}.") from error
    for name in what.split("."):
        if not hasattr(target, name):
            hint = nearest(name, (each for each in dir(target) if not each.startswith("_")))
            raise setting_error(key, spec, f"{where} has no {name!r}.{hint}")
        target = getattr(target, name)
    try:
        return Plugin(key, spec, target, options_of(spec, parameters_of(target), typed=False))
    except ValueError as error:
        raise setting_error(key, spec, str(error)) from None


def described(error: BaseException) -> str:
    """Return an exception in one line, with the last place in the user's code that it passed."""
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}{place_of(error)}"


def place_of(error: BaseException) -> str:
    """Return the last line of the user's code that an exception passed, in brackets, if any."""
    package = Path(__file__).parent.parent
    ours = (re.escape(f"{each}{os.sep}") for each in (package, package.with_name("strategies")))
    library = re.compile(rf"^<|site-packages|/lib/python3|^({'|'.join(ours)})")
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not library.search(f.filename)
    ]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""


def parameters_of(target: Any) -> Mapping[str, inspect.Parameter]:
    """Return a callable's parameters, or none where it has no signature."""
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return {}
