"""Give a framework's object new behaviour while the user's original keeps its own."""

import copy
from typing import Any, TypeVar

T = TypeVar("T")


def copy_with(original: object, overrides: type[T], **class_attributes: object) -> T:
    """A shallow copy, of a new subclass in which the methods of `overrides` come first.

    The subclass has the name of the original's class, since frameworks save and trace by it.
    `class_attributes` stay out of the instance's state, and class methods can read them.
    """
    base = type(original)
    bases = (base,) if issubclass(base, overrides) else (overrides, base)
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    metaclass: Any = type(base)
    subclass = metaclass(base.__name__, bases, names)
    for name, value in class_attributes.items():
        setattr(subclass, name, value)
    copied: Any = copy.copy(original)
    object.__setattr__(copied, "__class__", subclass)
    attached: T = copied
    return attached
