"""The public functions and layers on a GPU, while the default place is the CPU."""

import copy

import numpy as np
import pytest

import framework as fw
import framework.nn.functional as F
from framework import nn
from framework.core.placement import PlaceError
from tests.legacy.ops.test_forward_values import CASES
from tests.places import agree_on_both, assert_on_gpu_and_close

pytestmark = pytest.mark.filterwarnings("ignore:.* has no GPU kernel")

# These make a tensor from sizes alone, which rightly goes to the default place.
MAKE_THEIR_OWN = {"sizes", "triangle_indices"}


@pytest.mark.parametrize("name", sorted(CASES.keys() - MAKE_THEIR_OWN))
def test_a_function_keeps_to_the_place_of_its_operands(name):
    function, _, *arrays = CASES[name]
    expected = function(*map(fw.to_tensor, arrays))
    found = function(*(fw.to_tensor(x, place="gpu") for x in arrays))
    assert_on_gpu_and_close(found, expected, 1e-10)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if len(case) > 3])
def test_operands_in_two_places_are_refused(name):
    function, _, *arrays = CASES[name]
    for moved in range(len(arrays)):
        places = ["gpu" if k == moved else "cpu" for k in range(len(arrays))]
        with pytest.raises(PlaceError, match=r"gpu:0.*cpu|cpu.*gpu:0"):
            function(*map(fw.to_tensor, arrays, [None] * len(arrays), places))


BINARY = """add subtract multiply divide floor_divide remainder pow maximum minimum fmax fmin atan2
copysign heaviside hypot logaddexp xlogy equal not_equal less_than greater_equal equal_all allclose
logical_and logical_or logical_xor matmul dot outer kron dist"""


@pytest.mark.parametrize("name", BINARY.split())
def test_a_function_of_two_tensors(name):
    function = getattr(fw, name)
    x, y = (fw.rand([3], "float64") + 0.5 for _ in range(2))
    assert_on_gpu_and_close(function(x.cuda(), y.cuda()), function(x, y), 1e-13)
    # A NumPy array is no tensor, and has no place of its own.
    assert_on_gpu_and_close(function(x.cuda(), y.numpy()), function(x, y), 1e-13)
    for pair in ((x.cuda(), y), (x, y.cuda())):
        with pytest.raises(PlaceError):
            function(*pair)


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2D(2, 4, 3, padding=1),
            nn.BatchNorm2D(4),
            nn.PReLU(),
            nn.MaxPool2D(2),
            nn.Conv2DTranspose(4, 4, 3),
            nn.GroupNorm(2, 4),
            nn.AvgPool2D(2, 1),
            nn.Dropout(0.25),
            nn.Flatten(2),
        )
        self.words = nn.Embedding(7, 16, padding_idx=0)
        self.attention = nn.MultiHeadAttention(16, 2)
        self.head = nn.Sequential(nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))

    def forward(self, images, ids, labels):
        tokens = self.body(F.interpolate(images, size=[6, 6], mode="bilinear")) + self.words(ids)
        tokens = F.scaled_dot_product_attention(*[tokens.unsqueeze(2)] * 3, is_causal=True)
        logits = self.head(self.attention(tokens.squeeze(2))).mean(1)
        return F.cross_entropy(logits, labels) + F.one_hot(labels, 3).mean()


@pytest.mark.parametrize("wrap", [lambda f: f, fw.jit.to_static], ids=["eager", "compiled"])
def test_a_model_of_many_layers_gives_the_cpu_s_loss_gradients_and_statistics(wrap):
    fw.set_default_dtype("float64")
    on_cpu = Classifier()
    on_gpu = copy.deepcopy(on_cpu).to("gpu")
    batch = [fw.randn([5, 2, 5, 7]), fw.randint(7, shape=[5, 4]), fw.randint(3, shape=[5])]

    def run(model, *batch):
        fw.seed(1)
        loss = wrap(model.forward)(*batch)
        loss.backward()
        trained = [p for p in model.parameters() if not p.stop_gradient]
        gradient = nn.utils.parameters_to_vector([p.grad for p in trained])
        return loss, gradient, list(model.state_dict().values())

    assert_on_gpu_and_close(run(on_gpu, *(x.cuda() for x in batch)), run(on_cpu, *batch), 1e-10)


