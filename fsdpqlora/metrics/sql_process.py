"""Runs one untrusted query on an SQLite file, and prints a digest of each row as JSON.

It is a process of its own, because SQLite cannot interrupt one long function call or limit one query's memory.
It imports only the standard library, so that it starts quickly.
"""

import hashlib
import json
import os
import resource
import signal
import sqlite3
import sys
from contextlib import suppress
from urllib.parse import quote

MAX_MEMORY_BYTES = 2**31


def connect(path: str) -> sqlite3.Connection:
    # Even a reader creates files beside a database in WAL mode. If those exist, they may hold rows.
    immutable = int(not os.path.exists(f"{path}-wal"))
    connection = sqlite3.connect(f"file:{quote(os.fsencode(path))}?mode=ro&immutable={immutable}", uri=True)
    connection.text_factory = lambda text: text.decode(errors="surrogateescape")
    connection.execute("PRAGMA query_only = ON")
    connection.execute("PRAGMA temp_store = MEMORY")  # a large sort would otherwise write a file
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # VACUUM INTO attaches too
    connection.set_authorizer(authorize)
    return connection


def authorize(action: int, name: str | None, *_: str | None) -> int:
    is_a_setting = action == sqlite3.SQLITE_PRAGMA and name != "data_version"  # full-text search reads that one
    return sqlite3.SQLITE_DENY if is_a_setting or action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK


def digest(row: tuple[object, ...]) -> str:
    """Hashes a row. 2 equals 2.0, and sums that differ only by their rounding are equal."""
    values = [float(f"{each:.10g}") if isinstance(each, float) and not each.is_integer() else each for each in row]
    values = [int(each) if isinstance(each, float) and each.is_integer() else each for each in values]
    return hashlib.blake2b(ascii(values).encode(), digest_size=12).hexdigest()


def main(path: str, seconds: float, max_rows: int) -> dict[str, object]:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)  # it ends this process even if the parent is gone
    with suppress(ValueError, OSError):  # a lower limit may be in force
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    try:
        cursor = connect(path).execute(json.load(sys.stdin))
        if cursor.description is None:
            return {"error": "it is not a query"}
        rows = [digest(row) for _, row in zip(range(max_rows + 1), cursor, strict=False)]
    except (sqlite3.Error, ValueError, MemoryError, OverflowError) as error:
        return {"error": str(error) or "it needs too much memory"}
    return {"rows": rows} if len(rows) <= max_rows else {"error": f"it gives more than {max_rows:,} rows"}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))))
