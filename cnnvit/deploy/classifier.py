"""An exported model, ready to answer. `cnnvit.Classifier` and every export share this code."""

import hashlib
import json
import os
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from cnnvit.data.pixels import UNREADABLE, Array, as_rgb, normalised, picture, resize
from cnnvit.decision import class_probabilities, contrast_and_grain, distances, is_unfamiliar

# ONNX Runtime sends usage data to Microsoft unless this is set before it is first imported.
# cnnvit does the same as it loads, but an export runs without cnnvit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

EXPORT_FORMAT = 2
MODEL, ABOUT, TRAINING, SCRIPT = "model.onnx", "model.json", "training.npz", "predict.py"
Photo = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | Array


def open_session(file: Path | bytes, threads: int = 0, spin: bool = True) -> Any:
    """With 0 threads, ONNX Runtime chooses. Without `spin`, idle ones leave their cores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not spin:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def read_export(folder: Path) -> dict[str, Any]:
    """The content of model.json, once the other files are found to be those that it describes."""
    if not (folder / ABOUT).is_file():
        raise FileNotFoundError(f"{folder} has no {ABOUT}. Use the folder of one exported model.")
    try:
        about = json.loads((folder / ABOUT).read_bytes())
        is_newer = about["format"] > EXPORT_FORMAT
        if not is_newer:
            _check_file(folder / MODEL, about["sha256"])
            if about.get("training_sha256"):
                _check_file(folder / TRAINING, about["training_sha256"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder} is damaged ({error}). Copy or export it again.") from None
    if is_newer:
        raise ValueError(f"{folder} comes from a newer cnnvit. Use the {SCRIPT} in it.")
    return about


def _check_file(file: Path, sha256: str) -> None:
    with file.open("rb") as content:
        if hashlib.file_digest(content, "sha256").hexdigest() != sha256:
            raise ValueError(f"{file.name} is not the file that {ABOUT} describes")


class Classifier:
    """The model in a folder that `cnnvit export` wrote. Any number of threads may share one.

    `threads` is how many cores one image may use. With 0, ONNX Runtime chooses.

        classifier = Classifier("model")
        (answer,) = classifier.predict(["leaf.jpg"])
        answer["label"], answer["confidence"], answer["status"]
    """

    def __init__(self, folder: str | os.PathLike[str], threads: int = 0) -> None:
        self.folder = Path(folder).expanduser()
        self.about = read_export(self.folder)
        self.classes: list[str] = self.about["classes"]
        self.training: dict[str, Array] = {}
        if self.about.get("training_sha256"):
            with np.load(self.folder / TRAINING) as stored:
                self.training = dict(stored)
        self._statistics = {
            name: values.astype(np.float32)
            for name, values in self.training.items()
            if values.dtype.kind == "f"
        }
        self._session = open_session(self.folder / MODEL, threads, spin=False)

    def __repr__(self) -> str:
        return f"Classifier({str(self.folder)!r})"

    def predict(self, images: Photo | Iterable[Photo]) -> list[dict[str, Any]]:
        """For each image: `label`, `confidence`, `probabilities` by class, and `status`.

        An image is a path, a file's bytes, an open file, a PIL image or an RGB array. A missing
        file raises FileNotFoundError, and an image that cannot be read raises ValueError.
        """
        if isinstance(images, np.ndarray):
            is_one = images.ndim < 4 and images.dtype.kind not in "OU"
        else:
            is_one = hasattr(images, "read") or isinstance(images, str | bytes)
        every: Any = [images] if is_one or not isinstance(images, Iterable) else images
        return [self.answer(self.shrink(self.open(image))) for image in every]

    def open(self, image: Photo) -> Image.Image:
        """Upright and in RGB, as training read its images."""
        steps = self.about["preprocessing"]
        settings = steps.get("reading", 1), steps.get("depth")
        if isinstance(image, np.ndarray):
            return as_rgb(_from_array(image), *settings)
        file: Any = image
        name = "The image cannot be read"
        if isinstance(image, str | os.PathLike):
            name = os.fspath(image)
            file = Path(image).read_bytes()
        if isinstance(file, bytes | bytearray):
            file = BytesIO(file)
        if not (isinstance(file, Image.Image) or hasattr(file, "read")):
            raise TypeError(
                "An image is a path, a file's bytes, an open file, a PIL image or a NumPy array, "
                f"and this is of the type {type(image).__name__}."
            )
        try:
            if isinstance(file, Image.Image):
                return as_rgb(file, *settings)
            return picture(file, *settings)
        except UNREADABLE as error:
            raise ValueError(f"{name}: {error}") from None

    def shrink(self, photo: Image.Image | Array) -> Array:
        """To the network's input: (3, size, size) float32."""
        steps = self.about["preprocessing"]
        pixels = resize(photo, steps["image_size"])
        return normalised(pixels[None], steps["mean"], steps["std"])[0]

    def logits(self, inputs: Array) -> Array:
        """One image at a time: under dynamic int8, an image's logits depend on its batch."""
        rows = [self._session.run(["logits"], {"images": each[None]})[0] for each in inputs]
        return np.concatenate(rows)

    def answer(self, inputs: Array) -> dict[str, Any]:
        """For one image, as `shrink` gives it."""
        about = self.about
        outputs = self._session.run(None, {"images": inputs[None]})
        logits, features = outputs[0], outputs[-1]  # the same, if it has no last linear layer
        if about["format"] == 1:  # whose probabilities are at the classes' real frequencies
            prior = np.multiply(about.get("log_prior", 0), about["temperature"])
            (probabilities,) = class_probabilities(logits, about["temperature"], prior)
            best = logits.argmax()
        else:
            (probabilities,) = class_probabilities(logits, about["temperature"], about["offsets"])
            best = probabilities.argmax()

        status = "ok" if probabilities[best] >= about.get("min_confidence", 0) else "unsure"
        if self._statistics:
            (distance,) = distances(features, self._statistics)
            if is_unfamiliar(distance, *contrast_and_grain(inputs), about["familiar"]):
                status = "unfamiliar"
        rounded = probabilities.round(6).tolist()
        return {
            "label": self.classes[best],
            "confidence": rounded[best],
            "probabilities": dict(zip(self.classes, rounded, strict=True)),
            "status": status,
        }


def _from_array(pixels: Array) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_grey = pixels.ndim == 2
    if not pixels.size or not (is_grey or pixels.shape[2:] in ((3,), (4,))):
        raise ValueError(
            "An array must be (height, width), or (height, width, 3) in RGB or (height, width, 4) "
            f"in RGBA. This one has the shape {pixels.shape}."
        )
    if pixels.dtype == np.uint8 or (is_grey and pixels.dtype == np.uint16):
        return Image.fromarray(pixels)
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        return Image.fromarray((255 * pixels).round().astype(np.uint8))
    raise ValueError(
        f"An array must be uint8, floats from 0 to 1, or uint16 grey. This one is {pixels.dtype}, "
        f"from {pixels.min()} to {pixels.max()}."
    )
