import contextlib
import copy
import random

import pytest
import torch
from support.oracle import Fails, assert_same_as_one_process, both_transports, fit, mlp, rows_of, sgd
from support.ranks import run_ranks
from torch import nn

import instep

every_mode = pytest.mark.parametrize("sync", ["last", "every", "after"])


def microbatches_of(rank, step):
    """Up to three, of up to five items. Some are empty, some are bad, and at step 3 no rank has any."""
    rng = random.Random(f"{rank} {step}")
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    count = 0 if step == 3 else rng.randrange(4)
    return [
        (torch.randn(rng.randrange(6), 6, generator=generator), rng.random() < 0.2, rng.randrange(2))
        for _ in range(count)
    ]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = mlp(6, 8, 6)
        self.table = nn.Embedding(4, 6, sparse=True)
        self.head = nn.Linear(6, 6)

    def forward(self, x, route):
        y = self.trunk(x + self.table((x[:, 0] > 0).long()))
        return ((self.head(y) if route else y) - 1).square().mean()


def accumulate(s, model, step, **options):
    if not s.is_oracle:
        with instep.accumulate(model, microbatches_of(instep.rank(), step), **options) as window:
            for x, bad, route in window:
                if not bad:
                    window.backward(model(x, route), weight=len(x))
        return window.total_weight
    good = [
        (x, route) for rank in s.ranks for x, bad, route in microbatches_of(rank, step) if len(x) and not bad
    ]
    total = sum(len(x) for x, _ in good)
    if good:
        (sum(model(x, route) * len(x) for x, route in good) / total).backward()
    return float(total)


@both_transports
@every_mode
@pytest.mark.parametrize("nproc", [1, 3])
def test_the_gradient_is_the_mean_over_all_items(env, sync, nproc):
    def train(s):
        model = s.replicate(Model())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        totals = []
        for step in range(24):
            totals.append(accumulate(s, model, step, sync=sync))
            # Now and then two windows go into one step.
            if step % 5:
                optimizer.step()
                optimizer.zero_grad(set_to_none=step % 4 > 0)
        return model.state_dict(), totals

    assert_same_as_one_process(train, env, nproc)


@both_transports
@every_mode
def test_streams_of_unequal_length_with_a_short_last_window(env, sync):
    def train(s):
        model = s.replicate(mlp())
        optimizer = sgd(model)
        streams = [[rows_of(rank, n)[: 1 + n % 3] for n in range([5, 0, 2][rank])] for rank in s.ranks]
        if s.is_oracle:
            joined = [torch.cat([x for stream in streams for x in stream[n : n + 2]]) for n in (0, 2, 4)]
            return fit(model, lambda step: model(joined[step]).square().mean(), 3, optimizer)
        for microbatches in instep.windows(iter(streams[0]), size=2):
            with instep.accumulate(model, microbatches, sync=sync) as window:
                for x in window:
                    window.backward(model(x).square().mean(), len(x))
            optimizer.step()
            optimizer.zero_grad()
        return model

    assert_same_as_one_process(train, env, nproc=3)


@both_transports
@every_mode
def test_one_item_against_nine(env, sync):
    def gradient():
        model = instep.replicate(nn.ParameterList([torch.zeros(())]))
        targets = torch.zeros(9) if instep.rank() else torch.tensor([10.0])
        with instep.accumulate(model, [targets], sync=sync) as window:
            for batch in window:
                window.backward((model[0] - batch).square().mean() / 2, weight=torch.tensor(len(batch)))
        return model[0].grad.item()

    assert run_ranks(2, gradient, env=env) == [-1, -1]


@both_transports
@every_mode
def test_two_models_two_passes_a_microbatch_and_gradients_from_before(env, sync):
    def train(s):
        first, second = s.replicate(mlp(6, 6)), s.replicate(mlp())
        optimizer = sgd(first, second)
        for step in range(4):
            if step % 2 and 1 in s.ranks:
                with s.no_sync(first):
                    (first[0].weight.sum() / len(s.ranks)).backward()
            batches = [s.batch(step), s.batch(step + 9)]
            if s.is_oracle:
                x = torch.cat(batches)
                (second(first(x)).square().mean() * 0.75 + first(x).mean() * 0.25).backward()
            else:
                with instep.accumulate([first, second], batches, sync=sync) as window:
                    for x in window:
                        window.backward(second(hidden := first(x)).square().mean(), 3, retain_graph=True)
                        window.backward(hidden.mean())
            optimizer.step()
            optimizer.zero_grad()
        return nn.ModuleList([first, second])

    assert_same_as_one_process(train, env)


