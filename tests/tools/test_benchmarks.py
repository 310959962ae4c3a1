"""The benchmark's method and arithmetic, and a run of its sets at a small size."""

import pytest

torch = pytest.importorskip("torch")

from benchmarks import __main__ as command  # noqa: E402
from benchmarks import report, results, runner  # noqa: E402
from benchmarks.case import MICROSECONDS, Case  # noqa: E402
from benchmarks.torch_contenders import Implementation, contend, ours  # noqa: E402
from benchmarks.workload import Inputs, Workload  # noqa: E402


def measure(name, **contenders):
    case = Case(name, {"forward": MICROSECONDS}, lambda: contenders)
    return runner.measure("table", case, lambda _: True, None, rounds=2)


def taking(seconds):
    return lambda: {"forward": lambda: seconds}


def test_contenders_take_turns():
    order = []

    def recording(name):
        return lambda: {"forward": lambda: order.append(name) or 1.0}

    measure("case", twinattn=recording("ours"), peer=recording("peer"))
    assert order == ["ours", "peer", "peer", "ours"]


def test_means_are_geometric_and_own_up_to_missing_cases():
    outcomes = [
        measure("first", twinattn=taking(1), slow=taking(8), fast=taking(2)),
        measure("second", twinattn=taking(2), slow=taking(4), fast=taking(1)),
        measure("third", twinattn=lambda: {"forward": lambda: 1 / 0}, slow=taking(1), fast=lambda: 1 / 0),
    ]
    text = report.render(results.Results({"table": ""}, outcomes))
    assert "4.00x slow (lowest 2.00, 2 of 3 cases)" in text
    assert "1.00x best peer (lowest 0.50, 2 of 3 cases)" in text
    assert "twinattn failed on third: ZeroDivisionError" in text
    assert outcomes[2].of_pass("forward").keys() == {"slow"}


def test_flops_count_the_visible_pairs():
    windowed = Workload(2, 1000, 3, 192, causal=True, value_size=128, window=100)
    units = windowed.passes("cuda", "forward", "backward")
    assert units["forward"].work * 1e12 == pytest.approx(2 * 2 * 3 * (100**2 / 2 + 900 * 100) * 320)
    assert units["backward"].work == pytest.approx(2.5 * units["forward"].work)


@pytest.mark.parametrize("fault", ["out", "dq"])
def test_a_wrong_result_is_not_timed(fault):
    def faulty(x):
        def forward():
            out = ours(x).forward()
            return 1.1 * out if fault == "out" else 1.1 * out - 0.1 * out.detach()

        return Implementation(forward)

    with pytest.raises(ArithmeticError, match=f"wrong result: {fault}"):
        contend(faulty, Inputs(Workload(1, 32, 2, 16, dtype=torch.float32), "cpu"), sampler=None)


def test_a_small_run_saves_reports_and_plots(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    saved = tmp_path / "results.json"
    sets = ["features", "decode", "layouts", "cpu"]
    small = ["--device", "cpu", "--shrink", "256", "--window", "0.01", "--rounds", "1", "--peers", "sdpa"]
    cases = ["--cases", "packed|window|gradient|^1 x 16|^B16|float32 S8 D64"]
    command.main([*sets, *small, *cases, "--no-plot", "--out", str(saved)])
    printed = capsys.readouterr().out

    outcomes = results.load([saved]).outcomes
    assert [o.table.split()[0] for o in outcomes] == ["features"] * 3 + sets[1:]
    for outcome in outcomes:
        assert not outcome.failures
        assert all(outcome.of_pass(name)["twinattn"].value > 0 for name in outcome.units)
    command.main(["--report", str(saved)])
    assert capsys.readouterr().out == printed
    assert saved.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
