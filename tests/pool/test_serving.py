"""The manual's server, run as it is written there, on the loopback address."""

import base64
import io
import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import psutil
import pytest
import torch
import transformers as hf
from PIL import Image

from tests import zoo
from tests.oracle import ROOT
from tests.pool.mixes import KINDS, alone, save


def ask(port, path, request=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        body = request and json.dumps(request)
        connection.request("POST" if request else "GET", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def is_ready(port):
    with suppress(ConnectionError):
        return ask(port, "/health")[0] == 200
    return False


@contextmanager
def served(folder):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "pool.md").read_text(), re.DOTALL)
    (folder / "serve.py").write_text(next(code for code in examples if "litserve" in code))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, env = [sys.executable, "serve.py", "backbone", str(port)], os.environ | {"PYTHONPATH": str(ROOT)}
    server, deadline = subprocess.Popen(command, cwd=folder, env=env), time.monotonic() + 300
    try:
        while not is_ready(port):
            assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.2)
        yield port
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in (*psutil.Process(server.pid).children(recursive=True), server):
                process.kill()
        server.wait()


@pytest.mark.slow
def test_the_manuals_server(tmp_path):
    pytest.importorskip("litserve")
    plain, processor = zoo.build("vit"), hf.ViTImageProcessor(size={"height": 16, "width": 16})
    plain.save_pretrained(tmp_path / "backbone")
    processor.save_pretrained(tmp_path / "backbone")
    classes = {"tt": ["day", "night"], "uniadapter": list("vwxyz")}
    folders = {kind: save(plain, KINDS[kind], tmp_path / "adapters" / kind, 1, own) for kind, own in classes.items()}
    image = Image.fromarray(torch.randint(256, (20, 20, 3), dtype=torch.uint8).numpy())
    image.save(file := io.BytesIO(), "png")
    names, encoded = ["tt", None, "unknown", "uniadapter", "tt"], base64.b64encode(file.getvalue()).decode()
    requests = [{"adapter": name, "image": encoded} for name in names] + [{"adapter": "tt", "image": "AAAA"}]

    with served(tmp_path) as port, ThreadPoolExecutor(len(requests)) as clients:
        answers = list(clients.map(lambda request: ask(port, "/predict", request), requests))

    assert [status for status, _ in answers] == [200, 200, 400, 200, 200, 400]
    for name, (status, body) in zip(names, answers, strict=False):
        if status == 200:
            model = alone(plain, folders.get(name))
            best = model(**processor(image, return_tensors="pt")).logits[0].softmax(0).max(0)
            label, probability = model.config.id2label[best.indices.item()], best.values.item()
            assert json.loads(body) == {"label": label, "probability": pytest.approx(probability, rel=1e-4)}
