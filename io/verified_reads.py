"""Reading a model file through its checksums."""

from functools import cache

import numpy as np
import xxhash

from spmd.io import byte_ranges
from spmd.io.byte_ranges import Ranges
from spmd.io.errors import UserError
from spmd.io.model_file import Manifest, checksummed_pieces, open_model


class VerifiedReader:
    def __init__(self, manifest: Manifest) -> None:
        with open_model(manifest.path) as file:
            sums = file["checksums"][()].tolist()
        pieces = zip(checksummed_pieces(manifest.extents), sums, strict=True)
        self._pieces = sorted((at, at + size, name, sum) for (name, (at, size)), sum in pieces)
        self._starts, self._stops = np.array([piece[:2] for piece in self._pieces]).T
        self._file, self._verify = manifest.path.open("rb"), cache(self._verify_piece)

    def read(self, ranges: Ranges) -> bytes:
        firsts = np.searchsorted(self._stops, ranges[:, 0], "right").tolist()
        lasts = np.searchsorted(self._starts, ranges[:, 1]).tolist()
        for first, last in set(zip(firsts, lasts, strict=True)):
            for piece in range(first, last):
                self._verify(piece)
        return byte_ranges.read(self._file.fileno(), ranges)

    def close(self) -> None:
        self._file.close()

    def _verify_piece(self, piece: int) -> None:
        start, stop, name, checksum = self._pieces[piece]
        data = byte_ranges.read(self._file.fileno(), np.array([[start, stop]]))
        if xxhash.xxh3_64_intdigest(data) != checksum:
            raise UserError(f"{self._file.name} is damaged in {name}; copy or repack it again")
