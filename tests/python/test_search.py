"""The built-in proposer, the gate and adoption, through the command."""

import json
import sqlite3

import pytest

from searching import LINE, MERGE, Kiln
from shell import ROOT


@pytest.fixture
def kiln(tmp_path):
    return Kiln(tmp_path)


def try_edit(kiln, word, *words, status=0, **settings):
    file = kiln.folder / "edited.cu"
    file.write_text(kiln.source().replace(LINE, f"{LINE} {word}"))
    return kiln.report(file, *words, command=["try"], status=status, **settings)


def test_a_search_records_the_fastest_tiles_and_ends_with_its_space(kiln):
    report = kiln.report("--evaluations", 100)
    assert report["serving"]["config"] == {"lane_chunks": 2, "parts_in_flight": 4}
    assert report["recorded"]
    assert report["exhausted"]
    space = json.loads(kiln.search(command=["space"]))["configs"]
    tried = [attempt["config"] for attempt in kiln.tree()["attempts"]]
    assert sorted(map(str, tried)) == sorted(map(str, space))
    assert "kPartsInFlight = 4;" in kiln.source()
    assert not kiln.report()["recorded"]


def test_a_resumed_search_takes_the_same_steps(kiln, tmp_path_factory):
    for _ in range(3):
        kiln.search("--evaluations", 1)
    other = Kiln(tmp_path_factory.mktemp("other"))
    other.search("--evaluations", 3)
    assert kiln.tree() == other.tree()
    assert len(kiln.tree()["attempts"]) == 4


def test_only_the_named_fields_vary(kiln):
    kiln.search("--vary", "lane_chunks")
    assert {attempt["config"]["parts_in_flight"] for attempt in kiln.tree()["attempts"]} == {2}


def test_a_workload_chooses_the_bucket_and_stays(kiln):
    found = kiln.run("search", MERGE, "--workload", '{"tokens": 999}', "--budget", 1e-9, "--json")
    assert [bucket["name"] for bucket in json.loads(found)["buckets"]] == ["large"]
    kiln.search("--evaluations", 1)
    assert kiln.tree()["workload"] == {"tokens": 999}
    kiln.search("--workload", '{"tokens": 998}', status=2)
    assert "kiln search forget" in kiln.err
    assert kiln.search(command=["forget"]) == "Removed 1 search\n"
    kiln.search("--workload", '{"tokens": 998}', "--evaluations", 0)


def test_an_edit_serves_only_between_adopt_and_undo(kiln):
    kiln.search()
    tuned = kiln.source()
    assert try_edit(kiln, "/* FASTER once */")["won"]
    kiln.search()
    assert kiln.source() == tuned

    without_gpu = {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}
    kiln.search(command=["adopt"], **without_gpu)
    first = kiln.source()
    assert first == tuned.replace(LINE, f"{LINE} /* FASTER once */")
    assert "no edit" in kiln.search(command=["adopt"], status=1)

    attempt = try_edit(kiln, "/* FASTER again */")["edit"]["attempt"]
    assert f"-{LINE}\n+{LINE} /* FASTER" in kiln.search("--attempt", attempt, command=["show"])
    kiln.search("--attempt", attempt, command=["adopt"])
    assert "FASTER again" in kiln.source()
    for expected in first, tuned:
        kiln.search(command=["undo"], **without_gpu)
        assert kiln.source() == expected
    assert "no adopted edit" in kiln.search(command=["undo"], status=1)


def test_an_adopted_edit_outlives_its_search_and_travels_in_a_bundle(kiln):
    original = kiln.source()
    try_edit(kiln, "/* FASTER */")
    kiln.search(command=["adopt"])
    kiln.search(command=["forget"])
    kiln.run("cache", "export", kiln.folder / "bundle")
    elsewhere = ["--cache", kiln.folder / "other.db"]
    kiln.run("cache", "import", kiln.folder / "bundle", *elsewhere)
    assert "FASTER" in kiln.source(*elsewhere)
    kiln.search(command=["undo"])
    assert kiln.source() == original


@pytest.mark.parametrize(
    ("word", "settings", "outcome", "detail"),
    [
        ("/* FASTER WRONG */", {}, "wrong", "row 7"),
        ("/* FASTER TIMED_LENGTHS_ONLY */", {}, "wrong", "row 7"),
        ("/* FASTER TIMED_INPUTS_ONLY */", {}, "wrong", "row 7"),
        ("/* FASTER HANG */", {}, "failed", "timed out"),
        ("/* FASTER CRASH */", {}, "failed", "signal 6"),
        ("/* SLIGHTLY */", {}, "passed", "in turns with attempt 0"),
        ("FASTER;", {}, "not run", 'identifier "FASTER" is undefined'),
        ("/* FASTER */", {"FAKE_IDLE": "merge_parts"}, "not run", "does not launch merge_parts"),
        ("/* FASTER */", {"FAKE_COMPILER_HANGS": "1"}, "not run", "compiling timed out"),
    ],
)
def test_the_gate_turns_away(kiln, word, settings, outcome, detail):
    limit = 1 if "timed out" in detail else 60
    edit = try_edit(kiln, word, "--time-limit", limit, status=1, **settings)["edit"]
    assert edit["outcome"] == outcome
    assert detail in edit["detail"]
    kiln.search(command=["adopt"], status=1)
    assert "no edit that won" in kiln.search("--attempt", 1, command=["adopt"], status=2)
    assert try_edit(kiln, "/* FASTER, and sound */")["won"]


