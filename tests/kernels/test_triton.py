import json
import re

import pytest

pytest.importorskip("triton", minversion="3.3")


def test_every_variant_compiles_to_lean_code_that_refuses_cpu_tensors(python):
    code = """
        from domainloss.kernels import resolve_backend
        from tests.kernels.compile_triton import main

        main(80)
        main(90)
        try:
            resolve_backend("triton", "cpu")
        except ValueError as error:
            print(error)
    """
    *lines, refusal = python(code, TRITON_INTERPRET="0").splitlines()
    assert "TRITON_INTERPRET=1" in refusal
    for variant, architecture in zip(map(json.loads, lines), [80] * 16 + [90] * 16, strict=True):
        ptx = variant.pop("ptx")
        assert f".target sm_{architecture}" in ptx
        assert variant["stack"] == 0, variant
        assert not re.search(r"\b(atom|red)\.", ptx), variant
        # The approximate logarithm has an absolute error that would swamp a small loss.
        assert "lg2.approx" not in ptx, variant
        if variant.get("DENSE"):
            (loop,) = [
                body for _, body in re.findall(r"(?s)(\$L__BB\w+):(?=(.*?)bra(?:\.uni)?\s+\1;)", ptx) if "ex2" in body
            ]
            assert re.findall(r"ld\.global\S*", loop) == ["ld.global.v4.b32"] * 4, variant
            assert loop.count("ex2.") == 4 * variant["WIDTH"] + 1, variant
            assert not re.search(r"bar\.sync|shfl\.", loop), variant
