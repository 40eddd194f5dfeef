"""Draw the inputs of a node, at each revision of its operator and with each type that the revision allows."""

import copy

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import roundtrip
from tests.operators.inferred import assert_inferred_types_hold
from tests.operators.runner import (
    assert_same,
    make_model,
    make_node,
    revisions,
    run_judge,
    run_rule,
    to_numpy,
    to_torch,
)

_NUMBERS = "float double float16 bfloat16 int64 int32 int16 int8 uint8 uint16 uint32 uint64 bool"
DTYPES = {
    f"tensor({name})": onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name.upper()))
    for name in _NUMBERS.split()
}


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def ints(values):
    return np.array(values, np.int64)


class Case:
    """One operator at one opset, and the means to draw its inputs."""

    def __init__(self, operator, opset, draw):
        self.operator, self.opset, self.draw = operator, opset, draw
        self.schema = onnx.defs.get_schema(operator, opset)
        self.random = np.random.default_rng(draw(st.integers(0, 2**32)))

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def flags(self, *names):
        """0 or 1 for each of these attributes that the revision has."""
        return {name: self.pick(0, 1) for name in names if name in self.schema.attributes}

    def dtype(self, formal=0):
        """A type that an input allows, given its position, or that a type variable does, given its name."""
        name = formal if isinstance(formal, str) else self.schema.inputs[formal].type_str
        allowed = {item.type_param_str: item.allowed_type_strs for item in self.schema.type_constraints}
        return self.pick(*[dtype for key, dtype in DTYPES.items() if key in allowed.get(name, [name])])

    def shape(self, min_rank=0, max_rank=4, empty=True):
        sizes = st.sampled_from([2, 3, 1, 4, 2, 3, 5] + [0] * empty)
        return self.draw(st.lists(sizes, min_size=min_rank, max_size=max_rank))

    def broadcastable(self, shape):
        return [self.pick(size, size, 1) for size in shape[self.integer(0, len(shape)) :]]

    def array(self, shape, dtype=None, largest=6):
        """Small numbers with repeats. With `largest=None`, integers from the type's whole range."""
        dtype = self.dtype() if dtype is None else np.dtype(dtype)
        if is_float(dtype):
            return np.asarray(self.random.integers(-24, 25, shape) / 8).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.random.random(shape) < 0.5)
        if largest is None:
            limits = np.iinfo(dtype)
            values = self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
            return np.asarray(values >> (self.random.integers(0, 2, shape) * (limits.bits - 4)).astype(dtype))
        return np.asarray(self.random.integers(-largest * (dtype.kind == "i"), largest + 1, shape, dtype))

    def spelt(self, axis, rank):
        """Axes may count from the end since opset 11."""
        return axis - rank * self.pick(0, 1) if self.opset >= 11 else axis

    def axis(self, rank):
        return self.spelt(self.integer(0, rank - 1), rank)

    def axes(self, rank, fewest=1):
        order = self.draw(st.permutations(range(rank)))
        return [self.spelt(axis, rank) for axis in order[: self.integer(min(fewest, rank), rank)]]

    def indices(self, shape, size, dtype=np.int64):
        return np.asarray(self.random.integers(-size * (self.opset >= 11), size, shape), dtype)

    def check(self, *inputs, moved=None, outputs=1, judge=run_judge, atol=None, dynamic=True, **attributes):
        """`moved` has the lists that are attributes in older revisions and the next inputs in newer ones."""
        for name, values in (moved or {}).items():
            if name in self.schema.attributes:
                attributes[name] = values or None
            else:
                inputs += (None if values is None else ints(values),)
        node = make_node(self.operator, inputs, outputs, **attributes)
        model, feeds = make_model(node, inputs, self.opset)
        expected = judge(copy.deepcopy(model), feeds)
        assert_same(run_rule(node, inputs, self.opset), expected, atol=atol)
        assert_inferred_types_hold(model, feeds, expected)
        self._vary(model.graph, feeds, ["dynamic"] * dynamic + ["constant", "fixed"])
        assert_same(_run_loaded(model, feeds), expected, atol=atol)

    def _vary(self, graph, feeds, variants):
        """Rules are traced at load, so what is known then matters: vary constants and dynamic axes."""
        for value in list(graph.input):
            variant = self.pick(*variants) if value.type.HasField("tensor_type") else "fixed"
            if variant == "constant":
                graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
                graph.input.remove(value)
            elif variant == "dynamic":
                for axis, size in enumerate(value.type.tensor_type.shape.dim):
                    size.dim_param = f"{value.name}_{axis}"


def _run_loaded(model, feeds):
    """The results of `load`, once they are seen to allow a backward pass."""
    inputs = [to_torch(value) for value in feeds.values()]
    floats = [
        x.requires_grad_() for x in inputs if getattr(x, "dtype", None) in (torch.float32, torch.float64)
    ]
    results = roundtrip.load(model)(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    if floats and getattr(results[0], "requires_grad", False) and results[0].numel():
        torch.autograd.grad(results[0].sum(), floats, allow_unused=True)
    return [to_numpy(result) for result in results]


def each_revision(*operators):
    """Make a property test of a function of a `Case`. The revisions share the profile's examples."""

    def make(body):
        @pytest.mark.parametrize(
            ("operator", "opset"), [(name, opset) for name in operators for opset in revisions(name)]
        )
        @settings(max_examples=settings().max_examples // 3)
        @given(data=st.data())
        def test(operator, opset, data):
            body(Case(operator, opset, data.draw))

        return test

    return make


def formula(function):
    """A judge that applies the specification's formula, for where both runtimes depart from it."""

    def judge(model, feeds):
        with np.errstate(all="ignore"):
            return [np.asarray(function(*feeds.values()))]

    return judge
