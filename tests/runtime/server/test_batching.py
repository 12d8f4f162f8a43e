import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import numpy as np
import pytest

from tests.runtime import models
from tests.runtime.server.serving import INFER, message, metric, outputs, serving, wait_until


def send_together(model, requests, **limits):
    """Queues the requests in order behind a copy of the first. Returns their responses and the calls that they made."""
    with ThreadPoolExecutor(len(requests) + 1) as pool, serving(model, **limits) as (client, gate):
        gate.opened.clear()
        pending = []
        for request in [requests[0], *requests]:
            pending.append(pool.submit(client.post, INFER, json=request))
            wait_until(lambda: metric(client, "queue_depth") == sum(not each.done() for each in pending))
        gate.opened.set()
        return [each.result() for each in pending[1:]], gate.calls[1:]


def test_sequences_of_different_lengths_share_a_call_and_keep_their_shapes():
    requests = [
        message(x=[[[1.0, 2], [3, 4], [5, 6]]], time_lengths=[3]),
        message(x=[[[7.0, 8], [99, 99]]], time_lengths=[1]),
        message(x=[[[1.0, 1], [99, 99]], [[2, 2], [3, 3]]], time_lengths=[1, 2]),
    ]
    responses, calls = send_together(models.running_sum(), requests)
    assert list(map(outputs, responses)) == [
        {"y": [[[1, 2], [4, 6], [9, 12]]], "y_lengths": [3]},
        {"y": [[[7, 8]]], "y_lengths": [1]},
        {"y": [[[1, 1], [0, 0]], [[2, 2], [5, 5]]], "y_lengths": [1, 2]},
    ]
    assert len(calls) == 1


def test_sparse_inputs_with_different_slot_counts_share_a_call():
    requests = [
        message(x=[[1.0], [2.0]], x_indices=[[0], [3]], time_lengths=[2]),
        message(x=[[1.0, 5, 0]], x_indices=[[2, 1, -1]], time_lengths=[1]),
        message(x=[[0.0]], x_indices=[[0]], time_lengths=[1]),
    ]
    responses, calls = send_together(models.doubler("packed", "sparse"), requests)
    assert [outputs(each)["y"] for each in responses] == [[[2, 0, 0, 0], [0, 0, 0, 4]], [[0, 10, 2, 0]], [[0, 0, 0, 0]]]
    assert [call["x"].shape for call in calls] == [(4, 2)]


def test_free_dimensions_are_batched_by_size():
    values = [[[1.0, 2]], [[3.0]], [[4.0, 5], [6, 7]], [[8.0]]]
    responses, calls = send_together(models.doubler("batch", shape=(None,)), [message(x=x) for x in values])
    assert [outputs(each)["y"] for each in responses] == [(2 * np.array(x)).tolist() for x in values]
    assert [call["x"].shape for call in calls] == [(3, 2), (2, 1)]


def test_each_axis_is_cut_by_its_own_rows():
    requests = [message(a=np.full((a, 2), float(a)), b=np.full((b, 2), float(b))) for a, b in [(1, 3), (2, 1)]]
    responses, calls = send_together(models.adder("batch", "frames"), requests)
    assert list(map(outputs, responses)) == [{"y": [[2, 2]], "z": [[6, 6]] * 3}, {"y": [[4, 4]] * 2, "z": [[2, 2]]}]
    assert len(calls) == 1


def test_faults_that_would_cancel_out_are_refused():
    requests = [message(a=np.ones((a, 2)), b=np.ones((b, 2))) for a, b in [(1, 1), (1, 2), (2, 1)]]
    responses, _ = send_together(models.adder("batch", "batch"), requests)
    assert [each.status_code for each in responses] == [200, 400, 400]


