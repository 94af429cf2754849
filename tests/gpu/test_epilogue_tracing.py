"""How arrays are found, which indices are refused, and what the errors say."""

import dataclasses
import functools
import math
import operator
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipelens.gpu.epilogue import trace_epilogue
from support.epilogues import make_epilogue
from support.host_epilogues import FakeDeviceArray

M, N = 3, 8
BIAS = np.arange(N, dtype=np.float32)
NESTED = {"layers": [types.SimpleNamespace(bias=BIAS)]}
MODULE = types.ModuleType("weights")
MODULE.bias = BIAS
ON_DEVICE = FakeDeviceArray(np.arange(N))


def add_bias(idx, v, bias=BIAS):
    return v + bias[idx[1]]


def keyword_only(idx, v, *, bias=BIAS):
    return v + bias[idx[1]]


def closure(bias):
    def recursive(idx, v, depth=2):
        return recursive(idx, v, depth - 1) if depth else v + bias[idx[1]]

    return recursive


def decorated(fn):
    @functools.wraps(fn)
    def wrapper(*args):
        with np.errstate(over="ignore"):
            return fn(*args)

    return wrapper


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    bias: np.ndarray
    shared = BIAS

    @property
    def weights(self):
        return self.bias

    def __call__(self, idx, v):
        return self.forward(idx, v)

    def forward(self, idx, v):
        assert isinstance(self, Layer) and isinstance(self.bias, np.ndarray)
        return v + self.weights[idx[1]]

    @classmethod
    def from_class(cls, idx, v):
        return v + cls.shared[idx[1]]


class Derived(Layer):
    def forward(self, idx, v):
        return super().forward(idx, v)


ROUTES = {
    "global": lambda idx, v: v + BIAS[idx[1]],
    "default": add_bias,
    "keyword default": keyword_only,
    "closure": closure(BIAS),
    "partial": functools.partial(add_bias, bias=BIAS),
    "positional partial": functools.partial(lambda bias, idx, v: v + bias[idx[1]], BIAS),
    "containers": lambda idx, v: v + NESTED["layers"][0].bias[idx[1]],
    "iteration": lambda idx, v: v + next(layer.bias[idx[1]] for layers in NESTED.values() for layer in layers),
    "module": lambda idx, v: v + MODULE.bias[idx[1]],
    "helper": lambda idx, v: add_bias(idx, v),
    "decorator": decorated(add_bias),
    "asarray": lambda idx, v: v + np.asarray(BIAS, dtype=np.float32)[idx[1]],
    "callable object": Layer(BIAS),
    "bound method": Layer(BIAS).forward,
    "class attribute": Layer.from_class,
    "super": Derived(BIAS),
    "made inside": lambda idx, v: Layer(BIAS)(idx, v),
}


@pytest.mark.parametrize("route", ROUTES)
def test_an_array_is_found_by_any_route(route):
    traced = trace_epilogue(ROUTES[route], M, N)
    assert traced.source == trace_epilogue(make_epilogue("bias", M, N), M, N).source
    (array,) = traced.arrays
    assert type(array) is np.ndarray and np.shares_memory(array, BIAS)
    assert type(BIAS) is np.ndarray and add_bias.__defaults__[0] is NESTED["layers"][0].bias is BIAS


def test_each_array_is_passed_once_and_a_device_array_as_it_is():
    traced = trace_epilogue(lambda idx, v: ON_DEVICE[idx[0]] * BIAS[idx[0]] + ON_DEVICE[1:][0] * BIAS[idx[1]], M, N)
    assert len(traced.arrays) == 2 and traced.arrays[0] is ON_DEVICE
    with pytest.raises(ValueError, match="1 pointers for 2"):
        traced.pack([0])


@pytest.mark.parametrize("name", ["erf", "erfc", "expit"])
def test_scipy_ufuncs_are_known_by_name(name):
    special = type("ufunc", (), {"resolve_dtypes": staticmethod(np.tanh.resolve_dtypes)})()
    special.__name__ = name
    traced = trace_epilogue(lambda idx, v: v.__array_ufunc__(special, "__call__", v), M, N)
    assert {"expit": "1 / (1 + exp(-value))"}.get(name, f"{name}(value)") in traced.source


