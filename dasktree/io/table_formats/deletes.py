"""Row-level deletes of Delta Lake and Iceberg tables, as sets of row positions in a data file.

The client holds only references to them. The task that reads a data file loads its deletes. A "vector" here
is a deletion vector, which is a serialized Roaring bitmap of row positions.
"""

import zlib
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dasktree.io.files.storage import open_file, read_bytes, wrap_read_errors
from dasktree.utils.extras import require_extra
from dasktree.utils.typing import Array
from dasktree.utils.urls import redact_secrets

_VECTOR_MAGIC = (1681511377).to_bytes(4, "little")
"""The bytes that precede the Roaring bitmap in a deletion vector of either format."""
_LENGTH_BYTES = _CHECKSUM_BYTES = 4


class DeleteReference(Protocol):
    """The location of some of a data file's deletes."""

    def read_positions(self, filesystem: Any) -> Any:
        """Return the positions of the deleted rows, as a `pyroaring.BitMap64`."""


class DeletedRows:
    """The union of a data file's deletes, as a compressed bitmap."""

    def __init__(self, filesystem: Any, references: tuple[DeleteReference, ...], extra_name: str) -> None:
        """`extra_name` is the package extra to recommend if pyroaring is not installed."""
        with require_extra(extra_name):
            from pyroaring import BitMap64

        self._positions = BitMap64.union(
            BitMap64(), *(reference.read_positions(filesystem) for reference in references)
        )

    def get_live_mask(self, start: int, n_rows: int) -> Array:
        """Return a boolean mask of `n_rows` rows from position `start` that is false for deleted rows."""
        from pyroaring import BitMap64

        positions = self._positions & BitMap64(range(start, start + n_rows))
        mask = np.ones(n_rows, bool)
        mask[np.frombuffer(positions.to_array(), np.int64) - start] = False
        return mask


def _decode_vector(content: bytes, location: str) -> Any:
    from pyroaring import BitMap64

    if not content.startswith(_VECTOR_MAGIC):
        raise ValueError(f"The deletion vector in {redact_secrets(location)} has an unknown format.")
    return BitMap64.deserialize(content[len(_VECTOR_MAGIC) :])


def _decode_framed_vector(content: bytes, path: str) -> Any:
    """Decode a deletion vector as both formats store it in a file: between its length and its CRC-32."""
    vector, checksum = content[_LENGTH_BYTES:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if zlib.crc32(vector).to_bytes(_CHECKSUM_BYTES) != checksum:
        raise ValueError(f"The deletion vector in {redact_secrets(path)} is damaged: its checksum is wrong.")
    return _decode_vector(vector, path)


@dataclass(frozen=True)
class InlineVector:
    """A Delta Lake deletion vector that is stored in the log."""

    content: bytes = field(repr=False)

    def read_positions(self, filesystem: Any) -> Any:
        return _decode_vector(self.content, "the Delta Lake log")


@dataclass(frozen=True)
class StoredVector:
    """A Delta Lake deletion vector in a file that may hold several."""

    path: str
    offset: int
    size: int
    """The vector's size in bytes, without its length prefix and checksum."""

    def read_positions(self, filesystem: Any) -> Any:
        end = self.offset + _LENGTH_BYTES + self.size + _CHECKSUM_BYTES
        return _decode_framed_vector(read_bytes(filesystem, self.path, self.offset, end), self.path)


@dataclass(frozen=True)
class _IcebergDeleteFile:
    """A delete file, which may cover several data files. Only its entries for one of them are read."""

    path: str
    size: int
    data_file_url: str
    """The data file's location exactly as the table's metadata has it."""


class PuffinVectors(_IcebergDeleteFile):
    """An Iceberg Puffin file that holds deletion vectors."""

    def read_positions(self, filesystem: Any) -> Any:
        from pyiceberg.table.puffin import PuffinFile
        from pyroaring import BitMap64

        file = PuffinFile(read_bytes(filesystem, self.path))
        blobs = [
            blob
            for blob in file.footer.blobs
            if blob.properties.get("referenced-data-file") == self.data_file_url
        ]
        vectors = (_decode_framed_vector(file.get_blob_payload(blob), self.path) for blob in blobs)
        return BitMap64.union(BitMap64(), *vectors)


class PositionDeletes(_IcebergDeleteFile):
    """An Iceberg position delete file: a Parquet file of (data file location, row position) pairs."""

    def read_positions(self, filesystem: Any) -> Any:
        from pyroaring import BitMap64

        positions = BitMap64()
        with (
            wrap_read_errors(self.path, "as position deletes"),
            open_file(filesystem, self.path, self.size) as file,
        ):
            reader = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            for batch in reader.iter_batches(
                batch_size=2**14, columns=["file_path", "pos"], use_threads=False
            ):
                is_this_file = pc.equal(batch["file_path"].cast(pa.large_string()), self.data_file_url)
                positions.update(batch["pos"].filter(is_this_file).to_pylist())
        return positions
