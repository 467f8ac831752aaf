"""Corruptions: the contract all families share, then each family against an oracle."""

import colorsys
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage

from cnnvit.data.corruptions import FAMILIES, SEVERITIES, add_noise, corrupt, noise_field
from cnnvit.data.corruptions.planes import sample, streak

ROUNDING = 0.501  # Half a level, and float32's error.
every_family = pytest.mark.parametrize("family", FAMILIES)


def by_severity(name, values):
    return pytest.mark.parametrize(("severity", name), list(enumerate(values, start=1)))


def scenes(count, side=32):
    """Seeded textures with structure at several scales, as photographs have."""
    white = np.random.default_rng(0).normal(size=(count, side, side, 3))
    field = sum(s * ndimage.gaussian_filter(white, (0, s, s, 0.7)) for s in (0.7, 2, 4))
    return np.clip(120 + 45 * field / field.std(), 0, 255).astype(np.uint8)


def tagged(image, count):
    """Copies that differ in one corner pixel, so that each gets its own random draws."""
    images = np.repeat(image[None], count, axis=0).astype(np.uint8)
    images[:, 0, 0, 0] += np.arange(count, dtype=np.uint8) % 8
    images[:, 0, 0, 1] += np.arange(count, dtype=np.uint8) // 8
    return images


def grey(level, count=32):
    return tagged(np.full((32, 32, 3), level), count)


def ramps(count):
    """Red is 8 x row and green is 8 x column, so a pixel tells where it was read from."""
    rows, columns = np.indices((32, 32))
    return tagged(8 * np.dstack([rows, columns, 0 * rows]), count)


def test_family_names_and_order():
    assert " ".join(FAMILIES) == (
        "gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur "
        "snow fog brightness contrast elastic_transform pixelate jpeg_compression"
    )


@every_family
@pytest.mark.parametrize("severity", [1, 5])
def test_result_depends_on_the_image_alone(family, severity):
    images = scenes(67)  # More than one chunk.
    together = corrupt(images, family, severity)
    assert_array_equal(corrupt(images, family, severity), together)
    assert_array_equal(corrupt(images[::-1], family, severity)[::-1], together)
    assert_array_equal(corrupt(np.asfortranarray(images[5:12]), family, severity), together[5:12])
    for i in (0, 40, 66):
        assert_array_equal(corrupt(images[i : i + 1], family, severity)[0], together[i])


@every_family
def test_other_sizes_keep_shape_and_type(family):
    for side, severities in [(8, SEVERITIES), (13, SEVERITIES), (224, [5])]:
        images = scenes(1, side)
        for severity in severities:
            with np.errstate(invalid="raise", divide="raise"):
                result = corrupt(images, family, severity)
            assert (result.shape, result.dtype) == (images.shape, np.uint8)
        assert not np.array_equal(result, images)  # Severity 5 shows at every size.


@every_family
def test_read_only_memmap_with_black_and_white_images(family, tmp_path):
    images = scenes(3)
    images[0], images[1] = 0, 255
    np.save(tmp_path / "images.npy", images)
    mapped = np.load(tmp_path / "images.npy", mmap_mode="r")
    with np.errstate(invalid="raise", divide="raise"):
        assert_array_equal(corrupt(mapped, family, 3), corrupt(images, family, 3))
    assert corrupt(mapped[:0], family, 3).shape == (0, 32, 32, 3)


# Where the table trades one parameter against another, only these severities are ordered.
ORDERED = {"glass_blur": (2, 4), "motion_blur": (1, 2, 3, 5), "snow": (1, 2, 4, 5)}


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "elastic_transform"])
def test_damage_grows_with_severity(family):
    images = scenes(24)
    errors = [
        np.mean((corrupt(images, family, severity) - images.astype(float)) ** 2)
        for severity in ORDERED.get(family, SEVERITIES)
    ]
    assert np.all(np.diff([0, *errors]) > 0)


@pytest.mark.parametrize(
    ("images", "family", "severity", "message"),
    [
        (grey(0, 1), "frost", 1, "unknown corruption 'frost'.*gaussian_noise"),
        (grey(0, 1), "fog", 0, "severity"),
        (grey(0, 1), "fog", 6, "severity"),
        (grey(0, 1), "fog", 2.0, "severity"),
        (grey(0, 1) / 255, "fog", 1, "uint8"),
        (grey(0, 1)[0], "fog", 1, "N, H, W, 3"),
        (grey(0, 1)[:, :16], "fog", 1, "square"),
        (grey(0, 1)[:, :4, :4], "fog", 1, "at least 8"),
    ],
)
def test_bad_arguments_are_refused(images, family, severity, message):
    with pytest.raises(ValueError, match=message):
        corrupt(images, family, severity)


