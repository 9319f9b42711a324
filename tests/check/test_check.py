"""`netwright check` on a correct script, and on the same script with one mistake each."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.processes import run, started

SCRIPT = Path(__file__).with_name("mistakes.py")
EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
SOAK = pytest.mark.soak


# The command's children are forked from a warm server, and so are theirs: the ranks of torchrun.
MAIN = "import os; os.environ['FORK_CHILDREN'] = '1'; import netwright.cli as c; c.main()"


def check(*command, options=("--json",), before=(), preload="torch", **settings):
    start = (
        ("-c", MAIN)
        if {"torch.distributed.run", "--ranks"} & {*command, *options}
        else ("-m", "netwright")
    )
    arguments = *start, *before, "check", *options, "--", sys.executable, *command
    return run(*arguments, preload=preload, fork_children=bool(preload), **settings)


def survivors(folder):
    return [p for p in psutil.process_iter(["cmdline"]) if str(folder) in (p.info["cmdline"] or ())]


def test_a_correct_script_is_exact_and_its_files_are_left_alone(tmp_path):
    (folder := tmp_path / "run").mkdir()
    (folder / "step-000000005.safetensors").write_text("no checkpoint")
    (scratch := tmp_path / "scratch").mkdir()
    env = os.environ | {"TMPDIR": str(scratch)}
    result = check(SCRIPT, folder, options=(), before=["--verbose"], env=env)
    assert result.stdout.startswith("exact for 21 steps, killed and resumed after steps 3, 7, 1")
    assert "That is the whole run. An epoch ended at step 7." in result.stdout
    assert "`index`, `printed`" in result.stdout or "`printed`, `index`" in result.stdout
    assert "resumed after step 7" in result.stderr
    assert result.stderr.count(f"\nstarting {sys.executable} ") == 6
    assert re.search(r"\nrestored \S+ \(step 7\)\nsaved ", result.stderr)
    assert {path.name for path in tmp_path.iterdir()} == {"run", "scratch"}
    assert os.listdir(folder) == ["step-000000005.safetensors"]
    assert not list(scratch.glob("netwright*"))


@pytest.mark.parametrize("preload", ["torch", pytest.param(None, marks=SOAK)])
def test_the_scripts_own_results_are_as_they_were(tmp_path, preload):
    names = "early.log", "torch.pt", "plain.safetensors", "archive.safetensors", "losses.csv"
    for name in *names, "plots/old/loss.svg", "best/model.bin", "target", "native":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "link").symlink_to("target")

    def contents():
        paths = tmp_path.rglob("*")
        return {p: p.is_file() and (p.read_bytes(), p.lstat().st_mtime_ns) for p in paths}

    before = contents()
    early = [] if preload else ["--early"]  # a forked interpreter has started already
    result = check(SCRIPT.with_name("results.py"), *early, preload=preload, cwd=tmp_path)
    report = json.loads(result.stdout)  # the script ends by exiting
    assert (report["verdict"], report["steps"], report["finished"]) == ("exact", 2, True)
    assert contents() == before


WEIGHT = "model.0.weight"
MISTAKES = {  # the verdict, the step, the entry, and a part of the cause
    "enumerate": ("differs", 4, WEIGHT, "plain variable"),
    "torch loader": ("differs", 4, WEIGHT, "torch DataLoader"),
    "late": ("differs", 4, WEIGHT, "Code after step() changes `gain`"),
    "reseeding": ("differs", 4, WEIGHT, "before the batch loop changes the global"),
    "noise": ("differs", 4, WEIGHT, "generator `noise`"),
    "loader": ("differs", 4, WEIGHT, "loader `loader`"),
    "gain": ("differs", 4, WEIGHT, "parameter `gain`"),
    "average": ("differs", 4, "average.module.0.weight", "averaged model `average`"),
    "shadow": ("differs", 4, "shadow.0.weight", "`shadow`"),
    "scheduler": ("differs", 21, "optimizer.param_groups.0.lr", "scheduler `scheduler`"),
    "slow scheduler": ("differs", 18, "scheduler.last_epoch", "`scheduler`"),
    "range": ("differs", 22, "steps", "loader.epochs"),
    "unseeded": ("nondeterministic", 1, WEIGHT, "torch.manual_seed"),
    "python": ("nondeterministic", 1, f"{WEIGHT}.grad", "random.seed"),
    "clock": ("nondeterministic", 1, f"{WEIGHT}.grad", "nondeterministic kernel"),
    "time": ("nondeterministic", 1, "log.time", "a time"),
    "unseeded noise": ("nondeterministic", 1, "noise", "`noise`"),
}
QUICK = "enumerate", "noise", "unseeded"


@pytest.mark.parametrize(
    "mistake", [m if m in QUICK else pytest.param(m, marks=SOAK) for m in MISTAKES]
)
def test_a_mistake_is_found_and_named(tmp_path, mistake):
    verdict, step, entry, cause = MISTAKES[mistake]
    options = ("--json", "--steps", 5) if mistake in QUICK else ("--json",)
    report = json.loads(check(SCRIPT, tmp_path / "run", mistake, options=options, status=1).stdout)
    assert (report["verdict"], report["step"], report["entry"]) == (verdict, step, entry), report
    assert cause in report["cause"]


def test_a_run_is_also_killed_after_its_own_save(tmp_path):
    options = "--json", "--steps", 9
    report = json.loads(check(SCRIPT, tmp_path, "early save", options=options, status=1).stdout)
    assert (report["verdict"], report["step"]) == ("differs", 8)
    assert "Code after save() changes `scheduler`" in report["cause"]


@pytest.mark.soak
def test_a_save_that_comes_last_is_exact(tmp_path):
    assert json.loads(check(SCRIPT, tmp_path, "last save").stdout)["verdict"] == "exact"


@pytest.mark.soak
def test_a_mistake_beyond_the_last_step_gets_a_note(tmp_path):
    report = json.loads(
        check(SCRIPT, tmp_path, "scheduler", options=("--json", "--steps", 2)).stdout
    )
    assert (report["verdict"], report["finished"]) == ("exact", False)
    assert "refused. The scheduler `scheduler`" in report["notes"][0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("crash", "failed with status 3 after step 2"),
        pytest.param("hang", "hangs after step 2: it has been idle", marks=SOAK),
        ("no step", "ended before its first step. Call"),
    ],
)
def test_a_script_that_does_not_get_there(tmp_path, mistake, message):
    options = ("--timeout", 18) if mistake == "hang" else ()
    result = check(SCRIPT, tmp_path, mistake, options=options, status=1)
    assert message in result.stderr
    assert mistake == "no step" or "| the last words \\x1b[31m" in result.stderr
    assert survivors(tmp_path) == []


def test_ctrl_c_leaves_no_process(tmp_path):
    command = "-m", "netwright", "check", "--", sys.executable, SCRIPT, tmp_path, "hang"
    with started(*command, preload="torch", fork_children=True) as process:
        while not survivors(tmp_path):
            assert process.poll() is None, process.errors()
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
        assert survivors(tmp_path) == []


@pytest.mark.soak
def test_under_torchrun(tmp_path):
    result = check(
        *TORCHRUN, SCRIPT, tmp_path / "run", options=("--json", "--steps", 2), status=None
    )
    report = json.loads(result.stdout)
    assert (report["verdict"], report["step"], report["entry"]) == ("exact", None, None), report
    assert (result.returncode, report["steps"], report["kills"]) == (0, 2, [1])


@SOAK
def test_the_cause_may_lie_on_another_rank(tmp_path):
    options = "--json", "--steps", 4
    result = check(*TORCHRUN, SCRIPT, tmp_path, "noise of one rank", options=options, status=1)
    report = json.loads(result.stdout)
    assert (report["verdict"], report["step"], report["rank"]) == ("differs", 4, 0)
    assert "generator `spare`" in report["cause"]


@pytest.mark.parametrize("example", ["with_lightning.py", "with_transformers.py"])
@pytest.mark.soak
def test_in_a_trainer(tmp_path, example):
    options = {"options": ("--steps", 2), "preload": "frameworks", "cwd": tmp_path}
    printed = check(EXAMPLES / example, **options).stdout
    assert printed.startswith("exact for 2 steps")
    assert "refused" not in printed
    assert os.listdir(tmp_path) == []


def on_ranks(folder, ranks, *arguments, steps=4, status=None):
    script = SCRIPT.with_name("any_ranks.py")
    options = "--json", "--ranks", ranks, "--steps", steps
    return check(script, folder, *arguments, options=options, status=status)


@pytest.mark.parametrize(
    ("wrapper", "ranks"),
    [("ddp", [1, 2]), *(pytest.param(each, [1, 3, 2], marks=SOAK) for each in ("ddp", "fsdp"))],
)
def test_the_next_number_of_ranks_follows_each_kill(tmp_path, wrapper, ranks):
    given = ",".join(map(str, ranks))
    report = json.loads(
        on_ranks(tmp_path, given, wrapper, steps=2 * len(ranks) - 2, status=0).stdout
    )
    assert (report["verdict"], report["ranks"], report["notes"]) == ("exact", ranks, [])


@pytest.mark.parametrize(
    ("wrapper", "mistake", "entry", "cause"),
    [
        ("ddp", "plain batches", "0.weight", "no micro_batches"),
        pytest.param("ddp", "average", "log.loss", "sums over ranks by hand", marks=SOAK),
        pytest.param("ddp", "seed", "0.weight", "seeds by rank", marks=SOAK),
        pytest.param("ddp", "enumerate", "log.steps", "`index`", marks=SOAK),
    ],
)
@pytest.mark.soak
def test_what_depends_on_the_ranks_is_named(tmp_path, wrapper, mistake, entry, cause):
    ranks = "3,1" if mistake == "seed" else "1,3"  # one rank's RNG state would go to all three
    report = json.loads(on_ranks(tmp_path, ranks, wrapper, mistake, status=1).stdout)
    assert (report["verdict"], report["step"]) == ("differs", 4), report
    assert report["entry"].endswith(entry)
    assert cause in report["cause"]


def test_ranks_need_the_command_of_one_process(cli):
    assert "1,3,2" in cli("check", "--ranks", "0,x", "--", "python", "a.py", status=2).stderr
    refused = cli("check", "--ranks", "1,2", "--", "torchrun", "a.py", status=1)
    assert "starts torchrun itself" in refused.stderr
