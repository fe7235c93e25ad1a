"""Uses of ATTENTION with their right results, for every device. Each function takes the number of queries."""

import itertools
from typing import NamedTuple

import numpy as np

from nnsched import Model, ModelBuilder
from tests.onnx_files import noise

LOWEST = np.finfo(np.float32).min
KEYS = 53
"""More than any number of queries that is asked for."""


class Case(NamedTuple):
    model: Model
    inputs: list
    expected: np.ndarray

    def check(self, result):
        np.testing.assert_allclose(result, self.expected, rtol=0, atol=1e-5, strict=True)


def merged(x):
    return np.ascontiguousarray(x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1))


def spelt_out(query, key, value, mask=0.0):
    """With the heads second."""
    scores = np.float32(query @ key.mT / 2 + mask)
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True) @ value


def case(inputs, expected, **attrs):
    b = ModelBuilder()
    operands = [b.input(f"x{at}", x.shape) for at, x in enumerate(inputs)]
    model = b.build(b.attention(*operands, heads=expected.shape[1], scale=0.5, **attrs))
    return Case(model, [np.array(x, np.float32) for x in inputs], merged(expected))


def operands(queries):
    return noise(2, 2, queries, 5), noise(2, 2, KEYS, 5), noise(2, 2, KEYS, 6)


def layouts_and_shared_heads(queries):
    query = noise(2, 6, queries, 5)
    for layouts, heads in zip(itertools.product([merged, np.copy], repeat=3), itertools.cycle([6, 2, 1])):
        key, value = noise(2, heads, 9, 5), noise(2, heads, 9, 4)
        inputs = [layout(x) for layout, x in zip(layouts, (query, key, value), strict=True)]
        yield case(
            inputs, spelt_out(query, *(x.repeat(6 // heads, 1) for x in (key, value))), key_heads=heads
        )


def broadcasts(queries):
    query, key, value = operands(queries)
    whole = query, key, value, noise(2, 2, queries, KEYS)
    for kept in range(4):
        for others in 1, 2:  # One input has the batch that the others lack, or lacks the one that they have.
            inputs = [x[: 3 - others if at == kept else others] for at, x in enumerate(whole)]
            yield case(inputs, spelt_out(*inputs))
    inputs = query[:, :, :1], key[:, :, :1], value, whole[3]
    yield case(inputs, spelt_out(*inputs))


def excluded_keys(queries):
    """The first batch is padded so far on the left that a running softmax meets padding alone."""
    seen = np.array([np.arange(KEYS) >= 35, np.arange(KEYS) % 3 > 0])[:, None, :, None]
    query, key, value = operands(queries)
    expected = spelt_out(query, key, value, np.where(seen, 0, -np.inf).mT)
    for low, junk in itertools.product([-np.inf, LOWEST, -1e20], [np.nan, np.inf, 3e38]):
        spoilt = np.where(seen, key, junk), np.where(seen, value, junk)
        yield case([query, *spoilt, np.where(seen, 0, low).mT], expected)


def causality(queries):
    query, key, value = operands(queries)
    expected = spelt_out(query, key, value, np.where(np.tri(queries, KEYS), 0, -np.inf))
    value[:, :, queries - 1 :, 0] = key[:, :, queries:] = expected[:, :, -1, 0] = np.nan
    yield case([query, key, value], expected, causal=True)


def spans(queries):
    """Some reach beyond the keys, and the first is empty. No query sees the first or the last key."""
    query, key, value = operands(queries)
    starts = np.random.default_rng(0).integers(1, KEYS - 10, (2, queries))
    pairs, mask = np.stack([starts, starts + 9], -1), noise(2, 2, queries, KEYS)
    for own, added in (pairs, mask), (pairs[:1], 0.0), (pairs[:, :1], mask[..., :1]):
        seen = (own[:, None, :, :1] <= np.arange(KEYS)) & (np.arange(KEYS) < own[:, None, :, 1:])
        expected = spelt_out(query, key, value, np.where(seen, added, -np.inf))
        spoilt = [np.where(np.arange(KEYS)[:, None] % (KEYS - 1), x, np.nan) for x in (key, value)]
        yield case([query, *spoilt, np.asarray(added)], expected, spans=own.astype(np.int32))
    expected = spelt_out(query, key, value)
    pairs[:], pairs[:, 0], expected[:, :, 0] = (-5, 2**31 - 1), (7, 3), 0
    yield case([query, key, value], expected, spans=pairs.astype(np.int32))


def bands(queries):
    """Masks of zeros between excluded ends, as windows are, but for a gap or another number in one row."""
    query, key, value = operands(queries)
    for low, odd in itertools.product([-np.inf, LOWEST], [0, 1.5, -np.inf]):
        mask = np.where(np.tri(queries, KEYS, 11) - np.tri(queries, KEYS, 2), 0, low)
        mask[-1, queries + 5] = odd
        yield case([query, key, value, mask], spelt_out(query, key, value, mask))
    mask, expected = np.where(np.arange(KEYS) == 9, 0, LOWEST), np.delete(value, 9, 2).mean(2, keepdims=True)
    query[..., 0], key[:, :, 9, 0] = 1, -np.inf  # The only key that is seen scores below the excluded ones.
    yield case([query, key, value, mask], expected.repeat(queries, 2))


def wholly_masked_rows(queries):
    query, key, value = operands(queries)
    mask, expected = np.zeros((queries, 1)), spelt_out(query, key, value)
    mask[0], expected[:, :, 0] = -np.inf, 0
    mask[1], expected[:, :, 1] = LOWEST, value.mean(2)
    query[:, :, :2] = np.nan
    yield case([query, key, value, mask], expected)
    value[:, :, 7, 3] = expected[:, :, 1:, 3] = np.nan
    yield case([query, key, value, mask], expected)


def nans_that_no_mask_excludes(queries):
    for nan_to_zero in False, True:
        query, key, value = operands(queries)
        mask = np.where(np.arange(KEYS) == 40, -1e4, 0)
        expected = spelt_out(query, key, value, mask)
        value[1, 1, 40, 2] = expected[1, 1, :, 2] = query[0, 0, 1, 4] = key[0, 1, 40, 0] = np.nan
        expected[0, 0, 1] = expected[0, 1] = 0 if nan_to_zero else np.nan
        yield case([query, key, value, mask], expected, nan_to_zero=nan_to_zero)


CASES = [
    layouts_and_shared_heads,
    broadcasts,
    excluded_keys,
    causality,
    spans,
    bands,
    wholly_masked_rows,
    nans_that_no_mask_excludes,
]
