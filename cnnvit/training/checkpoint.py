"""The resume checkpoint: tensors and plain values only, so that opening one runs no code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cnnvit.errors import Refusal
from cnnvit.records.files import write_atomic
from cnnvit.records.formats import FORMAT, Code
from cnnvit.training.loop import State
from cnnvit.training.optimisers import align_state


def save_checkpoint(path: Path, state: State, run_id: str, code: Code) -> None:
    """Random state and the schedule need no saving: they follow from the epoch."""
    content = io.BytesIO()
    saved = {
        "format": FORMAT,
        "id": run_id,
        "code": code.model_dump(),
        "model": state.model.state_dict(),
        "optimiser": state.optimiser.state_dict()["state"],
        "scaler": state.scaler.state_dict(),
        "history": state.history,
        "best": state.best,
    }
    if isinstance(state.loss, nn.Module):
        saved["loss"] = state.loss.state_dict()
    torch.save(saved, content)
    write_atomic(path, content.getvalue())


def load_checkpoint(path: Path, run_id: str) -> dict[str, Any]:
    restart = "Delete it to train this run from the start."
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()  # torch writes these checksums but never reads them
            if damaged:
                raise zipfile.BadZipFile(f"bad checksum in {damaged}")
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, OSError, ValueError) as error:
        raise Refusal(f"{path} is damaged ({str(error)[:80]}). {restart}") from None
    if saved["format"] > FORMAT:
        raise Refusal(f"{path} was written by a newer cnnvit. Upgrade to resume it.")
    if saved["id"] != run_id:
        raise Refusal(f"{path} belongs to run {saved['id']}, not {run_id}. {restart}")
    return saved


def restore(state: State, saved: dict[str, Any]) -> None:
    state.model.load_state_dict(saved["model"], strict=True)
    if isinstance(state.loss, nn.Module):
        state.loss.load_state_dict(saved["loss"], strict=True)
    # The settings stay this machine's own: a fused optimiser may resume as a plain one.
    state.optimiser.load_state_dict({**state.optimiser.state_dict(), "state": saved["optimiser"]})
    align_state(state.optimiser)
    if saved["scaler"]:
        state.scaler.load_state_dict(saved["scaler"])
    state.history.extend(saved["history"])
    state.best.update(saved["best"])
