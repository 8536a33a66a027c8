"""The `gpuot color` command, on files as people save them."""

import sys

import numpy as np
import pytest
from PIL import Image, ImageCms

from gpuot import cli
from gpuot.color import transfer


def photo(seed, low=0, high=255, size=(48, 64)):
    """Colours spread evenly over a box."""
    levels = np.random.default_rng(seed).integers(low, np.add(high, 1), (*size, 3))
    return Image.fromarray(levels.astype(np.uint8))


WARM = photo(1, (150, 60, 0), (250, 160, 60))


@pytest.fixture
def color(tmp_path, monkeypatch, capsys):
    """Run the command in a folder that holds source.png and style.png."""
    monkeypatch.chdir(tmp_path)
    photo(0).save("source.png")
    WARM.save("style.png")

    def run(source="source.png", style="style.png", output="out.png", *options):
        monkeypatch.setattr(sys, "argv", ["gpuot", "color", source, style, "-o", output, *options])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, capsys.readouterr().err

    return run


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(float)


def assert_warm(colours):
    np.testing.assert_allclose(colours.reshape(-1, 3).mean(0), np.mean(WARM, axis=(0, 1)), atol=1.5)


def test_a_shifted_and_scaled_palette_is_recovered_pixel_by_pixel():
    source = photo(0, 20, 120, (200, 200))
    expected = 2 * np.asarray(source, float) - [30, 0, 10]
    shuffled = np.random.default_rng(0).permutation(expected.reshape(-1, 3)).reshape(100, 400, 3)
    errors = abs(
        np.asarray(transfer(source, Image.fromarray(shuffled.astype(np.uint8)))) - expected
    )
    assert errors.mean() < 1
    assert errors.max() < 8


@pytest.mark.parametrize("output", ["out.png", "out.JPG", "out.webp", "out.tiff"])
def test_the_output_has_the_style_s_colours(color, output):
    assert color("source.png", "style.png", output) == (0, "")
    assert pixels(output).shape == (48, 64, 3)
    assert_warm(pixels(output))


@pytest.mark.parametrize("mode", ["L", "1", "P", "CMYK", "LA", "RGBA", "YCbCr"])
def test_any_mode_reads_like_its_rgb(color, mode):
    stored = photo(2).convert(mode)
    stored.save("mode.tiff")
    stored.convert("RGB").save("plain.png")
    for pair in [("{}", "style.png"), ("source.png", "{}")]:
        for name, output in [("mode.tiff", "a.png"), ("plain.png", "b.png")]:
            assert color(*(part.format(name) for part in pair), output)[0] == 0
        np.testing.assert_array_equal(pixels("a.png"), pixels("b.png"))


@pytest.mark.parametrize("name", ["deep.png", "deep.tiff", "deep.pgm"])
def test_sixteen_bits_are_scaled_not_clipped(color, name):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    Image.fromarray(ramp // 16 + 1000).save(name)  # all within one 8-bit level or two
    assert color(name)[0] == 0
    assert_warm(pixels("out.png"))
    assert len(np.unique(pixels("out.png").reshape(-1, 3), axis=0)) > 100
    Image.fromarray(ramp * 8).save(name)
    assert color("source.png", name)[0] == 0
    assert pixels("out.png").mean() == pytest.approx(4095 * 4 / 257, abs=1)


def test_alpha_is_kept_and_hidden_colours_do_not_count(color):
    alpha = np.zeros((48, 64), np.uint8)
    alpha[:24] = 200
    for name, image in [("source.png", photo(0)), ("style.png", WARM)]:
        layers = np.dstack([image, alpha])
        layers[24:, :, :3] = 0, 0, 255
        Image.fromarray(layers).save(name)
    assert color()[0] == 0
    np.testing.assert_array_equal(pixels("out.png")[:, :, 3], alpha)
    assert_warm(pixels("out.png")[:24, :, :3])


def test_a_palette_s_transparent_entry_is_kept(color):
    indexed = photo(0).quantize(8)
    indexed.save("source.gif", transparency=3)
    assert color("source.gif")[0] == 0
    np.testing.assert_array_equal(pixels("out.png")[:, :, 3] == 0, np.asarray(indexed) == 3)


def test_exif_rotation_is_applied_and_no_metadata_is_passed_on(color):
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = 6, "a private name"
    photo(0).rotate(90, expand=True).save("turned.png", exif=exif)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    WARM.save("style.png", icc_profile=profile)
    assert color("turned.png", "style.png", "turned-out.png")[0] == color()[0] == 0
    np.testing.assert_array_equal(pixels("turned-out.png"), pixels("out.png"))
    with Image.open("turned-out.png") as written:
        assert (dict(written.getexif()), written.info["icc_profile"]) == ({}, profile)


def test_one_pixel_and_one_colour(color):
    Image.new("RGB", (1, 1), (9, 99, 199)).save("dot.png")
    assert color("source.png", "dot.png")[0] == 0
    assert (pixels("out.png") == (9, 99, 199)).all()
    assert color("dot.png")[0] == 0
    assert_warm(pixels("out.png"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.png"], "cannot read missing.png: No such file"),
        (["source.png", "text.png"], "text.png: it is not an image"),
        (["cut.png"], "cut.png: image file is truncated"),
        (["."], "directory"),
        (["clear.png"], "wholly transparent"),
        (["clear.png", "style.png", "out.jpg"], "transparency"),
        (["source.png", "style.png", "out.xyz"], "suffix"),
        (["source.png", "style.png", "nowhere/out.png"], "No such file"),
        (["source.png", "style.png", "./source.png"], "one of the inputs"),
        (["source.png", "style.png", "out.png", "--reg", "-1"], "reg must be positive"),
    ],
)
def test_a_failure_is_one_line_and_costs_no_file(color, tmp_path, arguments, cause):
    (tmp_path / "text.png").write_text("not a picture")
    (tmp_path / "cut.png").write_bytes((tmp_path / "source.png").read_bytes()[:3000])
    Image.new("RGBA", (4, 4)).save("clear.png")
    for name in ("out.png", "out.jpg"):
        (tmp_path / name).write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, message = color(*arguments)
    assert (status, message.count("\n")) == (1, 1)
    assert cause in message
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_write_that_fails_halfway_keeps_the_old_file(color, tmp_path, monkeypatch):
    def fill_the_disk(image, file, filename):
        file.write(b"half")
        if filename:
            raise OSError(28, "No space left on device")

    (tmp_path / "out.png").write_text("precious")
    monkeypatch.setitem(Image.SAVE, "PNG", fill_the_disk)
    assert color() == (1, "gpuot: cannot write out.png: No space left on device\n")
    assert (tmp_path / "out.png").read_text() == "precious"
    assert len(list(tmp_path.iterdir())) == 3
