"""`gpuot barycenter` and `gpuot morph`."""

import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from gpuot import cli
from tests.test_color import pixels
from tests.test_grids import blob


def disc(y, x):
    return blob((30, 40), (y, x), 5)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in a folder that holds a.png and b.png."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(np.uint8(200 * disc(8, 8))).save("a.png")
    Image.fromarray(np.uint8(100 * disc(20, 28))).save("b.png")

    def command(line):
        monkeypatch.setattr(sys, "argv", ["gpuot", *line.split()])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, capsys.readouterr().err

    return command


def frames(path):
    with Image.open(path) as image:
        return [np.asarray(each.convert("RGB"), float) for each in ImageSequence.Iterator(image)]


def test_a_barycenter_is_the_shape_part_of_the_way(run):
    assert run("barycenter a.png b.png --weights 1,3 -o out.png") == (0, "")
    np.testing.assert_allclose(pixels("out.png"), 125 * disc(17, 23), atol=3)


@pytest.mark.parametrize("output", ["out.gif", "out.png"])
def test_a_morph_runs_from_one_picture_to_the_other(output, run):
    assert run(f"morph a.png b.png --frames 5 -o {output}") == (0, "")
    for k, frame in enumerate(frames(output)):
        np.testing.assert_allclose(
            frame[..., 0], (200 - 25 * k) * disc(8 + 3 * k, 8 + 5 * k), atol=4
        )
    assert k == 4


def test_a_red_shape_turns_blue_on_its_way(run):
    for name, shape, colour in [("a", disc(8, 8), (240, 0, 0)), ("b", disc(20, 28), (0, 0, 240))]:
        Image.fromarray(np.uint8(shape[..., None] * colour)).save(f"{name}.png")
    run("morph a.png b.png --frames 3 -o out.png")
    np.testing.assert_allclose(
        frames("out.png")[1], disc(14, 18)[..., None] * (120, 0, 120), atol=4
    )


@pytest.mark.parametrize("kind", ["deep", "palette", "sideways.png", "sideways.tif", "larger"])
def test_files_as_people_save_them(kind, run):
    levels, name, options, exif = np.uint8(200 * disc(8, 8)), "odd.png", "", Image.Exif()
    picture = Image.fromarray(levels)
    if kind == "deep":
        picture = Image.fromarray(np.uint16(levels) * 257)
    elif kind == "palette":
        picture = picture.convert("P")
    elif kind == "larger":
        picture, options = picture.resize((80, 60), Image.Resampling.NEAREST), "--size 40x30"
    else:
        picture, name, exif[0x0112] = picture.rotate(90, expand=True), kind, 6
    picture.save(name, exif=exif)
    assert run(f"barycenter {name} b.png -o out.png {options}") == (0, "")
    assert np.abs(pixels("out.png") - 150 * disc(14, 18)).mean() < (1 if options else 0.05)


def test_dark_shapes_on_white_or_on_nothing(run):
    Image.fromarray(np.uint8(255 - 255 * disc(8, 8))).save("a.png")
    Image.fromarray(np.uint8(disc(20, 28)[..., None] * (0, 0, 0, 255))).save("b.png")
    assert "--invert" in run("barycenter a.png b.png -o out.png")[1]
    run("barycenter a.png b.png -o out.png --invert")
    np.testing.assert_allclose(pixels("out.png"), 255 - 255 * disc(14, 18), atol=5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("barycenter a.png small.png -o out.png", "a.png is 40x30 and small.png is 4x3"),
        ("barycenter a.png missing.png -o out.png", "cannot read missing.png"),
        ("barycenter a.png b.png -o b.png", "one of the inputs"),
        ("barycenter a.png b.png -o out.png --weights 1,x", "numbers between commas"),
        ("barycenter a.png b.png -o out.png --weights 1,2,3", "there are 2 images"),
        ("barycenter a.png b.png -o out.png --size 9000x9000", "over the limit"),
        ("morph a.png b.png -o out.gif --size 1000x1000 --frames 900", "over the limit"),
        ("morph a.png b.png -o out.gif --size big", "a width and a height"),
        ("morph a.png b.png -o out.jpg", "cannot hold an animation"),
        ("morph a.png b.png -o out.gif --reg -1", "reg must be positive"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(line, message, run):
    Image.new("L", (4, 3), 9).save("small.png")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, error = run(line)
    assert (code, error.count("\n"), message in error) == (1, 1, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_fluid_morph_goes_round_obstacles(run):
    walls = np.zeros((30, 40), np.uint8)
    walls[:17, 18:20] = 255
    Image.fromarray(walls).save("walls.png")
    assert run("morph a.png b.png --obstacles walls.png --frames 9 -o out.png") == (0, "")
    shown = np.array(frames("out.png"))[..., 0]
    np.testing.assert_allclose(shown[[0, 8]], [200 * disc(8, 8), 100 * disc(20, 28)], atol=1)
    assert not shown[:, walls > 0].any()
    assert shown[4, 17:, 18:20].any()
    assert "--reg" in run("morph a.png b.png --dynamic --reg 2 -o other.png")[1]