@both_transports
@every_mode
def test_a_rank_whose_first_backward_fails_skips_that_microbatch(env, sync):
    def train(s):
        model = s.replicate(mlp())
        optimizer = sgd(model)
        for step in range(4):
            if s.is_oracle:
                model(s.batch(step)[: 4 if step % 2 else 8]).square().mean().backward()
            else:
                with instep.accumulate(model, [s.batch(step)], sync=sync) as window:
                    for x in window:
                        hidden = Fails.apply(model[:2](x)) if step % 2 and instep.rank() else model[:2](x)
                        with contextlib.suppress(ValueError):
                            window.backward(model[2:](hidden).square().mean(), len(x))
            optimizer.step()
            optimizer.zero_grad()
        return model

    assert_same_as_one_process(train, env)


@both_transports
@every_mode
def test_gradients_without_a_weight_drop_the_window_on_every_rank(env, sync):
    def check():
        model = instep.replicate(mlp())
        x = torch.ones(2, 6)

        def second_pass_fails(window):
            window.backward(model(x).sum())
            with contextlib.suppress(ValueError):
                window.backward(model[2:](Fails.apply(model[:2](x))).sum())

        for misuse in (second_pass_fails, lambda window: model(torch.ones(6)).sum().backward()):
            with (
                pytest.raises(instep.InstepError, match="on rank 1 without a weight"),
                instep.accumulate(model, [x, x], sync=sync) as window,
            ):
                misuse(window) if instep.rank() else [window.backward(model(x).sum()) for x in window]
            assert all(param.grad is None for param in model.parameters())
        with instep.accumulate(model, [x], sync=sync) as window:
            if instep.rank() and sync != "every":
                second_pass_fails(window)
                model.zero_grad()
            window.backward(model(x).sum())
        alone = copy.deepcopy(model)
        alone(x).sum().backward()
        torch.testing.assert_close(model[0].weight.grad, alone[0].weight.grad)

    run_ranks(2, check, env=env)


@both_transports
@pytest.mark.parametrize("nproc", [1, 2])
def test_torchs_scaler_skips_an_overflow_on_all_ranks(env, nproc):
    def train(s):
        model = s.replicate(mlp().float())
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
        for step in range(4):
            # Only the first rank has data.
            x = s.batch(step).float()[:4] * (torch.inf if step == 1 else 1)
            if s.is_oracle:
                scaler.scale(model(x).square().mean()).backward()
            else:
                with instep.accumulate(
                    model, x.split([1, 3]) if instep.is_main() else [], scaler=scaler
                ) as window:
                    for part in window:
                        window.backward(model(part).square().mean(), len(part))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2**15
        return model

    assert_same_as_one_process(train, env, nproc, tolerance=1e-5)


@both_transports
def test_huge_weights_fit_on_a_float16_wire(env):
    def train(s):
        model = s.replicate(mlp(), comm_dtype=torch.float16)
        optimizer = sgd(model)
        for step, weight in enumerate([1e7, 1, 1e7, 1e7, 1e-3]):
            if s.is_oracle:
                model(s.batch(step)).square().mean().backward()
            else:
                with instep.accumulate(model, [s.batch(step)]) as window:
                    for x in window:
                        window.backward(model(x).square().mean(), weight)
            optimizer.step()
            optimizer.zero_grad()
        return model

    assert_same_as_one_process(train, env, tolerance=1e-3)


def test_misuse_is_explained():
    def check():
        model = mlp()
        with pytest.raises(instep.InstepError, match=r"instep\.replicate"):
            instep.accumulate(model, [])
        instep.replicate(model)
        loss = model(torch.ones(6)).sum()
        with pytest.raises(instep.InstepError, match="'last', 'every' or 'after'"):
            instep.accumulate(model, [], sync="never")
        with pytest.raises(instep.InstepError, match="list of microbatches"):
            instep.accumulate(model, torch.ones(3, 6))
        with pytest.raises(instep.InstepError, match="not open"):
            instep.accumulate(model, []).backward(loss)
        with instep.accumulate(model, []) as window:
            for weight in (-1, torch.nan, "many", torch.ones(2)):
                with pytest.raises(instep.InstepError, match="weight is"):
                    window.backward(loss, weight)
            with pytest.raises(instep.InstepError, match="after the `with` block"):
                sgd(model).step()
            with pytest.raises(instep.InstepError, match="one at a time"), instep.accumulate(model, []):
                pass

    run_ranks(2, check)


@both_transports
def test_gradients_set_by_hand_before_a_window_are_averaged(env):
    def gradient():
        model = instep.replicate(nn.Linear(1, 1, bias=False))
        model.weight.grad = torch.full((1, 1), 10.0 * instep.rank())
        with instep.accumulate(model, [torch.ones(1)]) as window:
            for x in window:
                window.backward(model(x).sum())
        return model.weight.grad.item()

    assert run_ranks(2, gradient, env=env) == [6, 6]
