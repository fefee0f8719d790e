import pytest

from shadowloop.server.shadowing.experiments import unbroken_since_us

MINUTE = 60 * 10**6


@pytest.mark.parametrize(
    ("starts", "since"),
    [
        pytest.param("0 alone +, 5 alone +", 0, id="a restart"),
        pytest.param("0 alone +, 5 alone -, 6 alone +", 6, id="taken out and put back"),
        pytest.param("0 alone +, 5 alone -", None, id="taken out"),
        pytest.param("0 joined +, 1 joined -, 500 took_over +", 0, id="an old replica restarts"),
        pytest.param("0 joined +, 1 took_over -, 9 took_over +", 0, id="an old one dispatches"),
        pytest.param("0 took_over +, 5 took_over -, 500 joined +", 500, id="out for hours"),
        pytest.param("0 took_over +, 5 took_over -", None, id="out since hours"),
        pytest.param(
            "0 joined +, 5 took_over -, 499 took_over -, 500 joined +", 500, id="out over restarts"
        ),
    ],
)
def test_service_dates_from_the_first_start_after_it_was_last_taken_out(starts, since):
    rows = [
        {"started_us": int(at) * MINUTE, "occasion": occasion, "candidates": [mark]}
        for at, occasion, mark in map(str.split, starts.split(","))
    ]
    expected = None if since is None else since * MINUTE
    assert unbroken_since_us(reversed(rows), "+", 1000 * MINUTE) == expected
