"""The comparisons on DAWN: what they train on, and the networks that they draw."""

from collections import Counter

import pytest

from benchmarks import weather
from drone_ood.nas.genotype import Genotype, Space
from drone_ood.nas.networks import SuperNet
from tests.support import splits_of


@pytest.mark.parametrize("target", ["fog", "snow"])
def test_all_of_the_held_out_weather_is_scored_and_none_is_trained_on(unpack, tmp_path, target):
    dawn = unpack("dawn/dawn.tar.gz") / "DAWN"
    splits = splits_of(*weather.lay_out(dawn, target, tmp_path), "data.grouping=names")
    train, chooser = splits.for_training
    assert chooser is None and set(train.columns["domain"]) == set(weather.WEATHERS) - {target}
    assert len(splits.subsets["ood"]) == len(list((dawn / target.title()).glob("*.jpg")))
    assert not set(train.columns["name"]) & set(splits.scored.columns["name"])


def test_random_networks_cover_the_space_evenly():
    like = SuperNet(Space(8, 2, darts=True)).genotype()
    drawn = [weather.random_genotype(like, seed) for seed in range(700)]
    assert all(isinstance(each, Genotype) and each.space == like.space for each in drawn)
    counts = Counter(edge for each in drawn for edge in each.normal[0])
    assert len(counts) == 14 and all(70 < count < 130 for count in counts.values())
