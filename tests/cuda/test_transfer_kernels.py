import pytest

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_the_kernels_compile_as_a_worker_compiles_them(architecture):
    from kvtransfer.memory.kernels import compile_kernels  # collected even where CuPy is missing

    cubin = compile_kernels(architecture)
    assert cubin.startswith(b"\x7fELF")
    assert b"\0checksum_heads\0" in cubin
    assert b"\0copy_heads\0" in cubin
