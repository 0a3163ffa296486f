import json

from ..machine import RESULTS
from . import accuracy, architectures, host, large_model, loading, pool, speed
from .page import fill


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
    files = [RESULTS / f"accuracy-{name}.json" for name in ("images", "questions", "recipe")]
    accuracy.write(*(json.loads(file.read_bytes()) if file.exists() else None for file in files))


main()
