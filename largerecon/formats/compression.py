"""Random access to gzip files and deflated zip members.

No library meets both the speed and the memory limit. For shuffled batches of a 96 MB file on four threads, `gzip`
takes 8 times the CPU time, isal 3.5 times and indexed_gzip 1.7 times, and the last cannot read zip members.
rapidgzip is as fast there, but needs 52 MB instead of 9, and 190 MB for one thread on a table that compresses 24-fold.
"""

import io
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from largerecon.errors import InputError

GZIP_SIGNATURE = b"\x1f\x8b"
OUTPUT_BYTES = 2**20  # decompressed at a time
MAX_CHECKPOINTS = 256  # for each stream; each takes 40 kB


@dataclass
class DeflateOpener:
    """Calling it opens a deflate stream as a seekable file. All those files share the `checkpoints`.

    crc: of a zip member, whose raw stream is at `start`. None for a gzip file.
    checkpoints: for a decompressed offset, the decompressor, the compressed offset and the running CRC.
    """

    path: Path
    start: int = 0
    crc: int | None = None
    checkpoints: dict[int, tuple[Any, int, int]] = field(default_factory=dict)

    def __call__(self) -> BinaryIO:
        return io.BufferedReader(_DeflateReader(self))

    def __reduce__(self) -> tuple:
        return DeflateOpener, (self.path, self.start, self.crc)  # a decompressor cannot be pickled

    def create_decompressor(self) -> Any:
        return zlib.decompressobj(16 + zlib.MAX_WBITS if self.crc is None else -zlib.MAX_WBITS)


class _DeflateReader(io.RawIOBase):
    def __init__(self, stream: DeflateOpener) -> None:
        self.stream, self.file, self.position = stream, stream.path.open("rb"), 0
        self.checkpoint_spacing = max(2**20, stream.path.stat().st_size // MAX_CHECKPOINTS)  # in compressed bytes
        stream.checkpoints.setdefault(0, (stream.create_decompressor(), stream.start, 0))
        self._restore_checkpoint(0)

    def _restore_checkpoint(self, output_offset: int) -> None:
        decompressor, self.input_offset, self.crc = self.stream.checkpoints[output_offset]
        self.decompressor, self.output_offset = decompressor.copy(), output_offset
        self.next_checkpoint = self.input_offset + self.checkpoint_spacing

    def _decompress(self, max_bytes: int) -> bytes:
        """The next bytes, which are empty only at the end of the stream."""
        while True:
            self.file.seek(self.input_offset)
            compressed = self.file.read(2**16)
            if self.decompressor.eof:
                if self.stream.crc is not None or not compressed.startswith(GZIP_SIGNATURE):
                    return b""
                self.decompressor = self.stream.create_decompressor()  # gzip files may be concatenated
            state = self.decompressor
            if self.input_offset >= self.next_checkpoint:
                self.stream.checkpoints.setdefault(self.output_offset, (state.copy(), self.input_offset, self.crc))
                self.next_checkpoint = self.input_offset + self.checkpoint_spacing
            data = state.decompress(compressed, max_bytes)
            self.input_offset += len(compressed) - len(state.unused_data if state.eof else state.unconsumed_tail)
            self.output_offset += len(data)
            if self.stream.crc is not None:
                self.crc = zlib.crc32(data, self.crc)
                if state.eof and self.crc != self.stream.crc:
                    raise InputError("is damaged: its checksum is wrong")
            if data:
                return data
            if not compressed and not state.eof:
                raise InputError("is truncated: its compressed data end early")

    def readinto(self, buffer: Any) -> int:
        if self.position != self.output_offset:
            checkpoint = max(offset for offset in list(self.stream.checkpoints) if offset <= self.position)
            if not checkpoint <= self.output_offset <= self.position:
                self._restore_checkpoint(checkpoint)
            while self.output_offset < self.position:
                if not self._decompress(min(self.position - self.output_offset, OUTPUT_BYTES)):
                    return 0
        data = self._decompress(min(len(buffer), OUTPUT_BYTES))
        buffer[: len(data)], self.position = data, self.output_offset
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self._decompress(OUTPUT_BYTES):
            pass
        self.position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.output_offset}[whence]
        return self.position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self.file.close()
        super().close()
