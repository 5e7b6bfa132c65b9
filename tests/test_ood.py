"""The training methods against their definitions."""

import copy
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.training import training_losses
from drone_ood.data.loading import TrainBatchSampler
from drone_ood.models.detectors.base import ClassifierOutput
from drone_ood.ood import METHODS, FeatOrth, VREx
from drone_ood.ood.baselines import challenged_logits, scale_slopes
from drone_ood.ood.feat_orth import overlap_penalty, shared_features
from tests.support import QUICK, random_batch, refusal, small_model

SMALL_STAGES = "detector.hidden=16", "detector.proposals=30", "detector.regions=16"
MODELS = [
    ("detector=gfl", "head=ceasc"),
    ("detector=retinanet", "head=ceasc"),
    ("detector=fsaf", "head=dense"),
    ("detector=retinanet", "head=querydet"),
    ("detector=faster_rcnn", "head=dense", *SMALL_STAGES),
    ("detector=cascade_rcnn", "head=ceasc", *SMALL_STAGES),
]


def two_domains():
    return random_batch((4, 6, 0, 5), (96, 96))._replace(domains=torch.tensor([0, 1, 1, 0]))


def linear_classifier(samples=12, inputs=9, classes=3):
    features, weight = torch.randn(samples, inputs), torch.randn(classes, inputs)
    rows, labels = torch.arange(classes).expand(samples, -1), torch.randint(classes, (samples,))
    return ClassifierOutput(features, weight, rows, features @ weight.T, labels, torch.zeros(samples), True)


@pytest.mark.parametrize("choice", MODELS, ids=" ".join)
def test_a_classifiers_features_make_its_logits(choice):
    model, batch = small_model(*choice), two_domains()
    output = model.forward_train(batch.images, batch.targets)
    for seen, name in zip(model.classifiers(output), model.classifier_weights(), strict=True):
        remade = F.linear(seen.features, seen.weight, model.get_parameter(name.replace("weight", "bias")))
        assert len(seen.labels) > 3
        torch.testing.assert_close(remade.gather(1, seen.rows), seen.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "choice"), list(product(METHODS, MODELS)), ids=str)
def test_every_method_trains_every_kind_of_head(name, choice):
    model = small_model(*choice)
    method = METHODS[name](
        model, 2, **{"irm": {"weight": 10}, "vrex": {"weight": 10}, "novel_domain": {"width": 4}}.get(name, {})
    )
    sum(method(model, two_domains(), 0).losses.values()).backward()
    assert all(p.grad.isfinite().all() for p in (*model.parameters(), *method.parameters()) if p.requires_grad)


@pytest.mark.parametrize("choice", [MODELS[1], MODELS[4]], ids=" ".join)
def test_irm_differentiates_the_loss_that_is_trained(choice):
    model, batch = small_model(*choice), two_domains()
    output = model.forward_train(batch.images, batch.targets)

    def loss(step):
        scales = torch.tensor([1, 1 + step, 1, 1])
        return sum(model.losses(model.with_scaled_logits(output, scales)).values()).item()

    assert loss(0.0) == pytest.approx(sum(model.losses(output).values()).item())
    assert scale_slopes(model, output)[1].item() / 4 == pytest.approx(
        (loss(0.01) - loss(-0.01)) / 0.02, rel=0.05, abs=1e-3
    )


