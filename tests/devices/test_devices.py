"""Loaded models follow `device=`, `.to()` and autocast."""

import pytest
import torch

import roundtrip
from roundtrip.tracer.containers import tensors_in
from tests.devices.pretend import pretend_device
from tests.devices.zoo import MODELS, PRODUCERS, file_and_input
from tests.real_files import TEN

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cuda":
        # Or else convolutions are right to three digits only.
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield torch.device("cuda", 0)
    else:
        # Its tensors are of a subclass, which saving would refuse.
        monkeypatch.setattr("roundtrip.tracer.traced_model._why_unsupported", lambda *_: None)
        # `to` cannot put such a tensor's data into a parameter, and would untie weights.
        monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
        with pretend_device() as device:
            yield device


@pytest.fixture(params=[(name, by) for name in MODELS for by in PRODUCERS], ids=", ".join)
def case(request):
    return file_and_input(*request.param)


def converted(x, dtype):
    return x.to(dtype) if x.is_floating_point() else x


def test_on_another_device(case, device):
    file, x = case
    at_home = roundtrip.load(file)
    for model in (roundtrip.load(file, device=device), roundtrip.load(file).to(device)):
        assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {device}
        result = model(x.to(device))
        assert result.device == device
        torch.testing.assert_close(result.cpu(), at_home(x), **CLOSE)
        assert roundtrip.compare(at_home, model) == []
        assert roundtrip.to_onnx(model) == roundtrip.to_onnx(at_home)
        assert roundtrip.verify(model, file, x.to(device))


def test_the_pretend_device_refuses_what_a_gpu_would():
    with pretend_device() as device:
        x = torch.ones(3, device=device)
        assert (x + torch.tensor(1))[torch.tensor([0])].tolist() == [2]
        with pytest.raises(RuntimeError, match="CPU tensor"):
            x + torch.ones(3)


def test_on_the_meta_device(case):
    file, x = case
    assert roundtrip.load(file, device="meta")(x.to("meta")).shape == roundtrip.load(file)(x).shape


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.double, 1e-5), (torch.half, 0.03), (torch.bfloat16, 0.2)]
)
def test_in_another_dtype(case, dtype, error):
    file, x = case
    model, expected = roundtrip.load(file).to(dtype), roundtrip.load(file)(x)
    result = model(converted(x, dtype))
    assert result.dtype == dtype
    torch.testing.assert_close(result.float(), expected, rtol=error, atol=error)
    assert roundtrip.compare(model, roundtrip.to_onnx(model)) == []


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_training_under_autocast(case, kind):
    file, x = case
    model, x = roundtrip.load(file, device=kind), x.to(kind)
    # torch hands a bfloat16 LSTM to oneDNN even on processors where that has no kernel for it.
    has_kernels = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    with torch.autocast(kind, torch.bfloat16), torch.backends.mkldnn.flags(has_kernels, allow_tf32=None):
        result = model(x)
    torch.testing.assert_close(result.float(), model(x), rtol=0.2, atol=0.2)
    result.float().square().sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.download
@pytest.mark.parametrize("name", TEN)
def test_real_files(name, device):
    path, inputs = TEN[name].path(), list(TEN[name].inputs(0).values())
    close = {"rtol": 0.1, "atol": 0.1} if TEN[name].quantised else {"rtol": 1e-3, "atol": 1e-3}
    with torch.no_grad():
        model = roundtrip.load(path)
        expected = tensors_in(model(*inputs))
        found = tensors_in(roundtrip.load(path, device=device)(*(x.to(device) for x in inputs)))
        torch.testing.assert_close([x.cpu() for x in found], expected, **close)
        found = tensors_in(model.double()(*(converted(x, torch.double) for x in inputs)))
        assert {x.dtype for x in found} == {torch.double}
        torch.testing.assert_close([x.float() for x in found], expected, **close)
