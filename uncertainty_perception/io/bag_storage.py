"""The storage files of a bag: MCAP, SQLite or ROS 1, also as a crashed recorder leaves them.

Message definitions are ignored, so that one of an unknown encoding affects no other topic.
"""

import logging
import shlex
import shutil
import sqlite3
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from rosbags import rosbag1
from rosbags.rosbag2 import storage_mcap

from uncertainty_perception.core.errors import PerceptionError

zstd = storage_mcap.zstd  # the standard library's, or its backport
MCAP_MAGIC, ZSTD_MAGIC = b"\x89MCAP0\r\n", b"\x28\xb5\x2f\xfd"
MCAP_RECORD_HEADER = struct.Struct("<BQ")  # the opcode and the length
MCAP_DATA_END = 0x0F
REPAIR_COMMANDS = {
    ".mcap": "mcap recover {path} -o repaired.mcap",
    ".db3": "sqlite3 {path} .recover | sqlite3 repaired.db3",
    ".bag": "rosbag reindex {path}",
}

logger = logging.getLogger(__name__)


class Channel(NamedTuple):
    topic: str
    message_type: str
    message_count: int


class Storage(NamedTuple):
    """`read` yields each topic, time and serialized message. Times are in nanoseconds."""

    channels: list[Channel]
    start_time: int
    end_time: int
    read: Callable[[Collection[str]], Iterator[tuple[str, int, bytes]]]


@contextmanager
def open_storage(path: Path) -> Iterator[Storage]:
    """Open one file. Any error in the block becomes a `PerceptionError` with the repair command."""
    suffix = Path(path.name.removesuffix(".zstd")).suffix.lower()
    try:
        file_path = _decompress_file(path)[0] if path.suffix == ".zstd" else path
        with _OPENERS[suffix](file_path) as storage:
            yield storage
    except Exception as error:  # each storage and compression library has its own exceptions
        command = REPAIR_COMMANDS[suffix].format(path=shlex.quote(str(path).removesuffix(".zstd")))
        if path.suffix == ".zstd":
            command = f"unzstd {shlex.quote(str(path))}; {command}"
        raise PerceptionError(
            f"{path} is not a readable bag ({error}). If it is damaged, run: {command}"
        ) from None


def decompress_message(data: bytes) -> bytes:
    """Undo rosbag2's `message` compression mode. No CDR message starts like a Zstandard frame."""
    return zstd.decompress(data) if data[:4] == ZSTD_MAGIC else data


@cache
def _decompress_file(path: Path) -> tuple[Path, Any]:
    """Return a decompressed copy, and the object that removes it when the process exits."""
    directory = TemporaryDirectory(prefix="uncertainty_perception.")
    copy_path = Path(directory.name, path.stem)
    with zstd.open(path) as source, copy_path.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy_path, directory


def _create_storage(
    connections: list[Any], start_time: int, end_time: int, read_records: Callable[[list], Iterator]
) -> Storage:
    def read(topics: Collection[str]) -> Iterator[tuple[str, int, bytes]]:
        selected = [entry for entry in connections if entry.topic in topics]
        for connection, record_time, data in read_records(selected) if selected else ():
            yield connection.topic, record_time, data

    channels = [Channel(entry.topic, entry.msgtype, entry.msgcount) for entry in connections]
    return Storage(channels, start_time, end_time, read)


@contextmanager
def _open_ros1(path: Path) -> Iterator[Storage]:
    with rosbag1.Reader(path) as reader:
        yield _create_storage(
            reader.connections, reader.start_time, reader.end_time, reader.messages
        )


class _SchemaNames(dict):
    def __setitem__(self, key: int, schema: storage_mcap.Schema) -> None:
        super().__setitem__(key, schema._replace(encoding="ros2msg", data=""))


@contextmanager
def _open_mcap(path: Path) -> Iterator[Storage]:
    reader = storage_mcap.McapReader(path)
    reader.schemas = _SchemaNames()
    if (data_end := _find_truncated_data_end(path, path.stat().st_size)) is None:
        reader.open()
    else:
        reader.bio, reader.data_start, reader.data_end = path.open("rb"), len(MCAP_MAGIC), data_end
    with closing(reader):
        if data_end:
            reader.meta_scan()
        statistics = reader.statistics
        assert statistics
        if data_end and not statistics.message_count:
            raise ValueError("it ends before its first complete chunk")
        counts = statistics.channel_message_counts
        yield _create_storage(
            [entry._replace(msgcount=counts.get(entry.id, 0)) for entry in reader.connections],
            statistics.start_time,
            statistics.end_time,
            reader.messages if reader.chunks else reader.messages_scan,
        )


@cache
def _find_truncated_data_end(path: Path, size: int) -> int | None:
    """Return the end of the last complete record, or None unless only the file's end is missing."""
    with path.open("rb") as file:
        is_mcap, end = file.read(len(MCAP_MAGIC)) == MCAP_MAGIC, len(MCAP_MAGIC)
        file.seek(max(size - len(MCAP_MAGIC), 0))
        if not is_mcap or file.read() == MCAP_MAGIC:
            return None
        while end + MCAP_RECORD_HEADER.size <= size:
            file.seek(end)
            opcode, length = MCAP_RECORD_HEADER.unpack(file.read(MCAP_RECORD_HEADER.size))
            if opcode in (0, MCAP_DATA_END) or file.tell() + length > size:
                break
            end = file.tell() + length
    logger.warning("%s is truncated. Reading its first %d of %d bytes.", path, end, size)
    return end


@contextmanager
def _open_sqlite(path: Path) -> Iterator[Storage]:
    # After a crash, the last messages are in the write-ahead log, which `immutable` ignores.
    option = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{option}", uri=True)) as database:
        tables = "messages JOIN topics ON topic_id = topics.id"

        def read(topics: Collection[str]) -> Iterator[tuple[str, int, bytes]]:
            names = ",".join("?" * len(topics))
            query = f"SELECT name, timestamp, data FROM {tables} WHERE name IN ({names})"
            return database.execute(f"{query} ORDER BY timestamp", list(topics))

        rows = database.execute(f"SELECT name, type, count(*) FROM {tables} GROUP BY topic_id")
        channels = [Channel(*row) for row in rows]
        times = database.execute("SELECT min(timestamp), max(timestamp) FROM messages").fetchone()
        yield Storage(channels, times[0] or 0, times[1] or 0, read)


_OPENERS: dict[str, Callable[[Path], AbstractContextManager[Storage]]] = {
    ".mcap": _open_mcap,
    ".db3": _open_sqlite,
    ".bag": _open_ros1,
}
