"""Generated media, as other decoders read them."""

import base64
import io
import json
import wave

import PIL.Image
import pytest

from harness.generator.media import MediaMaker
from harness.traffic.rows import Media
from tests.support.commands import bench
from tests.support.mock_server import mock_server
from tests.support.replies import CHAT


def image_in(part):
    return PIL.Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2], validate=True)))


@pytest.mark.parametrize("size", [(1, 1), (7, 3), (640, 480)])
def test_each_image_is_a_png_of_that_size_with_pixels_of_its_own(size):
    maker = MediaMaker(Media(2, *size, 0))
    images = [image_in(json.loads(bytes(part))) for _ in range(2) for part in maker.new_parts()]
    assert {each.size for each in images} == {size}
    assert len({each.tobytes() for each in images}) == 4


def test_each_sound_is_a_wav_of_that_length_with_samples_of_its_own():
    maker, sounds = MediaMaker(Media(0, 1, 1, 1.5)), set()
    for _ in range(2):
        [part] = maker.new_parts()
        with wave.open(io.BytesIO(base64.b64decode(json.loads(bytes(part))["input_audio"]["data"]))) as sound:
            sounds.add(samples := sound.readframes(10**6))
            assert len(samples) / sound.getsampwidth() / sound.getframerate() == 1.5
    assert len(sounds) == 2


@pytest.mark.load
def test_bodies_of_several_megabytes_arrive_whole(tmp_path):
    with mock_server({"/v1/chat/completions": CHAT}) as (url, seen):
        run = bench(f"run {url} --model m --rate 5 --requests 6 --images 2 --image-size 800x600 --audio 2", tmp_path)
    parts = json.loads(max((each.body for each in seen), key=len))["messages"][0]["content"]
    assert run.result["requests"]["ok"] == 6
    assert [each["type"] for each in parts] == ["text", "image_url", "image_url", "input_audio"]
    assert image_in(parts[2]).size == (800, 600)