def test_draws_differ_between_images_and_between_conditions():
    images = grey(128, 2)
    fields = [*corrupt(images, "gaussian_noise", 1), corrupt(images, "gaussian_noise", 2)[0]]
    fields += list(noise_field(images))
    correlations = np.corrcoef([field.ravel() for field in fields])
    assert_allclose(correlations, np.eye(5), atol=0.07)


@by_severity("sigma", [0.04, 0.06, 0.08, 0.09, 0.10])
def test_gaussian_noise_deviation(severity, sigma):
    noise = (corrupt(grey(128), "gaussian_noise", severity) - 128.0) / 255
    assert noise.std() == pytest.approx(sigma, rel=0.01)
    assert abs(noise.mean()) < 0.001  # Truncating in place of rounding would give 0.002.


@by_severity("photons", [500, 250, 100, 75, 50])
@pytest.mark.parametrize("level", [40, 128])
def test_shot_noise_has_poisson_variance(severity, photons, level):
    values = corrupt(grey(level, 16), "shot_noise", severity) / 255
    assert values.mean() == pytest.approx(level / 255, abs=0.002)
    assert values.var() == pytest.approx(level / 255 / photons, rel=0.04)


@by_severity("share", [0.01, 0.02, 0.03, 0.05, 0.07])
def test_impulse_noise_hits_its_share_of_values(severity, share):
    images = grey(128, 64)
    result = corrupt(images, "impulse_noise", severity)
    hit = result != images
    assert set(result[hit]) == {0, 255}
    assert np.mean(result == 0) == pytest.approx(share / 2, rel=0.1)
    assert np.mean(result == 255) == pytest.approx(share / 2, rel=0.1)
    assert hit.any(axis=3).mean() == pytest.approx(1 - (1 - share) ** 3, rel=0.1)


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if "blur" in name] + ["elastic_transform", "pixelate"]
)
@pytest.mark.parametrize("severity", SEVERITIES)
def test_spatial_families_keep_flat_colour_and_the_mean(family, severity):
    flat = np.full((1, 32, 32, 3), (255, 90, 7), dtype=np.uint8)
    assert_array_equal(corrupt(flat, family, severity), flat)
    images = scenes(16)
    assert corrupt(images, family, severity).mean() == pytest.approx(images.mean(), abs=2)


def three_taps(sigma):
    tail = np.exp(-1 / (2 * sigma**2))
    return np.outer([tail, 1, tail], [tail, 1, tail])


@by_severity(
    "kernel",
    [*map(three_taps, (0.4, 0.5, 0.6)), [[0, 1, 0], [1, 1, 1], [0, 1, 0]], np.ones((3, 3))],
)
def test_defocus_blur_kernel(severity, kernel):
    images = scenes(2)
    weights = (kernel / np.sum(kernel))[None, :, :, None]
    expected = ndimage.convolve(images.astype(float), weights, mode="mirror")
    assert_allclose(corrupt(images, "defocus_blur", severity), expected, atol=0.51)


@pytest.mark.parametrize(("severity", "shares"), [(1, [1 / 2, 1 / 2]), (4, [1 / 4, 1 / 2, 1 / 4])])
def test_glass_blur_steps_up_and_left_by_coin_tosses(severity, shares):
    images = ramps(8)
    steps = (images.astype(int) - corrupt(images, "glass_blur", severity))[:, 4:, 4:, :2] // 8
    counts = np.zeros((len(shares), len(shares)))
    np.add.at(counts, (steps[..., 0], steps[..., 1]), 1)
    assert steps.min() == 0
    assert_allclose(counts / counts.sum(), np.outer(shares, shares), atol=0.02)


def test_glass_blur_smooths_before_and_after():
    # The first two rows take no neighbour's colour, and vertical stripes look alike in every row.
    stripes = np.zeros((1, 32, 32, 3), dtype=np.uint8)
    stripes[:, :, ::2] = 255
    expected = stripes[0, 0].astype(float)
    for _ in range(2):
        expected = ndimage.gaussian_filter1d(expected, 0.4, axis=0, mode="nearest")
    assert_allclose(corrupt(stripes, "glass_blur", 3)[0, 0], expected, atol=0.51)


@by_severity("sigma", [1, 1.5, 2, 2, 2.5])
def test_motion_blur_trails_a_point_to_one_side(severity, sigma):
    point = np.zeros((32, 32, 3))
    point[16, 16, 2] = 255
    trails = corrupt(tagged(point, 48), "motion_blur", severity)[..., 2]
    # Half a Gaussian sums to half its integral, plus half of its first tap.
    assert_allclose(trails[:, 16, 16], 255 / (sigma * np.sqrt(np.pi / 2) + 0.5), atol=ROUNDING)
    _, rows, columns = np.nonzero(trails)
    assert np.all(np.abs(rows - 16) <= 16 - columns)
    assert rows.min() < 16 < rows.max()


