"""When a step ends."""

import pytest
import torch

from conformance.steps import Listener, Steps


class Log(Listener):
    """The step of each call of the model, and whether each update was skipped."""

    def __init__(self):
        self.model, self.calls, self.skips, self.ended = torch.nn.Linear(2, 2), [], [], []
        self.steps = Steps(self, [self.model])

    def loss(self):
        self.steps.model_runs()
        self.calls.append(self.steps.step)
        return self.model(torch.ones(2)).sum()

    def after_update(self, update):
        self.skips.append(bool(update.skipped))

    def step_ends(self):
        self.ended.append(self.steps.step)


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_counts_and_microbatches_share_one(fused):
    stock, log, scaler = dict(vars(torch.amp.GradScaler)), Log(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(log.model.parameters(), fused=fused)
    with log.steps:
        for factor in (1.0, 1e38, 1.0):
            for _ in range(2):
                scaler.scale(log.loss() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert (log.calls, log.skips, log.ended) == ([1, 1, 2, 2, 3, 3], [False, True, False], [1, 2, 3])
    assert log.steps.finished == 3
    assert dict(vars(torch.amp.GradScaler)) == stock


def test_inference_closures_and_another_models_optimizer_shift_no_training_step():
    log = Log()
    own, other = torch.optim.SGD(log.model.parameters()), torch.optim.SGD([torch.ones(1)])
    with log.steps:
        with torch.no_grad():
            log.loss(), log.loss()
        for _ in range(2):
            other.step(), other.step()
            own.step(lambda: (log.loss() + log.loss()).backward())
    assert (log.calls, log.ended, log.steps.finished) == ([1, 2, 1, 1, 2, 2], [1, 2, 1, 2], 2)


def test_with_no_optimizer_a_step_ends_when_gradients_are_dropped():
    log = Log()
    with log.steps:
        for _ in range(2):
            log.loss().backward(), log.loss().backward()
            log.model.zero_grad()
    assert (log.calls, log.ended, log.steps.finished) == ([1, 1, 2, 2], [1, 2], 2)
