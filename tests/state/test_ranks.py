from pathlib import Path

import pytest

from tests.processes import finish


@pytest.mark.parametrize(
    "scenario",
    [
        "data_parallel",
        "sharded",
        "pipeline",
        pytest.param("late_difference", marks=pytest.mark.soak),
        pytest.param("fewer_and_more", marks=pytest.mark.soak),
        pytest.param("tables", marks=pytest.mark.soak),
        pytest.param("from_one_process", marks=pytest.mark.soak),
        "golden",
        pytest.param("two_dimensions", marks=pytest.mark.soak),
    ],
)
def test_each_rank_gets_back_what_it_held(tmp_path, scenario):
    finish(Path(__file__).with_name("ranks.py"), scenario, tmp_path)
