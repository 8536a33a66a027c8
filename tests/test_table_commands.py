"""`gpuot distance`, `pairwise` and `align`, and tables as people save them."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpuot
from gpuot import cli

X = np.random.default_rng(0).normal(size=(8, 2)).round(4)
KINDS = ["T cell", "B", "né"] * 2 + ["B", "B"]


def lines(pattern):
    return [pattern.format(x=x, y=y, k=k, count=k + 1, kind=KINDS[k]) for k, (x, y) in enumerate(X)]


def text(header, pattern="{x},{y}", end="\n"):
    return end.join([*header, *lines(pattern)]) + end


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in a folder that holds clean.csv, whose points are X moved by (3, 4)."""
    monkeypatch.chdir(tmp_path)
    np.savetxt("clean.csv", X + np.array([3, 4]), delimiter=",", header="x,y", comments="")

    def command(line):
        monkeypatch.setattr(sys, "argv", ["gpuot", *line.split()])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, *capsys.readouterr()

    return command


SAVED = {
    "plain": text(["x,y"]).encode(),
    "no header": text([]).encode(),
    "tabs, swapped": text(["Y\t X"], "{y}\t{x}").encode(),
    "decimal commas": text(["x;y"], "{x};{y}").replace(".", ",").encode(),
    "quoted decimal commas": text(["x,y"], '"{x}","{y}"').replace(".", ",").encode(),
    "spaces and decimal commas": text([], "  {x}   {y} ").replace(".", ",").encode(),
    "savetxt": text(["# x y"], "{x:.18e} {y:.18e}").encode(),
    "BOM and CRLF": text(["x,y"], end="\r\n").encode("utf-8-sig"),
    "CR": text(["x,y"], end="\r").encode(),
    "UTF-16": text(["x\ty\tkind"], "{x}\t{y}\t{kind}").encode("utf-16"),
    "Windows": text(["x,y,kind"], "{x},{y},{kind}").encode("cp1252"),
    "empty rows": text(["", "x,y,", ",,"], "{x},{y},", "\n\n").encode(),
    "title": text(["Cells, day 3", "", "x,y"]).encode(),
    "title with a year": text(["Survey,2024", "x,y"]).encode(),
    "padded title": text(["My points;;", "id;x;y"], "{k};{x};{y}").encode(),
    "title and no header": text(["My points"]).encode(),
    "title with a comma and no header": text(["Run 7, day 3"], "{x},{y},{kind}").encode(),
    "sep line": text(["sep=;", "x;y"], "{x};{y}").encode(),
    "pandas index": text([",x,y"], "{k},{x},{y}").encode(),
    "R row names": text(['"x" "y"'], '"{count}" {x} {y}').encode(),
    "numeric label": text(["cell_id,x,y,cluster"], "{k}7,{x},{y},{k}").encode(),
    "text with separators": text([], 'p{k},{x},{y},"a;b, c"').encode(),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_table_reads_like_a_clean_one(kind, run):
    Path("saved.csv").write_bytes(SAVED[kind])
    status, out, err = run("distance saved.csv clean.csv --json")
    assert (status, err) == (0, "")
    assert json.loads(out)["distance"] == pytest.approx(5)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("a,b\nc,d\n", "no column of numbers"),
        ("1,5\n2,25\n", "decimal comma"),
        ("My points\n1,5\n2,25\n", "decimal comma"),
        ('x,y\n"1,234",5\n"2,500",6\n', "thousands"),
        ("x;y\n1.234,5;2\n3,5;4\n", "thousands"),
        ("x;y\n1.5;2,5\n", "mixes"),
        (text(["x,y", "1.5,oops"]), "line 2, column 2, is 'oops'"),
        (text(["x,y", "1.5,2.5", "NA,NA"]), "line 3, column 1, is missing"),
        ("id,x\na,1.5\nb,NA\nc,2.5\nd,3.5\n", "line 3, column 2, is missing"),
        (text(["1.5,NaN"]), "line 1, column 2, is missing"),
        (text(["x,y"]) + "1.0\n", "line 10 has 1 values"),
        (text(["x,y"]) + "1.0,2.0,3.0\n", "line 10 has 3 values"),
        (text(["0,1"]), "--header"),
        (text([], "{k},{x},{y}"), "column 1 could be ids"),
        (text([], "{x},{y},{k}"), "column 3 could be ids"),
        (text(["u,v"]), "same names"),
        ("\0\1\2", "not an image"),
    ],
)
def test_what_is_wrong_or_unclear_is_named(content, cause, run):
    Path("odd.csv").write_text(content)
    status, out, err = run("distance odd.csv clean.csv")
    assert (status, out) == (1, "")
    assert "odd.csv" in err
    assert cause in err


def test_whole_numbers_under_names_with_spaces(run):
    Path("whole.csv").write_text("Run 7, day 3\nid,PC 1,PC 2\n0,5,44\n1,31,0\n")
    np.save("same.npy", [[5, 44], [31, 0]])
    assert "distance 0\n" in run("distance whole.csv same.npy")[1]


@pytest.mark.parametrize("rows", [11, 400])
def test_too_many_points_are_refused(rows, run, monkeypatch):
    monkeypatch.setattr("gpuot.cli.measures.MOST_POINTS", (10, 1000))
    Path("long.csv").write_text("x,y\n" + "0.5,1.5\n" * rows)
    assert "limit of 10 points: set --reg" in run("distance long.csv clean.csv")[2]
    assert run("distance long.csv clean.csv --reg 1")[0] == 0


