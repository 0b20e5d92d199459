"""All that can change a request's tokens, apart from the request. Imports no torch."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Paging:
    """What also counts once a context has outgrown the pool."""

    kv_policy: str
    page_selection: int | None  # the version of the rules by which rows choose their keys


@dataclass(frozen=True)
class Fingerprint:
    model: str  # with its exact revision
    backend: str
    dtype: str
    weights: str
    kv_bits: int
    max_context: int
    kv_pool: int
    card: str | None = None  # the GPU's name: kinds of card round differently
    kernels: int | None = None  # their version, on the Triton back end
    prefill_bits: int = 16
    tp: int = 1
    paging: Paging | None = None

    def record(self) -> dict[str, str | int]:
        """As batch results store it. A value that is unset or has its default is left out, and so is a new field's."""
        values = asdict(self)
        values |= values.pop("paging") or {}
        return {name: value for name, value in values.items() if value != getattr(Fingerprint, name, None)}

    def kv_basis(self) -> dict[str, str | int]:
        """What the target's keys and values depend on, under the names that a KV file stores and a message shows."""
        return {
            "the model": self.model,
            "the back end": self.backend,
            "--dtype": self.dtype,
            "--weights": self.weights,
            "--kv-bits": self.kv_bits,
            "--prefill-bits": self.prefill_bits,
        }
