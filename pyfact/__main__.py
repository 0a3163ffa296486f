"""The `pyfact` command. `info` works on a core install; the other commands need the `train` extra."""

import sys

from .backends import BackendUnavailable


def main() -> None:
    try:
        if sys.argv[1:] == ["info"]:
            from .info import report

            print(report())
        else:
            from .cli import app

            app(prog_name="pyfact")
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error.name} is not installed; run pip install ".[train]" in a checkout of pyfact')
    except (ValueError, OSError, FloatingPointError, BackendUnavailable) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
