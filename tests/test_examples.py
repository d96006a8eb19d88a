import json
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.local_ray import ray_program
from tests.sample_models import assert_classified

EXAMPLES = Path(__file__).parent.parent / "examples"
DIGITS = EXAMPLES / "digits"


def output_of(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_the_demo():
    arguments = [DIGITS / "digits.onnx", DIGITS / "seven.png", "--labels", DIGITS / "labels.txt"]
    score, index, label = output_of("-m", "nnjit", "run", *arguments)[1].split()
    assert (index, label) == ("7", "seven") and float(score) > 0.9


def test_classify(corpus):
    model, inputs = corpus / "tflite/mobilenet_v1_025_224_f32.tflite", corpus / "inputs"
    assert (
        "macaw"
        in output_of(
            EXAMPLES / "classify.py", model, inputs / "imagenet_labels_1001.txt", inputs / "parrot.jpg"
        )[0]
    )


def test_detect(corpus, tmp_path):
    model, inputs = corpus / "tflite/ssd_mobilenet_v1_coco_uint8.tflite", corpus / "inputs"
    arguments = [model, inputs / "coco_labels.txt", inputs / "cats_and_dogs.jpg", tmp_path / "boxes.png"]
    lines = output_of(EXAMPLES / "detect.py", *arguments, "--threshold=0.4")
    assert {line.split()[0] for line in lines} == {"cat", "dog"}
    assert (np.asarray(Image.open(tmp_path / "boxes.png")) == (255, 0, 0)).all(axis=2).sum() > 1000


def test_voice(corpus):
    lines = output_of(EXAMPLES / "voice.py", corpus / "onnx/silero_vad.onnx", corpus / "inputs/jfk.wav")
    spans = [tuple(map(float, re.findall(r"[\d.]+", line))) for line in lines]
    # In the first half of the recording, the speaker pauses at 2.8 s and at 4.9 s.
    speaking = [any(start <= moment <= end for start, end in spans) for moment in (1.0, 2.8, 3.5, 4.9, 6.0)]
    assert speaking == [True, False, True, False, True]


@pytest.mark.slow
def test_embed():
    pytest.importorskip("tokenizers")
    lines = output_of(EXAMPLES / "embed.py", "How do I bake bread?", "The train is late.", "Knead the dough.")
    assert [line.split(maxsplit=1)[1] for line in lines] == ["Knead the dough.", "The train is late."]


def test_serve_asyncio(onnx_classifier, rng):
    images = rng.random((2, 3, 32, 32), np.float32)
    command = [sys.executable, EXAMPLES / "serve_asyncio.py", onnx_classifier, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().split()[-1])
            with socket.create_connection(("127.0.0.1", port)) as client, client.makefile("rw") as stream:
                print("not JSON", json.dumps({"image": images.tolist()}), sep="\n", file=stream, flush=True)
                refusal, answer = (json.loads(stream.readline()) for _ in range(2))
        finally:
            server.terminate()
    assert "error" in refusal
    assert_classified(answer["scores"], images)


@pytest.mark.slow
def test_serve_embeddings():
    pytest.importorskip("uvicorn")
    pytest.importorskip("tokenizers")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(texts):
        body, headers = json.dumps(texts).encode(), {"Content-Type": "application/json"}
        try:
            with direct.open(
                urllib.request.Request(f"http://127.0.0.1:{port}/embed", body, headers)
            ) as reply:
                return json.load(reply)
        except urllib.error.URLError as error:
            return getattr(error, "code", None)

    texts = ["How do I bake bread?", "Knead the dough.", "The train is late, as it has been all week."]
    with subprocess.Popen([sys.executable, EXAMPLES / "serve_embeddings.py", f"--port={port}"]) as server:
        try:
            while (refusal := post([])) is None:
                assert server.poll() is None
                time.sleep(0.2)
            with ThreadPoolExecutor(4) as pool:
                together, *apart = map(np.array, pool.map(post, [texts, *([text] for text in texts)]))
        finally:
            server.terminate()
    assert refusal == 422 and together[0] @ together[1] > together[0] @ together[2] + 0.2
    np.testing.assert_allclose(np.concatenate(apart), together, atol=1e-5)


@pytest.mark.slow
def test_ray_dataset():
    with ray_program(EXAMPLES / "ray_dataset.py", DIGITS) as job:
        assert "seven.png 7" in job.stdout.read().splitlines()


@pytest.mark.slow
def test_ray_serve():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(body):
        try:
            with direct.open(f"http://127.0.0.1:{port}", body) as reply:
                return json.load(reply)["digit"]
        except urllib.error.URLError as error:
            return getattr(error, "code", None)

    picture = (DIGITS / "seven.png").read_bytes()
    with ray_program(EXAMPLES / "ray_serve.py", f"--port={port}") as server, ThreadPoolExecutor(8) as pool:
        while post(picture) in (None, 404, 503):
            assert server.poll() is None
            time.sleep(0.5)
        assert list(pool.map(post, [*[picture] * 7, b"no picture"])) == [7] * 7 + [400]


@pytest.mark.slow
def test_transcribe(corpus):
    (text,) = output_of(EXAMPLES / "transcribe.py", corpus / "inputs/jfk.wav")
    assert "ask not what your country can do for you" in text.lower()
