import csv
import json
import shutil

import pytest
from scipy import stats

from sb3_paper_algos.cli.main import main
from sb3_paper_algos.reporting.charts import compute_curve_band
from sb3_paper_algos.reporting.logs import read_run
from tests.browser import open_page


def write_run(directory, number, env, score, steps=50_000_000, episodes=500, **record):
    """Write a finished dqn2015 run whose training return increases linearly to ``score``."""
    path = directory / "dqn2015" / f"run_{number}"
    path.mkdir(parents=True)
    rows = "".join(f"{score * n / episodes},{4 * steps // episodes},{n}\n" for n in range(1, episodes + 1))
    (path / "0.monitor.csv").write_text(f'#{{"t_start": 0}}\nr,l,t\n{rows}')
    (path / "progress.csv").write_text(f"time/total_timesteps,train/held_out_q\n10,0.5\n20,\n{steps},2.5\n")
    (path / "score.json").write_text(
        json.dumps({"mean_return": score, "protocol": {"episodes": 30, "max_frames": 18_000}})
    )
    defaults = {
        "format": 1,
        "algo": "dqn2015",
        "env": env,
        "config": {"n_timesteps": steps},
        "protocol": {},
        "finished": True,
    }
    (path / "run.json").write_text(
        json.dumps(defaults | {"steps": steps, "settings": {"frame_skip": 4}, "departures": []} | record)
    )
    return path


def read_csv_rows(path):
    return list(csv.DictReader(path.open(newline="")))


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("report")
    for number, score in enumerate([15.0, 18.0, 21.0]):
        write_run(tmp_path, number, "ALE/Pong-v5", score)
    write_run(tmp_path, 3, "ALE/Breakout-v5", 31.8, steps=1_000_000)
    write_run(tmp_path, 4, "ALE/Boxing-v5", 0.1, departures=["sticky_actions: 0.25 (paper: 0.0)"])
    write_run(tmp_path, 5, "ALE/Pong-v5", -20.0, label="stopped", finished=False)
    main(["report", str(tmp_path)])
    return tmp_path


def test_report_lists_interval_with_published_score(report_directory):
    pong = read_csv_rows(report_directory / "report.csv")[2]
    interval = stats.ttest_1samp([15, 18, 21], 0).confidence_interval()
    assert [float(pong[key]) for key in ("score", "low", "high", "published")] == pytest.approx([18, *interval, 18.9])


def test_report_marks_incomparable_scores(report_directory):
    boxing, breakout, pong, stopped = read_csv_rows(report_directory / "report.csv")
    assert pong["comparable"] == "True" and "shortened" in breakout["why_not"] and "departs" in boxing["why_not"]
    assert "unfinished" in stopped["why_not"] and "another protocol" in stopped["why_not"]


def test_report_aggregates_human_normalized_scores(report_directory):
    aggregates = read_csv_rows(report_directory / "report-aggregates.csv")[0]
    assert (float(aggregates["median"]), float(aggregates["mean"])) == pytest.approx((100, (0 + 100 + 129) / 3))


def test_report_documents_show_scores(report_directory):
    pages = [open_page(report_directory / "report.html", width) for width in (1300, 360)]
    for text in ((report_directory / "report.md").read_text().replace("\\", ""), *pages):
        for expected in ("18.0 (10.5 to 25.5)", "Not comparable: shortened", "sticky_actions: 0.25"):
            assert expected in text
    assert all(heading in pages[-1] for heading in ("Learning curves", "Held-out Q", "Performance profiles"))


def test_downsampled_curve_covers_50m_steps(tmp_path):
    long_run, short_run = (
        read_run(write_run(tmp_path, steps, "ALE/Pong-v5", 20.0, steps, 5000)) for steps in (50_000_000, 2_000_000)
    )
    steps, mean, *_ = compute_curve_band([long_run.training, short_run.training])
    assert (
        steps[-1] == long_run.held_out_q[0][-1] == 50_000_000
        and mean[-1] == pytest.approx(20, abs=0.1)
        and len(steps) <= 200
    )


def test_report_escapes_user_strings(cli, tmp_path):
    name = "=cmd|'<script>alert(1)</script>$\\frac$"
    write_run(tmp_path, 0, name, 1.0, algo=name, departures=[name])
    assert cli("report", tmp_path, "-o", tmp_path / "out" / "page.html")[0] == 0
    (row,) = read_csv_rows(tmp_path / "out" / "page.csv")
    assert row["env"] == row["agent"] == f"'{name}" and "<script>" not in (tmp_path / "out" / "page.md").read_text()
    assert open_page(tmp_path / "out" / "page.html").count(name) >= 4


def test_report_rejects_directory_without_runs(cli, tmp_path):
    assert "holds no runs" in cli("report", tmp_path)[2]


def test_report_skips_damaged_files_with_warning(cli, tmp_path):
    runs = [write_run(tmp_path, number, "ALE/Pong-v5", 1.0) for number in range(5)]
    log = (runs[0] / "0.monitor.csv").read_text()
    (runs[0] / "0.monitor.csv").write_text(log + "12.0,4")
    (runs[1] / "0.monitor.csv").write_text(log + "\0\0 what\n" + log.splitlines()[-1] + "\n")
    (runs[2] / "run.json").write_text("{")
    (runs[3] / "evaluations.npz").write_text("no")
    (shutil.copytree(runs[4], tmp_path / "dqn" / "ALE-Pong-v5_1") / "run.json").unlink()
    code, _, err = cli("report", tmp_path)
    assert code == 0 and [(row["agent"], row["seeds"]) for row in read_csv_rows(tmp_path / "report.csv")] == [
        ("dqn (another runner)", "1"),
        ("dqn2015", "4"),
    ]
    for expected in (
        "run_0: the last line of 0.monitor.csv is cut off",
        "run_1: 1 damaged",
        "run_2/run.json: damaged file",
        "run_3: evaluations.npz",
    ):
        assert expected in err
