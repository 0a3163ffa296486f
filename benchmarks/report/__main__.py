import json

from ..accuracy.common import Runs
from ..machine import RESULTS
from . import accuracy, architectures, host, int8, language, large_model, loading, pool, speed
from .page import fill


def runs_of(experiment: str) -> Runs | None:
    file = RESULTS / f"accuracy-{experiment}.json"
    return json.loads(file.read_bytes()) if file.exists() else None


def main() -> None:
    cpus, gpus = (
        [json.loads(file.read_bytes()) for file in sorted(RESULTS.glob(f"speed-{device}-*.json"))]
        for device in ("cpu", "cuda")
    )
    fill("performance.md", "figures", "\n\n".join(map(speed.section, cpus)))
    fill("gpu.md", "figures", "\n\n".join(map(speed.section, gpus)))
    large = [json.loads(file.read_bytes()) for file in sorted(RESULTS.glob("large-*.json"))]
    fill("performance.md", "large", "\n\n".join(map(large_model.section, large)))
    speed.plot(gpus + cpus)
    times, counts = (json.loads((RESULTS / f"{name}.json").read_bytes()) for name in ("host", "launches"))
    fill("gpu.md", "host", host.section(times, counts))
    fill("backbones.md", "sweep", architectures.section(json.loads((RESULTS / "architectures.json").read_bytes())))
    loading.write()
    pools = [json.loads(file.read_bytes()) for file in sorted(RESULTS.glob("pool-*.json"))]
    fill("pool.md", "figures", "\n\n".join(map(pool.section, pools)))
    accuracy.write(runs_of("vtab"), runs_of("defaults"), runs_of("questions"))
    language.write(runs_of("language"))
    int8.write(runs_of("gradients"), runs_of("int8"))


main()
