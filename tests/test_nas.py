"""Sparse coding, the super-net, genotypes, and the search from end to end."""

import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso, LassoLars
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.subjects import config
from drone_ood.api.run_folder import RunFolder
from drone_ood.errors import InputError
from drone_ood.models.build import build_model
from drone_ood.nas.coding import SparseCode, lasso
from drone_ood.nas.genotype import read_genotype
from drone_ood.nas.networks import SuperNet
from drone_ood.reporting.plots import read_history
from drone_ood.settings import plain
from tests.support import QUICK, read_json, rebuild, refusal, run, write_text


def small_supernet():
    network = SuperNet(config("data=demo", "task=search").backbone.options["cells"])
    for _, code in network.named_codes():
        code.b.data.normal_(0, 0.3)
        code.recover()
    return network


@pytest.mark.parametrize("seed", range(8))
def test_the_solver_agrees_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    matrix, target = random.random((4, 12)), random.normal(0, 0.3, 4)
    iterative = Lasso(1e-2 / 4, fit_intercept=False, tol=1e-12, max_iter=10**6).fit(matrix, target)
    assert lasso(matrix, target, 1e-2) == pytest.approx(iterative.coef_, abs=1e-5)
    exact = LassoLars(1e-5 / 4, fit_intercept=False).fit(matrix, target)
    assert lasso(matrix, target, 1e-5) == pytest.approx(exact.coef_, abs=2e-3)


@pytest.mark.parametrize("seed", range(8))
def test_the_solver_recovers_a_planted_support(seed):
    random, planted = np.random.default_rng(seed), np.zeros(30)
    planted[random.choice(30, 2, replace=False)] = 0.8, -0.5
    matrix = random.normal(size=(14, 30))
    assert lasso(matrix, matrix @ planted, 1e-5) == pytest.approx(planted, abs=1e-3)


def finds_the_best(seed):
    torch.manual_seed(seed)
    best = seed % 6
    code = SparseCode(6)
    optimizer = torch.optim.Adam([code.b], 3e-3, (0.5, 0.999), weight_decay=1e-3)
    for _ in range(25):
        for _ in range(20):
            outputs = torch.randn(6, 16)  # the target is one candidate's output, and the others are noise
            optimizer.zero_grad()
            (code() @ outputs[code.support] - outputs[best]).square().mean().backward()
            optimizer.step()
        code.recover()
    return code.support[code().abs().argmax()] == best


def test_the_search_picks_an_operation_that_is_plainly_best():
    # It learns only about the operations that it runs, so now and then it never tries the best. Chance would give 3.
    assert sum(map(finds_the_best, range(18))) >= 16


def test_the_built_genotype_gives_the_supernets_outputs_at_the_same_cost():
    network, images = small_supernet(), torch.randn(2, 3, 64, 96)
    results = []
    for each in (network, network.extract()):
        with FlopCounterMode(display=False) as counter:
            results.append((each(images), counter.get_total_flops()))
    torch.testing.assert_close(*results)
    assert [x.shape[2] for x in results[0][0]] == [16, 8, 4, 2]


def test_only_chosen_operations_get_gradients():
    network = small_supernet()
    sum(x.square().mean() for x in network(torch.randn(1, 3, 64, 64))).backward()
    trained = {name for name, p in network.named_parameters() if p.grad is not None and not name.startswith("codes")}
    assert trained == {name for name, _ in network.extract().named_parameters()} - {"mix"}
    assert all(code.b.grad.any() for _, code in network.named_codes())


def test_the_papers_preset_has_about_its_size():
    model = build_model(config("task=search", "experiment=nasdo"), 10)
    model.backbone.body = model.backbone.body.extract()
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(68e6, rel=0.15)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda g: g["normal"][0][0].update(operation="conv"), r"'conv' - at `\$.normal\[0\]\[0\].operation`"),
        (
            lambda g: g["reduction"][0][1].update(input=2),
            r"reduction\[0\] needs two different edges from inputs 0 to 1",
        ),
        (lambda g: g["normal"].pop(), "normal must list 2 nodes"),
        (lambda g: g.update(format=2), "format 2"),
        (lambda g: g["space"].update(width=10**9), r"space.width"),
    ],
)
def test_a_damaged_genotype_is_explained(tmp_path, damage, cause):
    genotype = plain(small_supernet().genotype())
    damage(genotype)
    with pytest.raises(InputError, match=f"genotype.json: .*{cause}"):
        read_genotype(write_text(tmp_path / "genotype.json", genotype))


def test_search_then_retrain_then_eval(tmp_path):
    common = *QUICK, "data.scenes.train=24", "data.scenes.val=12", "shift=time"
    run("train", "task=search", *common, "trainer.max_epochs=2", f"run_dir={tmp_path / 'search'}")
    logged = read_history(tmp_path / "search/metrics.csv")
    assert {"search_z/normal0_5", "search_change/reduction1", "search_choice/normal1_a", "search/parameters"} <= set(
        logged
    )
    assert {"loss/context", "loss/feat_orth", "feat_orth/overlap", "feat_orth/context_accuracy"} <= set(logged)
    assert {"cells", "search", "features"} <= {path.stem for path in (tmp_path / "search/plots").iterdir()}

    found = "task=retrain", f"genotype={tmp_path / 'search/genotype.json'}", *common
    inherited = f"init={tmp_path / 'search'}", "detector=gfl", "head=ceasc", "optimizer.lr=0"
    run("train", *found, *inherited, f"run_dir={tmp_path / 'retrain'}")
    searched, retrained = (rebuild(tmp_path / name) for name in ("search", "retrain"))
    images = torch.randint(256, (1, 3, 64, 64))
    torch.testing.assert_close(searched.backbone(images)[1:], retrained.backbone(images))
    assert RunFolder.read_model(tmp_path / "retrain").metadata.settings["backbone"]["cells"] == json.loads(
        (tmp_path / "search/genotype.json").read_text()
    )

    (tmp_path / "search/genotype.json").unlink()
    run("eval", f"ckpt={tmp_path / 'retrain'}", f"run_dir={tmp_path / 'eval'}")
    assert "ood/coco/AP" in read_json(tmp_path / "eval/metrics.json")
    assert "needs genotype=" in refusal("train", "task=retrain", f"run_dir={tmp_path / 'none'}")


@pytest.mark.acceptance
def test_table_2_has_a_column_for_each_shift_on_real_images(unpack, tmp_path):
    data = (
        f"data.root={unpack('bdd100k/sample.tar')}",
        "data.image_size=128",
        "size=demo",
        "trainer.limit_train_batches=1",
    )
    run("train", "experiment=nasdo_table2", "ood=feat_orth", *data, *QUICK[2:], f"run_dir={tmp_path}")
    run("report", tmp_path)
    header, _, row = (tmp_path / "report.md").read_text(encoding="utf-8").splitlines()
    assert "weather_ood/bdd100k/AP50" in header and "time_ood/bdd100k/AP50" in header and row.endswith("| 2 |")
