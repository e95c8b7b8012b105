"""The observer on real training, with nothing faked, and what is inferred from its log."""

import copy

import pytest
import torch
import torch.nn.functional as F
from programs import convnet
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from normaudit.findings import Evidence, Gap, Location
from normaudit.infer import gaps, setup
from normaudit.infer.phases import Phase, Run
from normaudit.observe.events import Backward, ModelCall, OptimizerStep, Skipped
from normaudit.observe.observer import Observer
from normaudit.trace.patching import Patches


def observed(script):
    observer = Observer()
    with Patches() as patches:
        observer.install(patches)
        script()
    return Run(observer.log)


def loader(size, samples=16, **options):
    return DataLoader(TensorDataset(torch.randn(samples, 3, 8, 8), torch.randint(4, (samples,))), size, **options)


def train(model, batches, loss=F.cross_entropy, every=1, kind=torch.optim.SGD):
    optimizer = kind([p for p in model.parameters() if p.requires_grad], 0.1)
    for number, (x, y) in enumerate(batches, 1):
        loss(model(x), y).backward()
        if number % every == 0:
            optimizer.step()
            optimizer.zero_grad()


def described(run, model):
    for phase in run.phases(model):
        facts = setup.setup_of(
            run, model, phase, setup.batch_of(run, phase, list), setup.training_of(run, model, phase)
        )
        yield facts.batch_size.value, facts.loss.value, facts.optimizer.value


def test_observing_changes_nothing_and_is_undone():
    watched, batches = convnet(), list(loader(4))
    plain = copy.deepcopy(watched)
    hooks = nn.Module.__call__, torch.Tensor.backward, DataLoader.__iter__, torch.optim.Optimizer.__init__
    observed(lambda: train(watched, batches))
    train(plain, batches)
    assert all(map(torch.equal, watched.state_dict().values(), plain.state_dict().values()))
    assert hooks == (nn.Module.__call__, torch.Tensor.backward, DataLoader.__iter__, torch.optim.Optimizer.__init__)


def test_only_calls_that_reach_a_step_train():
    model = convnet()

    def script():
        model(torch.randn(7, 3, 8, 8))
        model(torch.randn(6, 3, 8, 8)).sum().backward()
        model.zero_grad()
        train(model, loader(4), every=2)
        model(torch.randn(5, 3, 8, 8)).max().backward()

    assert list(described(observed(script), model)) == [(4, "cross_entropy", "SGD")]


def test_each_phase_has_its_own_batch_loss_and_optimizer():
    model = convnet()

    def script():
        train(model, loader(8), lambda out, y: F.mse_loss(out, torch.zeros_like(out)))
        model[0].requires_grad_(False)
        train(model, loader(2), kind=torch.optim.Adam)

    assert list(described(observed(script), model)) == [(8, "mse_loss", "SGD"), (2, "cross_entropy", "Adam")]


@pytest.mark.parametrize("batches", [lambda: loader(5), lambda: list(loader(5))])
def test_the_short_last_batch_is_no_phase(batches):
    model = convnet()
    (phase,) = observed(lambda: train(model, batches())).phases(model)
    assert [call.rows for call in phase.calls] == [5, 5, 5] and phase.single_remainder


def test_a_model_that_gradients_only_pass_through_is_not_trained_by_them():
    student, critic, teacher = convnet(), nn.Sequential(nn.Linear(4, 1)), convnet()

    def loss(out, y):
        with torch.no_grad():
            target = teacher(torch.randn(4, 3, 8, 8))
        return critic(out).mean() + F.mse_loss(out, target)

    run = observed(lambda: train(student, loader(4), loss))
    assert list(run.trained) == [student] and run.supporting(critic) and run.supporting(teacher)


def test_a_skipped_line_is_a_gap_only_if_it_could_have_trained():
    model, here = convnet(), Location("train.py", 10)
    call = ModelCall(model, (here,), 4, modes={model: True}, trainable=frozenset(map(id, model.parameters())))
    trained = [call, Backward((call,), stack=(here,)), OptimizerStep(None)]
    failure = Gap(Evidence.STEP, "KeyError", Location("train.py", 20), "set it")

    def found(*events):
        run = Run([*trained, *events])
        phase = next(iter(run.phases(model)), Phase())
        return gaps.gaps_of(run, model, phase, setup.batch_of(run, phase, list), script_trains=True)

    assert found(Skipped(failure, (failure.location,), 20)) == []
    assert found(Skipped(failure, (failure.location,), 20, may_train=True)) == [failure]
    assert found(Skipped(failure, (here,), 10, may_train=True)) == []  # it had trained before it failed
