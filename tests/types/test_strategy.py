import pytest

from tokenmill.errors import InvalidRequestError
from tokenmill.types.strategy import Strategy


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("sample.std", Strategy("top_p")),
        (" Sample.FSD ", Strategy("fsd")),
        (
            '{"name":"sample.fsd", "top_p":0.9, "eos_bypassing_max":0}',
            Strategy("fsd", {"top_p": 0.9, "eos_bypassing_max": 0}),
        ),
        ({"name": "mirostat", "tau": 3, "eta": None}, Strategy("mirostat", {"tau": 3.0})),
    ],
)
def test_forms(value, expected):
    assert Strategy.parse(value) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("beam", "one of greedy, top_k, .* not 'beam'"),
        ({"name": ["top_p"]}, "one of greedy"),
        ({"top_p": 0.5}, "an object with a name"),
        (7, "an object with a name"),
        ("{name: top_p}", "not valid JSON"),
        ('{"a":' * 100_000, "not valid JSON"),
        ({"name": "min_p", "tau": 1}, "min_p has no parameter 'tau'; it takes pool_size"),
        ({"name": "top_p", "top_p": 1.5}, "between 0 and 1"),
        ('{"name": "top_p", "top_p": NaN}', "between 0 and 1"),
        ({"name": "top_p", "top_p": "0.5"}, "must be a number"),
        ({"name": "top_k", "max_k": True}, "must be a number"),
        ({"name": "top_k", "max_k": 2.5}, "whole number"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(value, message):
    with pytest.raises(InvalidRequestError, match=message):
        Strategy.parse(value)


def test_shared_parameters_of_a_models_default_carry_over():
    default = Strategy("fsd", {"max_k": 3, "top_p": 0.5, "alpha": 0.1})
    assert Strategy("top_p", {"top_p": 0.7}).inheriting(default) == Strategy("top_p", {"max_k": 3, "top_p": 0.7})
