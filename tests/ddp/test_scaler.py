import pytest
import torch
from support.ranks import run_ranks

import instep

TRANSPORTS = pytest.mark.parametrize("env", [{}, {"INSTEP_SHM": "0"}], ids=["shm", "gloo"])


class Sam(torch.optim.Optimizer):
    """Sharpness-aware steps: climbs along the existing gradient, and descends along the one found there."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        for parameter in parameters:
            self.state[parameter]["climb"] = 0.05 * parameter.grad
            parameter += self.state[parameter]["climb"]
        with torch.enable_grad():
            loss = closure()
        for parameter in parameters:
            parameter -= self.state[parameter]["climb"] + 0.1 * parameter.grad
        return loss


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "fused": lambda parameters: torch.optim.Adam(parameters, fused=True),
    "sam": Sam,
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe"),
}


def problem():
    torch.manual_seed(0)
    return torch.nn.Linear(5, 2).double(), torch.randn(4, 12, 5).double(), torch.randn(4, 12, 2).double()


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def train(name, scaler=None):
    """With a scaler, step 1 overflows on the last rank. Without one, that step is left out."""
    model, inputs, targets = problem()
    share = slice(instep.rank(), None, instep.world_size())
    optimizer = OPTIMIZERS[name](instep.replicate(model).parameters())
    for step in range(4):
        calls = []

        def closure(step=step, calls=calls):
            calls.append(None)
            optimizer.zero_grad()
            loss = (model(inputs[step, share]) - targets[step, share]).square().mean()
            bad_call = len(calls) == (2 if name in ("sam", "lbfgs") else 1)  # after the weights have moved
            overflows = step == 1 and bad_call and instep.rank() == instep.world_size() - 1
            (scaler.scale(loss * (torch.inf if overflows else 1)) if scaler else loss).backward()
            if name == "adam":
                if scaler:
                    scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            return loss

        if not scaler and step == 1:
            continue
        if name in ("sam", "fused"):
            closure()
        arguments = () if name == "fused" else (closure,)
        if scaler:
            scaler.step(optimizer, *arguments)
            scaler.update()
        else:
            optimizer.step(*arguments)
    return flat(model)


@TRANSPORTS
def test_an_overflow_on_one_rank_skips_the_step_everywhere(env):
    def scaled():
        scalers = {name: instep.GradScaler(init_scale=1024.0) for name in OPTIMIZERS}
        return {name: (train(name, scaler), scaler.get_scale()) for name, scaler in scalers.items()}

    first, second = run_ranks(2, scaled, env=env)
    (expected,) = run_ranks(1, lambda: {name: train(name) for name in OPTIMIZERS})
    for name in OPTIMIZERS:
        assert first[name][1] == second[name][1] == 512, name
        assert torch.equal(first[name][0], second[name][0]), name
        assert torch.allclose(first[name][0], expected[name], rtol=1e-9, atol=1e-9), name


@TRANSPORTS
def test_ranks_agree_on_an_overflow_in_gradients_that_they_do_not_share(env):
    def step():
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer, scaler = torch.optim.SGD([weight], lr=1), instep.GradScaler("cpu", 8.0, growth_interval=1)
        history = []
        for factors in [(1, torch.inf, None), (1, 2, None)]:
            if factor := factors[instep.rank()]:
                scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            history.append((weight.item(), scaler.get_scale()))
        return history

    assert run_ranks(3, step, env=env) == [[(0, 4), (moved, 8)] for moved in (-1, -2, 0)]


@TRANSPORTS
@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
def test_it_works_with_accumulation_and_a_rank_without_data(env, shard):
    def accumulated():
        model, inputs, targets = problem()
        parameters = instep.replicate(model).parameters()
        optimizer = (
            instep.shard_optimizer(torch.optim.Adam, parameters) if shard else torch.optim.Adam(parameters)
        )
        scaler = instep.GradScaler(init_scale=1024.0)
        for step in range(4):
            parts = [[slice(0, 2), slice(2, 7)], [slice(7, 12)], []][instep.rank()]
            with instep.accumulate(model, parts, scaler=scaler) as window:
                for part in window:
                    loss = (model(inputs[step, part]) - targets[step, part]).square().mean()
                    factor = torch.inf if (step, instep.rank()) == (1, 1) else 1
                    window.backward(loss * factor, weight=part.stop - part.start)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return flat(model), scaler.get_scale()

    (expected,) = run_ranks(1, train, "fused")
    for weights, scale in run_ranks(3, accumulated, env=env):
        torch.testing.assert_close(weights, expected, rtol=1e-9, atol=1e-9)
        assert scale == 512


def test_a_disabled_scaler_still_averages_a_closures_loss():
    def step():
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
        return float(instep.GradScaler(enabled=False).step(optimizer, lambda: 2.0 * instep.rank()))

    assert run_ranks(2, step) == [1, 1]


def test_a_compiled_step_skips_an_overflow_everywhere_and_a_step_needs_no_gradient():
    def train():
        model = instep.replicate(torch.nn.Linear(1, 1, bias=False))
        torch.nn.init.zeros_(model.weight)
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), instep.GradScaler(init_scale=8)
        scaler.step(optimizer)
        scaler.update()

        @torch.compile(backend="eager")
        def step(x):
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        for numbers in ([1.0, float("inf")], [1.0, 3.0]):
            step(torch.tensor([numbers[instep.rank()]]))
        return model.weight.item(), scaler.get_scale()

    assert run_ranks(2, train) == [(-2, 4)] * 2
