"""WAV files to send: generated noise, or a user's recording."""

import io
import os
import wave
from pathlib import Path

from harness.errors import InputError, unreadable
from harness.traffic.rows import AUDIO_BYTES_PER_S

MAX_RECORDING_BYTES = 64 * 2**20


def noise_wav(length_s: float, least_bytes: int = 2) -> bytes:
    """Like every WAV from this module, it ends in its samples."""
    return _wav(1, 2, AUDIO_BYTES_PER_S // 2, os.urandom(max(least_bytes, 2 * round(length_s * AUDIO_BYTES_PER_S / 2))))


def read_wav(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_RECORDING_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_RECORDING_BYTES // 2**20} MiB")
        with wave.open(str(path)) as sound:
            layout = sound.getnchannels(), sound.getsampwidth(), sound.getframerate()
            samples = sound.readframes(min(sound.getnframes(), MAX_RECORDING_BYTES))
    except OSError as error:
        raise unreadable(path, error) from None
    except (wave.Error, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is not a WAV file of PCM samples: {str(error) or 'it is cut short'}") from None
    if not layout[2] or len(samples) < layout[0] * layout[1] * layout[2] / 100:
        raise InputError(f"{path} holds no sound")
    return _wav(*layout, samples)


def length_s_of(wav: bytes) -> float:
    with wave.open(io.BytesIO(wav)) as sound:
        return float(sound.getnframes() / sound.getframerate())


def _wav(channels: int, sample_bytes: int, rate_hz: int, samples: bytes) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((channels, sample_bytes, rate_hz, 0, "NONE", ""))
        sound.writeframes(samples)
    return file.getvalue()
