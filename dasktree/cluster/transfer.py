"""Sending a large object between client and scheduler as a sequence of small messages.

Arrays are pickled out of band (protocol 5), so neither side holds a second copy of them. The byte stream is
the number of frames and their sizes as int64, followed by the frames: the pickle, then each array's buffer.
"""

import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from distributed.protocol.pickle import dumps

from dasktree.utils.heap import release_free_memory

MESSAGE_BYTES = 2**22
_SIZE_DTYPE = np.dtype("<i8")
Message = tuple[bytes, bool]
"""The next bytes of the serialized object, and whether they are the last."""


def serialize_to_messages(value: Any) -> Iterator[Message]:
    """Pickle `value` at once, and return its messages lazily. Each array is released once it is sent."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = dumps(value, buffer_callback=buffers.append)
    frames = deque([memoryview(pickled), *(buffer.raw() for buffer in buffers)])
    sizes = np.array([len(frames), *(frame.nbytes for frame in frames)], _SIZE_DTYPE)
    frames.appendleft(sizes.view(np.uint8).data)
    return _iter_messages(frames)


def _iter_messages(frames: deque[memoryview]) -> Iterator[Message]:
    """Consume `frames`, and yield their concatenation in messages of at most MESSAGE_BYTES."""
    while frames:
        parts, free_bytes = [], MESSAGE_BYTES
        while frames and frames[0].nbytes <= free_bytes:
            parts.append(frames.popleft())
            free_bytes -= parts[-1].nbytes
        if frames:
            parts.append(frames[0][:free_bytes])
            frames[0] = frames[0][free_bytes:]
            release_free_memory()  # With a LocalCluster, this process is also the receiver.
        yield b"".join(parts), not frames


def deserialize_messages(messages: Iterator[Message]) -> Any:
    """Return the object that `serialize_to_messages` sent, consuming only its messages."""
    unread = memoryview(b"")

    def read_frame(size: int) -> np.ndarray:
        nonlocal unread
        frame = np.empty(size, np.uint8)
        unfilled = frame.data
        while unfilled.nbytes:
            unread = unread if unread.nbytes else memoryview(next(messages)[0])
            count = min(unfilled.nbytes, unread.nbytes)
            unfilled[:count] = unread[:count]
            unfilled, unread = unfilled[count:], unread[count:]
        return frame

    (frame_count,) = read_frame(_SIZE_DTYPE.itemsize).view(_SIZE_DTYPE)
    frame_sizes = read_frame(frame_count * _SIZE_DTYPE.itemsize).view(_SIZE_DTYPE)
    pickled, *buffers = map(read_frame, frame_sizes)
    return pickle.loads(pickled.data, buffers=buffers)
