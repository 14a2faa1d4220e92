"""compare, report and max-batch."""

import csv
import dataclasses
import io
import os
import re
import shutil
import subprocess
import threading
from html.parser import HTMLParser

import pytest
import torch
from checks import QUICK, memory_of
from graphs import chain
from models import Lambda, Scored, convnet, images, perceptron, table
from torch import nn

import checkmate_py as cm
from checkmate_py._cli.main import main
from checkmate_py._studies import cells, contest
from checkmate_py._studies.analysis import Analysis

HOSTILE = "=1+1 <script>document.title='run'</script> $\\x$"


def test_a_comparison_has_a_cell_for_each_solver_and_budget(empty_cache, tmp_path):
    problem = dataclasses.replace(chain(12), name=HOSTILE)
    found = cm.compare(problem, budgets=["100%", 900, 250], solvers=["auto", "rotor", "keep-all"], work=300, jobs=2)
    cells = {(cell.method, cell.budget_bytes): cell for cell in found.cells}
    assert len(cells) == 9
    assert cells["auto", 900].time_share == 28 / 24 == pytest.approx(cells["auto", 900].lower_bound_share, rel=1e-5)
    assert (cells["keep-all", 900].status, cells["rotor", 250].status) == ("not-found", "infeasible")
    assert all(word in str(found) for word in ("1.167", "not-found", "infeasible", "lower bound"))
    rows = list(csv.DictReader(io.StringIO(found.csv())))
    assert (len(rows), rows[0]["problem"]) == (9, f"'{HOSTILE}")
    assert "<script>" not in found._repr_html_()
    assert [line.get_label() for line in found.figure().axes[0].lines] == ["auto", "rotor", "keep-all", "lower bound"]
    found.save(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_comparison_resumes_and_shows_a_failure(empty_cache, monkeypatch):
    solved, solve_with, fault = [], cells.solve_with, KeyboardInterrupt

    def solve(problem, budget, settings):
        solved.append(settings.solver)
        if settings.solver == "dtr":
            raise fault("made up")
        return solve_with(problem, budget, settings)

    monkeypatch.setattr(cells, "solve_with", solve)
    options = {"budgets": [900], "solvers": ["rotor", "dtr", "griewank"], "jobs": 1}
    with pytest.raises(KeyboardInterrupt):
        cm.compare(chain(12), **options)
    fault = ValueError
    assert "dtr failed: ValueError('made up')" in str(cm.compare(chain(12), **options))
    assert solved == ["rotor", "dtr", "dtr", "griewank"]


def test_a_measured_comparison_adds_pytorchs_own_methods():
    model, x = Scored(perceptron(6)), table(2048)
    found = cm.compare(model, x, budgets=["60%"], solvers=["auto"], measure=True, time_limit=QUICK)
    cells = {cell.method: cell for cell in found.cells}
    assert list(cells) == ["auto", "eager", "blocks", "torch.compile"]
    assert all(cell.measured_time_share for cell in cells.values()), str(found)
    assert cells["auto"].measured_peak_bytes <= cells["auto"].budget_bytes + 2048
    assert cells["blocks"].measured_peak_bytes < cells["eager"].measured_peak_bytes
    assert cm.schedules(model) == []


def test_blocks_are_those_that_a_person_would_pick():
    torchvision = pytest.importorskip("torchvision")
    assert [type(block).__name__ for block in contest._blocks(Scored(torchvision.models.resnet18()))] == [
        "BasicBlock"
    ] * 8


@pytest.fixture(scope="module")
def schedule():
    model = Scored(convnet(4, 0.1))
    found = cm.plan(model, images(), budget="min", time_limit=QUICK)
    ops = tuple(
        dataclasses.replace(op, module=f"{op.module}{HOSTILE}", line=f"net.py:7{HOSTILE}") for op in found.problem.ops
    )
    return dataclasses.replace(found, problem=dataclasses.replace(found.problem, name=HOSTILE, ops=ops))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_analysis_adds_up(schedule):
    analysis = Analysis(schedule)
    assert list(sum(analysis.memory_by_kind().values())) == list(analysis.replay.memory_bytes)
    workspace = analysis.ran[analysis.replay.peak_step][1].workspace
    assert sum(schedule.problem.values[value] for value in analysis.held_at_peak()) + workspace == schedule.peak_bytes
    assert sum(row.recomputed.total() for row in analysis.modules().values()) == schedule.recomputed
    assert 0 < analysis.floor()[0] <= schedule.peak_bytes
    assert max(nbytes for _, nbytes in schedule.eager_memory) == schedule.eager_peak_bytes


def test_the_page_is_self_contained_and_names_stay_text(schedule):
    for html in (cm.report(schedule).html(), schedule._repr_html_()):
        page = Page(html)
        assert HOSTILE in page.text
        assert not {"script", "link"} & {tag for tag, _ in page.tags}
        assert all(attributes.get("src", "data:").startswith("data:") for _, attributes in page.tags)
    assert all(words in Page(cm.report(schedule).html()).text for words in ("net.1", "The peak of", "leanest variant"))
    assert len(cm.report(schedule).matrix_figure().axes) == 2


def test_the_page_names_modules_and_lines_and_no_numbered_ops(schedule):
    text = Page(cm.report(schedule).html()).text
    assert re.search(r"The peak of .*: \S+ in net\.\d.*net\.py:7", text)
    assert not [op.name for op in schedule.problem.ops if op.name in text]


CHROMIUM = shutil.which(os.environ.get("CHROMIUM", "chromium"))


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH, or its path in CHROMIUM")
def test_the_page_in_a_browser(schedule, tmp_path):
    schedule.save(tmp_path / "s.pkl")
    assert main(["report", str(tmp_path / "s.pkl")]) == 0
    probe = "<script>onload = () => document.title += [...document.images].map(i => i.naturalWidth > 500)</script>"
    (tmp_path / "probe.html").write_text((tmp_path / "s.html").read_text() + probe)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    quiet = [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [CHROMIUM, *flags.split(), *quiet, (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    title = dom.partition("<title>")[2].partition("</title>")[0]
    assert title.startswith("Schedule for =1+1 &lt;script&gt;")
    assert title.endswith("true,true")


def test_the_largest_batch_fits_with_the_optimizer_and_beats_eagers():
    model, memory = Scored(perceptron(4, 64)), 2**20
    limit = cm.max_batch(model, torch.randn(4, 64), memory=memory, optimizer="Adam", max_overhead=9, time_limit=0.1)
    weights = sum(p.nbytes for p in model.parameters())
    assert limit.fixed_bytes == pytest.approx(3 * weights, rel=0.01)
    assert limit.batch > 1.5 * limit.eager_batch > 0
    assert all(p.grad is None for p in model.parameters())

    def total(model, batch):
        x = torch.randn(batch, 64)
        model(x)

        def step():
            model(x).backward(), model(x).backward()
            model.zero_grad()

        return 3 * weights + x.nbytes + memory_of(step)[0]

    assert total(model, limit.eager_batch) <= memory < total(model, int(limit.eager_batch * 1.04))
    assert total(cm.optimize(model, schedule=limit.schedule), limit.batch) <= memory


def test_activations_of_a_weights_size_do_not_send_the_search_far_past_the_answer(caplog):
    model = Scored(perceptron(6, 64))  # at a batch of 2, each activation is as large as a weight
    with caplog.at_level("INFO", "checkmate_py"):
        limit = cm.max_batch(model, torch.randn(2, 32, 64), memory="560KiB", max_overhead=9, time_limit=0.2)
    tried = [int(batch) for batch in re.findall(r"Trying a batch of (\d+)", caplog.text)]
    assert limit.eager_batch <= 2 < limit.batch and max(tried) <= 1.5 * limit.batch


@pytest.mark.parametrize("capture", ["trace", "live"])
def test_the_largest_batch_holds_with_accumulation_where_gradients_are_large(capture, caplog):
    model, memory = Scored(perceptron(6, 256)), 12 * 2**20
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    with caplog.at_level("INFO", "checkmate_py"):
        limit = cm.max_batch(model, torch.randn(4, 256), memory=memory, optimizer=optimizer, capture=capture)
    weights, x = sum(p.nbytes for p in model.parameters()), torch.randn(limit.batch, 256)
    assert limit.fixed_bytes == pytest.approx(4 * weights, rel=0.01) and not optimizer.state
    assert limit.batch > limit.eager_batch and caplog.text.count("Trying a batch") <= 3

    def step():
        model(x).backward(), model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    cm.optimize(model, schedule=limit.schedule)
    step()
    used = limit.fixed_bytes + x.nbytes + memory_of(step)[0]
    assert used <= memory and used == pytest.approx(limit.measured_bytes, rel=0.02)


@pytest.mark.thorough
def test_no_batch_that_is_clearly_larger_can_be_planned():
    model, memory = Scored(perceptron(6, 64)), 2 * 2**20
    limit = cm.max_batch(model, torch.randn(4, 64), memory=memory, max_overhead=99, time_limit=0.3)
    with pytest.raises(cm.BudgetTooSmall):
        cm.plan(model, torch.randn(int(1.04 * limit.batch), 64), memory=memory, optimizer="adamw", time_limit=0.3)


def test_the_overhead_limits_the_batch():
    model = Scored(perceptron(8, 64))
    free, limited = (
        cm.max_batch(model, torch.randn(4, 64), memory="2MiB", max_overhead=share, time_limit=0.1) for share in (9, 0)
    )
    assert limited.batch < free.batch and (limited.overhead <= 0 or not limited.schedule.recomputed)


def largest(model, memory_bytes, **options):
    return cm.max_batch(model, table(4), memory=memory_bytes, optimizer="sgd", time_limit=0.05, **options)


@pytest.mark.parametrize("capture", ["auto", "trace", "live"])
def test_batch_norm_makes_two_the_least_batch(capture):
    model = Scored(nn.Sequential(nn.Linear(16, 1024), nn.BatchNorm1d(1024)))
    with pytest.raises(cm.CheckmateError, match=r"No batch fits.*rejects a batch of 1 \(ValueError: Expected more"):
        largest(model, 150 * 2**10, capture=capture)


def test_the_largest_batch_where_eager_fits_none_and_one_is_rejected():
    layers = [nn.Sequential(nn.Tanh(), nn.Sigmoid()) for _ in range(12)]
    widen = Lambda(lambda _, x: x.repeat(1, 256))
    model = Scored(nn.Sequential(nn.BatchNorm1d(16), widen, *layers))
    limit = largest(model, 400 * 2**10, max_overhead=99)
    assert limit.eager_batch == 0 and limit.batch >= 2 and limit.measured_bytes <= 400 * 2**10


def test_a_lazy_model_gets_the_answer_of_the_built_one_and_stays_lazy():
    model, state = Scored(nn.Sequential(nn.LazyLinear(64), nn.LazyBatchNorm1d())), torch.get_rng_state()
    limit = cm.max_batch(model, torch.ones(4, 16), memory="40KiB", optimizer="sgd", time_limit=0.05)
    assert all(map(nn.parameter.is_lazy, model.parameters())) and torch.equal(state, torch.get_rng_state())
    model(table(4))
    built = largest(model, 40 * 2**10)
    assert (limit.eager_batch, limit.fixed_bytes) == (built.eager_batch, built.fixed_bytes)
    cm.optimize(model, schedule=limit.schedule)(table(limit.batch)).backward()


def test_an_example_that_fails_in_eager_gives_eagers_error():
    with pytest.raises(RuntimeError, match=r"4x16 and 15x4"):
        largest(nn.Linear(15, 4), 2**20)


def only_four():
    return Lambda(lambda self, x: self.net(x.view(4, 16)), net=perceptron(1))


def test_a_percentage_without_its_sign_is_pointed_out_before_a_model_is_measured(caplog):
    with pytest.raises(cm.CheckmateError, match="Expected a torch"):
        cm.compare(None, budgets=[60, "45%", 6000])
    assert [record.getMessage().partition(".")[0] for record in caplog.records] == ["The budget is 60 bytes"]


def test_plain_numbers_are_bytes_in_a_comparison_too(empty_cache):
    found = cm.compare(chain(4, size=20), budgets=range(50, 90, 30), solver="rotor", jobs=1)
    assert [(cell.method, cell.status == "infeasible") for cell in found.cells] == [("rotor", True), ("rotor", False)]
    assert "write '50%'" in str(found) and "'80%'" not in str(found)


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda: cm.compare(chain(2), measure=True), "no model to run"),
        (lambda: cm.compare(chain(2), solvers=["best"]), "no solver"),
        (lambda: cm.compare(chain(2), budgets=[]), "at least one"),
        (lambda: cm.compare("problem.json"), "Cannot read problem.json"),
        (lambda: cm.compare(chain(2), solvers=3), "list of names"),
        (lambda: cm.compare(chain(2), solvers=[["auto"]]), "list of names"),
        (lambda: cm.compare(chain(2), budgets=None), "Cannot read the budget"),
        (lambda: cm.share_buffers(chain(2), exempt=3), "list of names"),
        (lambda: cm.compare(chain(2), measure="no"), "True or False"),
        (lambda: cm.share_buffers(chain(2), gradients_only=[1]), "True or False"),
        (lambda: cm.share_buffers(chain(2), 3), "list of steps"),
        (lambda: cm.solve(chain(2), 400, time_limit=10**400), "number of seconds"),
        (lambda: cm.report("s.pkl"), "Expected a Schedule"),
        (lambda: cm.max_batch(perceptron(1), table(), memory="1GiB", optimizer="eve"), "no optimizer 'eve'"),
        (lambda: cm.max_batch(perceptron(1), table(), memory="1KiB"), "No batch fits"),
        (lambda: cm.max_batch(perceptron(1), table(), memory=16), "write '16GiB'"),
        (lambda: cm.max_batch(perceptron(1).to("meta"), table(), memory="1GiB"), "meta device"),
        (lambda: cm.max_batch(perceptron(1), table(device="meta"), memory="1GiB"), "meta device"),
        (lambda: cm.max_batch(perceptron(1), table().to_sparse(), memory="1GiB"), "sparse or nested"),
        (lambda: cm.max_batch(only_four(), table(4), memory="1GiB"), "fails at a batch of 2, with RuntimeError"),
        (lambda: cm.max_batch(Lambda(None, lock=threading.Lock()), table(), memory="1GiB"), "deepcopy fails"),
    ],
)
def test_bad_input_is_refused(call, fault):
    with pytest.raises(cm.CheckmateError, match=fault):
        call()


def test_a_comparison_points_out_likely_slips(caplog):
    text = str(cm.compare(chain(2), ["50%"], budgets=[90, 60], solvers=["keep-all"], jobs=1))
    assert "write '90%'" in text and "write '60%'" in text and "takes no `args`" in caplog.text


def test_the_commands(tmp_path, monkeypatch, capsys):
    def cli(text):
        return main(text.split())

    monkeypatch.chdir(tmp_path)
    chain(8).save("p.json")
    assert cli("compare p.json --budgets 90%,500 --solvers rotor dtr --jobs 1 -o t.csv -o t.svg") == 0
    assert len((tmp_path / "t.csv").read_text().splitlines()) == 5
    (tmp_path / "net.py").write_text("import torch\ndef net(): return torch.nn.Linear(64, 64)")
    assert cli("max-batch net.py:net --input 2x64 --memory 60KiB --optimizer sgd --time-limit 0.1 -o s.pkl") == 0
    assert f"a batch of {cm.load('s.pkl').inputs[0].shape[0]}" in capsys.readouterr().out
    assert cli("compare p.json -o t.xls") == cli("report p.json") == 2
