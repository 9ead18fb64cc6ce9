"""Checking a user's options against the signature that will receive them."""

import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

import msgspec

from relvqa.utils.errors import InputError


def convert_value(value: Any, annotation: Any, location: str) -> Any:
    """`value` as the annotated type, so that "8" from a command line becomes 8."""
    if annotation is Parameter.empty or isinstance(annotation, str):
        return value
    try:
        return msgspec.convert(value, annotation, strict=False)
    except TypeError:  # a type that only the plug-in itself can check, such as a tensor
        return value
    except msgspec.ValidationError as error:
        expected = str(getattr(annotation, "__args__", "") or "").replace("<class ", "").replace(">", "")
        raise InputError(f"{location}: {value!r} is not valid: {error} {expected}".strip()) from error


def _get_keyword_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind is Parameter.KEYWORD_ONLY}


def get_option_parameters(target: Callable[..., Any]) -> dict[str, Parameter]:
    """The keyword-only arguments of `target`. A class that takes `**options` also has those of its parent."""
    options = _get_keyword_parameters(target)
    classes = target.__mro__ if inspect.isclass(target) else ()
    for constructor in (vars(cls)["__init__"] for cls in classes if "__init__" in vars(cls)):
        options = _get_keyword_parameters(constructor) | options
        if inspect.getfullargspec(constructor).varkw is None:
            break
    return options


def get_default_options(target: Callable[..., Any]) -> dict[str, Any]:
    parameters = get_option_parameters(target).values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not Parameter.empty}


def resolve_options(target: Callable[..., Any], user_options: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The keyword-only arguments of `target`: its defaults, overridden by `user_options`.

    An option inherited through `**options` is included only if the user set it, since the subclass may set it too.
    """
    parameters = get_option_parameters(target)
    for name in user_options:
        if name not in parameters:
            raise InputError(f"{owner} has no option {name!r}; it has {', '.join(parameters) or 'none'}")
    direct_parameters = _get_keyword_parameters(target)
    resolved = {}
    for name, parameter in parameters.items():
        if name in user_options:
            resolved[name] = convert_value(user_options[name], parameter.annotation, f"{owner}'s option {name}")
        elif name in direct_parameters:
            if parameter.default is Parameter.empty:
                raise InputError(f"{owner} needs the option {name!r}")
            resolved[name] = parameter.default
    return resolved


def require_positive(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if value is not None and not value > 0:
            raise InputError(f"--{name.replace('_', '-')} must be above 0, not {value}")
