import pytest
import torch

from tests.support.backends import ON_GPU, twins


@pytest.fixture
def ops():
    pytest.importorskip("triton")
    torch.manual_seed(0)
    return twins()


@pytest.fixture
def exact_ops(ops, monkeypatch):
    """The Triton ops as a GPU rounds. Triton's interpreter fuses no `fma`, and does not round a bfloat16 to even."""
    if not ON_GPU:
        from triton import language as tl
        from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

        def fma(_, x, y, z):
            return TensorHandle((x.data.astype("float64") * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

        def narrowed(builder, source, kind, *rounding):
            if kind.scalar != tl.bfloat16:
                return builder.cast_impl(source, kind)
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

        monkeypatch.setattr(InterpreterBuilder, "create_fma", fma)
        monkeypatch.setattr(InterpreterBuilder, "create_fp_trunc", narrowed)
        monkeypatch.setattr(type(ops[1]), "uses_workers", True)
    return ops[1]
