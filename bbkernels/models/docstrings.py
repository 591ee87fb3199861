"""Lets the named models share one description of their arguments."""

import inspect
from typing import TypeVar

Class = TypeVar("Class", bound=type)


def inherit_args(model: Class) -> Class:
    """Append the `Args:` section of the base class's docstring to the class's own."""
    if model.__doc__ is None:  # python -OO drops docstrings
        return model
    inherited = inspect.getdoc(model.__bases__[0]) or ""
    arguments = inherited[inherited.index("Args:") :]
    model.__doc__ = f"{inspect.cleandoc(model.__doc__)}\n\n{arguments}"
    return model