class Logistic(torch.nn.Module):
    """Stands in for a detector. An image is 20 numbers, and each is the logit of a label that is drawn by it."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward_train(self, images, targets):
        priors, head = SimpleNamespace(layout=SimpleNamespace(batch=len(images))), SimpleNamespace(losses={})
        return SimpleNamespace(
            logits=self.gain * images[:, 0], labels=images[:, 1], priors=priors, matched_gt_idx=images, head=head
        )

    def with_scaled_logits(self, output, scales):
        return SimpleNamespace(logits=output.logits * scales[:, None], labels=output.labels)

    def for_images(self, output, chosen):
        return SimpleNamespace(logits=output.logits[chosen], labels=output.labels[chosen])

    def losses(self, output):
        return {"entropy": F.binary_cross_entropy_with_logits(output.logits, output.labels)}


@pytest.mark.parametrize("name", ["irm", "vrex"])
def test_a_penalty_is_near_zero_without_a_shift_and_not_with_one(name):
    def penalty(trust):
        """The logits are right in the first domain, and in the second they should be `trust` times as large."""
        model, batch, values = Logistic(), two_domains(), []
        method = METHODS[name](model, 2, weight=1)
        for step in range(200):
            logits = 2 * torch.randn(4, 20)
            labels = (logits * torch.tensor([1, trust])[batch.domains, None]).sigmoid().bernoulli()
            values.append(
                method(model, batch._replace(images=torch.stack([logits, labels], 1)), step).losses[name].item()
            )
        return np.mean(values[100:])

    assert penalty(1.0) < 3e-4 and penalty(0.2) > 0.03


@pytest.mark.parametrize(("step", "weight"), [(499, 1), (500, 10)])
def test_vrex_is_mean_risk_plus_weighted_variance(step, weight):
    model, batch = small_model("head=dense").eval(), two_domains()  # so that an image's outputs are its own
    parts = [(batch.images[own], batch.targets.of_images(own)) for own in (batch.domains == 0, batch.domains == 1)]
    assert parts[0][1].batch_idx.tolist() == [0] * 4 + [1] * 5
    risks, method = (
        torch.stack([sum(training_losses(model, *part).values()) for part in parts]),
        VREx(model, 3, weight=10),
    )
    method(model, batch, 0)  # so that its running risks are this batch's
    totals = sum(method(model, batch, step).losses.values()), risks.mean() + weight * risks.var(correction=0)
    torch.testing.assert_close(*totals)
    torch.testing.assert_close(*(torch.autograd.grad(total, model.head.tower(0).predictor.bias) for total in totals))
    assert method.restarts_optimizer(step) == (step == 500)


@pytest.mark.parametrize("choice", [*MODELS, ("detector=fcos", "head=dense"), ("assigner=tal",)], ids=" ".join)
def test_the_losses_of_some_images_reach_only_their_outputs(choice):
    model, batch = small_model(*choice), two_domains()
    output = model.forward_train(batch.images, batch.targets)
    torch.testing.assert_close(model.losses(model.for_images(output, batch.domains >= 0)), model.losses(output))
    total = sum(model.losses(model.for_images(output, batch.domains == 1)).values())
    first, *stages = torch.autograd.grad(total, [output.head.outputs[0], *(stage.logits for stage in output.stages)])
    assert first.flatten(1).any(1).tolist() == (batch.domains == 1).tolist()
    for gradient, stage in zip(stages, output.stages, strict=True):
        assert gradient.any(1).tolist() == (batch.domains[stage.regions.batch_idx] == 1).tolist()


def test_vrex_shows_batch_norms_what_erm_does():
    model, batch = small_model("head=dense"), two_domains()
    twin = copy.deepcopy(model)
    VREx(model, 2, weight=1)(model, batch, 0), METHODS["erm"](twin, 2)(twin, batch, 0)
    assert any("running_mean" in name for name in model.state_dict())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_rsc_mutes_the_strongest_third_of_features_in_the_hardest_third_of_samples():
    seen = linear_classifier()
    features = seen.features.clone().requires_grad_()
    gradients = torch.autograd.grad((features @ seen.weight.T)[range(12), seen.labels].sum(), features)[0]
    muted = (seen.features * (gradients < gradients.quantile(2 / 3, 1, keepdim=True))) @ seen.weight.T
    drops = (seen.logits.softmax(1) - muted.softmax(1))[range(12), seen.labels]
    want = torch.where((drops > drops.quantile(2 / 3))[:, None], muted, seen.logits)
    torch.testing.assert_close(challenged_logits(seen, 1 / 3, 1 / 3), want)


def test_the_penalty_counts_shared_features_and_pulls_them_to_zero():
    classes = torch.tensor([[0.5, -0.2, 0, 0], [0.3, 0, 5e-4, 0]], requires_grad=True)
    contexts = torch.tensor([[0, 0.4, 0.7, -0.1]])
    penalty = overlap_penalty(classes, contexts, 1e-3)
    assert penalty.item() == pytest.approx(1 / (4 * 2**0.5)) and shared_features(classes, contexts, 1e-3) == 0.25
    assert torch.autograd.grad(penalty, classes)[0].sign().tolist() == [[0, -1, 0, 0], [0, 0, 0, 0]]
    apart = overlap_penalty(classes, torch.tensor([[0, 0, 0.7, -0.1]]), 1e-3)
    assert apart == 0 and not torch.autograd.grad(apart, classes)[0].any()


def test_a_settled_model_computes_what_training_did():
    model, batch = small_model("head=dense"), two_domains()
    method = FeatOrth(model, 2, threshold=0.01)
    during = method(model, batch, 0).losses["qfl"]
    assert during != training_losses(model, batch.images, batch.targets)["qfl"]
    method.finalize(model)
    assert during == training_losses(model, batch.images, batch.targets)["qfl"]


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_gets_every_domain_in_every_batch(rank):
    domains = torch.tensor([0] * 30 + [1] * 3).numpy()
    order = TrainBatchSampler([(32, 32)] * 33, 4, 1, 0, rank, 2, domains)
    assert {tuple(domains[pick.position] for pick in batch) for batch in order} == {(0, 1)}


def test_one_domain_is_refused_except_in_a_twin(tmp_path):
    shift = "shift.source=[day]", "shift.target=[night]", "data.scenes.val=12"
    assert "two or more training domains" in refusal("train", "ood=irm", *QUICK, *shift, f"run_dir={tmp_path}")
