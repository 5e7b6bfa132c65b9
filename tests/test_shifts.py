"""Domains, held-out groups and the absence of leaks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.subjects import settings
from drone_ood.data.domains import read_domains
from drone_ood.data.index import IndexBuilder
from drone_ood.data.source import flight_of
from drone_ood.data.splits import Splits, hold_out
from drone_ood.errors import InputError
from tests.support import write_text

DEMO = "data=demo", "data.scenes.train=40", "data.scenes.val=20"


def domains(index):
    return {record.domain for record in index}


@pytest.mark.parametrize("shift", [["shift=time"], ["shift.source=[Day,dusk]", "shift.target=night"]])
def test_target_images_never_reach_training_or_selection(shift):
    splits = Splits(settings(*DEMO, *shift))
    train, chooser = splits.for_training
    assert domains(train) | domains(chooser) == {"day", "dusk"}
    assert not set(train.columns["group"]) & set(chooser.columns["group"])
    assert all(record.name.startswith("train") for record in chooser)
    assert domains(splits.scored.take(splits.subsets["ood"])) == {"night"}


def test_a_twin_trains_on_other_images_of_the_target_and_tests_on_the_same():
    shifted, twin = (Splits(settings(*DEMO, f"shift={name}")) for name in ("time", "time_iid"))
    assert domains(twin.for_training[0]) == {"night"}
    assert [r.name for r in twin.scored] == [r.name for r in shifted.scored.take(shifted.subsets["ood"])]


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        (["shift=weather"], "has no shift=weather. It has time"),
        (["shift.source=[day]"], "needs both"),
        (["shift.source=[day,night]", "shift.target=[night]"], "night cannot be both"),
        (["shift.source=[day]", "shift.target=[nihgt]"], "The data has time: day, dusk, night"),
    ],
)
def test_a_wrong_shift_is_refused(shift, message):
    with pytest.raises(InputError, match=message):
        assert Splits(settings(*DEMO, *shift)).for_training


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,dark\nb,dawn_dusk",
        "image;domain\na;dark\nb;dawn dusk",
        "\ufeffMy flights\r\n Domain , Image\r\n\r\nDARK, A.JPG\r\n,\r\nDawn/Dusk,./b.png\r\n",
    ],
)
def test_domain_files_as_people_save_them(tmp_path, text):
    assert read_domains(write_text(tmp_path / "d.csv", text)) == {"a": "dark", "b": "dawn_dusk"}


@pytest.mark.parametrize(("text", "cause"), [("a,dark\nb", "expected image,domain"), ("a,dark\nA.jpg,dull", "another")])
def test_a_bad_domain_row_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"d.csv, line 2: .*{cause}"):
        read_domains(write_text(tmp_path / "d.csv", text))


def test_the_real_light_shift(samples, unpack):
    data = f"data.root={unpack('visdrone/val.tar')}", f"data.domains={samples / 'visdrone/light.csv'}"
    splits = Splits(settings(*data, "shift.source=[bright,dull]", "shift.target=[dark]"))
    assert set(splits.subsets) == {"iid", "ood", "domain/bright", "domain/dull", "domain/dark"}


@given(st.lists(st.integers(1, 30), min_size=2, max_size=20), st.floats(0.05, 0.5))
def test_holding_out_keeps_groups_whole_and_both_sides_filled(sizes, share):
    builder, groups = IndexBuilder(), np.repeat(range(len(sizes)), sizes)
    for at, group in enumerate(groups):
        builder.add(str(at), "", (1, 1), [], str(group))
    held = hold_out(builder.finish(), share)
    assert 0 < held.sum() < len(held) and not set(groups[held]) & set(groups[~held])
    assert abs(held.sum() - share * len(held)) <= max(sizes)


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        ("DJI_0001", "DJI_0350", True),
        ("north/DJI_0001", "south/DJI_0001", False),
        ("0000001_02999_d_0000005", "0000001_03999_d_0000007", True),
        ("flight1_frame001", "flight2_frame001", False),
        ("barn_jpg.rf.0a1b2c", "barn_jpg.rf.9f8e7d", True),
    ],
)
def test_flights(first, second, together):
    assert (flight_of(first) == flight_of(second)) == together
