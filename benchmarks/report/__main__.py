import json

from ..machine import RESULTS
from . import accuracy, architectures, host, loading, pool, speed
from .page import fill


def main() -> None:
    cpus, gpus = (
        [json.loads(file.read_bytes()) for file in sorted(RESULTS.glob(f"speed-{device}-*.json"))]
        for device in ("cpu", "cuda")
    )
    fill("performance.md", "figures", "\n\n".join(map(speed.section, cpus)))
    fill("gpu.md", "figures", "\n\n".join(map(speed.section, gpus)))
    speed.plot(gpus + cpus)
    fill("gpu.md", "host", host.section(json.loads((RESULTS / "host.json").read_bytes())))
    fill("backbones.md", "sweep", architectures.section(json.loads((RESULTS / "architectures.json").read_bytes())))
    loading.write()
    pools = [json.loads(file.read_bytes()) for file in sorted(RESULTS.glob("pool-*.json"))]
    fill("pool.md", "figures", "\n\n".join(map(pool.section, pools)))
    files = [RESULTS / f"accuracy-{name}.json" for name in ("images", "questions", "recipe")]
    accuracy.write(*(json.loads(file.read_bytes()) if file.exists() else None for file in files))


main()
