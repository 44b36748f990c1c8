"""The model proposer, against a scripted server on loopback."""

import http.server
import json
import threading

import pytest

from searching import LINE, Kiln

KEY = "sk-made/up-4f9a"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(
            body | {"path": self.path, "key": self.headers["Authorization"]}
        )
        reply = self.server.replies.pop(0)
        if not isinstance(reply, tuple):
            content = reply if isinstance(reply, str) else json.dumps(reply)
            reply = 200, json.dumps({"choices": [{"message": {"content": content}}]})
        self.send_response(reply[0])
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(reply[1].encode())

    def log_message(self, *_):
        pass


class Conversation:
    def __init__(self, kiln, server):
        self.kiln, self.server = kiln, server
        self.flags = ["--endpoint", f"http://127.0.0.1:{server.server_port}/v1/", "--model", "m"]

    def search(self, replies, evaluations, *words, **settings):
        """Returns the requests."""
        self.server.replies, self.server.requests = list(replies), []
        self.out = self.kiln.search(*self.flags, "--evaluations", evaluations, *words, **settings)
        assert not self.server.replies
        return self.server.requests


@pytest.fixture
def model(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Conversation(Kiln(tmp_path), server)
        server.shutdown()


def plan(text, priority=0.5, start=0, difficulty=1):
    return {"start": start, "text": text, "priority": priority, "difficulty": difficulty}


def edit(word, find=LINE, kernel=0, **tiles):
    return {
        "tiles": [{"field": field, "value": value} for field, value in tiles.items()],
        "edits": [{"kernel": kernel, "find": find, "replace": f"{find} {word}"}] if word else [],
    }


def last_words(request):
    return request["messages"][-1]["content"]


def test_errors_mismatches_and_times_go_back_to_the_model(model):
    original = model.kiln.source()
    requests = model.search(
        [
            {"insert": [plan("Tidy up", 0.2), plan("Unroll the loop", 0.9)]},
            edit("oops;"),
            edit("// WRONG"),
            f"<think>{{hm}}</think>```json\n{json.dumps(edit('// FASTER'))}\n```",
            edit("// FASTER"),
        ],
        4,
    )
    assert {request["path"] for request in requests} == {"/v1/chat/completions"}
    assert {request["key"] for request in requests} == {None}
    assert original.split("\n", 1)[1].strip() in last_words(requests[0])
    assert "lane_chunks = 2 [1, 2, 3, 4]" in last_words(requests[0])
    assert "Carry out this plan: Unroll the loop" in last_words(requests[1])
    assert 'identifier "oops" is undefined' in last_words(requests[2])
    assert "row 7 differs" in last_words(requests[3])
    assert "takes 60.00 us" in last_words(requests[4])
    assert str(model.kiln.folder) not in json.dumps(requests)
    assert "the same program as attempt 3" in model.kiln.tree()["attempts"][4]["detail"]

    assert "Attempt 3 is an edit that won" in model.out
    assert model.kiln.source() == original
    model.kiln.search(command=["adopt"])
    assert "FASTER" in model.kiln.source()


def test_the_model_grows_the_tree_and_edits_survive_new_tiles(model):
    first = {"insert": [plan("a", 0.9), plan("b", 0.5), plan("c", 0.4), plan("too many")]}
    model.search([first, edit("// FASTER")], 1)
    update = {
        "insert": [plan("d", 0.8, start=1)],
        "rescore": [{"plan": 3, "priority": 0.1}, {"plan": 0, "priority": 1}],
        "prune": [2, 99],
    }
    requests = model.search(["no JSON", update, edit("", parts_in_flight=4)], 2, "--patience", 1)
    assert [m["role"] for m in requests[0]["messages"]] == ["system", "user", "assistant", "user"]
    assert "best of 2: attempt 1, 60.00 us" in last_words(requests[1])
    tree = model.kiln.tree()
    assert [(p["text"], p["state"], p["priority"]) for p in tree["plans"][1:]] == [
        ("a", "closed", 0.9),
        ("b", "pruned", 0.5),
        ("c", "open", 0.1),
        ("d", "open", 0.8),
    ]
    assert tree["attempts"][3]["us"] == 55


@pytest.mark.parametrize(
    ("reply", "detail"),
    [
        (edit("x", find="not there"), "lacks the text to find"),
        (edit("x", find="#pragma unroll"), "more than once"),
        (edit("x", kernel=5), "no kernel 5"),
        (edit("x", kernel=-1), "not the number of"),
        (edit("", stages=3), 'no tile field "stages"'),
        (edit("", lane_chunks=1000), "lane_chunks"),
        (edit('\n#include "other.cuh"'), "may hold no '#'"),
        (edit('\n%\\\n:include "other.cuh"'), "may hold no '#'"),
        (edit("// x", find="kPartsInFlight = 2;", parts_in_flight=4), "keep one of the two"),
        ({"edits": [{"kernel": 0}]}, "not of the form"),
        ('{"edits": [', "no whole JSON object"),
    ],
)
def test_an_unusable_reply_costs_one_attempt(model, reply, detail):
    requests = model.search([{"insert": [plan("a")]}, reply, edit("", parts_in_flight=4)], 2)
    assert detail in last_words(requests[2])
    assert "Recorded attempt 2" in model.out


def test_a_model_without_plans_ends_the_search(model):
    requests = model.search(["?", {"insert": []}, {"insert": [plan("a", start=7)]}], 1, status=1)
    assert "leaves no plan open" in last_words(requests[2])
    assert "no usable plan in 3 replies" in model.kiln.err
    assert len(model.kiln.tree()["plans"]) == 1


def test_the_key_reaches_only_the_endpoint(model):
    echoes = [{"insert": [plan(f"Use {KEY}")]}, edit(f"// {KEY}")]
    echoes += [(401, json.dumps({"error": f"bad key {KEY}"}).replace("/", "\\/"))]
    requests = model.search(echoes, 2, status=1, KILN_SEARCH_API_KEY=KEY)
    assert {request["key"] for request in requests} == {f"Bearer {KEY}"}
    assert "status 401" in model.kiln.err
    assert "Check KILN_SEARCH_API_KEY" in model.kiln.err
    assert "4f9a" not in model.out + model.kiln.err + json.dumps(model.kiln.tree())
    model.search([], 1, status=2, KILN_SEARCH_API_KEY=KEY + "\nX: y")
    assert "4f9a" not in model.kiln.err


def test_a_failing_endpoint_loses_no_gain(model):
    replies = [{"insert": [plan("a")]}, edit("", parts_in_flight=4), (400, "too long")]
    model.search(replies, 9, status=1, KILN_SEARCH_API_KEY="x")
    assert "Recorded attempt 1" in model.out


def test_options_change_the_request_and_a_busy_server_is_asked_again(model):
    options = '{"max_tokens": 9, "response_format": null}'
    replies = [(503, "loading"), {"insert": [plan("a")]}, edit("// x")]
    requests = model.search(replies, 1, "--model-options", options)
    assert requests[0] == requests[1]
    assert requests[0].keys() == {"model", "messages", "max_tokens", "path", "key"}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((307, ""), "status 307"),
        ((200, "<html>"), "no chat completion"),
        ((404, "\x1b["), "404: ?["),
    ],
)
def test_a_wrong_endpoint_is_named(model, answer, message):
    model.search([answer], 1, status=1)
    assert message in model.kiln.err
    assert "--endpoint" in model.kiln.err