def test_two_names_mean_two_columns(run):
    Path("times.csv").write_text("hour,minute\n1,05\n2,30\n")
    np.save("same.npy", [[1, 5], [2, 30]])
    assert "distance 0\n" in run("distance times.csv same.npy")[1]


def test_hints_settle_what_is_unclear(run):
    Path("ids.csv").write_text(text([], "{k},{x},{y},2.5"))
    Path("one.csv").write_text("1,5\n2,5\n")
    Path("zeros.csv").write_text("x\n1,05\n2,95\n")
    np.save("line.npy", [-1.0])
    assert "distance 3\n" in run("distance zeros.csv line.npy --metric 1")[1]
    assert "distance 0\n" in run("distance ids.csv ids.csv --columns 2,3 --weights 4")[1]
    assert "distance 3\n" in run("distance one.csv line.npy --decimal , --metric 1")[1]


def test_images_and_arrays(run):
    a = np.zeros((12, 12), np.uint8)
    a[1:4, 2:5] = 200
    for name, image in [("a", a), ("b", np.roll(a // 2, (3, 4), (0, 1)))]:
        Image.fromarray(image).save(f"{name}.png")
        np.save(name, image)
    for suffix in ("png", "npy"):
        facts = json.loads(run(f"distance a.{suffix} b.{suffix} --json")[1])
        assert [facts["value"], *facts["bounds"]] == pytest.approx([25] * 3)
        assert facts["converged"]
        assert "normalised" in facts["note"]
    np.save("wide.npy", a[:5])
    assert "--as" in run("distance wide.npy wide.npy")[2]
    assert "limit" in run("distance a.png b.png --size 600x600")[2]


def test_a_shortfall_has_its_own_status(run):
    Path("a.csv").write_text(text(["x,y"]))
    status, out, err = run("distance a.csv clean.csv --reg 1e-3 --max-iter 1 --json")
    assert (status, json.loads(out)["converged"]) == (3, False)
    assert "max_iter" in err
    assert run("align a.csv clean.csv --reg 1e-3 --max-iter 1 -o out.csv")[0] == 3
    assert not Path("out.csv").exists()
    assert run("distance a.csv clean.csv --reg 1e-3 --max-iter 1 --tol 10")[0] == 0


def read(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_pairwise_and_its_embedding(run):
    shifts = np.array([[0, 0], [3, 0], [3, 4.0]])
    for name, shift in zip(["=a", "$b^$", "c"], shifts, strict=True):
        np.save(name, X + shift)
    assert run("pairwise =a.npy $b^$.npy c.npy -o d.csv --embedding e.csv --plot e.png")[0] == 0
    wanted = [[0, 3, 5], [3, 0, 4], [5, 4, 0]]
    np.testing.assert_allclose(np.array(read("d.csv"))[1:, 1:].astype(float), wanted)
    points = np.array(read("e.csv"))[1:, 1:].astype(float)
    np.testing.assert_allclose(np.linalg.norm(points - points[:, None], axis=2), wanted, atol=1e-9)
    assert read("d.csv")[0][1] == read("e.csv")[1][0] == "'=a.npy"
    assert Image.open("e.png").convert("L").getextrema() == (0, 255)
    stack = np.random.default_rng(1).random((4, 5, 6))
    np.save("stack", stack)
    run("pairwise stack.npy -o d.npy")
    np.testing.assert_allclose(
        np.load("d.npy") ** 2, gpuot.pairwise_grid(stack, normalize=True).value
    )


@pytest.mark.parametrize("options", ["", "--reg 1e-3"])
def test_align_carries_labels_as_text(options, run):
    Path("known.csv").write_text(
        text(["id,y,x,kind"], "c{k},{y},{x},{kind}").replace(",B", ",=1+1"), "utf-8"
    )
    assert run(f"align known.csv clean.csv -o out.csv {options}")[0] == 0
    wanted = [
        [str(k + 1), f"c{k}", kind.replace("B", "'=1+1"), "1.0"] for k, kind in enumerate(KINDS)
    ]
    assert read("out.csv") == [["row", "match", "label", "share"], *wanted]
    assert "one of the inputs" in run("align known.csv clean.csv -o clean.csv")[2]


@pytest.mark.parametrize("options", ["--mass 0.85", "--unbalanced 1"])
def test_align_leaves_an_outlier_unmatched(options, run):
    Path("known.csv").write_text(text(["x,y,kind"], "{x},{y},{kind}"), "utf-8")
    Path("new.csv").write_text(text(["x,y"]) + "90,90\n")
    run(f"align known.csv new.csv -o out.csv {options}")
    assert [bool(row[2]) for row in read("out.csv")[1:]] == [True] * 8 + [False]


@pytest.mark.parametrize("reg", [None, 1e-4])
def test_a_vote_among_many_labels(reg, rng):
    x, order = np.indices((10, 10)).reshape(2, -1).T, rng.permutation(100)
    np.testing.assert_array_equal(
        gpuot.solve_sample(x, x[order], reg=reg).push(np.arange(100) * 2), 2 * order
    )