@pytest.mark.parametrize(("degrees", "axis"), [(0, 3), (90, 2)])
def test_streak_along_an_axis_is_a_one_sided_filter(degrees, axis):
    planes = np.random.default_rng(1).random((1, 3, 16, 16), dtype=np.float32)
    taps = np.r_[np.zeros(6), np.exp(-(np.arange(7) ** 2) / 32)]
    expected = ndimage.correlate1d(planes, taps / taps.sum(), axis=axis, mode="nearest")
    assert_allclose(streak(planes, np.float32([degrees]), 3, 4), expected, atol=1e-5)


@by_severity("zooms", [7, 12, 16, 21, 26])
def test_zoom_blur_matches_scipy(severity, zooms):
    image = scenes(1)[0]
    layers = [image.astype(float)]
    for factor in (100 + np.arange(zooms)) / 100:
        size = int(np.ceil(32 / factor))
        middle = slice((32 - size) // 2, (32 + size) // 2)
        large = ndimage.zoom(layers[0][middle, middle], (factor, factor, 1), order=1, mode="mirror")
        layers.append(large[(len(large) - 32) // 2 :, (len(large) - 32) // 2 :][:32, :32])
    result = corrupt(image[None], "zoom_blur", severity)[0]
    assert_allclose(result, np.mean(layers, axis=0), atol=ROUNDING)


@by_severity("blend", [0.95, 0.9, 0.9, 0.85, 0.8])
def test_snow_is_white_symmetric_upright_streaks_on_a_whitened_scene(severity, blend):
    colour = np.array([10, 40, 20])
    images = tagged(np.broadcast_to(colour, (32, 32, 3)), 32)
    result = corrupt(images, "snow", severity)[:, 1:-1, 1:-1].astype(float)
    luma = colour @ [0.299, 0.587, 0.114]
    flakes = result - (blend * colour + (1 - blend) * (1.5 * luma + 127.5))
    assert_allclose(flakes.min(axis=(0, 1, 2)), 0, atol=ROUNDING)
    assert np.ptp(flakes[result.max(axis=3) < 255], axis=1).max() <= 1
    assert_array_equal(result, result[:, ::-1, ::-1])
    assert np.abs(np.diff(flakes, axis=1)).mean() < 0.9 * np.abs(np.diff(flakes, axis=2)).mean()


def test_snow_falls_in_the_amount_of_the_normal_tail():
    # For X ~ N(0.1, 0.2), E[X; X > 0.5] = 0.1 * (1 - cdf(2)) + 0.2 * pdf(2), and it falls twice.
    flakes = corrupt(grey(0, 64), "snow", 2)[..., 2] / 255 - 0.1 * 0.5
    assert flakes.mean() == pytest.approx(2 * (0.1 * 0.02275 + 0.2 * 0.05399), rel=0.15)


@by_severity("strength", [0.2, 0.5, 0.75, 1, 1.5])
def test_fog_on_grey_spans_the_expected_levels(severity, strength):
    images = np.stack([np.full((32, 32, 3), level, dtype=np.uint8) for level in (102, 204)])
    for level, result in zip((102, 204), corrupt(images, "fog", severity), strict=True):
        assert result.max() == level
        assert result.min() == pytest.approx(level**2 / (level + 255 * strength), abs=ROUNDING)
        assert not np.ptp(result, axis=2).any()


def test_fog_is_smooth_and_roughens_as_its_decay_falls():
    roughness = []
    for severity in (2, 4, 5):
        clouds = corrupt(grey(200), "fog", severity)[..., 2].astype(float)
        clouds /= np.ptp(clouds, axis=(1, 2), keepdims=True)
        roughness.append([np.abs(np.diff(clouds, n=2, axis=axis)).mean() for axis in (1, 2)])
    assert np.all(np.diff(roughness, axis=0) > 0)
    assert np.max(roughness) < 0.05  # White noise gives about 0.58.


@by_severity("amount", [0.05, 0.1, 0.15, 0.2, 0.3])
def test_brightness_matches_colorsys(severity, amount):
    images = np.random.default_rng(2).integers(0, 256, (1, 8, 8, 3), dtype=np.uint8)
    images[0, 0, 0] = 0
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in images.reshape(-1, 3) / 255]
    expected = 255 * np.array([colorsys.hsv_to_rgb(h, s, min(v + amount, 1)) for h, s, v in hsv])
    assert_allclose(corrupt(images, "brightness", severity).reshape(-1, 3), expected, atol=ROUNDING)


@by_severity("factor", [0.75, 0.5, 0.4, 0.3, 0.15])
def test_contrast_scales_each_channel_about_its_mean(severity, factor):
    images = scenes(4) // np.uint8([1, 2, 4])
    result = corrupt(images, "contrast", severity)
    assert_allclose(result.mean(axis=(1, 2)), images.mean(axis=(1, 2)), atol=ROUNDING)
    assert_allclose(result.std(axis=(1, 2)), factor * images.std(axis=(1, 2)), atol=0.15)


def elastic_fit(severity):
    """Fit an affine map to where central pixels were read from: (maps, residual in pixels)."""
    read = corrupt(ramps(48), "elastic_transform", severity)[:, 8:24, 8:24, :2] / 8
    grid = np.c_[np.indices((16, 16)).reshape(2, -1).T + 8, np.ones(256)]
    maps = np.linalg.pinv(grid) @ read.reshape(-1, 256, 2)
    return maps, np.std(grid @ maps - read.reshape(-1, 256, 2))


def test_mildest_elastic_transform_is_affine_within_its_jitter():
    maps, residual = elastic_fit(1)
    assert residual < 0.05
    corners = np.array([[26, 26], [6, 26], [6, 6]])
    moved = (corners - maps[:, 2:]) @ np.linalg.inv(maps[:, :2])
    assert np.abs(moved - corners).max() == pytest.approx(0.08 * 32, abs=0.1)


def test_elastic_displacement_grows_to_that_of_smoothed_uniform_noise():
    residuals = [elastic_fit(severity)[1] for severity in (2, 3, 4, 5)]
    assert np.all(np.diff(residuals) > 0)
    # A Gaussian of deviation s divides the deviation of white noise by 2 * s * sqrt(pi).
    expected = 3.2 / np.sqrt(3) / (2 * 0.96 * np.sqrt(np.pi))
    assert residuals[-1] == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize("border", ["mirror", "reflect"])
def test_bilinear_sampling_matches_scipy(border):
    rng = np.random.default_rng(3)
    planes = rng.random((2, 3, 9, 9), dtype=np.float32)
    points = rng.uniform(-12, 20, (2, 2, 9, 9)).astype(np.float32)
    expected = [
        [ndimage.map_coordinates(plane, where, order=1, mode=border) for plane in image]
        for image, where in zip(planes, points, strict=True)
    ]
    assert_allclose(sample(planes, points, border), expected, atol=1e-5)


@by_severity("cells", [30, 28, 27, 24, 20])
def test_pixelate_leaves_a_coarser_grid(severity, cells):
    result = corrupt(scenes(1), "pixelate", severity)[0]
    assert np.unique(result, axis=0).shape[0] == np.unique(result, axis=1).shape[1] == cells


@by_severity("quality", [80, 65, 58, 50, 40])
def test_jpeg_compression_matches_pillow(severity, quality):
    images = scenes(1)
    file = io.BytesIO()
    Image.fromarray(images[0]).save(file, "JPEG", quality=quality)
    assert_array_equal(corrupt(images, "jpeg_compression", severity)[0], Image.open(file))


def test_noise_field_is_pinned():
    field = noise_field(np.arange(192, dtype=np.uint8).reshape(1, 8, 8, 3))
    pinned = [-0.4616855, -1.8746711, -0.3645282, 0.5024479, 0.6171583]
    assert_allclose(field.ravel()[[0, 1, 2, 100, 191]], pinned, atol=1e-6)


def test_noise_field_is_standard_normal_and_follows_its_image():
    images = scenes(32)
    field = noise_field(images)
    assert (field.shape, field.dtype) == (images.shape, np.float32)
    assert_allclose([field.mean(), field.std(), np.mean(field**4) / 3], [0, 1, 1], atol=0.03)
    assert_array_equal(noise_field(images[[9, 2]]), field[[9, 2]])


@pytest.mark.parametrize("sigma", [0, 0.01, np.float64(0.15), 1])
def test_add_noise_scales_one_field(sigma):
    images = scenes(4)
    field = noise_field(images)
    noisy = add_noise(images, sigma)
    assert noisy.dtype == np.float32
    assert_allclose(noisy, np.clip(images / 255 + sigma * field, 0, 1), atol=1e-6)
    assert_array_equal(add_noise(images, sigma, field), noisy)
    assert_array_equal(field, noise_field(images))


def test_add_noise_at_zero_is_exactly_the_pixels():
    images = np.arange(768).astype(np.uint8).reshape(1, 16, 16, 3)
    assert_array_equal(add_noise(images, 0), images.astype(np.float32) / np.float32(255))


def test_add_noise_uses_the_field_it_is_given():
    images = np.zeros((1, 8, 8, 3), dtype=np.uint8)
    assert_array_equal(add_noise(images, 0.25, np.ones(images.shape, dtype=np.float32)), 0.25)


def test_add_noise_refuses_bad_arguments():
    images = scenes(2)
    for sigma in (-0.1, np.nan, np.inf):
        with pytest.raises(ValueError, match="sigma"):
            add_noise(images, sigma)
    with pytest.raises(ValueError, match="field has shape"):
        add_noise(images, 0.1, noise_field(images[:1]))
