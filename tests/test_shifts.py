"""Domains, held-out groups and the absence of leaks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drone_ood.data.domains import read_domains
from drone_ood.data.holdout import guess_flights, hold_out_ending, hold_out_groups
from drone_ood.errors import InputError
from tests.support import splits_of, write_text

DEMO = "data=demo", "data.scenes.train=40", "data.scenes.val=20"


def domains(index):
    return {record.domain for record in index}


@pytest.mark.parametrize("shift", [["shift=time"], ["shift.source=[Day,dusk]", "shift.target=night"]])
def test_target_images_never_reach_training_or_selection(shift):
    splits = splits_of(*DEMO, *shift)
    train, chooser = splits.for_training
    assert domains(train) | domains(chooser) == {"day", "dusk"}
    assert not set(train.columns["group"]) & set(chooser.columns["group"])
    assert all(record.name.startswith("train") for record in chooser)
    assert domains(splits.scored.take(splits.subsets["ood"])) == {"night"}


def test_a_twin_trains_on_other_images_of_the_target_and_tests_on_the_same():
    shifted, twin = (splits_of(*DEMO, f"shift={name}") for name in ("time", "time_iid"))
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
        assert splits_of(*DEMO, *shift).for_training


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
    splits = splits_of(*data, "shift.source=[bright,dull]", "shift.target=[dark]")
    assert set(splits.subsets) == {"iid", "ood", "domain/bright", "domain/dull", "domain/dark"}


@given(st.lists(st.integers(1, 30), min_size=2, max_size=20), st.floats(0.05, 0.5))
def test_holding_out_keeps_groups_whole_and_both_sides_filled(sizes, share):
    groups = np.repeat(range(len(sizes)), sizes)
    held = hold_out_groups(groups.astype(str), share)
    assert 0 < held.sum() < len(held) and not set(groups[held]) & set(groups[~held])
    assert abs(held.sum() - share * len(held)) <= max(sizes)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("DJI_{flight}{frame:03d}", 1),
        ("DJI_2024050110{flight}0{frame:02d}_{frame:04d}_D", 1),
        ("site{flight}/DJI_{frame:04d}", 2),
        ("000000{flight}_{frame:02d}999_d_{frame:07d}", 2),
        ("2024-0{flight}-01_flight_{frame:03d}", 2),
        ("run{flight}_{frame}_jpg.rf.0a{frame}b2c", 2),
    ],
)
def test_flights(pattern, count):
    flights = guess_flights([pattern.format(flight=flight, frame=frame) for flight in (1, 2) for frame in range(12)])
    assert len(set(flights)) == count and len(set(flights[:12])) == 1


def test_one_flight_gives_its_last_frames_with_all_their_copies():
    names = np.array([f"frame{frame}_jpg.rf.{copy}" for frame in range(1, 17) for copy in "ab"])
    assert {name.split("_")[0] for name in names[hold_out_ending(names.tolist(), 0.15)]} == {"frame15", "frame16"}
    assert hold_out_ending(names.tolist(), 0.15).sum() == 4
