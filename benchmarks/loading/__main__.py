"""What reading data costs the commands. Each part that is measured replaces its entry in results/loading.json."""

import argparse
import json
import tempfile
from pathlib import Path

from pyfact.train.run.run_folder import write_json

from ..machine import RESULTS, describe
from . import epochs, retrieval, sampling

PARTS = {"epochs": epochs.measure, "sampling": sampling.measure, "retrieval": retrieval.measure}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only, file = parser.parse_args().only, RESULTS / "loading.json"
    for name in [only] if only else PARTS:
        with tempfile.TemporaryDirectory() as folder:
            cases = PARTS[name](Path(folder))
        print(name, json.dumps(cases, indent=1))
        earlier = json.loads(file.read_bytes()) if file.exists() else {}
        write_json(file, earlier | {name: {**describe(), "cases": cases}})


if __name__ == "__main__":
    main()
