import pytest

import framework as fw


@pytest.mark.parametrize("finish", ["step", "minimize"])
def test_switched_off_it_trains_as_without(finish):
    weight = fw.create_parameter([1], default_initializer=fw.nn.initializer.Constant(3.0))
    optimizer = fw.optimizer.SGD(0.25, parameters=[weight])
    scaler = fw.amp.GradScaler(enable=False, init_loss_scaling=1024)
    with fw.amp.auto_cast(enable=False, level="O2"):
        loss = (weight**2).sum()
    scaled = scaler.scale(loss)
    scaled.backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer) if finish == "step" else scaler.minimize(optimizer, scaled)
    scaler.update()
    assert (loss.dtype, weight.item(), scaler.state_dict()) == (fw.float32, 1.5, {})


def test_switched_off_it_decorates():
    layer = fw.nn.Linear(1, 1)
    assert fw.amp.decorate(layer) is layer
    assert fw.amp.decorate([layer], "optimizer", level="O0") == ([layer], "optimizer")
    double = fw.amp.auto_cast(level="O0")(lambda x: 2 * x)
    assert [double(1), double(2)] == [2, 4]


@pytest.mark.parametrize(
    "call",
    [fw.amp.auto_cast, fw.amp.GradScaler, lambda: fw.amp.decorate(fw.nn.Linear(1, 1), level="O2")],
)
def test_switched_on_it_is_refused(call):
    with pytest.raises(NotImplementedError, match="no automatic mixed precision"):
        call()


def test_an_unknown_level():
    with pytest.raises(ValueError, match="'O3'"):
        fw.amp.auto_cast(False, level="O3")
