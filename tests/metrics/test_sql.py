import sqlite3
from contextlib import closing

import pytest

from fsdpqlora import UserError
from fsdpqlora.metrics import sql
from fsdpqlora.metrics.base import Notes, Sample
from fsdpqlora.metrics.selection import make_metric, prepare_named

SHIPS = """
CREATE TABLE ships (name TEXT, port TEXT, tons REAL);
INSERT INTO ships VALUES ('Ada', 'Oban', 0.1), ('Bo', 'Oban', 0.2), ('Cy', 'Wick', 0.3), ('Di', NULL, 4);
"""
FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


@pytest.fixture(params=["delete"])
def database(tmp_path, request):
    path = tmp_path / "a ?#% b.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA journal_mode = {request.param}; {SHIPS}")
    return path


def scores(database, expected, answers):
    return make_metric("sql", {}, str(database)).score([Sample("", expected, answer=each) for each in answers], Notes())


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        (
            "SELECT name FROM ships WHERE port = 'Oban'",
            [
                "select s.name AS n from ships s where s.port in ('Oban') order by 1 desc;",
                "Try:\n```sql\nSELECT name FROM ships WHERE tons < 0.25\n```",
                """SELECT value FROM json_each('["Bo", "Ada"]')""",
            ],
            [
                "SELECT name FROM ships WHERE port = 'oban'",
                "SELECT name FROM ships WHERE port != 'Oban'",
                "SELECT name, port FROM ships WHERE port = 'Oban'",
                "SELECT name FROM ship WHERE port = 'Oban'",
                "",
                "\0",
            ],
        ),
        (
            "SELECT name FROM ships ORDER BY tons DESC",
            ["SELECT name FROM ships ORDER BY -tons"],
            ["SELECT name FROM ships ORDER BY tons"],
        ),
        (
            "SELECT name FROM (SELECT * FROM ships ORDER BY tons) -- order by",
            ["SELECT name FROM ships ORDER BY tons DESC"],
            [],
        ),
        ("SELECT port FROM ships", ["SELECT port FROM ships ORDER BY 1"], ["SELECT DISTINCT port FROM ships"]),
        ("SELECT sum(tons) FROM ships WHERE port = 'Oban'", ["SELECT 0.3"], ["SELECT 0.3001", "SELECT '0.3'"]),
        ("SELECT count(*) FROM ships", ["SELECT 4.0"], ["SELECT count(port) FROM ships"]),
        ("SELECT name FROM ships WHERE 0", ["SELECT name FROM ships LIMIT 0"], ["", "-- nothing", "BEGIN"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_queries_are_compared_by_their_results(database, expected, right, wrong):
    assert scores(database, expected, right + wrong) == [True] * len(right) + [False] * len(wrong)


def test_the_query_is_found_among_words(database):
    query = "SELECT name FROM ships WHERE port = 'Wick' OR port = 'a;b'"
    right = [
        "{};\n\nThis returns names.",
        "{}\n\nThis returns names.",
        "```sql\n{}\n```\nIt gives:\n```\nCy\n```",
        "```sql\n{}",
    ]
    right += ["Use `{}` for that.", "Here is the query: {};"]
    wrong = ["{}; DROP TABLE ships", "DELETE FROM ships WHERE name IN ({})", "{} OR 1"]
    assert scores(database, query, [each.format(query) for each in right + wrong]) == [True] * 6 + [False] * 3


@pytest.mark.parametrize("database", ["delete", "wal"], indirect=True)
def test_a_query_can_neither_change_nor_create_a_file(database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = database.read_bytes()
    metric = make_metric("sql", {}, str(database))
    for query in (
        "DROP TABLE ships",
        "DELETE FROM ships RETURNING name",
        "WITH x AS (SELECT 1) UPDATE ships SET tons = 0 RETURNING name",
        "SELECT 1; DELETE FROM ships",
        "CREATE TEMP TABLE copy AS SELECT * FROM ships",
        "ATTACH 'new.db' AS new",
        "ATTACH 'file:new.db?mode=rwc' AS new",
        "VACUUM INTO 'copy.db'",
        "VACUUM",
        "PRAGMA journal_mode = wal",
        "PRAGMA query_only",
        "SELECT load_extension('x')",
        "SELECT writefile('x', 'y')",
    ):
        assert metric.run(query).error, query
    assert len(metric.run("SELECT * FROM ships").rows) == 4
    assert (list(tmp_path.iterdir()), database.read_bytes()) == ([database], before)


def test_rows_that_another_program_has_not_checkpointed_are_seen(database):
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript("PRAGMA journal_mode = wal; DELETE FROM ships WHERE tons < 1")
        assert scores(database, "SELECT 1", ["SELECT count(*) FROM ships"]) == [True]


@pytest.mark.parametrize(
    ("query", "error"),
    [
        (FOREVER.format("count(*)"), "did not end"),
        ("SELECT instr(hex(zeroblob(9000000)), hex(zeroblob(4000000)) || '1')", "did not end"),  # one function call
        (FOREVER.format("i"), "more than 50 rows"),
        ("SELECT hex(zeroblob(499000000)), hex(zeroblob(499000001)), hex(zeroblob(499000002))", "memory|did not end"),
    ],
)
def test_a_query_cannot_run_for_ever(database, monkeypatch, query, error):
    metric = make_metric("sql", {}, str(database))
    monkeypatch.setattr(sql, "MAX_SECONDS", 0.3)
    monkeypatch.setattr(sql, "MAX_ROWS", 50)
    assert any(each in metric.run(query).error for each in error.split("|"))


def test_a_wrong_database_is_refused(database, tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n" * 100)
    for name, cause in (("missing.db", "is not a file"), ("rows.csv", "not a database")):
        with pytest.raises(UserError, match=cause):
            make_metric("sql", {}, str(tmp_path / name))
    assert not (tmp_path / "missing.db").exists()
    with pytest.raises(UserError, match="no such table: boats"):
        prepare_named(make_metric("sql", {}, str(database)), [Sample("", "SELECT * FROM boats")])
    assert scores(database, "SELECT * FROM boats", ["SELECT * FROM boats"]) == [None]
