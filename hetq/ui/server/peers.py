"""Whether the other end of a loopback connection belongs to the user who runs hetq."""

import os
import sys
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

Address = tuple[str, int]

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))


def is_own(client: Address, server: Address) -> bool:
    """False where the system cannot tell."""
    ends = _plain(client), _plain(server)
    return owned_by_table(*ends) if _TABLES[0].exists() else owned_by_process(*ends)


def owned_by_table(client: Address, server: Address) -> bool:
    """Linux lists every socket with its owner."""
    ports = f":{client[1]:04X}", f":{server[1]:04X}"
    for table in _TABLES:
        with suppress(OSError), table.open() as rows:
            for row in (row.split() for row in rows if ports[0] in row and ports[1] in row):
                # A socket that has been closed has no inode, and is listed as root's.
                if (_listed(row[1]), _listed(row[2])) == (client, server) and row[9] != "0":
                    return int(row[7]) == os.geteuid()
    return False


def owned_by_process(client: Address, server: Address) -> bool:
    """Other systems show a user the sockets of their own processes."""
    import psutil

    user = psutil.Process().username()
    for process in psutil.process_iter(["username"]):
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp") if process.info["username"] == user else ()
            if any(
                (_plain(s.laddr), _plain(s.raddr)) == (client, server) for s in sockets if s.raddr
            ):
                return True
    return False


def _listed(entry: str) -> Address:
    """`0100007F:2135` is 127.0.0.1:8501: each 32-bit word is in the machine's own byte order."""
    host, port = entry.split(":")
    words = (int(host[at : at + 8], 16) for at in range(0, len(host), 8))
    packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
    return _plain((str(ip_address(packed)), int(port, 16)))


def _plain(address: Address) -> Address:
    host = ip_address(address[0])
    return str((isinstance(host, IPv6Address) and host.ipv4_mapped) or host), address[1]
