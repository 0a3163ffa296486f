"""The ways to adapt a model. A method is one module here, with a line in METHODS."""

from ...config import Config
from .base import Attachment, Choice, Method
from .fact import FacT
from .uniadapter import UniAdapters

METHODS: dict[str, Method] = {"fact": FacT(), "uniadapter": UniAdapters()}


def name_of_method(config: Config) -> str:
    for name, method in METHODS.items():
        if isinstance(config, method.config_class):
            return name
    kinds = " or a ".join(method.config_class.__name__ for method in METHODS.values())
    raise TypeError(f"config must be a {kinds}, not {type(config).__name__}")


def method_of(config: Config) -> Method:
    return METHODS[name_of_method(config)]


__all__ = ["METHODS", "Attachment", "Choice", "Method", "method_of", "name_of_method"]
