import pytest

pytest.importorskip("numba")


def test_threads_follow_torch_and_survive_concurrent_calls_forks_and_exit(python):
    printed = python("""
        import atexit, os, threading
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from domainloss.kernels import token_losses

        def run(*_):
            return token_losses(logits, labels, backend="numba")

        def helpers():
            return sum(thread.name.startswith("domainloss") for thread in threading.enumerate())

        logits, labels = torch.randn(128, 30001), torch.randint(30001, (128,))
        torch.set_num_threads(1)
        expected = run()
        print(helpers())
        torch.set_num_threads(2)
        print(torch.equal(run(), expected), helpers())
        with ThreadPoolExecutor(4) as callers:
            print(all(torch.equal(found, expected) for found in callers.map(run, range(16))), flush=True)
        if os.fork() == 0:
            print(torch.equal(run(), expected), helpers(), flush=True)
            os._exit(0)
        os.wait()
        atexit.register(lambda: print(torch.equal(run(), expected)))
    """)
    assert printed.splitlines() == ["0", "True 1", "True", "True 1", "True"]


def test_a_cpu_without_half_floats_is_right_and_compiles_once_unless_the_cache_is_damaged(python, tmp_path):
    code = """
        import importlib, os, pathlib, torch
        from domainloss.kernels import numba_backend, token_losses

        def compilations():
            return len(numba_backend._fill_losses.stats.cache_misses + numba_backend._add_batch.stats.cache_misses)

        every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16)
        logits = torch.stack([every_half, torch.zeros_like(every_half)], 1)
        labels = torch.zeros(len(logits), dtype=torch.long)
        found, expected = (token_losses(logits, labels, backend=name) for name in ("numba", "torch"))
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-37, equal_nan=True)
        print(compilations())
    """
    damage = """
        next(pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*_add_batch*.nbi")).write_bytes(b"")
        importlib.reload(numba_backend)
        print(compilations())
    """
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    assert python(code, **environment).split() == ["2"]
    assert python(code + damage, **environment).split() == ["0", "1"]
