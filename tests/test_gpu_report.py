"""Reports of the GPU check, as the fit of the estimates reads them."""

from scripts.fit_estimates import report_rows
from tests.support import STORED


def test_a_report_of_version_1_gives_every_time_that_it_holds():
    rows = [row for row, _ in report_rows.measured(STORED / "gpu_report_1.json")]
    assert [(row.name, row.gpu, row.microseconds) for row in rows] == [
        ("rmsnorm 16384x4096 bfloat16", "H100", 100),
        ("softmax 16384x4096 bfloat16", "H100", 100),
    ]
