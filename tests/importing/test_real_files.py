"""Files from many producers, against onnxruntime: as loaded, after a training step, and saved again."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import roundtrip
from tests.importing.graphs import operators, run, session
from tests.real_files import FILES, FOUR_BIT, TEN

pytestmark = pytest.mark.download
KEPT = ("If", "Loop", "Scan", "DynamicQuantizeLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger")


def judged(runtime, inputs):
    feeds = {name: tensor.numpy() for name, tensor in inputs.items()}
    return tuple(map(torch.from_numpy, runtime.run(None, feeds)))


def in_order(runtime, inputs):
    return [inputs[item.name] for item in runtime.get_inputs()]


def largest_difference(first, second):
    return max((a - b).abs().max().item() for a, b in zip(first, second, strict=True))


def unoptimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options)


def tolerance(file):
    """1e-3, or for a quantised file twice onnxruntime's own spread.

    A difference in the last bit can round an activation the other way. So onnxruntime differs from itself
    when it does not fuse nodes, and when its float inputs move by that bit.
    """
    if not file.quantised:
        return 1e-3
    fused, plain = session(file.path()), unoptimised(file.path())
    spread = []
    for inputs in map(file.inputs, (0, 1)):
        moved = {name: x.nextafter(x + 1) if x.is_floating_point() else x for name, x in inputs.items()}
        spread.append(largest_difference(judged(fused, inputs), judged(plain, moved)))
    return 2 * max(spread)


def take_a_step(model, inputs):
    """Returns how many parameters had a gradient."""
    sum(output.float().square().mean() for output in run(model.train(), *inputs)).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    assert all(gradient.isfinite().all() for gradient in gradients)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), 1e-4).step()
    model.eval().zero_grad()
    return len(gradients)


def assert_same_interface(saved, original):
    for new, old in zip(
        [*saved.graph.input, *saved.graph.output], [*inputs_of(original), *original.graph.output]
    ):
        assert (new.name, new.type.tensor_type.elem_type) == (old.name, old.type.tensor_type.elem_type)
    assert header(saved) == header(original)
    assert saved.opset_import[0].version == next(
        item.version for item in original.opset_import if not item.domain
    )
    assert {item.key: item.value for item in original.metadata_props}.items() <= {
        item.key: item.value for item in saved.metadata_props
    }.items()


def header(proto):
    return proto.doc_string, proto.domain, proto.model_version, proto.graph.name or "main"


def inputs_of(proto):
    stored = {item.name for item in proto.graph.initializer}
    return [item for item in proto.graph.input if item.name not in stored]


@pytest.mark.parametrize("name", FILES)
def test_a_real_file_runs_trains_and_is_saved_again(name, tmp_path):
    file, first, second = FILES[name], tmp_path / "first.onnx", tmp_path / "second.onnx"
    runtime, model, allowed = session(file.path()), roundtrip.load(file.path()), tolerance(file)
    examples = [file.inputs(size) for size in (0, 1)]

    def assert_agrees(runtime):
        for inputs in examples:
            with torch.no_grad():
                outputs = run(model, *in_order(runtime, inputs))
            torch.testing.assert_close(outputs, judged(runtime, inputs), rtol=0, atol=allowed)

    assert_agrees(runtime)
    if not file.quantised:
        trained = take_a_step(model, in_order(runtime, examples[1]))
        assert trained == len(list(model.parameters())) or (trained and file.partly_trained)

    roundtrip.save(model, first)
    onnx.checker.check_model(first, full_check=True)
    assert_agrees(session(first))
    saved, original = onnx.load(first), onnx.load(file.path())
    assert_same_interface(saved, original)
    assert set(KEPT).intersection(operators(saved.graph)) == set(KEPT).intersection(operators(original.graph))
    if name in TEN:
        for new, old in zip(saved.graph.input, inputs_of(original), strict=True):
            for ours, theirs in zip(
                new.type.tensor_type.shape.dim, old.type.tensor_type.shape.dim, strict=True
            ):
                assert ours.dim_value == max(theirs.dim_value, 0)
                assert theirs.dim_param in (ours.dim_param, "", "?")

    back = roundtrip.load(first)
    assert roundtrip.compare(back, model) == []
    roundtrip.save(back, second)
    assert second.read_bytes() == first.read_bytes()


@pytest.mark.parametrize("name", [name for name, file in FILES.items() if not file.quantised])
def test_a_real_file_trains_on_silent_rows_and_stays_finite(name):
    file = FILES[name]
    model, inputs = roundtrip.load(file.path()).train(), file.inputs(1)
    # Lengths, rates and scales are settings, not data. A file that takes one row gets the two kinds in turn.
    data = [key for key, x in inputs.items() if x.ndim > 1]
    silent = inputs | {key: inputs[key].index_fill(0, torch.tensor(0), 0) for key in data}
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    for step in range(20):
        batch = inputs if step % 2 and len(inputs[data[0]]) == 1 else silent
        outputs = model(**batch)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        assert all(output.isfinite().all() for output in outputs)
        optimiser.zero_grad()
        sum((output.float() - 0.5).square().mean() for output in outputs).backward()
        optimiser.step()
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    ("name", "fixed", "learnt"),
    [("silero", 2, 28), ("silero-4", 2, 80), ("yolov8", 1, 126), ("basic-pitch", 19, 12)],
)
def test_a_real_files_fixed_filters_do_not_train(name, fixed, learnt):
    model = roundtrip.load(FILES[name].path())
    filters = [module.weight for module in model.modules() if isinstance(module, nn.Conv1d | nn.Conv2d)]
    assert (sum(not weight.requires_grad for weight in filters), len(list(model.parameters()))) == (
        fixed,
        learnt,
    )


def test_each_int8_layer_gives_onnxruntimes_result_on_onnxruntimes_input():
    """No rounding adds up here, so this can be strict."""
    file = FILES["minilm-int8"]
    proto, model = onnx.load(file.path()), roundtrip.load(file.path(), fuse=False)
    sources = {node.output[0]: node.input[:1] for node in proto.graph.node}
    scopes = {
        node.name.rpartition("/")[0]: sources[node.input[0]][0]
        for node in proto.graph.node
        if node.op_type == "MatMulInteger"
    }
    names = sorted({*scopes.values(), *(f"{scope}/Add_output_0" for scope in scopes)})
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = dict(zip(names, judged(unoptimised(proto.SerializeToString()), file.inputs(1))[1:], strict=True))
    assert len(scopes) == 36
    for scope, source in scopes.items():
        layer = model.get_submodule(scope[1:].replace("/", "."))
        torch.testing.assert_close(layer(values[source]), values[f"{scope}/Add_output_0"])


@pytest.mark.parametrize("name", FILES | FOUR_BIT)
def test_a_real_file_is_saved_again_valid_and_no_larger(name, tmp_path):
    original, saved = (FILES | FOUR_BIT)[name].path(), tmp_path / "saved.onnx"
    roundtrip.save(roundtrip.load(original), saved, check=False)
    onnx.checker.check_model(saved, full_check=True)
    session(saved)
    assert saved.stat().st_size <= 1.05 * original.stat().st_size


@pytest.mark.parametrize("name", FOUR_BIT)
def test_a_four_bit_file_is_saved_again_in_four_bits(name, tmp_path):
    file, first, second = FOUR_BIT[name], tmp_path / "first.onnx", tmp_path / "second.onnx"
    model = roundtrip.load(file.path())
    roundtrip.save(model, first)
    onnx.checker.check_model(first, full_check=True)

    def packed(path):
        stored = onnx.load(path).graph.initializer
        codes = onnx.TensorProto.INT4, onnx.TensorProto.UINT4
        return sorted((item.data_type, item.dims[:]) for item in stored if item.data_type in codes)

    assert packed(first) == packed(file.path()) != []
    # Fused, onnxruntime would round the activations to 8 bits.
    runtime, again = unoptimised(file.path()), unoptimised(first)
    for inputs in map(file.inputs, (0, 1)):
        with torch.no_grad():
            outputs = run(model, *in_order(runtime, inputs))
        for found in (outputs, judged(again, inputs)):
            torch.testing.assert_close(found, judged(runtime, inputs), rtol=0, atol=1e-3)
    roundtrip.save(roundtrip.load(first), second)
    assert second.read_bytes() == first.read_bytes()


@pytest.mark.parametrize(("name", "exact"), [("minilm-int8", "minilm"), ("captcha-int8", "captcha-int8")])
def test_a_quantised_file_comes_back_as_trainable_layers(name, exact):
    model, runtime = roundtrip.load(FILES[name].path(), dequantize=True), session(FILES[exact].path())
    inputs = FILES[name].inputs(1)
    (output,), (expected,) = run(model, *in_order(runtime, inputs)), judged(runtime, inputs)
    assert torch.cosine_similarity(output.flatten(), expected.flatten(), 0) > 0.98
    assert take_a_step(model, in_order(runtime, inputs)) == len(list(model.parameters()))
    assert not set(KEPT).intersection(operators(roundtrip.to_onnx(model).graph))
    if name != exact:
        assert model.state_dict().keys() == roundtrip.load(FILES[exact].path()).state_dict().keys()
