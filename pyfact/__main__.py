"""The `pyfact` command. `info` works on a core install; the other commands need the `train` extra."""

import io
import re
import sys
from contextlib import suppress

from safetensors import SafetensorError

from .backends import BackendUnavailable

# torch reports exhausted memory on a CPU as a plain RuntimeError.
_NO_MEMORY = re.compile(
    "out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|can't start new thread", re.I
)
_MEMORY_ADVICE = (
    "out of memory; lower --batch-size, --image-size, --frames or --cache-gb, or for text --tokens-per-pass or "
    "--max-length"
)


def _drop_unwritable_output() -> None:
    """Python would try it again at exit, and report the same error in its own way."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Labels stay whole in any locale, and a full disk shows here, not in a last flush at exit.
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    try:
        if sys.argv[1:] == ["info"]:
            from .info import report

            print(report())
        else:
            from .cli import app

            app(prog_name="pyfact")
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error.name} is not installed; run pip install ".[train]" in a checkout of pyfact')
    except (ValueError, OSError, FloatingPointError, BackendUnavailable, SafetensorError) as error:
        _drop_unwritable_output()
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        sys.exit(f"error: {_MEMORY_ADVICE}")


if __name__ == "__main__":
    main()
