"""Built from the config folder, so that a new choice is covered without a new test."""

from itertools import product

import pytest
import torch
from omegaconf import OmegaConf

from benchmarks.subjects import config, save
from benchmarks.training import training_losses
from drone_ood.api.run_folder import effective
from drone_ood.config.composition import CONF
from drone_ood.config.request import Request
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.models.build import build_model
from drone_ood.settings import Part
from drone_ood.training.optimizers import OPTIMIZERS
from tests.support import OPEN, QUICK, random_batch, read_json, rebuild, refusal, run

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choices(group):
    return [f"{group}={path.stem}" for path in sorted((CONF / group).rglob("*.yaml"))]


def case(*values, slow):
    return pytest.param(*values, marks=[pytest.mark.acceptance] * slow)


PAIRS = [
    case(detector, head, slow=detector != "detector=gfl" and head != "head=ceasc")
    for detector, head in product(choices("detector"), choices("head"))
]
VARIANTS = [
    case(choice, slow=any(size in choice for size in ("101", "152", "swin_s", "_resnext", "_resnet50")))
    for group in ("row", "mask", "assigner", "backbone", "neck", "recipe")
    for choice in choices(group)
]


@pytest.mark.parametrize(("detector", "head"), PAIRS)
def test_every_pair_trains_saves_loads_and_predicts(tmp_path, detector, head):
    # Two steps settle neither scores, masks nor batch norms, and a deep tower then throws every box out of the image.
    lenient = "detector.min_score=0", "head.depth=1", *((OPEN, "head.threshold=0.05") if head == "head=ceasc" else ())
    run("train", *QUICK, detector, head, *lenient, f"run_dir={tmp_path / 'run'}")
    run("eval", f"ckpt={tmp_path / 'run'}", f"run_dir={tmp_path / 'eval'}")
    assert read_json(tmp_path / "eval/metrics.json") == pytest.approx(read_json(tmp_path / "run/metrics.json"))
    assert read_json(tmp_path / "eval/results/detections.json")
    assert (tmp_path / "run/plots/similarity.png").exists() == (head == "head=ceasc")


@pytest.mark.parametrize("choice", VARIANTS)
def test_every_variant_trains_saves_loads_and_predicts(tmp_path, choice):
    needs = ["mask=guided"] if choice == "neck=sparse_p2" else []
    chosen = config("data=demo", choice, *needs, "width=32", "detector.min_score=0")
    batch = random_batch((3, 0), (160, 96))
    model = build_model(chosen, 3, download=False).to(DEVICE)
    targets = type(batch.targets)(*(part.to(DEVICE) for part in batch.targets))
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
        sum(training_losses(model, batch.images.to(DEVICE), targets).values()).backward()
    idle = "backbone." if chosen.backbone.name == "supernet" else ()  # it runs only its chosen operations
    trained = [p for name, p in model.named_parameters() if p.requires_grad and not name.startswith(idle)]
    assert all(p.grad is not None and p.grad.isfinite().all() for p in trained)
    Part(name=chosen.optimizer.name, options={"lr": 1e-5}).build(OPTIMIZERS, trained, False).step()
    save(model, chosen, tmp_path / "model.ckpt")
    before, after = (TorchPredictor(each, DEVICE)(batch) for each in (model, rebuild(tmp_path / "model.ckpt")))
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize("detector", choices("detector"))
@pytest.mark.parametrize("counts", [(0, 0), (900, 1)])
def test_awkward_batches_give_finite_losses(detector, counts):
    model, batch = build_model(config("data=demo", detector), 3), random_batch(counts, (128, 128))
    targets = batch.targets._replace(ignored=torch.tensor([[0.0, 0, 128, 128]]), ignored_batch_idx=torch.tensor([1]))
    sum(training_losses(model, batch.images, targets).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("detector", choices("detector"))
def test_an_empty_mask_finds_nothing(detector):
    model = build_model(config("data=demo", detector, "detector.min_score=0"), 3)
    model.head.tower(0).mask.bias.data.fill_(-1e4)
    assert [len(found.detections.scores) for found in TorchPredictor(model, DEVICE)(random_batch())] == [0, 0]


@pytest.mark.parametrize("experiment", choices("experiment"))
@pytest.mark.parametrize("recipe", ["data=demo", "size=small"])
def test_every_experiment_composes_with_any_recipe(experiment, recipe):
    overlay = OmegaConf.load(CONF / f"{experiment.replace('=', '/')}.yaml")
    grid = OmegaConf.select(overlay, "hydra.sweeper.params", default={})
    jobs = list(product(*([f"{key}={value}" for value in values.split(",")] for key, values in grid.items())))
    jobs = jobs[:: 5 if len(jobs) > 20 else 1]
    configs = (Request("train", ["data=visdrone", experiment, recipe, *job], sweep=True).resolve() for job in jobs)
    distinct = {str(effective(each)) for each in configs}
    assert len(distinct) == len(jobs)


@pytest.mark.parametrize(("detector", "assigner"), list(product(choices("detector"), choices("assigner"))))
def test_every_detector_learns_from_every_assigner(detector, assigner):
    model, batch = build_model(config("data=demo", detector, assigner), 3), random_batch((5, 4), (128, 128))
    output = model.forward_train(batch.images, batch.targets)
    image, prior = (output.matched_gt_idx >= 0).nonzero().T
    assert len(image) > 1 and torch.equal(batch.targets.batch_idx[output.matched_gt_idx[image, prior]], image)
    assert all(0 < term < torch.inf for term in model.losses(output).values())


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["head=querydet", "neck.strides=[8]"], "needs a dense level above its sparse ones"),
        (["neck=sparse_p2"], "takes head=ceasc mask=guided"),
        (["head=dense", "head.norm=ce_gn"], "Choose from: gn, none"),
        (["backbone.name=test_vit"], "backbone.name=test_vit"),
        (["+detector.regions=8"], "detector.regions=8 has no effect with detector=gfl"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(tmp_path, arguments, reason):
    assert reason in refusal("train", *QUICK, *arguments, f"run_dir={tmp_path}")
