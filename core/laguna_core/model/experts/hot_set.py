"""Remembers between runs how often each expert was used, so that the next one starts with the hot ones."""

import hashlib
import time
from contextlib import suppress

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from laguna_core.atomic import replacing
from laguna_core.platform.host import cache_folder

KEY = "uses.v1"  # the format's version
SAVE_EVERY = 30.0  # seconds


class HotSet:
    """It only ever saves time, so a file that cannot be read or written is passed over."""

    def __init__(self, identity: str | None, layers: int, experts: int) -> None:
        self.earlier = torch.zeros(layers, experts)
        self._saved_at = -SAVE_EVERY
        self._path = None
        if identity is None:
            return
        name = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._path = cache_folder() / "experts" / f"{name}.safetensors"
        with suppress(OSError, SafetensorError, KeyError):
            stored = load_file(self._path)[KEY]
            if stored.shape == self.earlier.shape:
                self.earlier = stored

    def save(self, uses: Tensor) -> None:
        """Earlier runs count half. It waits for the device, so call it when that is idle."""
        due = time.monotonic() >= self._saved_at + SAVE_EVERY
        if self._path is None or not due or not uses.any():
            return
        self._saved_at = time.monotonic()
        with suppress(OSError, SafetensorError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path, durable=False) as file:
                file.write(save({KEY: self.earlier / 2 + uses.cpu()}))
