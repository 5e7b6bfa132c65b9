"""NAS-FAD and NAS-OoD."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torchvision.models.detection.fcos import FCOSHead

import drone_ood
from benchmarks.subjects import config
from drone_ood.api.run_folder import RunFolder
from drone_ood.models.build import build_model
from drone_ood.nas.cells import Cell
from drone_ood.nas.coding import SparseCode
from drone_ood.nas.genotype import TOWER_OPERATIONS, Edge, Space, read_genotype
from drone_ood.nas.towers import MixedEdge, TowerCell
from drone_ood.ood.novel_domain import NovelDomain, sinkhorn_distance
from tests.support import QUICK, random_batch, rebuild, refusal, small_model
from tests.test_ood import two_domains

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.mark.parametrize("best", [0, 4, 7])
def test_fad_finds_a_planted_operation_and_its_input(best):
    edges = [MixedEdge(16) for _ in range(3)]
    cell, logits = TowerCell(16, [list(enumerate(edges))]), [edge.logits for edge in edges]
    optimizer = torch.optim.Adam(logits, 3e-2, (0.5, 0.999), weight_decay=1e-3)
    for _ in range(30):
        inputs = torch.randn(3, 2, 16, 8, 8)
        wanted = (
            edges[2].leave(edges[2].choices(inputs[2])[best])
            + edges[0].leave.bias[:, None, None]
            + edges[1].leave.bias[:, None, None]
        )
        optimizer.zero_grad()
        F.mse_loss(sum(edge(x) for edge, x in zip(edges, inputs, strict=True)), wanted.detach()).backward(inputs=logits)
        optimizer.step()
    assert Edge(2, TOWER_OPERATIONS[best]) in cell.strongest()[0]


def test_nas_ood_finds_a_planted_operation():
    def finds(seed):
        torch.manual_seed(seed)
        space, best = Space(16, 1, darts=True), 3 * seed % 14
        candidates = [Edge.numbered(at, space.operations) for at in range(14)]
        operations, code = list(Cell((16, 16), 16, False, [candidates], space).operations.values()), SparseCode(14, 7)
        with torch.no_grad():
            inputs = torch.randn(2, 4, 8, 8, 8)
            outputs = torch.stack(
                [run(inputs[edge.input]).flatten() for run, edge in zip(operations, candidates, strict=True)]
            )
        optimizer = torch.optim.Adam([code.b], 3e-3, (0.5, 0.999), weight_decay=1e-3)
        for _ in range(30):
            for _ in range(20):
                optimizer.zero_grad()
                sample = outputs[:, torch.randint(outputs.shape[1], (16,))]
                F.mse_loss(code() @ sample[code.support], sample[best]).backward()
                optimizer.step()
            code.recover()
        return code.support[code().abs().argmax()] == best

    assert sum(map(finds, range(6))) >= 3  # the search is local. Chance would give 0.4


def test_sinkhorn_tends_to_the_optimal_matching():
    first, second = torch.randn(2, 6, 3)
    costs = torch.cdist(first, second).square().numpy()
    want = costs[linear_sum_assignment(costs)].mean()
    assert sinkhorn_distance(first, second, 0.02, 2000).item() == pytest.approx(want, rel=0.02)


def test_the_generator_climbs_the_detectors_loss_and_leaves_its_judges_alone():
    model, batch = small_model("head=dense").eval(), two_domains()
    method = NovelDomain(model, 2, width=4)

    def detection_loss():
        return sum(term for name, term in method(model, batch, 0).losses.items() if name in ("qfl", "giou", "dfl"))

    before, weight = detection_loss(), method.generator.leave.weight
    weight.data -= 1e-3 * F.normalize(torch.autograd.grad(before, weight)[0], dim=(0, 1, 2, 3))
    assert detection_loss() > before
    losses = method(model, batch, 0).losses
    (losses["category"] + losses["distance"]).backward()
    assert weight.grad.any() and all(each.grad is None for each in method.domain_judge.parameters())


def test_fcos_has_torchvisions_class_and_centreness_losses():
    model, batch = small_model("detector=fcos", "head=dense"), random_batch((4, 3))
    output = model.forward_train(batch.images, batch.targets)
    logits, raw = output.head.outputs
    cells, spans = output.priors.layout.cells, batch.targets.spans(2)
    anchors = (
        (cells[:, :2].repeat(1, 2) + torch.tensor([-0.5, -0.5, 0.5, 0.5])) * model.stride_table[cells[:, 2:]]
    ).expand(2, -1, -1)
    want = FCOSHead(32, 1, 3).compute_loss(
        [{"boxes": batch.targets.boxes[a:b], "labels": batch.targets.labels[a:b]} for a, b in spans],
        {"cls_logits": logits, "bbox_regression": raw[..., :4], "bbox_ctrness": raw[..., 4:]},
        list(anchors),
        [torch.where(own >= 0, own - start, -1) for own, (start, _) in zip(output.matched_gt_idx, spans, strict=True)],
    )
    got = model.losses(output)
    torch.testing.assert_close(
        [got["focal"], got["centreness"]], [want["classification"], want["bbox_ctrness"]], rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize(("row", "millions"), [("nas_ood_36", 47), ("nas_ood_256", 75)])
@pytest.mark.acceptance
def test_the_rows_of_table_1_have_about_the_papers_size(row, millions):
    model = build_model(config("data=bdd100k", f"row={row}"), 10)
    model.backbone.body = model.backbone.body.extract()
    assert sum(each.numel() for each in model.parameters()) / 1e6 == pytest.approx(millions, rel=0.3)


def test_the_papers_experiments_run_its_procedure():
    for choice in (["experiment=nasdo"], ["data=bdd100k", "row=nas_do"]):
        chosen = config(*choice)
        assert (chosen.task, chosen.detector.name, chosen.ood.name, chosen.search.inherit) == (
            "search_retrain",
            "cascade_rcnn",
            "feat_orth",
            True,
        )
        assert (chosen.trainer.max_epochs, chosen.optimizer.options["lr"]) == (500, 0.025)


@pytest.mark.acceptance
def test_inheriting_keeps_the_domain_classifiers_too(tmp_path):
    common = *QUICK, "data.scenes.train=24", "data.scenes.val=12", "shift=time", "data.repeats=1", "detector=gfl"
    drone_ood.train("task=search_retrain", "search.inherit=true", "optimizer.lr=0", *common, {"run_dir": tmp_path})
    folders = RunFolder(tmp_path), RunFolder(tmp_path).search
    states = (folder.read_model(folder.last).entries["state_dict"] for folder in folders)
    torch.testing.assert_close(*(state["method.contexts.0.weight"] for state in states))


def test_fcos_chooses_its_candidates_by_class_times_centreness():
    model, batch = small_model("detector=fcos", "head=dense", "detector.candidates=20").eval(), random_batch((4, 3))
    output = model.head(levels := model.pyramid(batch.images))
    scores = output.outputs[0].sigmoid() * output.outputs[1][..., 4:].sigmoid()
    torch.testing.assert_close(model.decode(output, levels, batch.sizes)[..., 4], scores.flatten(1).topk(20).values)


@pytest.mark.parametrize("method", ["nas_fad", "nas_ood"])
def test_search_and_retraining(tmp_path, method):
    common = *QUICK, "data.scenes.train=24", "data.scenes.val=12", "shift=time", "data.repeats=1"
    whole = drone_ood.train("task=search_retrain", f"nas={method}", *common, {"run_dir": tmp_path / "whole"})
    genotype, stored = read_genotype(whole.dir / "search"), RunFolder.read_model(whole.dir).metadata.settings
    assert genotype.method == method and stored[genotype.part]["name"] == "genotype" and "ood/coco/AP" in whole.metrics
    found = {"task": "retrain", "genotype": whole.dir / "search"}
    again = drone_ood.train(found, *common, {"run_dir": tmp_path / "again"})
    assert [x.shape for x in rebuild(again.dir).parameters()] == [x.shape for x in rebuild(whole.dir).parameters()]
    if method == "nas_ood":
        states = (torch.load(run / "checkpoints/last.ckpt")["state_dict"] for run in (whole.dir / "search", again.dir))
        learnt, kept = (state["method.generator.leave.weight"] for state in states)
        assert learnt.any() and torch.equal(learnt, kept)
    assert f"found by nas={method}" in refusal(
        "train", "task=retrain", f"genotype={whole.dir / 'search'}", "nas=nas_do"
    )


@pytest.mark.acceptance
@pytest.mark.parametrize("method", ["nas_fad", "nas_ood"])
def test_each_learns_the_demo(tmp_path, method):
    run = drone_ood.train("task=search_retrain", f"nas={method}", "shift=time", "logger=csv", {"run_dir": tmp_path})
    print(run.metrics["iid/coco/AP50"], run.metrics["ood/coco/AP50"])
    assert run.metrics["iid/coco/AP50"] > 50 and np.isfinite(run.metrics["ood/coco/AP"])
