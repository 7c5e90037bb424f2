"""Images and audio of random noise, new for each request.

Encoding megabytes would delay other requests. So each file has a fixed beginning, which is encoded once, and ends in
new pixels or samples. Servers cache media by a hash of the whole, so that is enough to miss.
"""

import os
import struct
import zlib
from base64 import b64encode

from msgspec import Raw

from harness.traffic.audio import noise_wav
from harness.traffic.rows import Media

NEW_BYTES = 48
IMAGE_PART = b'{"type":"image_url","image_url":{"url":"data:image/png;base64,%s%s"}}'
AUDIO_PART = b'{"type":"input_audio","input_audio":{"format":"wav","data":"%s%s"}}'


class MediaMaker:
    def __init__(self, media: Media) -> None:
        self._files: list[_Png | _Wav] = []
        if media.images:
            self._files += [_Png(media.width, media.height)] * media.images
        if media.audio_s:
            self._files.append(_Wav(media.audio_s))

    def new_parts(self) -> list[Raw]:
        return [each.new_part() for each in self._files]


class _File:
    def __init__(self, part: bytes, beginning: bytes) -> None:
        whole = len(beginning) // 3 * 3  # Base64 encodes three bytes at a time.
        self._part = part
        self._encoded = b64encode(beginning[:whole])
        self._rest = beginning[whole:]

    def ending_in(self, ending: bytes) -> Raw:
        return Raw(self._part % (self._encoded, b64encode(self._rest + ending)))


class _Png(_File):
    def __init__(self, width: int, height: int) -> None:
        rows = b"".join(b"\0" + os.urandom(3 * width) for _ in range(height))
        self._new_bytes = min(NEW_BYTES, 3 * width)
        compressor = zlib.compressobj(0)
        fixed = rows[: -self._new_bytes]
        data = compressor.compress(fixed) + compressor.flush(zlib.Z_SYNC_FLUSH)
        self._checksum = zlib.adler32(fixed)
        header = _chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0))  # 8-bit RGB
        super().__init__(IMAGE_PART, b"\x89PNG\r\n\x1a\n" + header + _chunk(b"IDAT", data))

    def new_part(self) -> Raw:
        pixels = os.urandom(self._new_bytes)
        last_block = struct.pack("<B2H", 1, len(pixels), len(pixels) ^ 0xFFFF) + pixels  # final, and not compressed
        data = last_block + struct.pack(">I", zlib.adler32(pixels, self._checksum))
        return self.ending_in(_chunk(b"IDAT", data) + _chunk(b"IEND", b""))


class _Wav(_File):
    def __init__(self, length_s: float) -> None:
        super().__init__(AUDIO_PART, noise_wav(length_s, NEW_BYTES)[:-NEW_BYTES])

    def new_part(self) -> Raw:
        return self.ending_in(os.urandom(NEW_BYTES))


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
