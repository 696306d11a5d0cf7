"""Where a system's dynamic loader finds the driver. Only hints: both sources can be stale."""

import posixpath
import struct

from agent.host.tree import Host
from agent.model.paths import HostPath, under

_OLD_MAGIC = b"ld.so-1.7.0\0"
_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER_BYTES = 48
_ENTRY = struct.Struct("<4xII12x")  # offsets of the name and of the path


def parse_cache(data: bytes) -> list[tuple[str, str]]:
    """The (name, path) entries of an `ld.so.cache`. What is damaged is left out."""
    if data.startswith(_OLD_MAGIC):
        old_bytes = 16 + 12 * int.from_bytes(data[12:16], "little")
        data = data[old_bytes + -old_bytes % 8 :]
    if not data.startswith(_MAGIC):
        return []

    def string(offset: int) -> str:
        end = data.find(b"\0", offset, offset + 4096)
        return data[offset:end].decode(errors="replace") if end >= 0 else ""

    count = min(int.from_bytes(data[20:24], "little"), max(0, len(data) - _HEADER_BYTES) // _ENTRY.size)
    table = data[_HEADER_BYTES : _HEADER_BYTES + count * _ENTRY.size]
    entries = ((string(name), string(path)) for name, path in _ENTRY.iter_unpack(table))
    return [(name, path) for name, path in entries if name and path.startswith("/")]


def cached_libraries(host: Host, top: HostPath, prefixes: tuple[str, ...]) -> list[HostPath]:
    entries = parse_cache(host.read(under(top, "etc/ld.so.cache"), top) or b"")
    return [under(top, path) for name, path in entries if name.startswith(prefixes)]


def configured_directories(host: Host, top: HostPath) -> list[HostPath]:
    directories = []
    files = [under(top, "etc/ld.so.conf"), *host.glob(under(top, "etc/ld.so.conf.d/*.conf"), top)]
    for file in files:  # grows as includes are found
        for line in host.text(file, top).splitlines():
            match line.partition("#")[0].split():
                case ["include", *patterns]:
                    for pattern in patterns:
                        start = top if pattern.startswith("/") else posixpath.dirname(file)
                        found = (host.resolve(path, top) for path in host.glob(under(start, pattern), top))
                        files += [path for path in found if path and path not in files]
                case [directory] if directory.startswith("/"):
                    directories.append(under(top, directory))
    return directories
