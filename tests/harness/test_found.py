"""Each fault that the harness has found, cut down."""

import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import roundtrip
from roundtrip.testing import assert_imports, assert_roundtrip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:axis .* is fixed")


class Using(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


def decoder(**settings):
    layer = nn.TransformerDecoderLayer(3, 3, 2, **settings)
    return Using(
        nn.TransformerDecoder(layer, 1, nn.LayerNorm(3)), lambda layer, x: layer(x, x.flip(-1).cos())
    )


def ctc(layer, x):
    ones = torch.ones_like(x[0, :, 0]).long()
    return layer(x.log_softmax(2), ones[:, None], ones, ones)


# The model, the shape of its example, and the opset. The first axis is checked at another size too.
MODELS = {
    "a norm over one value": lambda: (nn.LayerNorm(1), (1, 1, 1), 20),
    "a list whose first item leaves no node": lambda: (
        nn.Sequential(nn.Dropout2d(), nn.Conv2d(1, 2, 1), nn.Dropout2d(), nn.Sequential(nn.Dropout())),
        (1, 1, 4, 4),
        20,
    ),
    "a cloned decoder layer, whose activation torch replaces": lambda: (
        decoder(activation=nn.SiLU()),
        (2, 2, 3),
        20,
    ),
    "a cell at a batch of one": lambda: (Using(nn.RNNCell(4, 4), lambda f, x: f(x, f(x))), (1, 4), 20),
    "attention with narrower keys at a batch of one": lambda: (
        Using(
            nn.MultiheadAttention(4, 1, kdim=1, vdim=2, batch_first=True),
            lambda f, x: f(x, x[..., :1], x[..., :2])[0],
        ),
        (1, 5, 4),
        20,
    ),
    "a loss whose kernel is special at a batch of one": lambda: (
        Using(
            nn.MultiLabelMarginLoss(reduction="none"), lambda f, x: f(x, (x > 0).long() - 1).reshape(-1, 1)
        ),
        (1, 4),
        20,
    ),
    "class weights that broadcast": lambda: (
        Using(
            nn.MultiLabelSoftMarginLoss(torch.linspace(0.5, 2, 3)), lambda f, x: f(x, x.sigmoid().detach())
        ),
        (2, 1),
        20,
    ),
    "output padding past the stride": lambda: (
        nn.ConvTranspose1d(1, 4, 2, output_padding=1, dilation=2),
        (3, 1, 4),
        20,
    ),
    "a 2-D global pool of five axes": lambda: (nn.AdaptiveAvgPool2d(1), (3, 3, 2, 3, 2), 20),
    "a window that overhangs its input": lambda: (
        Using(
            nn.LPPool2d(2, (3, 1), ceil_mode=True),
            lambda f, x: (y := f(x.abs())).gather(-1, y.argmin(-1, True)),
        ),
        (1, 1, 2, 2),
        9,
    ),
    "unpooling at a size of one": lambda: (
        Using(nn.MaxUnpool3d(1), lambda f, x: f(*F.max_pool3d(x, 1, return_indices=True))),
        (1, 1, 1, 6, 1),
        20,
    ),
    "CTCLoss": lambda: (Using(nn.CTCLoss(), ctc), (2, 3, 4), 20),
    "CrossMapLRN2d": lambda: (nn.CrossMapLRN2d(2), (1, 3, 3, 3), 20),
    "FractionalMaxPool2d": lambda: (nn.FractionalMaxPool2d(2, output_size=1), (1, 2, 3, 6), 20),
    "fractional pooling by a ratio, along a dynamic axis": lambda: (
        Using(nn.FractionalMaxPool2d((2, 1), output_ratio=0.5), lambda f, x: f(x[None])),
        (4, 3),
        20,
    ),
    "TripletMarginWithDistanceLoss": lambda: (
        Using(nn.TripletMarginWithDistanceLoss(), lambda f, x: f(x, x.cos(), x.sin() + 1)),
        (3, 2),
        20,
    ),
    "AdaptiveLogSoftmaxWithLoss": lambda: (
        Using(nn.AdaptiveLogSoftmaxWithLoss(4, 4, [2]), lambda f, x: f(x, x.argmax(1)).loss),
        (3, 4),
        20,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_model(name):
    model, shape, opset = MODELS[name]()
    assert_roundtrip(model, torch.randn(shape), others=[torch.randn(shape[0] + 1, *shape[1:])], opset=opset)


def test_fractional_pooling_of_bfloat16():
    assert_roundtrip(nn.FractionalMaxPool2d(1, output_size=2), torch.randn(2, 2, 6).bfloat16())


def test_float16_norms_that_crashed_onnxruntime():
    model = Using(decoder(norm_first=True), lambda f, x: f(x * (x > 0))).half()
    assert_roundtrip(model, torch.randn(3, 2, 3).half(), opset=11)


@pytest.mark.parametrize("layer", [nn.Hardswish, nn.Tanhshrink, nn.Dropout])
def test_bfloat16_before_it_existed(layer):
    with pytest.raises(roundtrip.RoundtripError, match="lowest opset that works is 13"):
        roundtrip.to_onnx(layer(), torch.randn(2, 3).bfloat16(), opset=11)


def test_resizing_a_layer_whose_weight_is_read_again():
    tied = Using(nn.Linear(4, 4), lambda f, x: f(x) @ f.weight)
    model = nn.Sequential(nn.Linear(2, 4), tied, nn.Linear(4, 2))
    roundtrip.edit.resize(model, "1.layer", 8, example=torch.randn(3, 2))
    assert tied.layer.weight.shape == (8, 4)


# The nodes from `x` to `y`. The first and last axes of `x` are dynamic.
GRAPHS = {
    "an instance norm of one value": """
        ones = Constant<value = float[2] {1, 2}>()
        single = ReduceMax<axes = [2]>(x)
        y = InstanceNormalization(single, ones, ones)""",
    "a reduction after Resize": """
        scales = Constant<value = float[3] {1, 1, 1.5}>()
        large = Resize<coordinate_transformation_mode = "asymmetric", mode = "linear">(x, "", scales)
        y = ReduceLogSumExp<axes = [1]>(large)""",
    "a recurrent layer after Resize": """
        scales = Constant<value = float[3] {1.5, 1, 1}>()
        w = Constant<value = float[1, 1, 1] {0.5}>()
        large = Resize<coordinate_transformation_mode = "asymmetric", mode = "linear">(x, "", scales)
        narrow = ReduceMean<axes = [2]>(large)
        all, y = RNN<hidden_size = 1>(narrow, w, w)""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(name):
    header = '<ir_version: 8, opset_import: ["" : 14]> g (float[n, 2, w] x) => (float[?, ?, ?] y)'
    proto = onnx.parser.parse_model(f"{header} {{ {GRAPHS[name]} }}")
    assert_imports(proto, [torch.randn(2, 2, 4)], others=[[torch.randn(3, 2, 5)]])


@pytest.mark.parametrize("affine", [False, True])
def test_a_group_norm_with_one_channel_a_group(affine):
    assert_roundtrip(nn.GroupNorm(3, 3, 0.1, affine), torch.randn(2, 3, 6), others=[torch.randn(2, 3, 1)])


def test_fractional_pooling_under_autocast_leaves_its_axes_dynamic():
    pool = nn.FractionalMaxPool3d(1, output_ratio=0.5)

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return pool(x).float()

    file = roundtrip.to_onnx(forward, torch.randn(2, 2, 2, 3, 2))
    assert all(dim.dim_param for dim in file.graph.input[0].type.tensor_type.shape.dim[2:])


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_of_dynamic_sizes_keeps_an_old_opset(padding):
    proto = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 9]> g (float[n, 1, h, w] x) => (float[?, ?, ?, ?] y)
        <float[1, 1, 2, 3] weight = {{1, 2, 3, 4, 5, 6}}>
        {{ y = Conv<auto_pad = "{padding}", strides = [2, 2]>(x, weight) }}""")
    assert_imports(proto, [torch.randn(2, 1, 3, 5)], others=[[torch.randn(1, 1, 4, 6)]])


def test_dynamic_axes_of_size_one_beside_one_that_has_to_be():
    layer = nn.Bilinear(1, 1, 3)
    assert_roundtrip(lambda x: layer(x, x.cos()), torch.randn(2, 1, 1), others=[torch.randn(3, 2, 1)])


def test_channel_shuffle_leaves_an_axis_that_pooling_made_one_dynamic():
    model = nn.Sequential(nn.AvgPool2d(2), nn.ChannelShuffle(1))
    assert_roundtrip(model, torch.randn(3, 2, 3, 3), others=[torch.randn(1, 2, 4, 6)])


def test_a_counting_batch_norm_under_autocast():
    layer = nn.SyncBatchNorm(4, momentum=None)

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x).float()

    assert_roundtrip(forward, torch.randn(2, 4, 3))


def test_a_spelt_out_norm_over_a_length_of_one():
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 14]> g (float[n, 2, t] x) => (float[?, ?, ?] y)
        <float[2, 1] w = {2, 3}, float[2, 1] b = {1, -1}, float two = {2}, float eps = {0.125}> {
            mean = ReduceMean<axes = [-1]>(x)
            centred = Sub(x, mean)
            square = Pow(centred, two)
            variance = ReduceMean<axes = [-1]>(square)
            padded = Add(variance, eps)
            spread = Sqrt(padded)
            normed = Div(centred, spread)
            scaled = Mul(normed, w)
            y = Add(scaled, b)
        }""")
    assert_imports(proto, [torch.randn(2, 2, 3)], others=[[torch.randn(2, 2, 1)]])


def test_the_sign_of_a_cancelled_difference_is_no_false_alarm():
    assert_roundtrip(lambda x: nn.functional.tanhshrink(x) > 0, torch.linspace(-1e-4, 1e-4, 9))


def test_half_precision_in_place_is_no_false_alarm():
    layer = nn.Hardswish(inplace=True)
    assert_roundtrip(lambda x: layer(x.clone()).float(), torch.randn(5, 3).half())


def test_a_group_norm_of_dynamic_channels():
    examples = [torch.randn(2, 1), torch.randn(2, 2)]
    layer = nn.GroupNorm(1, 1, 0.1, affine=False)
    assert_roundtrip(layer, examples[0], others=examples[1:], examples=examples[1:])


@pytest.mark.filterwarnings("ignore:axis 1 of `x` is fixed")
def test_broadcasting_fixes_only_the_axis_that_it_stretches():
    assert_roundtrip(lambda x: x[:, -1] * x, torch.randn(3, 1, 1), others=[torch.randn(4, 1, 2)])


def test_a_size_that_is_one_only_inside_a_kernel_stays_dynamic():
    def patches(x):
        return torch.nn.functional.unfold(x, (3, 1)).flip(-1)

    example, other = torch.randn(2, 2, 3, 4), torch.randn(2, 2, 5, 4)
    assert_roundtrip(patches, example, others=[other], shapes=[("batch", 2, "height", 4)], opset=9)


def test_a_group_norm_on_an_example_with_axes_of_one():
    layer = nn.GroupNorm(5, 5, affine=False)
    with warnings.catch_warnings(action="ignore"):
        assert_roundtrip(layer, torch.randn(1, 5, 5, 1), others=[torch.randn(2, 5, 8, 1)])