def test_a_request_that_fails_inside_onnx_runtime_fails_alone():
    lookup = models.build(
        [models.entry("x", "batch", ())],
        [models.entry("y", "batch", (), role="value")],
        [models.node("Cast", ["x"], ["i"], to=7), models.node("Gather", ["table", "i"], ["y"])],
        {"table": np.float32([10, 11, 12])},
    )
    responses, calls = send_together(lookup, [message(x=[x]) for x in (0.0, 7.0, 1.0, 2.0, 9.0)])
    assert len(calls[0]["x"]) == 5
    assert [each.status_code for each in responses] == [200, 422, 200, 200, 422]
    assert [outputs(responses[i])["y"] for i in (0, 2, 3)] == [[10], [11], [12]]
    assert "idx=7" in responses[1].json()["error"]


@pytest.mark.parametrize(
    ("model", "limits", "sizes"),
    [
        (models.doubler("batch", shape=(1,)), {"max_batch_size": 2}, [2, 1]),
        (models.doubler("batch", shape=(1,)), {"max_batch_size": 1}, [1, 1, 1]),
        (models.doubler("batch", shape=(1,), mixes_batch=True), {}, [1, 1, 1]),
        (models.doubler("batch", shape=(1,), batch_size=1), {}, [1, 1, 1]),
        (models.doubler("static", shape=(1, 1)), {}, [1, 1, 1]),
    ],
)
def test_what_keeps_requests_apart(model, limits, sizes):
    responses, calls = send_together(model, [message(x=[[x]]) for x in (1.0, 2.0, 3.0)], **limits)
    assert [outputs(each)["y"] for each in responses] == [[[2]], [[4]], [[6]]]
    assert [len(call["x"]) for call in calls] == sizes


def test_a_long_sequence_does_not_pad_short_ones():
    requests = [message(x=np.ones((1, length, 2)), time_lengths=[length]) for length in (1, 5000, 2)]
    _, calls = send_together(models.running_sum(), requests)
    assert [call["time_lengths"].tolist() for call in calls] == [[1, 2], [5000]]


def test_state_advances_once_for_each_good_request():
    requests = [message(x=[1.0]), message(x=[5.0]) | {"outputs": [{"name": "other"}]}, message(x=[2.0])]
    responses, _ = send_together(models.counter(), requests)
    assert (outputs(responses[0]), responses[1].status_code, outputs(responses[2])) == ({"y": [12]}, 400, {"y": [14]})


@pytest.mark.parametrize(("limits", "accepted"), [({"max_queue": 3}, 2), ({"max_body_bytes": 1000}, 15)])
def test_a_full_server_refuses_at_once(limits, accepted):
    request = message(x=[[1.0]]) | {"id": ""}
    request["id"] = "-" * (1000 - len(json.dumps(request, separators=(",", ":"))))
    responses, _ = send_together(models.doubler("batch", shape=(1,)), [request] * (accepted + 1), **limits)
    assert [each.status_code for each in responses] == [200] * accepted + [429]
    assert responses[-1].headers["Retry-After"] == "1"


def test_many_concurrent_requests_each_get_their_own_answer():
    async def ask(http, number):
        x = np.random.default_rng(number).integers(-99, 99, (1, 1 + number % 23, 2)).astype(float)
        request = message(x=x, time_lengths=[x.shape[1] + (number % 10 == 3)]) | {"id": str(number)}
        body = json.dumps(request)[: -5 if number % 10 == 7 else None]
        async with http.post(INFER, data=body) as response:
            answer = await response.json()
        if number % 10 in (3, 7):
            assert response.status == 400 and answer["error"]
        else:
            assert (answer["id"], answer["outputs"][0]["data"]) == (str(number), x.cumsum(1).ravel().tolist())

    async def ask_all(url):
        async with aiohttp.ClientSession(url) as http:
            await asyncio.gather(*(ask(http, number) for number in range(500)))

    with serving(models.running_sum()) as (client, gate):
        asyncio.run(ask_all(str(client.base_url)))
    assert sum(len(call["x"]) for call in gate.calls) == 400 > len(gate.calls)