def field(x):
    return fw.stack([fw.sin(x[0] * x[1]), x[2], fw.ones_like(x[0])])


def energy(x):
    return (field(x) ** 2).sum()


TRANSFORMS = {
    "grad": fw.func.grad(energy),
    "grad of a constant slope": fw.func.grad(fw.sum),
    "jacrev": fw.func.jacrev(field),
    "jacfwd": fw.func.jacfwd(field),
    "jacfwd of the identity": fw.func.jacfwd(lambda x: x),
    "hessian": fw.func.hessian(energy),
    "hessian of a plane": fw.func.hessian(fw.sum),
    "laplacian": fw.func.laplacian(energy),
    "vmap": lambda x: fw.func.vmap(fw.func.grad(energy))(fw.stack([x, 2 * x])),
    "jvp": lambda x: fw.func.jvp(field, (x,), (np.ones(3),)),
    "jvp of a step": lambda x: fw.func.jvp(fw.floor, (x,), (x,)),
    "jet": lambda x: fw.func.jet(field, [x], [[x, x, x]]),
    "checkpoint": fw.func.grad(fw.func.checkpoint(energy)),
    "scan": fw.func.grad(lambda x: fw.func.scan(lambda c, y: (c * y, c + y), x[0], x)[1].sum()),
    "cond": lambda x: fw.static.nn.cond(x[0] > 0, lambda: field(x), lambda: -x),
    "while_loop": lambda x: fw.static.nn.while_loop(lambda y: y.sum() < 30, lambda y: [2 * y], [x]),
}


@pytest.mark.parametrize("wrap", [lambda f: f, fw.jit.to_static], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name, wrap):
    x = fw.to_tensor([0.3, 1.2, 0.7], "float64")
    function = TRANSFORMS[name]
    assert_on_gpu_and_close(wrap(function)(x.cuda()), function(x), 1e-12)


@pytest.mark.parametrize("name", ["Mean", "UPGrad", "PCGrad", "GradDrop"])
def test_jacobian_descent(name):
    def step(place):
        fw.seed(0)
        weight = fw.to_tensor([1.0, -2.0, 0.5], "float64", place, stop_gradient=False)
        fw.autojac.backward(field(weight) * weight)
        fw.autojac.jac_to_grad([weight], getattr(fw.autojac.aggregation, name)())
        return weight.grad

    assert_on_gpu_and_close(step("gpu"), step("cpu"), 1e-10)


@pytest.mark.parametrize("name", ["Mean", "GradDrop", "ExcessMTLWeighting"])
def test_an_aggregator_puts_an_array_in_the_default_place(name):
    matrix = np.array([[1.0, -2.0, 0.5], [-3.0, 1.0, 2.0]])
    agree_on_both(lambda: getattr(fw.autojac.aggregation, name)()(matrix))


@pytest.mark.parametrize("weights", [[1.0, -1.0, 2.0], [1.0, np.nan, 2.0], [1.0, 0.0, 0.0]])
def test_multinomial_refuses_bad_weights(weights):
    with pytest.raises(ValueError, match="no weight may be negative"):
        fw.multinomial(fw.to_tensor(weights).cuda(), 2)


def test_check_vjp_calls_python_with_tensors_in_their_own_place():
    class ScaledRamp(fw.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = scale * (x.numpy() > 0)
            return x * ctx.slope

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.slope * error

    scale = fw.to_tensor(3.0, "float64").cuda()
    x = fw.to_tensor([-1.0, 2.0], "float64").cuda()
    error = 1
    fw.testing.check_vjp(ScaledRamp.apply, [x], order=1)
    error = 1.01
    with pytest.raises(AssertionError, match="order 1"):
        fw.testing.check_vjp(ScaledRamp.apply, [x], order=1)


@pytest.mark.filterwarnings("error")
def test_a_compiled_pylayer_that_reads_its_argument_gets_it_on_the_gpu():
    class Ramp(fw.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            assert x.is_cuda
            return x * (x.numpy() > 0)

    x = fw.to_tensor([-1.0, 2.0]).cuda()
    assert_on_gpu_and_close(fw.jit.to_static(Ramp.apply)(x), np.float32([0, 2]), 0)
