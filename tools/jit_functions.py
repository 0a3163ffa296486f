"""The package's `@jit` functions, read from its source, so that no list of them can go stale."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from triton.compiler import CompiledKernel

import pyfact
from pyfact.kernels.launch import Launch, sending_to
from pyfact.kernels.variants import Variant, variant_of


def _definitions() -> list[ast.FunctionDef]:
    package = Path(pyfact.__file__).parent
    files = {*package.rglob("*.py"), *(package / "kernels").rglob("*.py")}  # a link, which `rglob` does not follow
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    return [each for each in functions if re.search(r"\bjit\b", " ".join(map(ast.unparse, each.decorator_list)))]


def kernel_names() -> set[str]:
    """Those that no other one calls."""
    functions = _definitions()
    called = {ast.unparse(node.func) for each in functions for node in ast.walk(each) if isinstance(node, ast.Call)}
    return {each.name for each in functions} - called


@contextmanager
def all_compiled() -> Iterator[None]:
    """Raises unless the launches inside compile every one, and the self-check tells their variants apart."""
    compiled: dict[Variant, set[CompiledKernel]] = defaultdict(set)

    def send(launch: Launch) -> None:
        compiled[variant_of(launch)].add(launch.run())

    with sending_to(send):
        yield
    sources = "".join(kernel.asm["source"] for kernels in compiled.values() for kernel in kernels)
    names = set(re.findall(r'tt\.func \w+ @"?(?:\w+\.)*(\w+?)(?:__|\()', sources))
    if missing := {each.name for each in _definitions()} - names:
        raise RuntimeError(f"never compiled: {', '.join(sorted(missing))}")
    if merged := {variant.name for variant, kernels in compiled.items() if len(kernels) > 1}:
        raise RuntimeError(f"Triton has variants that `variant_of` takes for one: {', '.join(sorted(merged))}")
