"""Drawing one synthetic skin lesion."""

import numpy as np
from PIL import Image, ImageDraw

_PALE_SKIN, _TANNED_SKIN = np.array([236, 196, 186]), np.array([208, 160, 132])
_LIGHT_BROWN, _DARK_BROWN = np.array([182, 126, 92]), np.array([74, 44, 36])
_BLUE_GREY, _RED, _KERATIN = np.array([74, 82, 112]), np.array([176, 78, 84]), np.array([214, 180, 120])


def draw_lesion(rng: np.random.Generator, size: int, atypia: float, tan: float, scaly: bool) -> Image.Image:
    """The higher `atypia`, the darker, the more mottled and the more ragged the lesion."""

    def noise(cells: int) -> np.ndarray:
        coarse = Image.fromarray(rng.standard_normal((cells, cells), dtype="float32"))
        return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))

    def sign() -> float:
        """How strongly one warning sign shows, from 0 to 1."""
        return float(_soft(0.9 * (atypia - 1.2 + rng.normal(0, 0.35))))

    y, x = (np.mgrid[:size, :size] + 0.5) / size * 2 - 1
    place = (x + 1j * y - complex(*rng.normal(0, 0.07, 2))) * np.exp(1j * rng.uniform(0, np.pi))
    distance = np.hypot(place.real, place.imag * rng.uniform(1, 1.35)) / (
        rng.uniform(0.38, 0.56) + 0.12 * sign()
    )
    distance += 0.05 * noise(4) + (0.02 + 0.13 * sign()) * (noise(8) + 0.5 * noise(18))

    skin = (
        _mix(_PALE_SKIN, _TANNED_SKIN, tan) + rng.normal(0, 3, 3) + (3 * noise(5) + 2 * noise(32))[..., None]
    )
    depth = 0.05 + 0.75 * sign() + 0.22 * (1 - distance) + 0.07 * noise(28) + 0.16 * sign() * noise(7)
    lesion = _mix(_LIGHT_BROWN, _DARK_BROWN, depth.clip(-0.1, 1.2))
    lesion = _mix(lesion, _BLUE_GREY, sign() * _soft(3 * noise(6) - 1))
    lesion = _mix(lesion, _RED, 0.7 * sign() * _soft(4 * noise(6) - 4))
    if scaly:
        lesion = _mix(lesion, _KERATIN, 0.6 * _soft(5 * noise(30) - 5))
    skin = _mix(skin, _RED, rng.uniform(0, 0.2) * _soft(5 * (1.2 - distance)))
    pixels = _mix(skin, lesion, _soft(rng.uniform(9, 18) * (1 - distance)))
    light = rng.uniform(0.94, 1.04) * (1 - rng.uniform(0, 0.14) * (x**2 + y**2))
    pixels = pixels * light[..., None] + rng.normal(0, 1.5, pixels.shape)
    picture = Image.fromarray(pixels.clip(0, 255).astype("uint8"))

    if rng.random() < 0.3:
        hairs = Image.new("L", (3 * size, 3 * size))
        t = np.linspace(0, 1, 20)[:, None]
        for start, bend, end in rng.uniform(-0.2, 1.2, (rng.integers(1, 6), 3, 2)) * 3 * size:
            curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * bend + t**2 * end
            ImageDraw.Draw(hairs).line(curve.ravel().tolist(), fill=190, width=max(1, size // 48))
        picture.paste((58, 42, 36), mask=hairs.reduce(3))
    return picture


def _soft(value: np.ndarray | float) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(value / 2))


def _mix(first: np.ndarray, second: np.ndarray, share: np.ndarray | float) -> np.ndarray:
    return np.asarray(first + (second - first) * np.asarray(share)[..., None])