@pytest.mark.parametrize(
    "fn",
    [
        lambda idx, v: BIAS[idx[1] + 1],
        lambda idx, v: BIAS[-2 - idx[1]],
        lambda idx, v: BIAS[:0][idx[0]],
        lambda idx, v: BIAS[idx[0] * 2**62 * 4 // 2**62 * 9],
        lambda idx, v: BIAS[np.arange(1, N + 1)[idx[1]]],
        lambda idx, v: BIAS[ON_DEVICE[idx[1]]],
        lambda idx, v: BIAS[np.clip(v, 0, 1).astype(int)],  # NaN passes a clip
        lambda idx, v: ON_DEVICE[1:][idx[1]],
        lambda idx, v: ON_DEVICE[N],
    ],
)
def test_an_index_that_can_leave_its_array_is_refused(fn):
    with pytest.raises(ValueError, match=r"may run from .* np.clip"):
        trace_epilogue(fn, M, N)


BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, np.maximum, np.minimum),
    *(operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift),
    lambda x, y: np.where(x > y, x, y - 1),
    lambda x, y: abs(x) - y**2,
    lambda x, y: (x * 50).astype(np.int8) + ~y,
]
EXPRESSIONS = st.recursive(
    st.sampled_from(["row", "column"]) | st.integers(-9, 9),
    lambda parts: st.tuples(st.sampled_from(BINARY), parts, parts),
    max_leaves=5,
)


def evaluate(expression, idx):
    if isinstance(expression, tuple):
        return expression[0](evaluate(expression[1], idx), evaluate(expression[2], idx))
    return idx[0] * 0 + expression if isinstance(expression, int) else idx[expression == "column"]


@settings(max_examples=300)
@given(EXPRESSIONS)
def test_index_bounds_hold_every_value_that_numpy_computes(expression):
    seen = []
    trace_epilogue(lambda idx, v: seen.append(evaluate(expression, idx).bounds) or v, M, N)
    with np.errstate(all="ignore"):
        values = evaluate(expression, tuple(np.indices((M, N))))
    assert seen[0][0] <= values.min() and values.max() <= seen[0][1]


def assigns(idx, v):
    v[v < 0] = 0


def keeps_state(idx, v):
    MODULE.last = v


def updates_a_capture(idx, v, total=ON_DEVICE):
    total += v


@pytest.mark.parametrize(
    ("fn", "error", "remedy"),
    [
        (lambda idx, v: v if v > 0 else 0, TypeError, "np.where"),
        (lambda idx, v: max(v, 0), TypeError, "np.maximum"),
        (lambda idx, v: math.exp(v), TypeError, "np.exp"),
        (lambda idx, v: v - v.max(), TypeError, "one element at a time"),
        (lambda idx, v: v / np.sum(v), TypeError, "one element at a time"),
        (lambda idx, v: np.add.reduce(v), TypeError, "one element at a time"),
        (lambda idx, v: v @ BIAS, TypeError, "matmul"),
        (lambda idx, v: v.relu(), AttributeError, "NumPy's functions"),
        (lambda idx, v: [1, 2, 3][idx[0]], TypeError, "NumPy array"),
        (lambda idx, v: np.asarray(v), TypeError, "astype"),
        (lambda idx, v: BIAS[idx], TypeError, "one integer index for each axis"),
        (lambda idx, v: BIAS[idx[1] / 2], TypeError, "use //"),
        (lambda idx, v: BIAS[v > 0], TypeError, "np.where for a mask"),
        (lambda idx, v: (ON_DEVICE * 2)[idx[1]], TypeError, "index a captured array first"),
        (lambda idx, v: 2 ** (idx[0] - 1), TypeError, "astype"),
        (lambda idx, v: v * np.complex64(1j), TypeError, "complex64"),
        (lambda idx, v: "text", TypeError, "use numbers"),
        (lambda idx, v: None, TypeError, "return the number"),
        (lambda idx, v: v + BIAS[:M], ValueError, "index it with idx"),
        (lambda idx, v: sum([v] * 5000, v), ValueError, "shorten its loops"),
        (lambda idx, v: sum(range(1000), v), ValueError, "put them in an array"),
        (assigns, TypeError, "np.where"),
        (keeps_state, TypeError, "set it before the call"),
        (updates_a_capture, TypeError, "use the result"),
        ("relu", TypeError, "pass a function"),
    ],
)
def test_what_cannot_be_traced_names_the_remedy(fn, error, remedy):
    with pytest.raises(error, match=remedy):
        trace_epilogue(fn, M, N)