def test_an_edit_must_have_beaten_what_serves_now(kiln):
    try_edit(kiln, "/* FASTER */")
    kiln.run("tune", MERGE, FAKE_LOWEST="1")
    assert "--evaluations 0" in kiln.search(command=["adopt"], status=1)
    assert kiln.report("--evaluations", 0)["edit"]["attempt"] == 1
    kiln.search(command=["adopt"])
    assert "FASTER" in kiln.source()


def test_an_edit_of_another_config(kiln):
    config = ["--config", '{"lane_chunks": 1}']
    file = kiln.folder / "edited.cu"
    file.write_text(kiln.source(*config).replace(LINE, LINE + " // FASTER"))
    report = kiln.report(file, *config, command=["try"], KILN_SEARCH_API_KEY="not for workers")
    assert report["won"]
    assert report["edit"]["config"]["lane_chunks"] == 1


def test_an_editor_may_change_line_ends(kiln):
    file = kiln.folder / "edited.cu"
    saved = ("\ufeff" + kiln.run("render", MERGE).rstrip()).replace("\n", "\r\n")
    file.write_bytes(saved.encode())
    assert "changes no kernel" in kiln.search(file, command=["try"], status=2)
    file.write_bytes(saved.replace(LINE, LINE + " // FASTER").encode())
    edits = kiln.report(file, command=["try"])["edit"]["config"]["edits"]
    assert [hunk[1:] for edit in edits.values() for hunk in edit["hunks"]] == [
        [1, LINE + " // FASTER\n"]
    ]


def test_a_killed_search_keeps_its_attempts_and_frees_its_bucket(kiln):
    file = kiln.folder / "hangs.cu"
    file.write_text(kiln.source().replace(LINE, LINE + " // HANG"))
    with kiln.start("search", "try", MERGE, file, "--bucket", "large", "--time-limit", 99) as first:
        assert first.stdout.readline() == "large\n"
        assert "best guess" in first.stdout.readline()
        kiln.search(status=1)
        assert "cannot lock" in kiln.err
        first.kill()
    assert len(kiln.tree()["attempts"]) == 1
    assert kiln.report("--evaluations", 1)["evaluations"] == 2


def test_the_report_draws_the_search(kiln):
    kiln.search()
    file = kiln.folder / "<b>.cu"
    file.write_text(kiln.source().replace(LINE, LINE + " <script>;"))
    kiln.search(file, command=["try"], status=1)
    page = kiln.run("cache", "report", "-")
    for part in "Best time against evaluations", "<line class=best", "Vary ", "&#60;b&#62;.cu":
        assert part in page
    assert "<script" not in page
    assert page.count("<ul") == page.count("</ul>")
    assert "id=searches" not in kiln.run("cache", "report", "-", "--op", "moe")


def test_a_damaged_tree_is_found_and_costs_nothing_else(kiln):
    kiln.search()
    tuned = kiln.source()
    with sqlite3.connect(kiln.cache) as database:
        database.execute("UPDATE searches SET tree = x'00'")
    kiln.run("cache", "verify", status=1)
    kiln.search(status=1)
    assert "damaged" in kiln.err
    assert "id=tuning" in kiln.run("cache", "report", "-")
    assert "kiln search forget" in kiln.err
    kiln.search(command=["forget"])
    kiln.run("cache", "verify")
    assert kiln.source() == tuned


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "DESC is required"),
        ([MERGE, "--bucket", "big"], "use one of t256, large"),
        ([MERGE, "--vary", "stages"], '--vary names "stages"'),
        ([MERGE, "--evaluations", "-1"], "--evaluations"),
        ([MERGE, "--workload", "[]"], "--workload must hold only a batch"),
        ([MERGE, "--workload", '{"tokens": 1, "q_heads": 2}'], "--workload must hold only a batch"),
        ([MERGE, "--workload", '{"tokens": 1}', "--bucket", "large"], "falls in bucket t256"),
        ([MERGE, "--model", "m"], "--endpoint"),
        ([MERGE, "--model", "m", "--endpoint", "127.0.0.1"], "must start with http"),
        (["try", MERGE, "missing.cu"], 'cannot read "missing.cu"'),
        (["try", MERGE, ROOT / "LICENSE"], "defines none of the kernels merge_parts"),
        (["try", '{"op": "gemm", "inputs": 64, "outputs": 64}', __file__], "batch-invariant"),
        (["show", MERGE, "--attempt", "1"], "--bucket"),
    ],
)
def test_bad_input_is_refused(kiln, words, message):
    kiln.run("search", *words, status=2)
    assert message in kiln.err
